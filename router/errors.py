"""Failures as the OpenAI API reports them."""

from typing import Any

from baton.protocol.errors import Failure

CLIENT_LEFT = Failure(499, "The client closed the connection.", "client_left")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Ends a request with `failure`, as an HTTP status or as a stream's last event."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def error_body(failure: Failure) -> dict[str, Any]:
    default_type = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {
        "message": failure.message,
        "type": _TYPES.get(failure.status, default_type),
        "param": failure.param,
        "code": failure.code,
    }
    return {"error": error}
