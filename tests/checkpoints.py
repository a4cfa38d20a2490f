"""Tiny random checkpoints of each family, saved as mlx-lm saves them."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

_BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
    "mlp_only_layers": [],
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, **_EXPERTS},
}


def write_checkpoint(folder, family="llama", *, stored_as=mx.float32, **overrides):
    """Any key of config.json can be overridden, `quantization` included."""
    config = {"model_type": family, **_BASE, **FAMILIES[family], **overrides}
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(1)
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    model.update(tree_map_with_path(_roughen, model.parameters()))
    model.set_dtype(stored_as)
    if quantization := config.get("quantization"):
        nn.quantize(model, **quantization)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _roughen(path, weight):
    """Fresh layers have unit norms and almost flat attention, which would hide mistakes."""
    if "norm" in path:
        return weight + 0.2 * mx.random.normal(weight.shape)
    return weight * 3 if "q_proj" in path or "k_proj" in path else weight
