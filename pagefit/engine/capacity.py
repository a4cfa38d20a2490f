"""How a memory budget is divided: weights, KV pages, recurrent states and workspace."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from pagefit.attention.plan import LayerGroup, pages_for
from pagefit.attention.policy import Gpu
from pagefit.engine.ledger import pages_held
from pagefit.engine.options import EngineOptions
from pagefit.engine.policy import Policy
from pagefit.errors import StartupError
from pagefit.models.footprint import Footprint
from pagefit.models.geometry import WeightSizes
from pagefit.sizes import GIB, MIB, format_size

# Large enough to fill the matmuls, and short enough that streams keep moving beside a prompt.
_STEP_TOKENS = {"cuda": 2048, "metal": 1024, None: 256}
# More workspace lets MLX run further ahead and keeps longer prompts on the composed route.
_WORKSPACE_SHARE = 1 / 8
_AMPLE_WORKSPACE_BYTES = {"cuda": 4 * GIB, "metal": 2 * GIB, None: 256 * MIB}
# Windows and states grow with the number of sequences. Beyond the first, they get this much.
_CROWD_SHARE = 1 / 4
_SLOTS_PER_SEQUENCE = 4  # its own state, and snapshots for the prefix cache
_MODEST_CONTEXTS, _MODEST_TOKENS = 4, 131_072
_LEAST_CONTEXT = 256
_MARGIN_BYTES = 32 * MIB


@dataclass(frozen=True)
class Capacity:
    max_context: int
    step_tokens: int
    max_running: int
    pages: tuple[int, ...]  # by layer group
    budget_bytes: int = 0
    weights_bytes: int = 0
    kv_bytes: int = 0
    state_bytes: int = 0
    workspace_bytes: int = 0
    allowance_bytes: int = 0  # what decoding sequences leave of the workspace for one prompt
    margin_bytes: int = 0  # for what no step counts

    def describe(self) -> str:
        parts = {
            "weights": self.weights_bytes,
            "KV cache": self.kv_bytes,
            "states": self.state_bytes,
            "workspace": self.workspace_bytes + self.margin_bytes,
        }
        split = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        return (
            f"Memory budget {format_size(self.budget_bytes)}: {split}. "
            f"The longest context is {self.max_context:,} tokens."
        )


class BudgetTooSmall(StartupError):
    def __init__(self, budget_bytes: int, weights_bytes: int, tokens: int, least: int) -> None:
        super().__init__(
            f"The memory budget is {format_size(budget_bytes)}, and this model needs "
            f"{format_size(least, round_up=True)} for {format_size(weights_bytes)} of weights and "
            f"{tokens:,} tokens. Raise --memory-budget to that, lower --max-context or "
            "--kv-cache-tokens if you set them, or choose a smaller model."
        )


def step_tokens(gpu: Gpu | None, options: EngineOptions) -> int:
    return options.prefill_step_size or _STEP_TOKENS[gpu]


def smallest_budget(footprint: Footprint, weights: WeightSizes, options: EngineOptions) -> int:
    return _Divider(footprint, weights, options).smallest_budget()


def flags_for(
    context: int, footprint: Footprint, weights: WeightSizes, budget: int, options: EngineOptions
) -> str:
    """What to change so that a server takes this context, which the model's window must allow."""
    least = smallest_budget(
        footprint, weights, replace(options, max_context=context, kv_cache_tokens=None)
    )
    size = format_size(least, round_up=True).replace(" ", "")
    flags = f"--max-context {context}" + (f" --memory-budget {size}" if least > budget else "")
    return f"{flags} and no --kv-cache-tokens" if options.kv_cache_tokens else flags


def plan_capacity(
    footprint: Footprint, weights: WeightSizes, budget_bytes: int, options: EngineOptions
) -> Capacity:
    """Without `options.memory_budget`, the pool stays modest however large the budget is."""
    divider = _Divider(footprint, weights, options)
    if budget_bytes < (least := divider.smallest_budget()):
        raise BudgetTooSmall(budget_bytes, weights.total_bytes, divider.least_tokens, least)
    return divider.divide(budget_bytes)


