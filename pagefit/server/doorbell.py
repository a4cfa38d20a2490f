"""Wake many streams from the engine's thread, at the price of one."""

import asyncio
import contextlib
import threading

_PAUSE_PER_STREAM_S = 0.0005
_LONGEST_PAUSE_S = 0.02


class Doorbell:
    """Sets asyncio events from any thread, in rounds.

    The event loop and the engine share the interpreter's lock, so each wake-up and each write
    to a socket is taken from decoding. A round waits a little longer for every stream that the
    last one woke: a lone stream gets each token at once, and a crowd gets several per write.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._due: set[asyncio.Event] = set()
        self._pause_s = 0.0

    def ring(self, event: asyncio.Event) -> None:
        with self._lock:
            opens_round = not self._due
            self._due.add(event)
        if opens_round:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                self._loop.call_soon_threadsafe(self._loop.call_later, self._pause_s, self._wake)

    def _wake(self) -> None:
        with self._lock:
            due, self._due = self._due, set()
        self._pause_s = min(len(due) * _PAUSE_PER_STREAM_S, _LONGEST_PAUSE_S)
        for event in due:
            event.set()
