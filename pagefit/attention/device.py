"""What MLX is running on."""

import os
from pathlib import Path

import mlx.core as mx

from pagefit.attention.policy import Gpu

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def current_gpu() -> Gpu | None:
    """The kind of MLX's default device, or None for the CPU."""
    if mx.default_device().type != mx.gpu:
        return None
    return "metal" if mx.metal.is_available() else "cuda"


def usable_bytes() -> int:
    """The memory that arrays may take while leaving the system room."""
    info = mx.device_info()
    if "max_recommended_working_set_size" in info:
        return int(info["max_recommended_working_set_size"])
    if "total_memory" in info:
        return int(info["total_memory"]) * 9 // 10
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CGROUP_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits) * 3 // 4
