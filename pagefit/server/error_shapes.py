"""The shape of an error that no adapter answers for, which is that of the API at its path."""

from starlette.responses import Response

from pagefit.server.anthropic.errors import error_body as anthropic_error_body
from pagefit.server.endpoint import error_response
from pagefit.server.errors import ApiError
from pagefit.server.openai.wire import error_body as openai_error_body


def error_at(path: str, error: ApiError) -> Response:
    shape = anthropic_error_body if "/v1/messages/" in f"{path}/" else openai_error_body
    return error_response(error, shape(error))
