"""What every HTTP request passes first: its id, its record, and its API key."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.protocol.errors import Failure
from baton.router.http.error_response import error_response, speaks_anthropic
from baton.router.metrics import Metrics
from baton.router.record import Record
from baton.router.settings import RouterSettings
from baton.router.tenants.tenant import Tenant

OPEN_PATHS = ("/", "/health", "/live", "/metrics", "/docs", "/openapi.json")

_RECORDED_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_NO_KEY = Failure(
    401,
    "A valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
    "invalid_api_key",
)


class Gate:
    """ASGI middleware that checks the API key, and opens and closes each request's `Record`.

    The handlers find the `tenant`, the `record` and `send_body` in the request's scope.
    """

    def __init__(
        self, app: ASGIApp, settings: RouterSettings, metrics: Metrics, draining: Callable[[], bool]
    ) -> None:
        self._metrics = metrics
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in settings.api_key]
        self._draining = draining

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # A client's id is only echoed and logged. Nothing inside Baton is keyed by it.
        given = headers.get("x-request-id", "")
        request_id = given if _USABLE_REQUEST_ID.fullmatch(given) else secrets.token_hex(16)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(b"x-request-id", request_id.encode())]
                if speaks_anthropic(scope):
                    added.append((b"request-id", request_id.encode()))
                if self._draining():
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        # A stream's tokens bypass the layers inside, which act only on a response's start.
        scope["send_body"] = send
        scope["tenant"] = self._tenant(headers)
        scope["record"] = record = Record(request_id, scope["path"], self._metrics)
        app = self._app
        if scope["tenant"] is None and scope["path"] not in OPEN_PATHS:
            app = error_response(scope, _NO_KEY, {"www-authenticate": "Bearer"})
        try:
            await app(scope, receive, send_with_headers)
        finally:
            if scope["path"] in _RECORDED_PATHS:
                record.close()

    def _tenant(self, headers: Headers) -> Tenant | None:
        """Return the tenant of the request's key, or None if it has no right one."""
        if not self._digests:
            return Tenant()  # A server without keys has one tenant.
        scheme, _, key = headers.get("authorization", "").partition(" ")
        bearer = key if scheme.lower() == "bearer" else ""
        # Anthropic's clients may send both headers, with a placeholder in one of them.
        return self._name_of(bearer) or self._name_of(headers.get("x-api-key", ""))

    def _name_of(self, key: str) -> Tenant | None:
        """Return a name for the key that does not reveal it, or None if the key is wrong."""
        # Digests have one length and all are compared, so timing says nothing about any key.
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return Tenant(digest.hex()[:32]) if matches else None
