"""What every HTTP request passes first: its id, its record, its API key and that key's limits."""

import re
import secrets
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.protocol.errors import Failure
from baton.router.http.error_response import error_response, speaks_anthropic
from baton.router.http.hang_up import run_until_hang_up
from baton.router.metrics import Metrics
from baton.router.record import Record, Trace
from baton.router.settings import RouterSettings
from baton.router.tenants.keys import Keys
from baton.router.tenants.tenant import Tenant

OPEN_PATHS = ("/", "/health", "/live", "/metrics", "/docs", "/openapi.json")

_RECORDED_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_NO_KEY = Failure(
    401,
    "A valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
    "invalid_api_key",
)
_NOT_ADMIN = Failure(
    403, "Only a key with admin = true may flush every tenant's cache.", "permission_denied"
)


class Gate:
    """ASGI middleware that checks the API key, and opens and closes each request's `Record`.

    The handlers find the `tenant`, the `record` and `send_body` in the request's scope.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: RouterSettings,
        metrics: Metrics,
        draining: Callable[[], bool],
        trace: Trace | None = None,
    ) -> None:
        self._trace = trace
        self._metrics = metrics
        self._app = app
        self._needs_key = settings.needs_key
        self._keys = Keys(settings, metrics.set_tenants)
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
        scope["tenant"] = tenant = self._tenant(headers)
        # Starlette's routes also match with a newline at the end, which must not evade a check.
        path = scope["path"].removesuffix("\n")
        scope["record"] = record = Record(request_id, path, self._metrics, tenant or Tenant())
        try:
            app = _refusal(scope, path, tenant) or self._app
            await run_until_hang_up(app, scope, receive, send_with_headers)
        finally:
            if path in _RECORDED_PATHS:
                record.close()
                if self._trace:
                    self._trace(record, headers)

    def _tenant(self, headers: Headers) -> Tenant | None:
        """Return the tenant of the request's key, or None if it has no right one."""
        if not self._needs_key:
            return Tenant()  # A server without keys has one tenant.
        self._keys.refresh()
        scheme, _, key = headers.get("authorization", "").partition(" ")
        bearer = key if scheme.lower() == "bearer" else ""
        # Anthropic's clients may send both headers, with a placeholder in one of them.
        return self._keys.tenant_of(bearer) or self._keys.tenant_of(headers.get("x-api-key", ""))


def _refusal(scope: Scope, path: str, tenant: Tenant | None) -> Response | None:
    """Return the response for a request that may not pass."""
    if path in OPEN_PATHS:
        return None
    if tenant is None:
        return error_response(scope, _NO_KEY, {"www-authenticate": "Bearer"})
    if path == "/flush_cache" and not tenant.admin:
        return error_response(scope, _NOT_ADMIN, {})
    refusal = scope["record"].usage.admit(tenant) if path in _RECORDED_PATHS else None
    if refusal is None:
        return None
    return error_response(scope, refusal.failure, {"retry-after": str(refusal.retry_after)})
