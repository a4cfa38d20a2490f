"""What attention needs to know about a step, as plain data that is built once for all layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32
ABSENT = -1
"""Stands in a page table for a page that is not here. Its keys are skipped."""

PrefillRoute = Literal["composed", "fused", "tiled"]
Route = Literal["decode"] | PrefillRoute
Indices = NDArray[np.int32]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class LayerGroup:
    """Layers that keep the same tokens, and so share one page table per sequence."""

    layers: tuple[int, ...]
    window: int | None = None


@dataclass(frozen=True)
class Span:
    """One sequence's consecutive queries and the keys on offer to them.

    Positions are absolute, so the keys can be any stretch of the sequence. `pages[0]` starts at
    `key_start`.
    """

    query_position: int
    query_count: int
    key_start: int
    key_end: int
    pages: Indices

    @property
    def key_count(self) -> int:
        return self.key_end - self.key_start

    def stretches(self, page_tokens: int) -> Iterator[tuple[int, int]]:
        """The (start, end) positions of each unbroken run of present pages."""
        present = np.concatenate(([False], self.pages != ABSENT, [False]))
        edges = np.flatnonzero(present[1:] != present[:-1]) * page_tokens + self.key_start
        for start, end in np.minimum(edges, self.key_end).reshape(-1, 2).tolist():
            if start < end:
                yield start, end

    def written_slots(self) -> Indices:
        """Where the queries' own keys go, as page * PAGE_TOKENS + offset."""
        at = np.arange(self.query_count, dtype=np.int32) + (self.query_position - self.key_start)
        return self.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS


@dataclass(frozen=True)
class StepPlan:
    """The step's sequences, in the order in which their tokens are packed."""

    routes: tuple[Route, ...]
    spans: tuple[tuple[Span, ...], ...]  # by layer group, then by sequence

    def positions(self) -> Indices:
        runs = [np.arange(s.query_count, dtype=np.int32) + s.query_position for s in self.spans[0]]
        return np.concatenate(runs)

    def written_slots(self, group: int) -> Indices:
        return np.concatenate([span.written_slots() for span in self.spans[group]])
