"""Serving a request on another version of its model, when its own has gone before it began."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.router.errors import ApiError
from baton.router.fleet.dispatch import VERSION_GONE

_MOST_MOVES = 3


class AcrossVersions(Response):
    """A response that is prepared anew if that happens, since the tokenizer may have changed too."""

    def __init__(self, first: Response, again: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._first = first
        self._again = again

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._first
        for _ in range(_MOST_MOVES):
            try:
                return await response(scope, receive, send)
            except ApiError as error:
                # A response raises only as long as it has sent nothing.
                if error.failure is not VERSION_GONE:
                    raise
            response = await self._again()
        return await response(scope, receive, send)
