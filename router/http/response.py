"""Sending a reply over HTTP, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.router.budget import Claim
from baton.router.dialects import Dialect
from baton.router.errors import ApiError, unexpected
from baton.router.http.silence import Silence
from baton.router.reply import Delta, Reply
from baton.router.whole_reply import WholeReply

_BIG_REPLY_TOKENS = 2000
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Otherwise nginx collects a stream's events before it sends any.
}


class ReplyResponse(Response):
    """Owns a `Reply` from its start, so that its generations end however the response does."""

    def __init__(
        self,
        dialect: Dialect[Any],
        start: Callable[[], Reply],
        keep_alive_seconds: float,
        tells_moves: bool = False,
    ) -> None:
        super().__init__()
        self._tells_moves = tells_moves
        self._moves_told = 0
        self._dialect = dialect
        self._start = start
        self._keep_alive_seconds = keep_alive_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim: Claim = scope["claim"]
        whole = None if self._dialect.body.stream else WholeReply(self._dialect.job, claim)
        reply = self._start()
        claim.settle()  # From here on, the workers' allowance bounds the prompts' tokens.
        try:
            if whole is None:
                # Without a task of its own, each token would wake every layer of the framework.
                await asyncio.create_task(self._stream(reply, send, scope["send_body"]))
            else:
                body = await self._whole(reply, whole)
                headers = reply.record.headers
                response = Response(body, headers=headers, media_type="application/json")
                await response(scope, receive, send)
        finally:
            # This also runs when the gate cancels the handler of a client that has left.
            reply.close()

    async def _whole(self, reply: Reply, whole: WholeReply) -> bytes:
        choices = whole.choices
        while not reply.over:
            whole.add(await reply.next_batch())

        def write() -> bytes:
            return encode(self._dialect.whole(choices))

        if _is_big(chain.from_iterable(choices)):
            return await asyncio.to_thread(write)
        return write()

    async def _stream(self, reply: Reply, send: Send, send_body: Send) -> None:
        dialect = self._dialect
        silence = Silence(self._keep_alive_seconds, reply.wake)
        with closing(silence):
            batch = await _first_batch(reply, silence)
            headers = _STREAM_HEADERS | reply.record.headers
            raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
            try:
                await self._send_deltas(reply, batch, silence, send_body)
                last = dialect.last_events()
            except ApiError as error:
                reply.record.failure = error.failure
                last = dialect.failure_events(error.failure)
            except Exception as error:
                reply.record.failure = unexpected(error)
                last = dialect.failure_events(reply.record.failure)
        body = b"".join(map(dialect.frame, last)) + dialect.end_of_stream
        await send({"type": "http.response.body", "body": body})

    async def _send_deltas(
        self, reply: Reply, batch: list[Delta], silence: Silence, send_body: Send
    ) -> None:
        """Send `batch` and all that follow it, with a keep-alive in each long silence."""
        while True:
            if _is_big(batch):
                body = await asyncio.to_thread(self._frames, batch)
            else:
                body = self._frames(batch)
            if self._tells_moves:
                body = self._new_moves(reply) + body
            # Tokens do not end a silence unless they give bytes, which a held tool call's do not.
            if not body and silence.is_long:
                body = self._dialect.keep_alive()
            if body:
                await send_body({"type": "http.response.body", "body": body, "more_body": True})
                silence.restart()
            if reply.over:
                return
            batch = await reply.next_batch()

    def _new_moves(self, reply: Reply) -> bytes:
        """These are comments, which readers of server-sent events skip."""
        moves = reply.record.journey.moves[self._moves_told :]
        self._moves_told += len(moves)
        return b"".join(b": moved %b\n\n" % encode(move._asdict()) for move in moves)

    def _frames(self, batch: list[Delta]) -> bytes:
        dialect = self._dialect
        frames = [dialect.frame(event) for delta in batch for event in dialect.events(delta)]
        return b"".join(frames)


async def _first_batch(reply: Reply, silence: Silence) -> list[Delta]:
    """Wait until a stream's headers are due. A refusal raises here, and so gets its status code.

    They are due with the first token, or after a long wait if the request can no longer be refused.
    """
    while True:
        batch = await reply.next_batch()
        if batch or (silence.is_long and reply.accepted):
            return batch


def _is_big(deltas: Iterable[Delta]) -> bool:
    """Say whether these must be encoded on a thread, so that they pause no other stream."""
    tokens = 0
    for delta in deltas:
        tokens += 1 + len(delta.prompt_logprobs)
    return tokens > _BIG_REPLY_TOKENS
