"""Encode the images that running sequences are about to read, a little between each two steps."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import mlx.core as mx

from pagefit.config.options import EngineOptions
from pagefit.core.activity import doing
from pagefit.core.executor import StepRunner
from pagefit.core.images import InputImage, Rows
from pagefit.core.target import Gpu, Target
from pagefit.device.pacing import Pacer, evaluate_now
from pagefit.engine.loop import describe_fault
from pagefit.layers.decoder import Geometry
from pagefit.memory.capacity import Capacity, lone_tokens, step_tokens
from pagefit.memory.drafter import Sized
from pagefit.memory.images import ImageRoom, image_stretches
from pagefit.models.vision.files import Vision
from pagefit.models.vision.tower import Tower
from pagefit.scheduler.scheduler import Scheduler
from pagefit.scheduler.sequence import Sequence
from pagefit.worker.image_inputs import both_ways_bytes, step_bytes
from pagefit.worker.runner import Runner

_TURN_S = 0.05  # the encoder stops at the first block's end after this long, and a step runs
_KEPT_IMAGES = 4  # the rows of so many of the largest images are kept, or of more small ones

_Work = Iterator[mx.array | None]
"""Yields each weight and each block's output, and None while it waits for the pixels."""

log = logging.getLogger(__name__)


def image_room(
    vision: Vision | None, model: Sized, for_text: tuple[Capacity, ...], options: EngineOptions
) -> ImageRoom:
    """Size the encoder, and divide the budget for it. `for_text` are the usual stretches."""
    if not (vision and options.max_image_tokens):
        return ImageRoom()
    estimator, target = model.estimator, model.estimator.target
    tokens = max(lone_tokens(estimator, options), for_text[0].long_chunk_tokens)
    has_grid = vision.encoder.has_3d_positions
    most = most_image_tokens(estimator.geometry, target.gpu, options)
    largest = vision.encoder.largest(most)[0]
    size = vision.weights_bytes(target) + vision.scratch_bytes(most, target)
    size += _KEPT_IMAGES * vision.rows_bytes(largest)
    size += step_bytes(estimator.geometry, tokens, target.itemsize, has_grid=has_grid)
    size += both_ways_bytes(estimator.geometry, largest)
    if estimator.geometry.images_see_both_ways:
        options = replace(options, least_chunk_tokens=largest)
    return ImageRoom(size, image_stretches(for_text, model, options, size))


def most_image_tokens(geometry: Geometry, gpu: Gpu | None, options: EngineOptions) -> int:
    """The limit for one image. One whose tokens see one another must also fit in a step."""
    most = options.max_image_tokens
    return min(most, step_tokens(gpu, options)) if geometry.images_see_both_ways else most


