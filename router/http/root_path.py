"""Serving under a proxy's path, as with vLLM's --root-path."""

from collections.abc import Iterable

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.protocol.errors import StartupError

_NAME_THEIR_OWN_URL = ("/docs", "/openapi.json")


class RootPath:
    """ASGI middleware that strips the path if the proxy has not, so the gate sees the true route."""

    def __init__(self, app: ASGIApp, root: str, paths: Iterable[str]) -> None:
        first = root.split("/")[1]
        if any(path.split("/")[1] == first for path in paths):
            raise StartupError(f"--root-path cannot start with /{first}, since some routes do")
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
