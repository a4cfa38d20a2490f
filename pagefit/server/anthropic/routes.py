"""Anthropic's routes."""

from starlette.routing import Route

from pagefit.server.adapter import Adapter
from pagefit.server.anthropic.errors import error_body
from pagefit.server.anthropic.request import count_tokens, read_message
from pagefit.server.endpoint import Endpoint, Query
from pagefit.server.service import Service


def anthropic_routes(service: Service) -> list[Route]:
    create = Endpoint(Adapter(read_message, error_body), service)
    count = Query(count_tokens, error_body, service.model)
    return [
        Route("/v1/messages", create, methods=["POST"]),
        Route("/v1/messages/count_tokens", count, methods=["POST"]),
    ]
