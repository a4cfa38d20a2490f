"""How a step's token budget is divided among sequences, and how their chunks become a batch."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pagefit.core.batch import Batch, EmbeddedRows, HiddenRows, PromptRows
from pagefit.core.images import rope_positions
from pagefit.core.span import Indices, chunk_route
from pagefit.layers.block import Work
from pagefit.memory.capacity import Capacity
from pagefit.memory.policy import Policy
from pagefit.scheduler.prefix_cache import NoCache
from pagefit.scheduler.sequence import Chunk, Sequence

# On a GPU, a step of fewer tokens takes about as long as one of so many.
_LEAST_TOKENS_BEFORE_IMAGE = 256

Shares = Mapping[Sequence, int]
"""How many tokens each sequence computes in a step."""

Fits = Callable[[Shares], bool]
"""Whether a step with these shares stays inside the workspace.

It is asked only about steps with several prompt chunks or with guesses. The workspace is sized so
that one prompt chunk always fits, together with a token for each decoding sequence.
"""


def _is_just_before_image(sequence: Sequence) -> bool:
    """Whether its next image is being encoded, and the text before that is not worth a step."""
    if not (image := sequence.next_image) or image.digest in sequence.image_rows:
        return False
    return image.position - sequence.computed < _LEAST_TOKENS_BEFORE_IMAGE


def fits_workspace(policy: Policy, capacity: Capacity, shares: Shares) -> bool:
    """The `Fits` of a model. A request's own allowance binds the steps that it has to itself."""
    first, *others = shares
    piece = capacity.piece_tokens if first.is_offloaded else 0
    works = [
        Work(chunk_route(n, s.plan.route), n, s.computed + n, piece, 1 + max(n - s.uncomputed, 0))
        for s, n in shares.items()
    ]
    is_bound = not others and first.request.workspace_bytes is not None
    room_bytes = first.plan.workspace_bytes if is_bound else capacity.workspace_bytes
    return policy.fits(works, room_bytes)


