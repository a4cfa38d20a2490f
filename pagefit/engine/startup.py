"""From a model whose weights are still on disk to a loop that is ready to serve."""

import logging
from collections.abc import Mapping
from functools import partial

import mlx.core as mx

from pagefit.attention import device
from pagefit.attention.policy import Gpu, Kernels, chunk_route
from pagefit.attention.selfcheck import Heads, choose_kernels, expected_kernels
from pagefit.attention.workspace import Target
from pagefit.engine.admission import Admission
from pagefit.engine.capacity import Capacity, plan_capacity
from pagefit.engine.options import EngineOptions
from pagefit.engine.policy import Policy
from pagefit.engine.request import Request
from pagefit.engine.runner import Runner
from pagefit.engine.scheduler import Scheduler
from pagefit.engine.sequence import Sequence
from pagefit.errors import StartupError
from pagefit.models.footprint import Footprint, Work
from pagefit.models.paged import PagedModel
from pagefit.sizes import format_size

log = logging.getLogger(__name__)


def prepare(model: PagedModel, options: EngineOptions) -> tuple[Admission, Scheduler, Runner]:
    geometry, gpu = model.geometry, device.current_gpu()
    budget = budget_bytes(options)
    # First as if every kernel will pass, so that a budget that is too small fails at once.
    plan_capacity(expected_footprint(model, gpu, options), model.sizes, budget, options)
    mx.set_memory_limit(budget)
    mx.set_cache_limit(0)

    kernels = choose_kernels(gpu, _heads(model), options.decode_splits)
    footprint = _footprint(model, gpu, kernels, options)
    capacity = plan_capacity(footprint, model.sizes, budget, options)
    log.info(capacity.describe())
    model.read_weights()

    policy = Policy(footprint, capacity.step_tokens)
    runner = Runner(model, capacity, footprint)
    mx.set_cache_limit(capacity.workspace_bytes if gpu else capacity.margin_bytes)
    _warm_up(runner, capacity, model)
    dtype, decode = device.dtype_name(model.dtype), kernels.decode or "portable"
    log.info("%s in %s on %s, %s decode.", geometry.family, dtype, gpu or "cpu", decode)
    fits = partial(_fits, policy, capacity.workspace_bytes)
    scheduler = Scheduler(geometry.groups, capacity, fits=fits, prefix_cache=options.prefix_cache)
    return Admission(policy, capacity, model.sizes, options), scheduler, runner


def budget_bytes(options: EngineOptions) -> int:
    """On this machine."""
    budget, total = options.memory_budget, device.total_bytes()
    if budget is None:
        return device.usable_bytes()
    if budget.of(total) > total:
        raise StartupError(f"--memory-budget is {budget}, but the device has {format_size(total)}.")
    return budget.of(total)


def expected_footprint(model: PagedModel, gpu: Gpu | None, options: EngineOptions) -> Footprint:
    """For a device on which every kernel passes its check."""
    kernels = expected_kernels(gpu, _heads(model), options.decode_splits)
    return _footprint(model, gpu, kernels, options)


def _footprint(
    model: PagedModel, gpu: Gpu | None, kernels: Kernels, options: EngineOptions
) -> Footprint:
    if options.prefill_route == "fused" and kernels.why_not_fused:
        raise StartupError(f"--prefill-route fused cannot run: {kernels.why_not_fused}.")
    hopper = gpu is not None and device.limits(gpu).hopper
    return Footprint(model.geometry, Target(gpu, model.dtype.size, kernels, hopper))


def _heads(model: PagedModel) -> Heads:
    geometry = model.geometry
    return Heads(geometry.heads, geometry.kv_heads, geometry.head_dim, model.dtype, geometry.delta)


def _fits(policy: Policy, workspace_bytes: int, shares: Mapping[Sequence, int]) -> bool:
    works = [Work(chunk_route(n, s.plan.route), n, s.computed + n) for s, n in shares.items() if n]
    return policy.step_bytes(works) <= workspace_bytes


def _warm_up(runner: Runner, capacity: Capacity, model: PagedModel) -> None:
    """One token, so that a model that cannot run stops start-up and not the first request."""
    scheduler = Scheduler(model.geometry.groups, capacity)
    scheduler.add(Sequence(Request(prompt=[0], max_tokens=1), capacity.max_context))
    try:
        runner.draw(runner.forward(scheduler.schedule(), None)).read()
    except Exception as error:
        raise StartupError(f"The model cannot run here: {' '.join(str(error).split())}") from error
