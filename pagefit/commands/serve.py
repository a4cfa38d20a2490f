"""`pagefit serve`."""

from pagefit.config import Settings
from pagefit.server.run import serve


def run(settings: Settings) -> int:
    return serve(settings)
