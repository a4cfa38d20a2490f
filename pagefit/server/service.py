"""The engine and its model, as the event loop uses them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pagefit.engine.engine import Engine
from pagefit.engine.request import ContextTooLong, Refused
from pagefit.server.doorbell import Doorbell
from pagefit.server.errors import ApiError, ContextExceeded, from_refusal
from pagefit.server.generation import Generation
from pagefit.server.job import Job
from pagefit.server.metrics import Metrics
from pagefit.server.pace import Pace
from pagefit.server.served_model import ServedModel


class Service:
    def __init__(self, engine: Engine, model: ServedModel) -> None:
        self.engine = engine
        self.model = model
        self.metrics = Metrics(engine.stats)
        self._doorbell = Doorbell(asyncio.get_running_loop())
        self._open: set[Generation] = set()

    @asynccontextmanager
    async def generate(self, job: Job, arrived_at: float) -> AsyncIterator[Generation]:
        """Run a job. However the block is left, the engine stops working on it."""
        pace = Pace(arrived_at)
        try:
            generation = await asyncio.to_thread(
                Generation, job, self.model, self.engine, self._doorbell, pace
            )
        except ContextTooLong as refusal:
            counts = max(map(len, job.prompts)), self.model.max_context
            raise ContextExceeded(str(refusal), job.prompt_param, *counts) from None
        except Refused as refusal:
            raise from_refusal(refusal, job.prompt_param) from None
        self._open.add(generation)
        self.metrics.count_admitted(generation.routes)
        try:
            yield generation
        finally:
            self._open.remove(generation)
            generation.close()
            self.metrics.count_ended(generation.usage, pace)

    def abort_all(self, error: ApiError) -> None:
        for generation in self._open:
            generation.abort(error)
