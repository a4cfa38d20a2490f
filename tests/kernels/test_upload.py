"""Small arrays reach a CUDA card through a ring of staging buffers."""

import mlx.core as mx
import numpy as np
import pytest

from pagefit.kernels.upload import Download, allocate_pinned_buffers, free_pinned_buffers, upload


@pytest.fixture(autouse=True)
def ring(cuda):
    allocate_pinned_buffers()
    yield
    free_pinned_buffers()


def test_arrays_keep_their_values_however_late_they_are_used():
    sent = [np.arange(n, dtype=t) * n for n in range(1, 60) for t in (np.int64, np.float32)]
    arrays = [upload(values) for values in sent]
    assert all(np.array_equal(a, b) for a, b in zip(arrays, sent, strict=True))
    assert Download(mx.arange(300) * 2).read() == list(range(0, 600, 2))


def test_an_upload_that_nothing_reads_starts_long_before_the_host_waits_for_it(monkeypatch):
    """Otherwise it would queue behind a whole chunk of a prompt, and the wait would drain that."""
    calls, (start, wait) = [], (mx.async_eval, mx.eval)
    monkeypatch.setattr(mx, "async_eval", lambda x: (calls.append(("start", x)), start(x)))
    monkeypatch.setattr(mx, "eval", lambda *x: (calls.append(("wait", x[0])), wait(*x)))
    started_at, waited_at = {}, {}
    for index in range(200):
        before = len(calls)
        upload(np.zeros(3, np.int32))
        for kind, array in calls[before:]:
            if kind == "start":
                started_at.setdefault(id(array), index)
            else:
                waited_at[id(array)] = index
    leads = [waited_at[key] - at for key, at in started_at.items() if key in waited_at]
    assert len(leads) > 100 and min(leads) > 20  # a step makes about ten uploads
