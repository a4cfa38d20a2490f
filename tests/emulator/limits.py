"""What every Apple GPU gives a launch. MLX checks none of this until it meets one."""

import math

from .capture import Dispatch
from .errors import LimitError

MAX_BUFFERS = 31
MAX_DIMENSION = 2**31 - 1
THREADGROUP_BYTES = 32 << 10


def check_dimensions(*shapes: tuple[int, ...]) -> None:
    for shape in shapes:
        if not all(0 <= size <= MAX_DIMENSION for size in shape):
            raise LimitError(f"Dimensions must fit in int32, and {tuple(shape)} does not.")


def check_dispatch(dispatch: Dispatch, buffer_count: int, max_threads: int) -> None:
    if buffer_count > MAX_BUFFERS:
        raise LimitError(
            f"{dispatch.name} binds {buffer_count} buffers and Metal allows {MAX_BUFFERS}. "
            "Each _shape, _strides and _ndim that the source mentions counts as one."
        )
    threads = math.prod(dispatch.threadgroup)
    if threads > max_threads:
        raise LimitError(
            f"{dispatch.name} has {threads} threads per threadgroup and the limit is {max_threads}."
        )
    if 0 in dispatch.grid + dispatch.threadgroup:
        raise LimitError(
            f"{dispatch.name} has no threads: the grid is {dispatch.grid} and the threadgroup "
            f"{dispatch.threadgroup}. Skip an empty launch on the host."
        )
