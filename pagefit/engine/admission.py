"""Give each request its plan, or refuse it at once because it could never run."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pagefit.config.options import EngineOptions, RouteChoice
from pagefit.config.sizes import format_size
from pagefit.core.request import ContextTooLong, InvalidRequest, Refused, Request
from pagefit.layers.decoder import WeightSizes
from pagefit.memory.budget import flags_for
from pagefit.memory.capacity import Capacity, long_route
from pagefit.memory.images import ImageRoom
from pagefit.memory.policy import Plan, Policy
from pagefit.memory.staging import disk_bytes, disk_tokens, spill_folder
from pagefit.memory.stretches import holding
from pagefit.scheduler.sequence import Sequence

log = logging.getLogger(__name__)


class _Plans(NamedTuple):
    """The arguments of a `Sequence`."""

    final_tokens: int
    plan: Plan | None
    long_plan: Plan | None
    planners: dict[int, Callable[[int], Plan]]


@dataclass(frozen=True)
class Admission:
    policy: Policy
    capacities: tuple[Capacity, ...]  # by stretch
    weights: WeightSizes
    options: EngineOptions
    disk_room_bytes: Callable[[], int] | None = None  # what the spill folder can hold just now
    images: ImageRoom = field(default_factory=ImageRoom)

    @property
    def capacity(self) -> Capacity:
        return self.capacities[0]

    @property
    def max_context(self) -> int:
        return self.capacities[-1].max_context

    @property
    def stretches(self) -> tuple[Capacity, ...]:
        """All that the scheduler may take: those for text, and then those for images."""
        return *self.capacities, *self.images.stretches

    def sequence(self, request: Request) -> Sequence:
        """Plan a request for the scheduler, or raise `Refused`."""
        self._check_images(request)
        self._check_length(request)
        self._check_tokens(request)
        self._check_embeddings(request)
        if request.images:
            own = self._beside_encoder(request)
            # One that is too long for the pools must still wait for a stretch with the encoder.
            planners = own.planners or {len(self.capacities): lambda tokens: own.plan or Plan()}
            return Sequence(request, own.final_tokens, own.plan, own.long_plan, planners)
        own = self._plans(request)
        if self.images.stretches and own.planners:  # text also runs while the encoder is loaded
            with suppress(Refused):
                more = self._beside_encoder(request)
                long_plan = own.long_plan or more.long_plan
                own = own._replace(long_plan=long_plan, planners=own.planners | more.planners)
        return Sequence(request, *own)

    @cached_property
    def _with_encoder(self) -> "Admission":
        own = self.images.stretches
        return replace(self, capacities=own, policy=own[0].policy(self.policy.estimator))

    def _beside_encoder(self, request: Request) -> _Plans:
        own, first = self._with_encoder._plans(request), len(self.capacities)
        return own._replace(planners={first + s: planner for s, planner in own.planners.items()})

    def _plans(self, request: Request) -> _Plans:
        capacity, route = self.capacity, request.route or self.options.prefill_route
        final_tokens, resident = self._final_tokens(request), capacity.resident_context
        planners, long_plan = {}, None
        if fits := not resident or len(request.prompt) < resident:
            planners = self._planners(request, route, min(final_tokens, resident or final_tokens))
            final_tokens = min(final_tokens, self.capacities[max(planners)].max_context)
        if resident and final_tokens > resident:
            # The composed route cannot stream from disk. Only a request that itself names that
            # route, and whose prompt is already too long for the pools, is refused for it.
            route = route if request.route and not fits else long_route(route)
            policy = capacity.long_policy(self.policy.estimator)
            long_plan = self._plan(policy, request, route, final_tokens, capacity.workspace_bytes)
        plan = planners[min(planners)](len(request.prompt)) if planners else long_plan
        return _Plans(final_tokens, plan, long_plan, planners)

    def warn_of_a_small_disk(self) -> None:
        """Log at start-up if the disk has no room for the longest context."""
        longest, room_bytes = self._longest_on_disk()
        if longest < self.capacity.max_context:
            log.warning(
                "%s has room for %s, which holds %s of the %s tokens that a context may have. "
                "Free some room there, or choose another --spill-dir.",
                *(spill_folder(self.options), format_size(room_bytes)),
                *(f"{longest:,}", f"{self.capacity.max_context:,}"),
            )

    def _final_tokens(self, request: Request) -> int:
        """The request's greatest length. Its reply ends where the context or the disk does."""
        tokens, wanted = len(request.prompt), self.max_context
        if request.max_tokens is not None:
            wanted = min(tokens + max(request.max_tokens, 1), wanted)
        if wanted <= self.capacity.resident_context:
            return wanted
        longest, room_bytes = self._longest_on_disk()
        if (least := min(tokens + 1, wanted)) > longest:
            needed = format_size(disk_bytes(self.policy.estimator, least), round_up=True)
            raise InvalidRequest(
                "prompt",
                f"The prompt is too long for memory, and its {tokens:,} tokens need {needed} on "
                f"disk, where the spill folder has room for {format_size(room_bytes)}. Shorten it "
                f"to {longest - 1:,} tokens, free some room there, or choose another --spill-dir.",
            )
        return min(wanted, longest)

    def _longest_on_disk(self) -> tuple[int, int]:
        """The longest context for which the disk has room just now, and that room."""
        capacity = self.capacity
        if not (capacity.resident_context and self.disk_room_bytes):
            return self.max_context, 0
        room_bytes = self.disk_room_bytes()
        tokens = disk_tokens(self.policy.estimator, room_bytes)
        return max(tokens, capacity.resident_context), room_bytes

    def _planners(
        self, request: Request, route: RouteChoice, final_tokens: int
    ) -> dict[int, Callable[[int], Plan]]:
        """A planner for the lowest stretch that holds the prompt, and for higher ones if it can."""
        lowest = holding(self.capacities, min(len(request.prompt) + 1, final_tokens))
        planners = {}
        for stretch, capacity in enumerate(self.capacities[lowest:], lowest):
            tokens = min(final_tokens, capacity.max_context)
            try:
                planners[stretch] = self._planner(request, route, tokens, capacity.allowance_bytes)
            except InvalidRequest:
                if stretch == lowest:
                    raise
        return planners

    def _planner(
        self, request: Request, route: RouteChoice, final_tokens: int, offered: int
    ) -> Callable[[int], Plan]:
        """A function from the tokens that the request must read to its plan, which never fails.

        A request can be preempted at any length, so it is refused now if its last has no plan.
        """
        policy = self.policy
        at_the_end = self._plan(policy, request, route, final_tokens, offered)
        allowed = min(request.workspace_bytes or offered, offered)
        return lambda tokens: (
            policy.choose_for_reading(tokens, final_tokens, allowed, route) or at_the_end
        )

    def _plan(
        self, policy: Policy, request: Request, route: RouteChoice, final_tokens: int, offered: int
    ) -> Plan:
        if obstacle := policy.obstacle(route):
            raise InvalidRequest("route", f"The {route} route cannot run: {obstacle}.")
        asked = offered if request.workspace_bytes is None else request.workspace_bytes
        if plan := policy.choose(final_tokens, min(asked, offered), route):
            return plan
        least = policy.least_bytes(final_tokens, route)
        needs = (
            f"At {final_tokens:,} tokens, prompt and reply together, this request needs "
            f"{format_size(least, round_up=True)} of workspace"
        )
        if least <= offered:
            raise InvalidRequest("workspace_bytes", f"{needs}, and it allows {format_size(asked)}.")
        raise InvalidRequest(
            "route",
            f"{needs} on the {route} route, and the server has {format_size(offered)}. "
            "Let the server choose the route, or lower max_tokens.",
        )

    def _check_length(self, request: Request) -> None:
        tokens, limit = len(request.prompt), self.max_context
        if not tokens:
            raise InvalidRequest("prompt", "The prompt has no tokens.")
        if tokens + (request.max_tokens != 0) > limit:
            raise ContextTooLong(
                f"The maximum context length is {limit} tokens, reply included, and the prompt "
                f"has {tokens} tokens. {self._ways_out(tokens + 1)}"
            )

    def _check_images(self, request: Request) -> None:
        if not request.images:
            return
        tokens, room = len(request.prompt), self.images
        if not room.encoder_bytes:
            raise InvalidRequest("prompt", "This model reads only text.")
        if room.obstacle:
            raise InvalidRequest("prompt", room.obstacle)
        most = room.stretches[0].least_chunk_tokens
        if any(image.is_whole and image.tokens > most for image in request.images):
            raise InvalidRequest("prompt", f"An image that is read whole may have {most} tokens.")
        if room.max_context < tokens + 1 <= self.max_context:
            raise ContextTooLong(
                f"The maximum context length is {room.max_context} tokens with images, reply "
                f"included, and the prompt has {tokens} tokens. {room.advice}"
            )

    def _ways_out(self, tokens: int) -> str:
        capacity, options = self.capacities[-1], self.options
        window = self.policy.estimator.geometry.max_context
        if tokens > window:
            return f"Shorten it: the model allows {window}."
        flags = flags_for(
            tokens, self.policy.estimator, self.weights, capacity.budget_bytes, options
        )
        budget, kv = format_size(capacity.budget_bytes), format_size(capacity.kv_bytes)
        return (
            f"The budget of {budget} has {kv} of KV cache, and the model allows {window}. "
            f"Shorten the prompt, or start the server with at least {flags}."
        )

    def _check_tokens(self, request: Request) -> None:
        last = self.policy.estimator.geometry.vocab_size - 1
        for name in ("prompt", "logit_bias"):
            ids = np.asarray(request.prompt if name == "prompt" else [*request.sampling.logit_bias])
            for token in (ids.min(initial=0), ids.max(initial=0)):
                if not 0 <= token <= last:
                    raise InvalidRequest(
                        name, f"{name} has the token id {token}; the vocabulary is 0 to {last}."
                    )

    def _check_embeddings(self, request: Request) -> None:
        hidden, free_from = self.policy.estimator.geometry.hidden, 0
        for given in request.embeddings:
            rows = given.rows
            if rows.ndim != 2 or rows.shape[1] != hidden or rows.dtype != np.float32:
                raise InvalidRequest(
                    "prompt",
                    f"Input embeddings must be float32 rows of {hidden} values, and these are "
                    f"{rows.dtype} of shape {rows.shape}.",
                )
            if not free_from <= given.position < given.end <= len(request.prompt):
                raise InvalidRequest(
                    "prompt",
                    f"Input embeddings must lie in the prompt's {len(request.prompt)} tokens, in "
                    f"order and apart, and these go from {given.position} to {given.end}.",
                )
            free_from = given.end
