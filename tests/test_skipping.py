"""The rules of conftest.py, tried on a small suite of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

ROOT = Path(__file__).parents[1]

SUITE = {
    "test_module.py": "pytest.importorskip('no_such_module')",
    "test_functions.py": """
def test_skips(): pytest.skip()

@pytest.mark.skipif(True, reason="marked")
def test_is_marked_to_skip(): pass

@pytest.mark.gpu
def test_needs_a_gpu(): pass
""",
}


@pytest.mark.parametrize(("ci", "failures"), [("true", 3), ("", 0)])
def test_in_ci_only_a_gpu_test_may_skip(tmp_path, ci, failures):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    for name, tests in SUITE.items():
        (tmp_path / name).write_text(f"import pytest\n{tests}")
    path = os.pathsep.join([str(ROOT), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-rfE", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    lines = done.stdout.splitlines()
    assert sum(line.startswith(("FAILED", "ERROR")) for line in lines) == failures
    assert done.returncode == (1 if failures else 0)
    assert f"test_needs_a_gpu {'PASSED' if mx.is_available(mx.gpu) else 'SKIPPED'}" in done.stdout
