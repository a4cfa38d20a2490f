"""Find a checkpoint's image encoder, size it, and read its weights when they are first needed."""

import json
import logging
import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from pagefit.core.target import Target
from pagefit.errors import StartupError
from pagefit.layers.block import FLOAT_BYTES, SMALL_ARRAYS_BYTES
from pagefit.models.loading.checkpoint import Checkpoint
from pagefit.models.loading.shards import Header, Shards, indexed_files, read_headers
from pagefit.models.loading.values import Config, read_json, section
from pagefit.models.vision.encoder import Encoder
from pagefit.models.vision.gemma4 import Gemma4
from pagefit.models.vision.idefics3 import Idefics3
from pagefit.models.vision.qwen3_5 import Qwen35
from pagefit.models.vision.tower import Tower

ENCODERS: dict[str, type[Encoder]] = {
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
}
"""By the `model_type` of the whole checkpoint."""

_PIXEL_ARRAYS = 5  # in float32, on the way from bytes to normalised patches
_READING_ARRAYS = 3  # in float32: a weight as stored, rearranged, and drawn or dequantised

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Vision:
    """An encoder whose weights are still on disk."""

    encoder: Encoder
    hidden: int  # the text model's width
    # By the encoder's name for a tensor, its stored name and its header. None for random weights.
    stored: Mapping[str, tuple[str, Header]] | None
    quantisation: Config
    # What else decides an image's rows, beyond the files and settings that identify the text model.
    identity: str = ""

    def weights_bytes(self, target: Target) -> int:
        return sum(map(math.prod, self.encoder.shapes().values())) * target.itemsize

    def rows_bytes(self, tokens: int) -> int:
        """What an encoded image takes."""
        return tokens * self.hidden * FLOAT_BYTES

    def scratch_bytes(self, most_tokens: int, target: Target) -> int:
        """The most that reading the weights or encoding an image allocates beside the weights."""
        encoder = self.encoder
        tokens, patches = encoder.largest(most_tokens)
        pixels = _PIXEL_ARRAYS * patches * 3 * encoder.patch**2 * FLOAT_BYTES
        encoding = max(encoder.sizes.scratch_bytes(patches, target), 2 * pixels)
        reading = _READING_ARRAYS * max(map(math.prod, encoder.shapes().values())) * FLOAT_BYTES
        beside = self.ahead_bytes(most_tokens, target) + SMALL_ARRAYS_BYTES
        return max(encoding + 3 * self.rows_bytes(tokens), reading) + beside

    def ahead_bytes(self, most_tokens: int, target: Target) -> int:
        """The part of the scratch that earlier blocks may still hold when the next is launched.

        On CUDA the host takes as long to launch a block as the card takes to run it, so the two
        must overlap. A block there takes under half of its estimate.
        """
        patches = self.encoder.largest(most_tokens)[1]
        return self.encoder.sizes.scratch_bytes(patches, target) // 2 * (target.gpu == "cuda")

    def read(self, dtype: mx.Dtype, target: Target) -> Generator[mx.array, None, Tower]:
        """Yields each weight, which the caller evaluates."""
        files = {header.file for _, header in (self.stored or {}).values()}
        lazy: dict[Path | None, Any] = {f: mx.load(str(f), format="safetensors") for f in files}
        weights = {}
        for index, (name, shape) in enumerate(self.encoder.shapes().items()):
            weight = self._stored(name, shape, lazy) if self.stored else _drawn(name, shape, index)
            if weight.shape != shape:
                raise ValueError(f"The weight {name} has the shape {weight.shape}, not {shape}.")
            weights[name] = mx.contiguous(weight.astype(dtype))
            del weight
            yield weights[name]
        return Tower(weights, dtype, target)

    def _stored(self, name: str, shape: tuple[int, ...], lazy: Mapping[Any, Any]) -> mx.array:
        def take(own: str) -> Any:
            found = (self.stored or {}).get(own)
            return found and lazy[found[1].file].pop(found[0])

        weight, layer = take(name), name.removesuffix(".weight")
        if (scales := take(f"{layer}.scales")) is not None:
            group, bits = shape[-1] // scales.shape[-1], 32 * weight.shape[-1] // shape[-1]
            biases = take(f"{layer}.biases")
            mode = self.quantisation.get("mode", "affine") if biases is None else "affine"
            weight = mx.dequantize(weight, scales, biases, group, bits, mode)
        return self.encoder.adapt(name, weight)


def open_vision(checkpoint: Checkpoint, shards: Shards | None) -> Vision | None:
    """None if the model reads only text here. Without `shards`, the weights are random."""
    config, hidden = checkpoint.config, checkpoint.geometry.hidden
    if not (kind := _kind(config)) or checkpoint.is_generic:
        return None
    try:
        encoder = kind(config, processor := _processor(checkpoint.folder), hidden)
        stored = _own_tensors(encoder, checkpoint.folder, shards) if shards else None
        files = {header.file for _, header in (stored or {}).values() if header.file}
        apart = sorted(files.difference(shards.files if shards else ()))
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in apart]
        identity = json.dumps([processor, stamps], sort_keys=True)
        return Vision(encoder, hidden, stored, section(config, "quantization"), identity)
    except StartupError as error:
        log.debug("%s reads only text here: %s", checkpoint.name, error)
        return None


def encoder_files(folder: Path) -> set[str]:
    """The files in which the folder's index places an encoder that we have."""
    kind = _kind(read_json(folder / "config.json"))
    return indexed_files(folder, kind.own_name) if kind else set()


def _kind(config: Config) -> type[Encoder] | None:
    return ENCODERS.get(str(config.get("model_type"))) if config.get("vision_config") else None


def _processor(folder: Path) -> Config:
    """The image processor's settings, which transformers has saved in two places over time."""
    old, new = folder / "preprocessor_config.json", folder / "processor_config.json"
    nested = section(read_json(new), "image_processor") if new.is_file() else {}
    return nested or (read_json(old) if old.is_file() else {})


def _own_tensors(
    encoder: Encoder, folder: Path, shards: Shards
) -> dict[str, tuple[str, Header]] | None:
    """`shards` are the text model's files, so they lack any that hold the encoder alone."""
    files, read = encoder_files(folder), {header.file for header in shards.tensors.values()}
    if files and None in read:  # nothing is downloaded, and a plan needs no more than the index
        return None
    tensors = dict(shards.tensors)
    for file in sorted({folder / name for name in files} - read):
        tensors |= read_headers(file) if file.is_file() else {}
    own = {bare: (name, h) for name, h in tensors.items() if (bare := encoder.own_name(name))}
    if missing := encoder.shapes().keys() - own.keys():
        raise StartupError(f"its weights lack the encoder's {min(missing)}.")
    return own


def _drawn(name: str, shape: tuple[int, ...], seed: int) -> mx.array:
    if len(shape) > 1:
        bound = shape[-1] ** -0.5
        return mx.random.uniform(-bound, bound, shape, key=mx.random.key(seed))
    return mx.full(shape, {"bias": 0.0, "_min": -1e4, "_max": 1e4}.get(name[-4:], 1.0))
