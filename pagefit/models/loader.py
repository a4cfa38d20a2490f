"""Load a checkpoint's weights with mlx-lm. Call this on the thread that will run the model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import safetensors
from mlx.utils import tree_flatten

from pagefit.attention import device
from pagefit.errors import StartupError
from pagefit.models.checkpoint import Checkpoint
from pagefit.models.geometry import rope_settings
from pagefit.models.paged import PagedModel

_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_MESSAGE_CHARACTERS = 300


def load_model(
    checkpoint: Checkpoint, *, dtype: str | None = None, random_weights: bool = False
) -> PagedModel:
    stock = load_stock(checkpoint, dtype=dtype, random_weights=random_weights)
    return PagedModel(stock, checkpoint.geometry)


def load_stock(
    checkpoint: Checkpoint, *, dtype: str | None = None, random_weights: bool = False
) -> nn.Module:
    """mlx-lm's model, unchanged. Random weights are the same on every call."""
    files = [] if random_weights else _weight_files(checkpoint)
    config = checkpoint.config
    try:
        mx.random.seed(0)
        model = _build(_config_for_mlx_lm(checkpoint), files)
        if dtype is None and device.current_gpu() is None:
            dtype = "float32"  # MLX has no fast 16-bit matmul on the CPU
        elif dtype is None and random_weights:
            dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        model.set_dtype(_DTYPES[dtype] if dtype else _main_dtype(model))
        if random_weights and (quantization := config.get("quantization")):
            nn.quantize(model, quantization["group_size"], quantization["bits"])
        # One at a time, so that only one weight ever exists in two dtypes.
        for weight in _weights(model):
            mx.eval(weight)
    except Exception as error:
        cause = " ".join(str(error).split())[:_MESSAGE_CHARACTERS]
        raise StartupError(f"Cannot load {checkpoint.name}: {cause}") from error
    mx.clear_cache()
    return model


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    files = sorted(checkpoint.folder.glob("model*.safetensors"))
    if not files:
        raise StartupError(
            f"{checkpoint.name} has no model*.safetensors. "
            "Convert other formats first, or pass --random-weights for a benchmark."
        )
    for file in files:
        try:  # MLX reads weights lazily and would find a short file much later
            with safetensors.safe_open(file, "numpy"):
                pass
        except (safetensors.SafetensorError, OSError) as error:
            raise StartupError(
                f"{file} is damaged or incomplete ({error}). Fetch it again."
            ) from None
    return files


def _config_for_mlx_lm(checkpoint: Checkpoint) -> dict[str, Any]:
    """Most of mlx-lm's families miss `rope_parameters`, and would run with the wrong base."""
    rope = rope_settings(checkpoint.config)
    theta = {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
    geometry = checkpoint.geometry
    if rope["rope_type"] == "yarn":
        trained = checkpoint.config.get("max_position_embeddings", geometry.max_context)
        rope.setdefault("original_max_position_embeddings", trained)
    sizes = {"num_key_value_heads": geometry.kv_heads, "head_dim": geometry.head_dim}
    return checkpoint.config | theta | sizes | {"rope_scaling": rope}


def _build(config: dict[str, Any], files: list[Path]) -> nn.Module:
    """mlx-lm takes only a folder, so it gets one with our config and links to the weights."""
    with tempfile.TemporaryDirectory(prefix="pagefit-") as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        for file in files:
            (folder / file.name).symlink_to(file.resolve())
        model: nn.Module = mlx_lm.utils.load_model(folder, lazy=True, strict=bool(files))[0]
    return model


def _main_dtype(model: nn.Module) -> mx.Dtype:
    """The float dtype of most of the weights. A stray float32 norm would promote all the rest."""
    weights = _weights(model)
    return max(_DTYPES.values(), key=lambda d: sum(w.size for w in weights if w.dtype == d))


def _weights(model: nn.Module) -> list[mx.array]:
    return list(dict(tree_flatten(model.parameters())).values())
