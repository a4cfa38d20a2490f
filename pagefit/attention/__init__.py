"""Attention over paged keys and values: the plan, the pool, the routes and their kernels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pagefit.attention.function import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]


def __getattr__(name: str) -> Any:
    """Import MLX only when it is wanted, since the policy and the plan do without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pagefit.attention import function

    return getattr(function, name)
