"""Serving under a proxy's path, as with vLLM's --root-path."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_NAME_THEIR_OWN_URL = ("/docs", "/openapi.json")


class RootPath:
    """ASGI middleware that strips the path if the proxy has not, so the gate sees the true route."""

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app = app
        self._root = root.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == self._root:
            # The page's URLs are relative, so it needs the slash.
            await RedirectResponse(f"{self._root}/")(scope, receive, send)
            return
        if scope["path"].startswith(f"{self._root}/"):
            scope["path"] = scope["path"].removeprefix(self._root)
        if scope["path"] in _NAME_THEIR_OWN_URL:
            scope["root_path"] = self._root
        await self._app(scope, receive, send)