class _Divider:
    def __init__(self, footprint: Footprint, weights: WeightSizes, options: EngineOptions) -> None:
        geometry, self._gpu = footprint.geometry, footprint.target.gpu
        self._context = options.max_context or geometry.max_context
        if self._context > geometry.max_context:
            raise StartupError(
                f"--max-context is {self._context:,}, but the model's window is "
                f"{geometry.max_context:,}."
            )
        if options.max_context and self._context > (options.kv_cache_tokens or self._context):
            raise StartupError(
                f"--max-context is {self._context:,}, but --kv-cache-tokens holds only "
                f"{options.kv_cache_tokens:,}."
            )
        self._weights, self._options = weights, options
        self._policy = Policy(footprint, step_tokens(self._gpu, options))
        self._pool = PoolSizes(footprint, self._policy.step_tokens)
        least_context = options.max_context or min(self._context, _LEAST_CONTEXT)
        self.least_tokens = options.kv_cache_tokens or least_context
        self._least_workspace = self._policy.least_bytes(least_context, options.prefill_route)
        # On the CPU the margin holds MLX's cache of freed buffers, which a GPU gives back as the
        # budget is reached. There it holds the most scratch that a matmul library may ask for.
        self._margin = _MARGIN_BYTES if self._gpu else min(weights.total_bytes // 16, _MARGIN_BYTES)

    def smallest_budget(self) -> int:
        serving = self._pool.bytes(self.least_tokens, 1) + self._least_workspace
        weights = self._weights
        return max(weights.total_bytes + serving, weights.loading_bytes) + self._margin

    def divide(self, budget_bytes: int) -> Capacity:
        policy, pool, options = self._policy, self._pool, self._options
        room = budget_bytes - self._weights.total_bytes - self._margin
        workspace, running = self._workspace(room)
        allowance = workspace - policy.streams_bytes(running - 1, self._context)
        tokens, sequences = self._pools(room - workspace, running)
        states = pool.bytes(0, sequences)
        route = options.prefill_route
        return Capacity(
            max_context=_most(
                min(self._context, tokens), lambda n: policy.least_bytes(n, route) <= allowance
            ),
            step_tokens=policy.step_tokens,
            max_running=min(running, sequences) if states else running,
            pages=pool.pages(tokens, sequences),
            budget_bytes=budget_bytes,
            weights_bytes=self._weights.total_bytes,
            kv_bytes=pool.bytes(tokens, sequences) - states,
            state_bytes=states,
            workspace_bytes=workspace,
            allowance_bytes=allowance,
            margin_bytes=self._margin,
        )

    def _workspace(self, room: int) -> tuple[int, int]:
        """Its size, and how many sequences it lets run. Of what is spare, it takes half at most."""
        policy, least = self._policy, self._least_workspace
        most_running = min(self._options.decode_concurrency, policy.step_tokens)

        def streams_bytes(running: int) -> int:
            return policy.streams_bytes(running - 1, self._context)

        prompt = policy.full_speed_bytes(self._context, self._options.prefill_route)
        ample = min(int(room * _WORKSPACE_SHARE), _AMPLE_WORKSPACE_BYTES[self._gpu])
        wanted = max(prompt + streams_bytes(most_running), ample, least)
        spare = room - least - self._pool.bytes(self.least_tokens, 1)
        workspace = min(wanted, least + spare // 2)
        for_streams = max(workspace - prompt, (workspace - least) // 2)
        return workspace, _most(most_running, lambda n: streams_bytes(n) <= for_streams)

    def _pools(self, room: int, running: int) -> tuple[int, int]:
        """The tokens that the pool holds, and the sequences that have windows or states."""
        pool, options = self._pool, self._options
        if options.memory_budget is None:
            wanted = min(_MODEST_CONTEXTS * self._context, _MODEST_TOKENS)
        else:
            wanted = running * self._context
        wanted = options.kv_cache_tokens or max(wanted, self.least_tokens)
        most = running * (_SLOTS_PER_SEQUENCE if options.prefix_cache else 1)
        if options.memory_budget is None:
            most = min(most, _MODEST_CONTEXTS * _SLOTS_PER_SEQUENCE)
        alone = _most(wanted, lambda tokens: pool.bytes(tokens, 1) <= room)

        def has_room_for(sequences: int) -> bool:
            crowd_bytes = pool.bytes(alone, sequences) - pool.bytes(alone, 1)
            fits = pool.bytes(self.least_tokens, sequences) <= room
            return fits and crowd_bytes <= room * _CROWD_SHARE

        sequences = _most(most, has_room_for)
        return _most(wanted, lambda tokens: pool.bytes(tokens, sequences) <= room), sequences


@dataclass(frozen=True)
class PoolSizes:
    """What it takes to hold `tokens` in all, and the windows and states of `sequences`."""

    footprint: Footprint
    step_tokens: int

    def pages(self, tokens: int, sequences: int) -> tuple[int, ...]:
        return tuple(self._pages(g, tokens, sequences) for g in self.footprint.geometry.groups)

    def bytes(self, tokens: int, sequences: int) -> int:
        geometry, itemsize = self.footprint.geometry, self.footprint.target.itemsize
        groups = zip(geometry.groups, self.pages(tokens, sequences), strict=True)
        return sum(pages * geometry.page_bytes(group, itemsize) for group, pages in groups)

    def _pages(self, group: LayerGroup, tokens: int, sequences: int) -> int:
        if group.recurrent:
            return sequences
        if group.window is None:
            return pages_for(tokens)
        return min(sequences * pages_held(group, tokens, self.step_tokens), pages_for(tokens))


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 1 if none does."""
    return max(bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count)), 1)
