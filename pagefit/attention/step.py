"""One step's attention: the object that every layer gets in place of a cache."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import mlx.core as mx

from pagefit.attention import routes
from pagefit.attention.batch import Batch
from pagefit.attention.plan import LayerGroup, Route, Span, StepPlan
from pagefit.attention.pool import PagedKV, Slots
from pagefit.attention.routes import Kernels
from pagefit.attention.scoring import Scoring


class Step:
    def __init__(
        self,
        plan: StepPlan,
        groups: Sequence[LayerGroup],
        pool: Mapping[int, PagedKV],
        heads: int,
        kernels: Kernels,
    ) -> None:
        self.positions = mx.array(plan.positions())
        self._pool = pool
        self._kernels = kernels
        self._by_layer: dict[int, tuple[Slots, list[tuple[Route, Batch]]]] = {}
        for index, group in enumerate(groups):
            kv_heads = pool[group.layers[0]].kv_heads
            batches = [
                (route, Batch(spans, heads, kv_heads, kernels.decode_splits))
                for route, spans in _runs(plan.routes, plan.spans[index])
            ]
            slots = Slots(plan.written_slots(index))
            self._by_layer |= dict.fromkeys(group.layers, (slots, batches))

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
    ) -> mx.array:
        """Store the step's keys and values, then attend. All are `[tokens, heads, D]`."""
        kv = self._pool[layer]
        slots, batches = self._by_layer[layer]
        kv.write(k, v, slots, self._kernels.write)
        outputs, first = [], 0
        for route, batch in batches:
            queries = q if len(batches) == 1 else q[first : first + batch.query_count]
            first += batch.query_count
            outputs.append(routes.attend(route, queries, kv, batch, scoring, self._kernels))
        return mx.concatenate(outputs)

    def make_mask(self, *_: object, **__: object) -> None:
        """mlx-lm's models ask their cache for a mask. Our routes work from positions."""


def _runs(taken: Sequence[Route], spans: Sequence[Span]) -> list[tuple[Route, list[Span]]]:
    runs = groupby(zip(taken, spans, strict=True), key=lambda pair: pair[0])
    return [(route, [span for _, span in run]) for route, run in runs]
