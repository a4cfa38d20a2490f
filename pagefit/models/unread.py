"""Weights whose sizes are known and whose values have not been read yet."""

from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from pagefit.errors import StartupError
from pagefit.models.geometry import WeightSizes

_MESSAGE_CHARACTERS = 300
_BYTES_TO_DRAW = 16  # a random value takes bits, a uniform draw and its transforms


def named_weights(model: nn.Module) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def cannot_load(name: str, error: Exception) -> StartupError:
    return StartupError(f"Cannot load {name}: {' '.join(str(error).split())[:_MESSAGE_CHARACTERS]}")


class UnreadWeights:
    """They are read one at a time, those that need the most room first, while there is plenty."""

    def __init__(
        self, name: str, stored: dict[str, mx.array], final: dict[str, mx.array], *, random: bool
    ) -> None:
        """`stored` and `final` are the same weights, before and after the cast."""
        self._name = name
        extra = {path: _extra_bytes(path, stored, final[path].dtype, random) for path in final}
        paths = sorted(final, key=lambda path: -extra[path])
        self._weights = [final[path] for path in paths]
        resident = list(accumulate(weight.nbytes for weight in self._weights))
        peaks = (held + extra[path] for held, path in zip(resident, paths, strict=True))
        self.sizes = WeightSizes(total_bytes=resident[-1], loading_bytes=max(peaks))

    def read(self) -> None:
        try:
            for weight in self._weights:
                mx.eval(weight)
                mx.synchronize()
        except Exception as error:
            raise cannot_load(self._name, error) from error
        self._weights = []
        mx.clear_cache()


def _extra_bytes(path: str, stored: dict[str, mx.array], dtype: mx.Dtype, random: bool) -> int:
    """What exists beside a weight while it is read."""
    weight = stored[path]
    if random:
        values_per_element = 8 if weight.dtype == mx.uint32 else 1
        return weight.size * values_per_element * _BYTES_TO_DRAW
    # Experts are stacked from pieces, or cut from an array that holds two projections.
    return weight.nbytes * ((weight.dtype != dtype) + 2 * (".switch_mlp." in path))
