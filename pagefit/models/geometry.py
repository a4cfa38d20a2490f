"""A model's sizes, read from config.json alone, and the options that are refused."""

from dataclasses import dataclass
from typing import Any

from pagefit.attention.plan import LayerGroup
from pagefit.errors import StartupError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")

# The others change with the length of the whole sequence, so cached keys would go stale.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Geometry:
    family: str
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_context: int
    groups: tuple[LayerGroup, ...]

    def window(self, layer: int) -> int | None:
        return next(group.window for group in self.groups if layer in group.layers)

    def kv_bytes_per_token(self, group: LayerGroup, itemsize: int) -> int:
        return len(group.layers) * 2 * self.kv_heads * self.head_dim * itemsize

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Geometry":
        family = config.get("model_type")
        if family not in FAMILIES:
            raise StartupError(
                f"The architecture {family!r} (model_type in config.json) is not supported. "
                f"These are: {', '.join(FAMILIES)}."
            )
        _refuse_unsupported_options(config)
        layers, heads = _size(config, "num_hidden_layers"), _size(config, "num_attention_heads")
        kv_heads = _size(config, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError(
                f"config.json has {heads} attention heads, which {kv_heads} key-value heads "
                "do not divide."
            )
        return cls(
            family=family,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=_size(config, "head_dim", _size(config, "hidden_size") // heads),
            vocab_size=_size(config, "vocab_size"),
            max_context=_max_context(config),
            groups=_groups(config, layers),
        )


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The scaling and `rope_theta` as one mapping, in whichever form they were saved."""
    settings = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(part := config.get(key) or {}, dict):
            raise StartupError(f"{key} in config.json must be an object, not {part!r}.")
        settings |= part
    settings["rope_type"] = settings.pop("type", None) or settings.get("rope_type") or "default"
    return settings


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise StartupError(f"config.json has no {key}.")
    if type(value) is not int or value < 1:
        raise StartupError(f"{key} in config.json must be a positive whole number, not {value!r}.")
    return value


def _refuse_unsupported_options(config: dict[str, Any]) -> None:
    rope = rope_settings(config)
    options = {
        "hidden_act": (config.get("hidden_act"), ("silu",)),
        "rope_type": (rope["rope_type"], _ROPE_TYPES),
        "attention_factor": (rope.get("attention_factor"), ()),
        "partial_rotary_factor": ((config | rope).get("partial_rotary_factor"), (1,)),
        "model_file": (config.get("model_file"), ()),
    }
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and "quantization" not in config:
        options["quant_method"] = (quantization.get("quant_method"), ())
    for name, (value, supported) in options.items():
        if value is not None and value not in supported:
            choices = f" These are: {', '.join(map(str, supported))}." if supported else ""
            raise StartupError(f"{name} = {value!r} in config.json is not supported.{choices}")


def _max_context(config: dict[str, Any]) -> int:
    trained = _size(config, "max_position_embeddings", 2048)
    rope = rope_settings(config)
    if rope["rope_type"] != "default" and type(rope.get("factor")) not in (int, float):
        raise StartupError(f"The {rope['rope_type']} rope_scaling in config.json needs a factor.")
    if rope["rope_type"] != "yarn":
        return trained
    # Qwen's instructions for long contexts add the scaling and leave the length as it was.
    original = _size(rope, "original_max_position_embeddings", trained)
    return max(trained, int(original * rope["factor"]))


def _groups(config: dict[str, Any], layers: int) -> tuple[LayerGroup, ...]:
    kinds = config.get("layer_types")
    if kinds is None:
        full = (
            config.get("max_window_layers", layers) if config.get("use_sliding_window") else layers
        )
        kinds = ["full_attention" if i < full else "sliding_attention" for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise StartupError(f"layer_types in config.json must list all {layers} layers.")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"The layer type {kind!r} in config.json is not supported.")
    return tuple(
        LayerGroup(
            layers=tuple(i for i, other in enumerate(kinds) if other == kind),
            window=_size(config, "sliding_window") if kind == "sliding_attention" else None,
        )
        for kind in sorted(set(kinds))
    )
