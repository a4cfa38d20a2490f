"""Hold text back until it is known not to begin a stop string."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from pagefit.server.job import Piece


class StopStrings:
    """Lets pieces through whole, so that a token's score always travels with its text."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._held: deque[Piece] = deque()
        self._held_chars = 0
        self._suspect = ""  # the longest end of the text that begins a stop string
        self.hit: str | None = None

    def push(self, piece: Piece) -> list[Piece]:
        """The pieces that are now safe to show. They are the last if `hit` has been set."""
        self._held.append(piece)
        if not piece.text:
            return []
        self._held_chars += len(piece.text)
        window = self._suspect + piece.text
        if hits := [(window.find(stop), stop) for stop in self._stops if stop in window]:
            start, self.hit = min(hits)
            return self._release_cut(self._held_chars - len(window) + start)
        self._suspect = self._longest_beginning(window)
        return self._release(self._held_chars - len(self._suspect))

    def flush(self) -> list[Piece]:
        """The text has ended, so whatever was held was a near miss."""
        pieces = list(self._held)
        self._held.clear()
        return pieces

    def _longest_beginning(self, window: str) -> str:
        for start in range(len(window) if self._stops else 0):
            tail = window[start:]
            nearest = bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                return tail
        return ""

    def _release(self, chars: int) -> list[Piece]:
        """The whole pieces within `chars`. One without text goes with the text that follows it."""
        count = released_chars = seen_chars = 0
        for position, piece in enumerate(self._held, start=1):
            seen_chars += len(piece.text)
            if seen_chars > chars:
                break
            if piece.text:
                count, released_chars = position, seen_chars
        self._held_chars -= released_chars
        return [self._held.popleft() for _ in range(count)]

    def _release_cut(self, chars: int) -> list[Piece]:
        """Exactly `chars` characters, even if the stop string starts inside a piece."""
        pieces = []
        while chars > 0:
            piece = self._held.popleft()
            pieces.append(replace(piece, text=piece.text[:chars]))
            chars -= len(piece.text)
        self._held.clear()
        return pieces
