"""`python -m pagefit`, for a checkout that is not installed."""

import sys

from pagefit.cli import main

if __name__ == "__main__":
    sys.exit(main())
