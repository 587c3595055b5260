"""Failures as the OpenAI API reports them."""

import logging
import traceback
from typing import Any

from baton.protocol.errors import Failure

log = logging.getLogger(__name__)

CLIENT_LEFT = Failure(499, "The client closed the connection.", "client_left")
INTERNAL_ERROR = Failure(
    500, "An unexpected error; the router's log has the details.", "internal_error"
)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Ends a request with `failure`, as an HTTP status or as a stream's last event."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def unexpected(error: Exception) -> Failure:
    """Log an error in one reply, without its message, which may quote the reply's text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a reply ended in an unexpected %s:\n%s", type(error).__name__, frames.rstrip())
    return INTERNAL_ERROR


def error_body(failure: Failure) -> dict[str, Any]:
    default_type = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {
        "message": failure.message,
        "type": _TYPES.get(failure.status, default_type),
        "param": failure.param,
        "code": failure.code,
    }
    return {"error": error}
