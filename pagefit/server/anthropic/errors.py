"""Anthropic's shape of an error."""

from pagefit.server.adapter import Json
from pagefit.server.errors import ApiError, ContextExceeded

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextExceeded):
        # On these words agents shorten their history, by the difference. The reply needs a token.
        counts = f"{error.prompt_tokens} tokens > {error.max_context - 1} maximum"
        message = f"prompt is too long: {counts}. {message}"
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    return {"type": "error", "error": {"type": _TYPES.get(error.status, usual), "message": message}}
