"""Promises of pages. Whoever holds a reservation can take that many pages without asking."""

from collections.abc import Hashable, Sequence

from pagefit.attention.plan import LayerGroup, pages_for


def pages_held(group: LayerGroup, tokens: int, chunk_tokens: int) -> int:
    """The most pages that a sequence holds on its way to `tokens`, `chunk_tokens` at a time."""
    if group.recurrent:
        return 1
    if group.window is None:
        return pages_for(tokens)
    # A window that starts inside a page takes one more.
    return min(pages_for(tokens), pages_for(group.window - 1 + chunk_tokens) + 1)


class Ledger:
    def __init__(self, groups: Sequence[LayerGroup], pages: Sequence[int]) -> None:
        self._groups = groups
        self._available = list(pages)
        self._reserved: dict[Hashable, list[int]] = {}

    def reserve(self, holder: Hashable, tokens: int, chunk_tokens: int) -> bool:
        """Set the holder's reservation to what `tokens` need. Without room, change nothing."""
        held = self._reserved.get(holder) or [0] * len(self._groups)
        wanted = [pages_held(group, tokens, chunk_tokens) for group in self._groups]
        if wanted == held:
            return True
        left = [a + h - w for a, h, w in zip(self._available, held, wanted, strict=True)]
        if min(left) < 0:
            return False
        self._available, self._reserved[holder] = left, wanted
        return True

    def release(self, holder: Hashable) -> None:
        for group, pages in enumerate(self._reserved.pop(holder, ())):
            self._available[group] += pages
