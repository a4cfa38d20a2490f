"""A request's progress. There are no phases, only tokens known and tokens computed."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from operator import eq

from pagefit.core.batch import Drawn, HiddenRows, SampleRow, Transcript
from pagefit.core.images import InputImage, Rows
from pagefit.core.request import (
    Event,
    Failed,
    Finished,
    Generated,
    Guessed,
    PackedLogprobs,
    PromptLogprobs,
    Request,
)
from pagefit.core.span import Route, Span, chunk_route
from pagefit.memory.policy import Plan
from pagefit.scheduler.pages import PageTable


class Sequence(Transcript):
    """One request as the scheduler tracks it."""

    def __init__(
        self,
        request: Request,
        max_context: int,
        plan: Plan | None = None,
        long_plan: Plan | None = None,
        planners: Mapping[int, Callable[[int], Plan]] | None = None,
    ) -> None:
        """`long_plan` replaces `plan` if the sequence outgrows the pools.

        `planners` give the plan for reading so many tokens, in each stretch that the sequence can
        run in. Without them, `plan` serves for any length.
        """
        super().__init__(request)
        self.plan = plan or Plan()
        self.long_plan = long_plan or self.plan
        self.planners = planners or {}
        self._planned_for = min(self.planners, default=0), self.prompt_tokens
        room = max_context - self.prompt_tokens
        wanted = room if request.max_tokens is None else min(request.max_tokens, room)
        # Even a request for no tokens draws one, unreported, so that every sequence ends alike.
        self.final_length = self.prompt_tokens + max(wanted, 1)
        self.arrival = 0  # its number in the order in which sequences reach the scheduler
        self.computed = 0  # tokens whose keys are in pages, or will be when a launched step ends
        self.drawing = 0  # tokens that a launched step draws, which the host has not seen yet
        self.draw_index = 0  # which of that step's draws is this sequence's
        # Guesses at the tokens that follow `tokens`. The next step checks as many as it has room
        # for, and keeps those that it would have drawn anyway.
        self.draft: list[int] = []
        self.is_predicted = False  # the draft is from the request's prediction
        self.guessed, self.predicted = Guessed(), Guessed()  # the second is part of the first
        self.is_offloaded = False  # it has outgrown the pools
        self.awaited = 0  # the length of a prefix that an older sequence is computing for it
        self.loading = False  # its pages are on their way from disk
        self.tainted = False  # a step has left values in its pages that nobody may reuse
        self.images = request.images  # those whose rows it reads
        self.image_rows: Mapping[bytes, Rows] = {}  # the images that are encoded now, by digest
        self.tables: list[PageTable] = []  # by cache group
        self.prompt_logprobs = PackedLogprobs()
        self.logprobs_scheduled = 0  # prompt logprobs that are in that list or in a launched step
        self.cached_tokens = 0  # how much of the prompt came from the prefix cache
        self.started = False
        self.ended = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.drawing

    @property
    def next_length(self) -> int:
        """Its length once it has drawn another token."""
        return min(self.known + 1, self.final_length)

    @property
    def uncomputed(self) -> int:
        """Tokens left to compute now. The very last is never computed: nothing attends to it."""
        return 0 if self.known == self.final_length else self.known - self.computed

    @property
    def next_image(self) -> InputImage | None:
        """The first image that it has not computed to the end."""
        return next((image for image in self.images if image.end > self.computed), None)

    def readable(self, count: int) -> int:
        """How many of its next `count` tokens come before any image that is yet to be encoded."""
        for image in self.images:
            if image.end > self.computed and image.digest not in self.image_rows:
                return min(count, max(image.position - self.computed, 0))
        return count

    @property
    def whole_tokens(self) -> int:
        """If it stands at an image that must be read whole, the tokens to that image's end."""
        image = self.next_image
        is_there = image and image.is_whole and image.position <= self.computed
        return image.end - self.computed if image and is_there else 0

    def unsplit(self, count: int) -> int:
        """Cut the next chunk from `count` tokens, if it would split an image that is whole."""
        end = self.computed + count
        split = (i for i in self.images if i.is_whole and i.position < end < i.end)
        return max(next((image.position for image in split), end) - self.computed, 0)

    @property
    def skippable(self) -> int:
        """The longest prefix that may come from a cache, which has keys but no logits."""
        if self.request.prompt_logprobs and self.logprobs_scheduled < self.prompt_tokens - 1:
            return self.logprobs_scheduled
        return self.known - 1

    @property
    def settled(self) -> int:
        """How many rows a step with guesses may keep. The last token is the one that it drew."""
        return len(self.tokens) - 1

    def input_tokens(self, start: int, end: int) -> Items[int]:
        """What the model reads at these positions, as far as that is known."""
        return self.tokens[start:end]

    def input_hidden(self, start: int, end: int) -> Items[HiddenRows]:
        """The hidden states that an MTP head reads at these positions."""
        return ()

    def advance(self, count: int) -> "Chunk":
        """Take pages for the next `count` tokens, and count them as computed.

        Any beyond `uncomputed` come from the draft.
        """
        position, draws = self.computed, count >= self.uncomputed
        guesses = tuple(self.draft[: count - self.uncomputed]) if draws else ()
        if not self.started:
            self.started, self.cached_tokens = True, position
        spans = tuple(t.advance(position, count, tentative=bool(guesses)) for t in self.tables)
        self.computed += count
        self.drawing += draws
        return Chunk(self, position, count, draws, guesses, spans)

    def sample_rows(self, guesses: tuple[int, ...]) -> list[SampleRow]:
        """What the last rows of a chunk that ends in these guesses continue."""
        return [SampleRow(self, guesses[:count]) for count in range(1 + len(guesses))]

    def accept(self, chunk: "Chunk", drawn: list[Drawn]) -> list[Event]:
        """Append a chunk's drawn tokens, and return the events for the client.

        A draw after a guess is used only if the draw before it turned out to equal that guess.
        """
        self.drawing -= 1
        self.draft = []
        events = self._append_drawn(chunk, drawn)
        if chunk.guesses:
            kept = self.tokens[chunk.end - len(chunk.guesses) :]
            own = Guessed(len(chunk.guesses), sum(map(eq, chunk.guesses, kept)))
            self.guessed += own
            self.predicted += own if self.is_predicted else Guessed()
        return events

    def _append_drawn(self, chunk: "Chunk", drawn: list[Drawn]) -> list[Event]:
        events: list[Event] = []
        for (token, logprobs, failure), guess in zip(drawn, (*chunk.guesses, None), strict=True):
            if failure:
                self.tainted = True
                return [*events, Failed(failure)]
            if self.request.prompt_logprobs and not self.generated:
                events.append(PromptLogprobs(self.prompt_logprobs))
            if self.request.max_tokens == 0:
                return [*events, Finished("length")]
            self.append(token)
            events.append(Generated(token, logprobs))
            if token in self.request.stop_tokens:
                return [*events, Finished("stop")]
            if len(self.tokens) == self.final_length:
                return [*events, Finished("length")]
            if token != guess:
                break
        return events

    def truncate(self, chunk: "Chunk") -> "Chunk":
        """Drop a chunk's rejected guesses from the tables, and return the part that is kept."""
        pairs = list(zip(self.tables, chunk.spans, strict=True))
        valid = max(self.settled, chunk.position)
        self.computed = min(table.resumable(span, valid) for table, span in pairs)
        for table, span in pairs:
            table.truncate(span, self.computed)
        return replace(chunk, count=self.computed - chunk.position, guesses=())

    def plan_again(self, stretch: int) -> None:
        """Plan to read all known tokens, as one must that was preempted or has another stretch."""
        if stretch in self.planners and self._planned_for != (stretch, self.known):
            self._planned_for = stretch, self.known
            self.plan = self.planners[stretch](self.known)

    def take_plans(self, other: "Sequence") -> None:
        """Take the plans and the length of `other`, which is the same request admitted anew."""
        self.plan, self.long_plan, self.planners = other.plan, other.long_plan, other.planners
        self._planned_for, self.final_length = other._planned_for, other.final_length

    def rewind(self) -> None:
        """Release all pages, so that the sequence must be computed again from its start."""
        for table in self.tables:
            table.clear()
        self.computed = self.awaited = 0
        self.loading = False


@dataclass(frozen=True, eq=False)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    position: int
    count: int  # guesses included
    draws: bool  # it reaches the last known token, so the step draws the next
    guesses: tuple[int, ...]  # its last tokens, which may yet be rejected
    spans: tuple[Span, ...] = field(repr=False)  # by cache group

    @property
    def end(self) -> int:
        return self.position + self.count

    @property
    def sample_rows(self) -> list[SampleRow]:
        """One for each of its last rows that get logits."""
        return self.sequence.sample_rows(self.guesses)

    @property
    def route(self) -> Route:
        return chunk_route(self.count, self.sequence.plan.route)
