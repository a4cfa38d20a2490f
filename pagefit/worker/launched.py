"""A step in flight whose logits are an MLX array, and how it is sampled."""

from collections.abc import Sequence

import mlx.core as mx

from pagefit.core.batch import Drawn, SampleRow, StepResult
from pagefit.core.request import TokenLogprobs
from pagefit.device.pacing import Pacer
from pagefit.kernels.upload import Download
from pagefit.memory.estimator import Estimator
from pagefit.sampling.logprobs import DeviceLogprobs
from pagefit.sampling.sampler import NO_TOKEN, arrays_needed, sample, why_no_token


class Launched:
    """A step that has been sent to the device: first its model pass, and then its sampling."""

    tokens: mx.array  # what it draws, by row of logits

    def __init__(
        self,
        logits: mx.array,
        prompt_logprobs: list[list[TokenLogprobs]],
        spare_bytes: int,
        estimator: Estimator,
        pacer: Pacer,
        hidden: mx.array | None = None,
    ) -> None:
        """`spare_bytes` is the workspace that is left for sampling."""
        self.logits, self.hidden = logits, hidden
        self.rows: Sequence[SampleRow] = ()
        self._prompt_logprobs = prompt_logprobs
        self._spare_bytes, self._estimator, self._pacer = spare_bytes, estimator, pacer
        self._logprobs: list[tuple[range, DeviceLogprobs]] = []

    def sample(self, rows: Sequence[SampleRow]) -> None:
        """Launch sampling, for as many rows at a time as the workspace has room for."""
        self.rows = rows
        drawn: list[mx.array] = []
        row_bytes = self._estimator.sampling_bytes(arrays_needed([row.request for row in rows]))
        at_once = max(self._spare_bytes // row_bytes, 1)
        for first in range(0, len(rows), at_once):
            own = rows[first : first + at_once]
            self._pacer.make_room(len(own) * row_bytes, [drawn, self._logprob_arrays()])
            logits = self.logits[first : first + at_once].astype(mx.float32)
            drawn.append(sample(logits, own))
            if tops := [top for row in own if (top := row.request.top_logprobs) is not None]:
                logprobs = DeviceLogprobs(logits, drawn[-1], max(tops))
                self._logprobs.append((range(first, first + len(own)), logprobs))
            del logits  # or it would outlive the next wait for room
        del self.logits  # the next step is launched while this object still exists
        self.tokens = mx.concatenate(drawn)
        self._download = Download(self.tokens)
        results = self.tokens, self._download.work, self._logprob_arrays()
        self._pacer.launch(results, ends_step=True)

    def wait_for_tokens(self) -> list[int]:
        return self._download.read()

    def read(self) -> StepResult:
        tokens, tops = self.wait_for_tokens(), [row.request.top_logprobs for row in self.rows]
        logprobs: dict[int, TokenLogprobs] = {}
        for indices, arrays in self._logprobs:
            logprobs |= zip(indices, arrays.read([tops[i] or 0 for i in indices]), strict=True)
        drawn = [
            Drawn(token, failure=why_no_token(self.rows[index]))
            if token == NO_TOKEN
            else Drawn(token, None if tops[index] is None else logprobs[index])
            for index, token in enumerate(tokens)
        ]
        return StepResult(drawn, self._prompt_logprobs)

    def _logprob_arrays(self) -> list[tuple[mx.array, mx.array]]:
        return [logprobs.arrays for _, logprobs in self._logprobs]
