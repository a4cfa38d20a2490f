"""Step after step: schedule, run, and turn what was drawn into events."""

import logging
from collections.abc import Callable, Iterable

from pagefit.engine.request import Event, Failed, Finished, PromptScored
from pagefit.engine.runner import Draw, Runner
from pagefit.engine.sampler import NO_TOKEN
from pagefit.engine.scheduler import Scheduler
from pagefit.engine.sequence import Chunk, Sequence

log = logging.getLogger(__name__)

Report = Callable[[list[tuple[Sequence, Event]]], None]


class Loop:
    def __init__(self, scheduler: Scheduler, runner: Runner, report: Report) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._runner = runner
        self._report = report
        self._in_flight: tuple[list[Chunk], Draw] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def step(self) -> None:
        """On a GPU the model pass is launched before the last step's tokens are read, and
        sampling after, when penalties can count those tokens. A fault fails the step's requests."""
        chunks = self.scheduler.schedule()
        try:
            previous = self._in_flight[1] if self._in_flight else None
            forward = self._runner.forward(chunks, previous) if chunks else None
            self._collect()
            if forward is not None:
                self._in_flight = chunks, self._runner.draw(forward)
                self.steps += 1
            if not self._runner.overlaps:
                self._collect()
        except Exception as error:
            log.exception("A step failed")
            try:
                self._collect()
            except Exception:
                log.exception("So did the step before it")
            self._fail_step(chunks, error)
            self._runner.settle()

    def fail(self, sequences: Iterable[Sequence], message: str) -> None:
        self._emit([(sequence, Failed(message)) for sequence in sequences if not sequence.ended])

    def _fail_step(self, chunks: list[Chunk], error: Exception) -> None:
        for chunk in chunks:
            self.scheduler.confirm(chunk, sound=False)
        self.fail((chunk.sequence for chunk in chunks), _describe(error))

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (chunks, draw), self._in_flight = self._in_flight, None
        try:
            drawn = draw.read()
        except Exception as error:
            self._fail_step(chunks, error)
            raise
        events: list[tuple[Sequence, Event]] = []
        chunk_of = {chunk.sequence: chunk for chunk in chunks}
        for sequence, token, score in drawn:
            self.scheduler.confirm(chunk_of[sequence], sound=token != NO_TOKEN)
            if sequence.ended or not chunk_of[sequence].draws:
                continue
            if token == NO_TOKEN:
                events.append((sequence, Failed(_NOT_FINITE)))
                continue
            if sequence.request.score_prompt and not sequence.generated:
                events.append((sequence, PromptScored(tuple(sequence.prompt_scores))))
            events += [(sequence, event) for event in sequence.accept(token, score)]
        self._emit(events)

    def _emit(self, events: list[tuple[Sequence, Event]]) -> None:
        for sequence, event in events:
            if isinstance(event, Finished | Failed):
                self.scheduler.remove(sequence)
        self._report(events)


_NOT_FINITE = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."


def _describe(error: Exception) -> str:
    return f"The model failed during this request: {type(error).__name__}: {error}"
