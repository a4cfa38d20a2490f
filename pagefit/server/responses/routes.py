"""The routes of OpenAI's Responses protocol."""

from starlette.routing import Route

from pagefit.server.adapter import Adapter
from pagefit.server.endpoint import Endpoint, Query
from pagefit.server.openai.wire import error_body
from pagefit.server.responses.request import count_tokens, read_response
from pagefit.server.service import Service


def responses_routes(service: Service) -> list[Route]:
    create = Endpoint(Adapter(read_response, error_body), service)
    count = Query(count_tokens, error_body, service.model)
    return [
        Route("/v1/responses", create, methods=["POST"]),
        Route("/v1/responses/input_tokens", count, methods=["POST"]),
    ]
