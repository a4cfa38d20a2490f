"""Who holds which page. The arrays themselves are in the attention package."""

import numpy as np

from pagefit.attention.plan import ABSENT, PAGE_TOKENS, LayerGroup, Span, pages_for


class PagePool:
    """The page ids of one layer group, counted by reference."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._free = list(range(size - 1, -1, -1))

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def take(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page

    def share(self, page: int) -> None:
        self._references[page] += 1

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def release(self, page: int) -> None:
        if not self._references[page]:
            raise RuntimeError(f"Page {page} was released twice.")
        self._references[page] -= 1
        if not self._references[page]:
            self._free.append(page)


class PageTable:
    """One sequence's pages in one layer group. Those behind a window are let go."""

    def __init__(self, pool: PagePool, window: int | None) -> None:
        self._pool = pool
        self._window = window
        self._dropped = 0
        # Replaced, never changed, because a plan in flight may still refer to it.
        self.pages = np.empty(0, np.int32)

    def advance(self, position: int, count: int) -> Span:
        """Make room for `count` tokens from `position`, and say what they can attend to."""
        self.trim(position)
        missing = pages_for(position + count) - self._dropped - len(self.pages)
        if missing > 0:
            taken = np.array([self._pool.take() for _ in range(missing)], np.int32)
            self.pages = np.concatenate([self.pages, taken])
        return Span(position, count, self._dropped * PAGE_TOKENS, position + count, self.pages)

    def trim(self, position: int) -> None:
        """Release the pages that no query from `position` on can see."""
        if self._window is not None:
            self._drop((position - self._window + 1) // PAGE_TOKENS - self._dropped)

    def clear(self) -> None:
        self._drop(len(self.pages))
        self._dropped = 0

    def _drop(self, count: int) -> None:
        if count > 0:
            for page in self.pages[:count].tolist():
                self._pool.release(page)
            self.pages = self.pages[count:]
            self._dropped += count


class StateTable(PageTable):
    """One sequence's slot in a recurrent group, which is its only page.

    A shared slot is never written, so a snapshot of the state is `pool.share(slot)`.
    """

    def advance(self, position: int, count: int) -> Span:
        source = int(self.pages[0]) if len(self.pages) else ABSENT
        if source == ABSENT or self._pool.is_shared(source):
            destination = self._pool.take()
            self.clear()
            self.pages = np.array([destination], np.int32)
        return Span.between_slots(position, count, source, int(self.pages[0]))


def new_table(pool: PagePool, group: LayerGroup) -> PageTable:
    return (StateTable if group.recurrent else PageTable)(pool, group.window)
