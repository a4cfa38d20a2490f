"""From a loaded model to a loop that is ready to serve."""

import logging

import mlx.core as mx

from pagefit.attention import device
from pagefit.attention.policy import Kernels
from pagefit.attention.selfcheck import Heads, choose_kernels
from pagefit.engine.capacity import Capacity, plan_capacity
from pagefit.engine.options import EngineOptions
from pagefit.engine.request import Request
from pagefit.engine.runner import Runner
from pagefit.engine.scheduler import Scheduler
from pagefit.engine.sequence import Sequence
from pagefit.errors import StartupError
from pagefit.models.paged import PagedModel

log = logging.getLogger(__name__)

_GIB = 1 << 30


def prepare(
    model: PagedModel, options: EngineOptions
) -> tuple[Capacity, Kernels, Scheduler, Runner]:
    geometry, gpu = model.geometry, device.current_gpu()
    free_bytes = device.usable_bytes() - model.weights_bytes
    # A quarter of what the weights leave is for a step's activations and MLX's buffer cache.
    workspace_bytes = max(free_bytes // 4, 0)
    capacity = plan_capacity(geometry, model.dtype.size, gpu, free_bytes - workspace_bytes, options)
    mx.set_cache_limit(min(workspace_bytes // 2, 4 * _GIB if gpu else _GIB // 4))

    heads = Heads(geometry.heads, geometry.kv_heads, geometry.head_dim, model.dtype, geometry.delta)
    kernels = choose_kernels(gpu, heads, options.decode_splits)
    if options.prefill_route == "fused" and kernels.why_not_fused:
        raise StartupError(f"--prefill-route fused cannot run: {kernels.why_not_fused}.")
    scheduler, runner = Scheduler(geometry.groups, capacity), Runner(model, capacity, kernels)
    _warm_up(scheduler, runner, capacity)
    log.info(
        "%s in %s on %s, %s decode. Weights %.2f GiB, KV cache %.2f GiB, context %s tokens.",
        *(geometry.family, str(model.dtype).rpartition(".")[2], gpu or "cpu"),
        *(kernels.decode or "portable", model.weights_bytes / _GIB, capacity.kv_bytes / _GIB),
        f"{capacity.max_context:,}",
    )
    return capacity, kernels, scheduler, runner


def _warm_up(scheduler: Scheduler, runner: Runner, capacity: Capacity) -> None:
    """One token, so that a model that cannot run stops start-up and not the first request."""
    sequence = Sequence(Request(prompt=[0], max_tokens=1), capacity.max_context)
    scheduler.add(sequence)
    try:
        runner.draw(runner.forward(scheduler.schedule(), None)).read()
    except Exception as error:
        raise StartupError(f"The model cannot run here: {' '.join(str(error).split())}") from error
    scheduler.remove(sequence)
