"""Sending a reply over HTTP, whole or as server-sent events. However it ends, its generations end with it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import Failure
from router.dialects.common import Dialect, Json
from router.errors import ApiError, error_body
from router.reply import Delta, Reply

_CLIENT_LEFT = Failure(499, "The client closed the connection.", "client_left")
_BIG_REPLY_TOKENS = 2000


class ReplyResponse(Response):
    def __init__(self, dialect: Dialect[Any], start: Callable[[], Reply]) -> None:
        super().__init__()
        self._dialect = dialect
        self._start = start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._start()
        watcher = asyncio.create_task(_close_when_client_leaves(receive, reply))
        try:
            if self._dialect.body.stream:
                await self._stream(reply, send)
            else:
                body = await self._whole(reply)
                await Response(body, headers=reply.workers, media_type="application/json")(scope, receive, send)
        finally:
            reply.close()
            watcher.cancel()

    async def _whole(self, reply: Reply) -> bytes:
        choices: list[list[Delta]] = [[] for _ in range(reply.choices)]
        async for batch in reply.batches():
            for delta in batch:
                choices[delta.index].append(delta)
        if sum(map(len, choices)) > _BIG_REPLY_TOKENS:
            return await asyncio.to_thread(lambda: encode(self._dialect.reply(choices)))
        return encode(self._dialect.reply(choices))

    async def _stream(self, reply: Reply, send: Send) -> None:
        batches = reply.batches()
        # The headers wait for the first token, so that a worker's refusal is still a real status code.
        first = await anext(batches)
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache", **reply.workers}
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        async for piece in self._events(first, batches):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self, first: list[Delta], rest: AsyncIterator[list[Delta]]) -> AsyncIterator[bytes]:
        yield _as_events(map(self._dialect.chunk, first))
        try:
            async for batch in rest:
                yield _as_events(map(self._dialect.chunk, batch))
        except ApiError as error:
            # A stream that merely closes looks complete to the openai client.
            yield _as_events([error_body(error.failure)])
        else:
            yield _as_events(self._dialect.last_chunks())


def _as_events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % encode(chunk) for chunk in chunks)


async def _close_when_client_leaves(receive: Receive, reply: Reply) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reply.close(_CLIENT_LEFT)
