import sys

# The emulator builds ELF libraries. A Mac runs the kernels on Metal itself.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]
