"""The shape of an error that no adapter answers for, which is that of the API at its path."""

from starlette.responses import Response

from pagefit.server.adapter import Json
from pagefit.server.endpoint import error_response
from pagefit.server.errors import ApiError
from pagefit.server.openai.wire import error_body as openai_error_body

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_at(path: str, error: ApiError) -> Response:
    shape = anthropic_error_body if f"{path}/".startswith("/v1/messages/") else openai_error_body
    return error_response(error, shape(error))


def anthropic_error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    details = {"type": _ANTHROPIC_TYPES.get(error.status, usual), "message": error.message}
    return {"type": "error", "error": details}