class ImageTier:
    """The encoder, and the rows of the latest images. The loop polls it as it does a cache tier.

    An image whose pages the prefix cache has is never decoded or encoded.
    """

    pinned_bytes = 0

    def __init__(
        self,
        vision: Vision,
        scheduler: Scheduler,
        runner: Runner,
        target: Target,
        options: EngineOptions,
        keep_alive: Callable[[], None],
    ) -> None:
        """`keep_alive` tells other ranks, which wait meanwhile, that this one is still there."""
        self._vision, self._scheduler, self._runner = vision, scheduler, runner
        self._target, self._keep_alive = target, keep_alive
        most = most_image_tokens(runner.model.geometry, target.gpu, options)
        self._most_kept_bytes = _KEPT_IMAGES * vision.rows_bytes(vision.encoder.largest(most)[0])
        self._ahead_bytes = vision.ahead_bytes(most, target)
        self._queue: list[bytes] = []  # images to encode, in the order in which they were reached
        self._rows: OrderedDict[bytes, Rows] = OrderedDict()  # least recently used first
        self._tower: Tower | None = None
        self._job: tuple[bytes, _Work] | None = None  # an image's digest, and its work
        self._decoder = ThreadPoolExecutor(1, "image")
        self.encoded_images = 0

    @property
    def busy(self) -> bool:
        return self._job is not None

    def poll(self, loop: StepRunner) -> None:
        if not self._scheduler.capacity.encoder_bytes:
            return
        wanted = self._wanted()
        if self._job and self._job[0] not in wanted:
            self._counted(self._drop_job, loop)
        # So a request with many images takes turns with the others.
        queue = dict.fromkeys([*self._queue, *wanted])
        self._queue = [digest for digest in queue if digest in wanted and digest not in self._rows]
        if self._queue and not self._job:
            image = wanted[self._queue[0]][0].next_image
            assert image
            if (stale := self._rows_to_drop(image, wanted)) is not None:
                self._job = image.digest, self._encode(image, stale)
        if self._job:
            self._counted(lambda: self._work(wanted), loop)
            self._keep_alive()

    def release(self) -> None:
        """Free everything, since the pools are about to get the encoder's room back."""
        before = mx.get_active_memory()
        self._tower = self._job = None
        self._rows.clear()
        self._runner.shift_baseline(mx.get_active_memory() - before)
        self._runner.arena.lease("encoder", 0)

    def save(self) -> Iterator[None]:
        return iter(())

    def stats(self) -> dict[str, int]:
        return {}

    def close(self, loop: StepRunner) -> None:
        self._tower = self._job = None
        self._decoder.shutdown(wait=False, cancel_futures=True)

    def _wanted(self) -> dict[bytes, list[Sequence]]:
        """The image that each sequence reads next, oldest first, once its cache hit is known."""
        scheduler = self._scheduler
        wanted: dict[bytes, list[Sequence]] = {}
        for sequence in (*scheduler.running, *islice(scheduler.offloaded, 1)):
            if sequence.images and not (sequence.awaited or sequence.loading or sequence.ended):
                sequence.image_rows = self._rows
                if image := sequence.next_image:
                    wanted.setdefault(image.digest, []).append(sequence)
                    if image.digest in self._rows:
                        self._rows.move_to_end(image.digest)
        return wanted

    def _rows_to_drop(self, image: InputImage, wanted: Container[bytes]) -> list[bytes] | None:
        """The oldest images that make room for this one. None if others must be read first."""
        kept_bytes = sum(rows.nbytes for rows in self._rows.values())
        excess_bytes = kept_bytes + self._vision.rows_bytes(image.tokens) - self._most_kept_bytes
        stale = []
        for digest, rows in self._rows.items():
            if excess_bytes > 0 and digest not in wanted:
                stale.append(digest)
                excess_bytes -= rows.nbytes
        return stale if excess_bytes <= 0 or len(stale) == len(self._rows) else None

    def _counted(self, work: Callable[[], None], loop: StepRunner) -> None:
        """Do `work` while no step runs. What it leaves allocated is none of a step's workspace."""
        loop.finish_step()
        mx.synchronize()
        before = mx.get_active_memory()
        work()
        mx.synchronize()
        self._runner.shift_baseline(mx.get_active_memory() - before)

    def _drop_job(self) -> None:
        self._job = None

    def _work(self, wanted: dict[bytes, list[Sequence]]) -> None:
        assert self._job
        (digest, job), until_s = self._job, time.monotonic() + _TURN_S
        ahead_bytes = self._ahead_bytes
        pacer = Pacer(mx.get_active_memory() + ahead_bytes, runs_ahead=bool(ahead_bytes))
        try:
            for output in job:
                if output is not None:
                    pacer.launch(output)
                    pacer.make_room(0)
                if output is None or time.monotonic() > until_s:
                    mx.synchronize()  # a fault on the device must end only this image's requests
                    return
        except Exception as error:
            log.exception("An image could not be encoded")
            self._scheduler.fail(wanted[digest], describe_fault(error))
        self._job = None

    def _encode(self, image: InputImage, stale: list[bytes]) -> _Work:
        for digest in stale:
            del self._rows[digest]
        pixels = self._decoder.submit(image.pixels)
        try:
            if not self._tower:
                self._runner.arena.lease("encoder", self._scheduler.capacity.encoder_bytes)
                reading = self._vision.read(self._runner.model.dtype, self._target)
                with doing("Loading the image encoder"):
                    self._tower = yield from reading
            while not pixels.done():
                yield None
        finally:
            pixels.cancel()
        began_s, work = time.monotonic(), self._vision.encoder.encode(self._tower, pixels.result())
        with doing(f"Encoding an image of {image.tokens:,} tokens"):
            rows = yield from work
        self._rows[image.digest] = evaluate_now(rows.astype(mx.float32))
        self.encoded_images += 1
        log.debug("Encoded %d image tokens in %.3f s.", image.tokens, time.monotonic() - began_s)
