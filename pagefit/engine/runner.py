"""Run scheduled chunks through the model. Only the engine's thread calls this."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pagefit.attention.plan import StepPlan
from pagefit.attention.policy import Kernels
from pagefit.attention.pool import PagedKV
from pagefit.attention.recurrent import StatePool
from pagefit.attention.step import Pools, Step
from pagefit.engine.capacity import Capacity
from pagefit.engine.request import Score
from pagefit.engine.sampler import sample
from pagefit.engine.scores import Scores
from pagefit.engine.sequence import Chunk, Sequence
from pagefit.models.paged import PagedModel

_PROMPT_ROWS_AT_ONCE = 64  # each row of logits is as long as the vocabulary


@dataclass(frozen=True)
class Forward:
    """A step whose model pass has been launched."""

    chunks: list[Chunk]
    drawing: list[Sequence]
    result: mx.array  # logits for `drawing` or, if nobody draws, the last hidden state


@dataclass(frozen=True)
class Draw:
    """A step whose sampling has been launched too."""

    forward: Forward
    tokens: mx.array  # one for each drawing sequence, and at least one
    scores: Scores | None
    # On CUDA, reading an array moves it, so the host reads a copy that no later step uses.
    host_tokens: mx.array

    def read(self) -> list[tuple[Sequence, int, Score | None]]:
        """Wait for the step."""
        sequences = self.forward.drawing
        tops = [sequence.request.top_logprobs for sequence in sequences]
        tokens = np.array(self.host_tokens).tolist()
        scores = self.scores.read([top or 0 for top in tops]) if self.scores else []
        return [
            (sequence, tokens[row], None if tops[row] is None else scores[row])
            for row, sequence in enumerate(sequences)
        ]


class Runner:
    def __init__(self, model: PagedModel, capacity: Capacity, kernels: Kernels) -> None:
        self._model = model
        self._kernels = kernels
        self._pools = _allocate(model, capacity)

    @property
    def overlaps(self) -> bool:
        """Whether a step may be built while the last one runs. A scatter would copy the pool."""
        return self._kernels.write is not None

    def forward(self, chunks: list[Chunk], previous: Draw | None) -> Forward:
        # Neighbours share a call: of attention on one route, of the delta rule at one length.
        chunks = sorted(chunks, key=lambda chunk: (chunk.route, chunk.count))
        plan = StepPlan(
            routes=tuple(chunk.route for chunk in chunks),
            spans=tuple(zip(*(chunk.spans for chunk in chunks), strict=True)),
        )
        geometry = self._model.geometry
        step = Step(plan, geometry.groups, self._pools, geometry.heads, self._kernels)
        hidden = self._model.hidden(_input_tokens(chunks, previous), step)

        ends = np.cumsum([chunk.count for chunk in chunks]).tolist()
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.sequence.request.score_prompt:
                self._score_prompt(chunk, hidden[end - chunk.count : end])
        rows = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.draws]
        if rows:
            wanted = hidden if len(rows) == ends[-1] else hidden[mx.array(rows)]
            result = self._model.logits(wanted).astype(mx.float32)
        else:
            result = hidden[-1:]
        if self.overlaps:
            mx.async_eval(result)
        return Forward(chunks, [chunk.sequence for chunk in chunks if chunk.draws], result)

    def draw(self, forward: Forward) -> Draw:
        """Every earlier token of the drawing sequences must have been read by now."""
        logits, sequences = forward.result, forward.drawing
        tokens = sample(logits, sequences) if sequences else logits.argmax(-1).astype(mx.int32)
        tops = [s.request.top_logprobs for s in sequences if s.request.top_logprobs is not None]
        scores = Scores(logits, tokens, max(tops)) if tops else None
        draw = Draw(forward, tokens, scores, host_tokens=tokens + 0)
        launch = mx.async_eval if self.overlaps else mx.eval
        launch(draw.tokens, draw.host_tokens, scores.arrays if scores else ())
        return draw

    def settle(self) -> None:
        """Finish the writes of a step that broke off. Raises if the pool is beyond use."""
        mx.eval([(kv.keys, kv.values) for kv in self._pools.kv.values()])
        mx.eval([(pool.states, pool.tails, pool.receipt) for pool in self._pools.states.values()])
        mx.synchronize()

    def _score_prompt(self, chunk: Chunk, hidden: mx.array) -> None:
        sequence = chunk.sequence
        top = sequence.request.top_logprobs or 0
        end = min(chunk.position + chunk.count, sequence.prompt_tokens - 1)
        for start in range(len(sequence.prompt_scores), end, _PROMPT_ROWS_AT_ONCE):
            stop = min(start + _PROMPT_ROWS_AT_ONCE, end)
            logits = self._model.logits(hidden[start - chunk.position : stop - chunk.position])
            following = mx.array(sequence.tokens[start + 1 : stop + 1])
            scores = Scores(logits.astype(mx.float32), following, top)
            sequence.prompt_scores += scores.read([top] * (stop - start))


def _allocate(model: PagedModel, capacity: Capacity) -> Pools:
    geometry, dtype = model.geometry, model.dtype
    kv, states = {}, {}
    for group, pages in zip(geometry.groups, capacity.pages, strict=True):
        for layer in group.layers:
            if geometry.delta and group.recurrent:
                states[layer] = StatePool.allocate(pages, geometry.delta, dtype)
            else:
                kv[layer] = PagedKV.allocate(pages, geometry.kv_heads, geometry.head_dim, dtype)
    return Pools(kv, states)


def _input_tokens(chunks: list[Chunk], previous: Draw | None) -> mx.array:
    """The packed tokens. Those that the step before is still drawing are taken on the device.

    They depend on that step even when it draws none of them, which keeps the two in order:
    MLX cannot see that one reads pages that the other writes.
    """
    drawn = {s: row for row, s in enumerate(previous.forward.drawing)} if previous else {}
    tokens: list[int] = []
    for chunk in chunks:
        known = chunk.sequence.tokens[chunk.position : chunk.position + chunk.count]
        tokens += known if len(known) == chunk.count else [*known, -1 - drawn[chunk.sequence]]
    packed = mx.array(tokens, mx.int32)
    if previous is None:
        return packed
    return mx.where(packed < 0, previous.tokens[mx.maximum(-1 - packed, 0)], packed)
