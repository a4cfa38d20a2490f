"""Which tokens the next step computes, and who waits when pages run out."""

from collections import deque

from pagefit.attention.plan import PAGE_TOKENS, LayerGroup
from pagefit.engine.capacity import Capacity
from pagefit.engine.ledger import Ledger
from pagefit.engine.pages import PagePool, new_table
from pagefit.engine.prefix_cache import NoCache, PrefixCache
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
        self.cache = PrefixCache(groups, self.pools) if prefix_cache else NoCache()
        self.pages_total = sum(capacity.pages)
        self.set_aside = 0
        self._groups = groups
        self._capacity = capacity
        self._ledger = Ledger(groups, self.pools)
        self._divider = Divider(capacity.step_tokens, fits, self.cache)
        self._turned_away: tuple[Sequence, int] | None = None

    @property
    def pages_used(self) -> int:
        """Held by live requests. A shared page counts once."""
        return sum(pool.used for pool in self.pools)

    @property
    def pages_cached(self) -> int:
        """Held by the prefix cache alone."""
        return sum(pool.idle for pool in self.pools)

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
        """Each chunk must be confirmed, at the latest before the next step but one is planned."""
        if self._extend_running():
            self._admit()
        shares = self._divider.divide({s: self._largest_chunk(s) for s in self.running})
        return [self._advance(sequence, count) for sequence, count in shares.items()]

    def confirm(self, chunk: Chunk, *, sound: bool) -> None:
        """The chunk's step is over. It is sound if it ran, and gave finite numbers."""
        chunk.sequence.tainted |= not sound
        self.cache.publish(chunk)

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
            first = self.waiting[0]
            # An attempt looks up the whole prompt, so it is repeated only when there is more room.
            if self._turned_away == (first, self._ledger.refunds):
                return
            if self._reserve(first, first.known + _ROOM_TO_GENERATE):
                self.running.append(self.waiting.popleft())
            else:
                self._release(first)
                self._turned_away = first, self._ledger.refunds

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        self.cache.catch_up(sequence)
        for table in sequence.tables:
            table.trim(sequence.computed)
        tokens = max(tokens, sequence.prompt_tokens + _ROOM_TO_GENERATE)
        tokens = min(tokens, sequence.final_length - 1) - sequence.awaited
        return self._ledger.reserve(sequence, tokens, self._largest_chunk(sequence))

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        for table in sequence.tables:
            table.clear()
        self._ledger.release(sequence)
        sequence.computed = sequence.awaited = 0

    def _largest_chunk(self, sequence: Sequence) -> int:
        ceiling = min(sequence.plan.chunk_tokens, self._capacity.step_tokens)
        return 0 if sequence.awaited else min(sequence.uncomputed, ceiling)

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        self.cache.make_way(sequence, count)
        chunk = sequence.advance(count)
        self.cache.keep(chunk)
        return chunk
