"""Which tokens the next step computes, and who waits when pages run out."""

from collections import deque

from pagefit.attention.plan import PAGE_TOKENS, LayerGroup
from pagefit.engine.capacity import Capacity
from pagefit.engine.ledger import Ledger
from pagefit.engine.pages import PagePool, new_table
from pagefit.engine.sequence import Chunk, Sequence
from pagefit.engine.shares import Divider, Fits

# Clients often ask for the whole window, so admission reserves only this much of max_tokens.
_ROOM_TO_GENERATE = 4 * PAGE_TOKENS


class Scheduler:
    """Running sequences are older than waiting ones, and both stay in order of arrival."""

    def __init__(
        self,
        groups: tuple[LayerGroup, ...],
        capacity: Capacity,
        *,
        fits: Fits = lambda shares: True,
        prefix_cache: bool = True,
    ) -> None:
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.pools = [PagePool(pages) for pages in capacity.pages]
        self._groups = groups
        self._capacity = capacity
        self._ledger = Ledger(groups, capacity.pages)
        self._divider = Divider(capacity.step_tokens, fits)
        self.pages_total = sum(capacity.pages)
        self.pages_cached = 0
        self.set_aside = 0

    @property
    def pages_used(self) -> int:
        return sum(pool.used for pool in self.pools)

    def add(self, sequence: Sequence) -> None:
        groups = zip(self.pools, self._groups, strict=True)
        sequence.tables = [new_table(pool, group) for pool, group in groups]
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The sequence has finished, failed or been cancelled."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)
        sequence.ended = True

    def schedule(self) -> list[Chunk]:
        if self._extend_running():
            self._admit()
        shares = self._divider.divide({s: self._largest_chunk(s) for s in self.running})
        return [self._advance(sequence, count) for sequence, count in shares.items()]

    def _extend_running(self) -> bool:
        """Find pages for the oldest first, setting the youngest aside. False if any was."""
        before = len(self.running)
        for index, sequence in enumerate(self.running):
            while index < len(self.running) and not self._reserve(sequence, sequence.known):
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                self.set_aside += 1
        return len(self.running) == before

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._capacity.max_running:
            if not self._reserve(self.waiting[0], self.waiting[0].known + _ROOM_TO_GENERATE):
                return
            self.running.append(self.waiting.popleft())

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        tokens = max(tokens, sequence.prompt_tokens + _ROOM_TO_GENERATE)
        chunk_tokens = self._largest_chunk(sequence)
        for table in sequence.tables:
            table.trim(sequence.computed)
        return self._ledger.reserve(sequence, min(tokens, sequence.final_length - 1), chunk_tokens)

    def _release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            table.clear()
        self._ledger.release(sequence)
        sequence.computed = 0

    def _largest_chunk(self, sequence: Sequence) -> int:
        ceiling = sequence.plan.chunk_tokens or self._capacity.step_tokens
        return min(sequence.uncomputed, ceiling, self._capacity.step_tokens)

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        position, draws = sequence.computed, count == sequence.uncomputed
        spans = tuple(table.advance(position, count) for table in sequence.tables)
        sequence.computed += count
        sequence.drawing += draws
        return Chunk(sequence, position, count, draws, spans)
