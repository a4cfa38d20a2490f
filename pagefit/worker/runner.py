"""The model runner: the executor that runs batches on this process's device.

Only the engine's thread calls it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np

from pagefit.core.batch import Batch, PromptRows
from pagefit.core.executor import Drawing, OffloadedKV
from pagefit.core.request import TokenLogprobs
from pagefit.core.span import Indices
from pagefit.device.cuda_graph import wait_for_replays
from pagefit.device.memory import close_gaps, give_back, wire_what_is_held
from pagefit.device.pacing import Pacer
from pagefit.kernels.upload import upload
from pagefit.layers.block import Work
from pagefit.memory.arena import Arena, Growth
from pagefit.memory.capacity import Capacity
from pagefit.memory.estimator import Estimator, Scratch
from pagefit.models.generic.model import GenericModel
from pagefit.models.loading.model import Model
from pagefit.sampling.logprobs import DeviceLogprobs
from pagefit.sampling.sampler import MOST_ARRAYS
from pagefit.worker.context import Resident, Step, cache_uses, logit_rows
from pagefit.worker.generic_step import generic_step
from pagefit.worker.hidden_states import gather, with_states
from pagefit.worker.launched import Launched
from pagefit.worker.leased_pools import LeasedPools
from pagefit.worker.native_step import NativeSteps
from pagefit.worker.padded import MOST_PADDING, CompiledLayers, PaddedStep, bucket, can_pad
from pagefit.worker.replay import Replayed, Replayer

_LOGPROB_ARRAYS = 10  # as long as the vocabulary, for each row of prompt logprobs

InFlight = Launched | Replayed


class Runner:
    """Owns the pools. With several ranks each has one, and all are given the same batches."""

    longest_idle_s = None

    def __init__(
        self, model: Model, capacity: Capacity, estimator: Estimator, *, wires: bool = False
    ) -> None:
        """With `wires`, the weights and the pools are kept from being paged out."""
        geometry, target = model.geometry, estimator.target
        self.model, self._wires = model, wires
        self.arena, self.growth = Arena.at_start(capacity), Growth.of(capacity, geometry.groups)
        self._leased = LeasedPools(geometry, self.arena, self.growth, model.dtype, target.kv_bits)
        self.pools = self._leased.by_layer
        # Warm-up sets one of these three, if it proves sound.
        self.replayer: Replayer | None = None
        self.compiled: CompiledLayers | None = None
        self.native: NativeSteps | None = None
        self._estimator = estimator
        self._neighbours: WeakSet[Runner] = WeakSet()
        self._piece_tokens = capacity.piece_tokens
        # Ranks wait for each collective, so their steps can neither overlap nor be compiled.
        self._is_alone = model.link.size == 1
        self.resident = Resident(
            geometry, self.pools, target.kernels, model.link, cache_uses(geometry)
        )
        self.record_memory_baseline()

    def record_memory_baseline(self) -> None:
        """Count all that is allocated now as permanent. The workspace comes on top of it."""
        give_back()
        if self._wires:
            wire_what_is_held()
        self.baseline_bytes = mx.get_active_memory() - self._replay_bytes
        self._pacer = Pacer(self.baseline_bytes, runs_ahead=self.overlaps)

    def share_device_with(self, other: "Runner") -> None:
        """Let each of two idle runners count the other's weights and pools as permanent."""
        for one, another in ((self, other), (other, self)):
            one._neighbours.add(another)
            one.record_memory_baseline()

    def shift_baseline(self, more_bytes: int) -> None:
        """Count a change in what other models hold, here and in any draft model's runner."""
        for runner in (self, *self._neighbours):
            runner.baseline_bytes += more_bytes

    @property
    def overlaps(self) -> bool:
        """It takes a write kernel: MLX's scatter would copy a pool that a step is still reading."""
        return self._is_alone and self.resident.kernels.write is not None

    def launch(
        self,
        batch: Batch,
        previous: Drawing | None,
        offloaded: OffloadedKV | None = None,
    ) -> InFlight:
        self._pacer.ceiling_bytes = self.baseline_bytes + batch.workspace_bytes
        if self.replayer and not offloaded and (step := self._replay(batch, previous)):
            return step
        in_mlx = previous if isinstance(previous, Launched) else None
        if previous and not in_mlx:  # MLX can wait only for its own work
            batch = batch.with_drawn(previous.wait_for_tokens())
        hidden, wanted_rows, spare_bytes = self._hidden(batch, in_mlx, offloaded)
        logprobs = [self._prompt_logprobs(r, hidden, spare_bytes) for r in batch.prompt_logprobs]
        logits_bytes = self._estimator.logits_bytes(sum(batch.logit_counts))
        self._pacer.make_room(logits_bytes, hidden)
        logits = self.model.logits(wanted_rows(hidden))
        self._pacer.launch(logits, ends_step=True)
        spare_bytes, kept = spare_bytes - logits_bytes, hidden if batch.keeps_hidden else None
        return Launched(logits, logprobs, spare_bytes, self._estimator, self._pacer, kept)

    def follow(self, batch: Batch) -> None:
        """Do another rank's part of rank 0's `launch`: update the caches and join collectives."""
        self._pacer.ceiling_bytes = self.baseline_bytes + batch.workspace_bytes
        hidden, wanted_rows, spare_bytes = self._hidden(batch, None, None)
        self._pacer.launch(hidden)
        if not self.model.geometry.place.divides_weights:  # rank 0 has the whole head
            return
        # The head ends in a collective, which evaluates it. Only rank 0 uses the result.
        for wanted in batch.prompt_logprobs:
            for rows, _ in self._prompt_pieces(wanted, hidden, spare_bytes):
                self.model.logits(rows)
        self._pacer.make_room(self._estimator.logits_bytes(sum(batch.logit_counts)))
        self.model.logits(wanted_rows(hidden))

    def resize(self, pages: Sequence[int], workspace_bytes: int) -> None:
        """Recorded and compiled steps hold the old arrays, so they are dropped first."""
        self.recover()
        if self.replayer:
            self.replayer.release()
        if list(pages) != self._leased.pages:
            if self.replayer:
                self.replayer.forget()
            self.compiled = self.compiled and CompiledLayers()
        before = self.growth.bytes(self._leased.pages)
        try:
            self._leased.resize(pages, workspace_bytes)
        finally:
            self.record_memory_baseline()
            for other in self._neighbours:
                other.baseline_bytes += self.growth.bytes(self._leased.pages) - before

    def recover(self) -> None:
        """Finish the writes of a step that broke off. Raises if the pools are beyond use."""
        wait_for_replays()
        self._pacer.forget_launches()
        mx.eval([(pool.arrays, pool.receipt) for pool in self.pools.values()])
        mx.synchronize()

    def idle(self) -> None:
        pass

    def on_stall(self, abandon: Callable[[str], None]) -> None:
        """Does nothing: a step of one process waits for nobody."""

    def close(self) -> None:
        wait_for_replays()
        mx.synchronize()

    @property
    def _replay_bytes(self) -> int:
        return self.replayer.held_bytes if self.replayer else 0

    def _replay(self, batch: Batch, previous: Drawing | None) -> Replayed | None:
        """Replay the step, if its buffers leave room to sample a row in any way that is asked."""
        assert self.replayer
        sampling_bytes = self._estimator.sampling_bytes(MOST_ARRAYS)
        through_mlx = partial(
            Launched, prompt_logprobs=[], estimator=self._estimator, pacer=self._pacer
        )
        return self.replayer.launch(batch, previous, sampling_bytes, through_mlx)

    def _beside_replays(self, batch: Batch, scratch: Scratch) -> Batch:
        """The batch with what the replayed steps' buffers leave of its workspace.

        If that is too little, they are freed, to be allocated again by the next replay.
        """
        if not (self.replayer and self._replay_bytes):
            return batch
        estimator, left_bytes = self._estimator, batch.workspace_bytes - self._replay_bytes
        head_bytes = estimator.logits_bytes(sum(batch.logit_counts))
        head_bytes += estimator.sampling_bytes(MOST_ARRAYS)
        if max(scratch.peak, scratch.carried + head_bytes) <= left_bytes:
            return replace(batch, workspace_bytes=left_bytes)
        self.replayer.release()
        return batch

    def _hidden(
        self, batch: Batch, previous: Launched | None, offloaded: OffloadedKV | None
    ) -> tuple[mx.array, Callable[[mx.array], mx.array], int]:
        """Run the layers.

        Returns their output, what picks its rows that get logits, and the workspace that is left.
        """
        is_usual = not (offloaded or batch.hidden)
        if self.native and is_usual and (whole := self.native.hidden(batch)) is not None:
            return whole, partial(logit_rows, batch), batch.workspace_bytes - whole.nbytes
        piece = self._piece_tokens if offloaded else 0
        sequences = zip(batch.routes, batch.spans[0], batch.logit_counts, strict=True)
        works = [Work(route, s.query_count, s.query_end, piece, n) for route, s, n in sequences]
        scratch = self._estimator.scratch(works)
        batch = self._beside_replays(batch, scratch)
        if self._estimator.target.gpu == "cuda":
            close_gaps(self.arena.budget_bytes - self.arena.leases["driver"])
        self._pacer.is_decode = all(route == "decode" for route in batch.routes)
        self._pacer.make_room(scratch.carried + min(scratch.parts))
        context = self._context(batch, works, scratch, offloaded)
        tokens = _input_tokens(batch, previous, context.rows)
        states = gather(batch.hidden, self.model.dtype) if batch.hidden else None
        hidden = self.model.hidden(tokens, with_states(context, states))
        return hidden, context.logit_rows, batch.workspace_bytes - scratch.carried

    def _context(
        self, batch: Batch, works: list[Work], scratch: Scratch, offloaded: OffloadedKV | None
    ) -> Any:
        """The fastest kind of step that has room.

        Ranks differ in their sizes and must not differ in their steps, so they take plain ones.
        """
        resident, room_bytes = self.resident, batch.workspace_bytes
        is_usual = self._is_alone and not (offloaded or batch.hidden)
        if isinstance(self.model, GenericModel):
            compiled = self.compiled if is_usual and self.model.can_compile else None
            return generic_step(batch, resident, self._pacer, scratch, offloaded, compiled)
        if self.compiled and is_usual and can_pad(batch, resident):
            padded = self._padded_scratch(works, scratch)
            layers = set(resident.geometry.part_indices)
            largest_layer = max(sum(padded.parts[part] for part in parts) for parts in layers)
            if padded.carried + largest_layer <= room_bytes:
                return PaddedStep(batch, resident, self._pacer, padded, self.compiled)
        step = Step(batch, resident, self._pacer, scratch, offloaded)
        has_unused_rows = step.rows > sum(batch.logit_counts) and not batch.needs_every_row
        if self._is_alone and has_unused_rows:
            geometry, layer = resident.geometry, max(resident.geometry.cached_blocks)
            part = geometry.part_indices[layer][geometry.cached_part_index(layer)]
            last_rows = [work._replace(route="decode", queries=work.logit_rows) for work in works]
            more_bytes = self._estimator.scratch(last_rows).parts[part]
            if scratch.carried + scratch.parts[part] + more_bytes <= room_bytes:
                step.narrow(more_bytes)
        return step

    def _padded_scratch(self, works: list[Work], scratch: Scratch) -> Scratch:
        """Rows of padding count like any others, since they can change how keys are split."""
        if missing := bucket(len(works)) - len(works):
            scratch = self._estimator.scratch([*works, *[Work("decode", 1, 0)] * missing])
        return scratch.times(MOST_PADDING)

    def _prompt_logprobs(
        self, wanted: PromptRows, hidden: mx.array, spare_bytes: int
    ) -> list[TokenLogprobs]:
        """Compute a prompt's logprobs, and read them now."""
        logprobs = []
        for rows, targets in self._prompt_pieces(wanted, hidden, spare_bytes):
            logits = self.model.logits(rows).astype(mx.float32)
            arrays = DeviceLogprobs(logits, mx.array(targets), wanted.top)
            del logits  # or it would outlive the next wait for room
            logprobs += arrays.read([wanted.top] * len(targets))
        return logprobs

    def _prompt_pieces(
        self, wanted: PromptRows, hidden: mx.array, spare_bytes: int
    ) -> Iterator[tuple[mx.array, Indices]]:
        """Yield rows of `hidden` and their targets, as many at a time as there is room for."""
        estimator = self._estimator
        row_bytes = estimator.logits_bytes(1) + estimator.sampling_bytes(_LOGPROB_ARRAYS)
        # Each piece is a collective if ranks divide the head, so `at_once` must be equal on all
        # ranks. It may depend on the batch and the whole model, but never on a shard's sizes.
        at_once = max(spare_bytes // row_bytes, 1)
        for start in range(0, len(wanted.targets), at_once):
            targets, row = wanted.targets[start : start + at_once], wanted.first_row + start
            self._pacer.make_room(len(targets) * row_bytes, hidden)
            yield hidden[row : row + len(targets)], targets


def _input_tokens(batch: Batch, previous: Launched | None, rows: int) -> mx.array:
    """The batch's tokens, padded to `rows`. Those still being drawn are filled in on the device.

    They depend on the previous step even if it draws none of them. That keeps the two steps in
    order, since MLX cannot see that one reads pages that the other writes.
    """
    packed = upload(np.concatenate([batch.tokens, np.zeros(rows - len(batch.tokens), np.int32)]))
    if previous is None:
        return packed
    # A failed draw is negative, and must not reach the embedding.
    drawn = mx.maximum(previous.tokens[mx.maximum(-1 - packed, 0)], 0)
    return mx.where(packed < 0, drawn, packed)
