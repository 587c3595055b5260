"""Failures as Anthropic's API reports them."""

from baton.protocol.errors import Failure
from baton.router.grammar.constraint import Json

PROMPT_TOO_LONG = "prompt is too long"
"""Claude Code compacts its conversation when an error has these words."""

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(failure: Failure) -> Json:
    default_type = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.code == "context_length_exceeded" and not message.startswith(PROMPT_TOO_LONG):
        message = f"{PROMPT_TOO_LONG}: {message}"
    error = {"type": _TYPES.get(failure.status, default_type), "message": message}
    return {"type": "error", "error": error}
