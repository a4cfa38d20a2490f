import re
import subprocess
import sys

import pytest

from pagefit.commands.race.load import decode_rate
from tests.checkpoints import write_checkpoint


def test_the_rate_counts_only_while_all_streams_run():
    assert decode_rate([[0, 1, 2, 3, 4], [2, 3, 4, 5, 6]]) == pytest.approx(2)


def test_bench_with_a_model_prints_every_row_beside_mlx_lm(tmp_path):
    flags = "--random-weights", "--streams=2", "--long-prompt=200"
    command = [sys.executable, "-m", "pagefit", "bench", write_checkpoint(tmp_path), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r" \d+\.\d\d x$", done.stdout, re.MULTILINE)) == 4
    assert re.search(r"2 mixed requests.*First token of 200.*within \d+ ms", done.stdout, re.DOTALL)
