"""Sending a reply over HTTP, whole or as server-sent events. However it ends, its generations end with it."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.dialects import Dialect
from router.errors import CLIENT_LEFT, ApiError
from router.reply import Delta, Reply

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
                await Response(body, headers=reply.record.headers, media_type="application/json")(scope, receive, send)
        finally:
            reply.close()
            watcher.cancel()

    async def _whole(self, reply: Reply) -> bytes:
        choices: list[list[Delta]] = [[] for _ in range(reply.choices)]
        async for batch in reply.batches():
            for delta in batch:
                choices[delta.index].append(delta)
        return await _beside_streams(lambda: encode(self._dialect.whole(choices)), chain.from_iterable(choices))

    async def _stream(self, reply: Reply, send: Send) -> None:
        dialect, batches = self._dialect, reply.batches()

        async def send_body(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def send_batch(batch: list[Delta]) -> None:
            events = (event for delta in batch for event in dialect.events(delta))
            await send_body(await _beside_streams(lambda: b"".join(map(dialect.frame, events)), batch))

        # The headers wait for the first token, so that a worker's refusal is still a real status code.
        first = await anext(batches)
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw_headers = [(name.encode(), value.encode()) for name, value in (headers | reply.record.headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        try:
            await send_batch(first)
            async for batch in batches:
                await send_batch(batch)
            last = dialect.last_events()
        except ApiError as error:
            reply.record.failure = error.failure
            last = dialect.failure_events(error.failure)
        await send_body(b"".join(map(dialect.frame, last)) + dialect.end_of_stream, more=False)


async def _beside_streams(write: Callable[[], bytes], deltas: Iterable[Delta]) -> bytes:
    """Write much on a thread, so that it pauses no other stream."""
    big = sum(1 + len(delta.scores) for delta in deltas) > _BIG_REPLY_TOKENS
    return await asyncio.to_thread(write) if big else write()


async def _close_when_client_leaves(receive: Receive, reply: Reply) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reply.close(CLIENT_LEFT)
