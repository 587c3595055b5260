"""An error as an HTTP response, in the shape that the request's client can read."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from baton.protocol.errors import Failure
from baton.router.dialects.anthropic.errors import anthropic_error
from baton.router.errors import error_body


def speaks_anthropic(scope: Scope) -> bool:
    """Go by the path, or on a route that both APIs have, by the header of Anthropic's clients."""
    path: str = scope["path"]
    if path.startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def error_response(scope: Scope, failure: Failure, headers: dict[str, str]) -> JSONResponse:
    """Make the response, and note the failure in the request's record."""
    record = scope["record"]
    record.failure = failure
    body = error_body(failure)
    if speaks_anthropic(scope):
        body = anthropic_error(failure) | {"request_id": record.id}
    retry = {"retry-after": "1"} if failure.status in (429, 503) else {}
    return JSONResponse(body, failure.status, retry | headers)
