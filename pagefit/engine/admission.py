"""Refuse at once a request that could never run."""

from pagefit.attention.plan import PrefillRoute
from pagefit.attention.policy import Gpu
from pagefit.engine.options import RouteChoice
from pagefit.engine.request import ContextTooLong, InvalidRequest, Request
from pagefit.models.geometry import Geometry

_MOST_COMPOSED_KEYS = 8192


def check(request: Request, geometry: Geometry, max_context: int) -> None:
    tokens = len(request.prompt)
    if not tokens:
        raise InvalidRequest("prompt", "The prompt has no tokens.")
    if tokens + (request.max_tokens != 0) > max_context:
        way_out = "Shorten it."
        if max_context < geometry.max_context:
            way_out = (
                "Shorten it, or start the server with a larger --max-context "
                f"(the model allows {geometry.max_context})."
            )
        raise ContextTooLong(
            f"The maximum context length is {max_context} tokens, reply included, "
            f"and the prompt has {tokens} tokens. {way_out}"
        )
    last = geometry.vocab_size - 1
    for field in ("prompt", "logit_bias"):
        ids = request.prompt if field == "prompt" else request.sampling.logit_bias
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= last:
                raise InvalidRequest(
                    field, f"{field} has the token id {token}; the vocabulary is 0 to {last}."
                )


def choose_route(
    wanted: RouteChoice, keys: int, gpu: Gpu | None, why_not_fused: str
) -> PrefillRoute:
    if wanted == "fused" and why_not_fused:
        raise InvalidRequest("route", f"The fused route cannot run: {why_not_fused}.")
    if wanted != "auto":
        return wanted
    if keys <= _MOST_COMPOSED_KEYS and (gpu != "cuda" or why_not_fused):
        return "composed"
    return "tiled" if why_not_fused else "fused"
