"""Load a checkpoint's weights with mlx-lm. Call this on the thread that will run the model."""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import safetensors
from mlx.utils import tree_flatten, tree_map_with_path

from pagefit.attention import device
from pagefit.errors import StartupError
from pagefit.models.checkpoint import Checkpoint
from pagefit.models.families import FULL
from pagefit.models.paged import PagedModel
from pagefit.models.weights import Weights, stack_experts, text_weights

_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
# These set how fast a recurrent state decays, so their rounding compounds with every token.
_ALWAYS_FLOAT32 = (".A_log", ".dt_bias")
_UNUSED_SETTINGS = {
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "sliding_window_pattern": 1,
}
_MESSAGE_CHARACTERS = 300


def load_model(
    checkpoint: Checkpoint, *, dtype: str | None = None, random_weights: bool = False
) -> PagedModel:
    stock = load_layers(checkpoint, dtype=dtype, random_weights=random_weights)
    return PagedModel(stock, checkpoint.geometry, checkpoint.text_config)


def load_layers(
    checkpoint: Checkpoint, *, dtype: str | None = None, random_weights: bool = False
) -> nn.Module:
    """mlx-lm's layers with their weights, less windows and rotations. Random weights repeat."""
    files = [] if random_weights else _weight_files(checkpoint)
    config = checkpoint.text_config
    try:
        mx.random.seed(0)
        model = _build(_config_for_mlx_lm(checkpoint), files)
        if dtype is None and device.current_gpu() is None:
            dtype = "float32"  # MLX has no fast 16-bit matmul on the CPU
        elif dtype is None and random_weights:
            dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
        _cast(model, _DTYPES[dtype] if dtype else _main_dtype(model))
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
    """mlx-lm builds layers of the right sizes from this. Its windows and rotations go unused."""
    config, geometry = checkpoint.text_config, checkpoint.geometry
    kinds = config["layer_types"]
    return config | {
        "num_key_value_heads": geometry.kv_heads,
        "head_dim": geometry.head_dim,
        "full_attention_interval": kinds.index(FULL) + 1 if FULL in kinds else None,
        **_UNUSED_SETTINGS,
    }


def _build(config: dict[str, Any], files: list[Path]) -> nn.Module:
    """mlx-lm takes only a folder, so it gets one with our config and links to the weights."""
    with tempfile.TemporaryDirectory(prefix="pagefit-") as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        for file in files:
            (folder / file.name).symlink_to(file.resolve())
        model: nn.Module = mlx_lm.utils.load_model(
            folder, lazy=True, strict=bool(files), get_model_classes=_classes
        )[0]
    return model


def _classes(config: dict[str, Any]) -> tuple[type, type]:
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    stock: Any = module.Model

    class TextModel(stock):
        def sanitize(self, weights: Weights) -> Weights:
            with_head = "lm_head" in self.get("language_model", self)
            weights = text_weights(weights, with_head=with_head)
            if hasattr(stock, "sanitize"):
                weights = super().sanitize(weights)
            return stack_experts(weights)

    return TextModel, module.ModelArgs


def _cast(model: nn.Module, dtype: mx.Dtype) -> None:
    def cast(path: str, weight: mx.array) -> mx.array:
        if not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        return weight.astype(mx.float32 if path.endswith(_ALWAYS_FLOAT32) else dtype)

    model.update(tree_map_with_path(cast, model.parameters()))


def _main_dtype(model: nn.Module) -> mx.Dtype:
    """The float dtype of most of the weights. A stray float32 norm would promote all the rest."""
    weights = _weights(model)
    return max(_DTYPES.values(), key=lambda d: sum(w.size for w in weights if w.dtype == d))


def _weights(model: nn.Module) -> list[mx.array]:
    return list(dict(tree_flatten(model.parameters())).values())