class Divider:
    """Divides each step's tokens between decoding sequences and prompts (chunked prefill)."""

    def __init__(self, step_tokens: int, fits: Fits, cache: NoCache) -> None:
        self._step_tokens = step_tokens
        self._fits = fits
        self._cache = cache
        self._oldest_leads = False

    def divide_with_images(self, wanted: Shares) -> Shares:
        """`divide`, but no chunk enters an image that has no rows, or splits one that is whole."""
        if len(wanted) == 1 and _is_just_before_image(*wanted):  # others might need its prefix
            return {}
        wanted = {sequence: sequence.readable(count) for sequence, count in wanted.items()}
        for sequence, count in wanted.items():
            if count and sequence.whole_tokens:  # it may need all of a step, so it gets its own
                return {sequence: sequence.unsplit(min(count, self._step_tokens))}
        shares = {s: s.unsplit(count) for s, count in self.divide(wanted).items()}
        return {sequence: count for sequence, count in shares.items() if count}

    def divide(self, wanted: Shares) -> Shares:
        """`wanted` has the most that each sequence can take, in order of arrival."""
        prompts = [sequence for sequence, count in wanted.items() if count > 1]
        shares = self._among(prompts, wanted)
        served = [sequence for sequence in prompts if sequence in shares]
        if len(served) < 2 or self._fits(shares):
            return shares
        # The oldest and the shortest lead in turn, so that neither can shut the other out.
        self._oldest_leads = not self._oldest_leads
        oldest = served[0] if self._oldest_leads else None
        served.sort(key=lambda s: (s is not oldest, self._cache.tokens_to_go(s)))
        for count in (len(served) // 2, len(served) // 4):
            if count > 1 and self._fits(shares := self._among(served[:count], wanted)):
                return shares
        return self._among(served[:1], wanted)

    def _among(self, prompts: list[Sequence], wanted: Shares) -> Shares:
        """Give each decoding sequence its token, and share the rest among `prompts`.

        The shortest go first, so that a long prompt holds nobody up. Half is kept for the first
        in the list, so that short prompts cannot starve it.
        """
        shares = {sequence: 1 for sequence, count in wanted.items() if count == 1}
        # A sequence that is alone holds nobody up, so it may take more than a usual step.
        is_alone = sum(bool(count or s.drawing) for s, count in wanted.items()) == 1
        left = (sum(wanted.values()) if is_alone else self._step_tokens) - len(shares)
        turns = [(first, (left + 1) // 2) for first in prompts[:1]]
        turns += [(s, left) for s in sorted(prompts, key=self._cache.tokens_to_go)]
        for sequence, most in turns:
            left += shares.get(sequence, 0)
            shares[sequence] = self._cache.shorten(sequence, min(wanted[sequence], most, left))
            left -= shares[sequence]
        return {sequence: count for sequence, count in shares.items() if count}


def pack(chunks: list[Chunk], workspace_bytes: int) -> tuple[Batch, list[Sequence]]:
    """Pack chunks into a batch. Also returns whose each of the batch's `prompt_logprobs` is."""
    tokens: list[int] = []
    positions: list[int] = []
    logit_counts: list[int] = []
    embeddings: list[EmbeddedRows] = []
    hidden: list[HiddenRows] = []
    prompt_rows: dict[Sequence, PromptRows] = {}
    grids: dict[int, Indices] = {}  # by first row
    draws = 0
    for chunk in chunks:
        sequence, first_row = chunk.sequence, len(tokens)
        tokens += sequence.input_tokens(chunk.position, chunk.end)
        hidden += sequence.input_hidden(chunk.position, chunk.end)
        tokens += chunk.guesses
        if len(tokens) < first_row + chunk.count:  # the step before is still drawing the last
            tokens.append(-1 - sequence.draw_index)
        if sequence.images:
            own, grids[first_row] = rope_positions(sequence.images, chunk.position, chunk.end)
            positions += own.tolist()
        else:
            positions += range(chunk.position, chunk.end)
        logit_counts.append(len(chunk.sample_rows))
        sequence.draw_index, draws = draws, draws + logit_counts[-1]
        if sequence.request.embeddings or sequence.images:
            embeddings += _embedded_rows(chunk, first_row)
        if sequence.request.prompt_logprobs and (rows := _claim_prompt_rows(chunk, first_row)):
            prompt_rows[sequence] = rows
    # A request's own allowance binds only the steps that it has to itself.
    if len(chunks) == 1 and chunks[0].sequence.request.workspace_bytes is not None:
        workspace_bytes = chunks[0].sequence.plan.workspace_bytes
    batch = Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        routes=tuple(chunk.route for chunk in chunks),
        spans=tuple(zip(*(chunk.spans for chunk in chunks), strict=True)),
        logit_counts=tuple(logit_counts),
        workspace_bytes=workspace_bytes,
        prompt_logprobs=tuple(prompt_rows.values()),
        embeddings=tuple(embeddings),
        grid=_joined(grids, len(tokens)) if embeddings else None,
        hidden=tuple(hidden),
    )
    return batch, list(prompt_rows)


def _embedded_rows(chunk: Chunk, first_row: int) -> Iterator[EmbeddedRows]:
    for given in chunk.sequence.request.embeddings:
        start, end = max(given.position, chunk.position), min(given.end, chunk.end)
        if start < end:
            rows = given.rows[start - given.position : end - given.position]
            yield EmbeddedRows(first_row + start - chunk.position, rows)
    for image in chunk.sequence.images:
        if image.position < chunk.end and chunk.position < image.end:
            encoded = chunk.sequence.image_rows[image.digest]
            for start, rows in image.rows_between(encoded, chunk.position, chunk.end):
                yield EmbeddedRows(first_row + start - chunk.position, rows)


def _joined(grids: Mapping[int, Indices], rows: int) -> Indices | None:
    """`Batch.grid`, from those of the chunks that have any."""
    whole = np.zeros((rows, 2), np.int32)
    for first_row, own in grids.items():
        whole[first_row : first_row + len(own)] = own
    return whole if whole.any() else None


def _claim_prompt_rows(chunk: Chunk, first_row: int) -> PromptRows | None:
    """The chunk's rows whose logprobs no earlier step has computed, which now count as done."""
    sequence = chunk.sequence
    start, end = sequence.logprobs_scheduled, min(chunk.end, sequence.prompt_tokens - 1)
    if start >= end:
        return None
    sequence.logprobs_scheduled = end
    targets = np.array(sequence.tokens[start + 1 : end + 1], np.int32)
    top = sequence.request.top_logprobs or 0
    return PromptRows(first_row + start - chunk.position, targets, top)
