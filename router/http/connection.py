"""One client's HTTP/1.1 connection."""

import asyncio
import ssl
from typing import Any

import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from msgspec.json import encode
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from baton.protocol.errors import Failure
from baton.router.budget import Budget, Claim
from baton.router.errors import error_body
from baton.router.http import tls
from baton.router.http.clients import Clients, Stage
from baton.router.http.pacing import PacedFlow, Pacer
from baton.router.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED, SHORT_BODY_BYTES

_TOO_LARGE = Failure(
    431,
    f"A request's head may have {MAX_HEAD_BYTES >> 10} KiB and {MAX_HEADERS} headers.",
    "head_too_large",
)


class HttpConfig(uvicorn.Config):
    """uvicorn hands this to each connection, so it carries what they share."""

    budget: Budget
    clients: Clients
    pacer: Pacer
    head_seconds: float
    tls: ssl.SSLContext | None


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, with bounds on a request's head, and with no upgrades.

    Each request finds its `claim` on the memory budget in its scope, and `start_work`, which
    keeps the connection from being displaced.

    Java's client offers `Upgrade: h2c` on plain HTTP. The parser takes all that follows such a head
    for the other protocol, so the body would be lost. Here, the head is parsed again without the
    offer, and the body after it.
    """

    config: HttpConfig
    flow: PacedFlow
    _plain_head = b""
    """The head that has just offered an upgrade, without that offer."""
    _room = MAX_HEAD_BYTES
    """The parser may take this many more bytes before it gives a whole head or some body."""
    _head_timer: asyncio.TimerHandle | None = None
    _at_work: object = None
    """This is the claim of the request that keeps the connection from being displaced."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = PacedFlow(transport, self.config.pacer)
        self._app = self.app
        self.app = self._serve
        self.config.clients.add(self)
        self._time_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.config.clients.remove(self)
        self._stop_timers()
        # These refer back to the connection, and so would keep it until a full collection.
        self.app = self._app
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        if len(data) > SHORT_BODY_BYTES:
            self.flow.give_way()
        rest = memoryview(data)
        try:
            while rest and not self.transport.is_closing():
                piece, rest = rest[: self._room], rest[self._room :]
                self._room -= len(piece)
                again = self._parse(piece)
                if again:
                    rest = memoryview(again + rest)
                if not self._room or len(self.headers or ()) > MAX_HEADERS:
                    self.dismiss(_TOO_LARGE)
        except HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def dismiss(self, failure: Failure) -> None:
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()
            return
        if self._is_serving:
            awaits_reply = not self.cycle.response_started and not self.pipeline
            self.cycle.disconnected = True
        else:
            awaits_reply = self._head_timer is not None and self.scope is not None
        if awaits_reply:
            self.transport.write(_last_response(failure))
        self.transport.close()
        if self.config.tls:
            self.loop.call_later(tls.LAST_WORDS_SECONDS, self.transport.abort)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unset_keepalive_if_required()
        if self._head_timer is None:
            self._time_head()

    def on_headers_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        if len(self.headers) > MAX_HEADERS:
            self.dismiss(_TOO_LARGE)
        elif len(self.pipeline) >= MAX_PIPELINED:
            self.transport.abort()
        elif self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._plain_head = self._head_without_upgrade()
        elif not self.transport.is_closing():
            self._stop_timers()
            self.config.clients.move(self, Stage.UPLOADING)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        if not self.transport.is_closing():
            self.config.clients.move(self, Stage.UPLOADING)
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        if not self._plain_head and not self.transport.is_closing():
            self.config.clients.move(self, Stage.IDLE)
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # A refused request leaves some of its body unread.
        super().on_response_complete()

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    async def _serve(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        clients = self.config.clients

        def start_work() -> None:
            clients.start_work(self)
            self._at_work = claim

        claim = Claim(self.config.budget)
        send = tls.in_pieces(send) if self.config.tls else send
        try:
            await self._app(scope | {"claim": claim, "start_work": start_work}, receive, send)
            # A reply holds its memory until the client has taken it.
            if self.flow.write_paused:
                await self.flow.drain()
        finally:
            claim.close()
            if self._at_work is claim:
                clients.end_work(self)

    def _time_head(self) -> None:
        self._head_timer = self.loop.call_later(self.config.head_seconds, self._on_late_head)

    def _on_late_head(self) -> None:
        if self._is_serving:
            self._time_head()  # Reading may be paused while an earlier request is served.
            return
        limit = f"{self.config.head_seconds:g} s (--http-timeout-head)"
        message = f"The request's head did not arrive within {limit}."
        self.dismiss(Failure(408, message, "head_timeout"))

    def _stop_timers(self) -> None:
        self._unset_keepalive_if_required()
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _parse(self, data: memoryview) -> bytes:
        """Feed the parser, and return what must be parsed again."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            head, self._plain_head = self._plain_head, b""
            end_of_head: int = upgrade.args[0]
            # After `Connection: close`, the old parser would take no more.
            self.parser = HttpRequestParser(self)
            return head + data[end_of_head:]
        return b""

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"


def _last_response(failure: Failure) -> bytes:
    """Write an error for a request that may have no route yet, and so has no dialect."""
    body = encode(error_body(failure))
    head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    if failure.status == 429:
        head += b"retry-after: 1\r\n"
    return STATUS_LINE[failure.status] + head + b"connection: close\r\n\r\n" + body
