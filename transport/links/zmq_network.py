"""Links over ZMQ, on an asyncio loop."""

import asyncio
import logging
import math
import socket
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import cast

import zmq
from zmq.utils.monitor import parse_monitor_message

from baton.transport.links.clock import Clock
from baton.transport.links.link import Flight, Handler, Link, Payload, WireError
from baton.transport.links.secret import ClusterKeys
from baton.transport.settings import LinkSettings

log = logging.getLogger(__name__)

FILES_PER_LINK = 4
"""A dialled link has a connection, a socket, and the two sockets of that one's monitor."""
SHUTTING_DOWN = "it is shutting down"
MAX_ACCEPTED_FRAME_BYTES = 32 << 20
CUT_OFF_BYTES = 512 << 20
"""ZMQ itself drops a connection at a frame this large, before it has been read."""
_QUEUED_MESSAGES = 100_000
_MESSAGES_PER_TURN = 16
_SECONDS_PER_TURN = 0.002
"""A message may have pages copied, and a step's output must not wait behind many of those."""
_LINKS_PER_TICK = 100
_LONGEST_ROUND_SECONDS = 1.0
_READABLE = int(zmq.POLLIN)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

_HANDSHAKE_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_NOT_CONNECTED = zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_CONNECTION_ENDED = _NOT_CONNECTED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_REFUSED


class _Watched:
    """A ZMQ socket whose messages go to a callback."""

    def __init__(
        self, socket: zmq.Socket[bytes], on_frames: Callable[[list[memoryview]], None]
    ) -> None:
        self.socket = socket
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._read_scheduled = False
        self._loop.add_reader(self._descriptor, self.read)
        self._read_soon()

    def read(self) -> None:
        self._read_scheduled = False
        turn_ends = time.monotonic() + _SECONDS_PER_TURN
        for _ in range(_MESSAGES_PER_TURN):
            # This runs after every send, and asking is far cheaper than a receive that raises.
            if self.socket.closed or not cast(int, self.socket.get(zmq.EVENTS)) & _READABLE:
                return
            try:
                frames = self.socket.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            self._on_frames([frame.buffer for frame in frames])
            if time.monotonic() > turn_ends:
                break
        self._read_soon()

    def send(self, head: list[bytes], payload: Payload = ()) -> Flight | None:
        # ZMQ's descriptor is edge-triggered, and a send may consume the edge of an arrival.
        self._read_soon()
        try:
            frames: list[bytes | memoryview] = [*head, *payload]
            last = frames.pop()
            for index, frame in enumerate(frames):
                self.socket.send(frame, _MORE, copy=index < len(head))
            # Frames leave in order, so the last one's tracker covers the whole payload.
            flight: Flight | None = self.socket.send(
                last, zmq.NOBLOCK, copy=not payload, track=bool(payload)
            )
        except zmq.Again:
            raise WireError("the peer takes no more messages") from None
        except zmq.ZMQError:
            raise WireError("the connection closed") from None
        return flight

    def close(self, linger_ms: int = 0) -> None:
        self._loop.remove_reader(self._descriptor)
        self.socket.close(linger_ms)

    def _read_soon(self) -> None:
        if not self._read_scheduled:
            self._read_scheduled = True
            self._loop.call_soon(self.read)


@dataclass(frozen=True)
class _Wire:
    """A link's way out through a socket, which other links may share."""

    watched: _Watched
    route: list[bytes]
    """On a ROUTER socket this holds the peer's identity frame. On a DEALER it is empty."""
    close: Callable[[], None]

    def send(self, frame: bytes, payload: Payload) -> Flight | None:
        return self.watched.send([*self.route, frame], payload)


class ZmqNetwork:
    """Owns a process's ZMQ sockets and links.

    Each link that it dials has a DEALER socket, and all those that it accepts share a ROUTER.
    """

    def __init__(self, settings: LinkSettings, clock: Clock, survives_errors: bool = False) -> None:
        """If it `survives_errors`, a handler's exception is logged and costs only that link.

        A worker must not survive one, since its pages would be in doubt.
        """
        self._survives_errors = survives_errors
        self.counters: Counter[str] = Counter(frames_dropped=0, handshakes_refused=0)
        self.after_reading: Callable[[], None] = lambda: None
        """This is called after each message has been handled, and by `wake`."""
        self._timeout = settings.peer_timeout
        self._keys = ClusterKeys(settings.cluster_secret) if settings.cluster_secret else None
        self._clock = clock
        self._loop: asyncio.AbstractEventLoop | None = None
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._links: OrderedDict[object, Link] = OrderedDict()
        self._ticked_at = clock()
        self._listening: list[_Watched] = []
        self._monitors = 0

    def listen(
        self, bound: socket.socket, handler: Handler, largest_frame: int = MAX_ACCEPTED_FRAME_BYTES
    ) -> None:
        """Accept links on a socket that already listens, which ZMQ takes over."""
        if self._keys is not None:
            self._authenticate_dialers(self._keys)
        router = self._socket(zmq.ROUTER)
        router.router_mandatory = True  # Without this, a send to a closed connection would succeed.
        router.ipv6 = bound.family == socket.AF_INET6
        if self._keys is not None:
            self._keys.secure_listener(router)
        bound.setblocking(False)
        router.use_fd = bound.detach()

        def on_frames(frames: list[memoryview]) -> None:
            route = bytes(frames[0])
            if route not in self._links:
                wire = _Wire(watched, [route], partial(self._forget, route))
                # The dialer decides what to do about silence, so its timeout must come first.
                timeout = 2 * self._timeout
                self._links[route] = Link(
                    wire, handler, self._clock, timeout, self.counters, follows=True
                )
            if len(frames) != 2 or len(frames[1]) > largest_frame:
                self._links[route].drop_frame("a frame is oversized or has stray parts")
            else:
                self._links[route].receive(frames[1], ())
            self.after_reading()

        def on_refusal(_event: int) -> None:
            self.counters["handshakes_refused"] += 1

        watched = _Watched(router, on_frames)
        monitor = self._monitor(router, _HANDSHAKE_REFUSED, on_refusal)
        self._listening += [watched, monitor]
        router.bind("tcp://127.0.0.1:*")  # With `use_fd` set, ZMQ ignores this address.

    def dial(self, address: str, handler: Handler) -> Link:
        try:
            dealer = self._socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise _no_socket(error) from None
        dealer.ipv6 = address.startswith("[")
        dealer.reconnect_ivl = 60_000  # ZMQ never reconnects, as the monitor ends the link first.
        if self._keys is not None:
            self._keys.secure_dialer(dealer)
        connected = False

        def on_event(event: int) -> None:
            nonlocal connected
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                connected = True
            elif connected:
                # What the peer sent before it closed is still delivered.
                while not dealer.closed and dealer.poll(0):
                    watched.read()
                link.close("the connection closed")
            elif event & _NOT_CONNECTED:
                link.close("nothing accepts connections there")
            else:
                hint = "is it a Baton worker, with the same --cluster-secret?"
                link.close(f"the handshake failed: {hint}")

        def on_frames(frames: list[memoryview]) -> None:
            try:
                link.receive(frames[0], frames[1:])
            except Exception as error:
                self._on_error(link, error)
            self.after_reading()

        def close() -> None:
            self._forget(watched)
            dealer.disable_monitor()
            monitor.close()
            watched.close()

        events = _CONNECTION_ENDED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        try:
            monitor = self._monitor(dealer, events, on_event)
        except zmq.ZMQError as error:
            dealer.close(0)
            raise _no_socket(error) from None
        watched = _Watched(dealer, on_frames)
        link = Link(_Wire(watched, [], close), handler, self._clock, self._timeout, self.counters)
        self._links[watched] = link
        try:
            dealer.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            reason = f"it is not an address ({error.strerror})"
            asyncio.get_running_loop().call_soon(link.close, reason)
        return link

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop may have ended.
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self.after_reading)

    def tick(self) -> None:
        """Tick each link. With hundreds, they take turns, and so beat less often."""
        now = self._clock()
        round_seconds = min(_LONGEST_ROUND_SECONDS, self._timeout / 4)
        due = math.ceil(len(self._links) * (now - self._ticked_at) / round_seconds)
        self._ticked_at = now
        for key, link in list(islice(self._links.items(), max(due, _LINKS_PER_TICK))):
            if isinstance(key, _Watched) and link.silence > self._timeout:
                key.read()  # A burst of other work may have kept the loop from its messages.
            if link.lost:
                continue
            self._links.move_to_end(key)
            try:
                link.tick()
            except Exception as error:
                self._on_error(link, error)

    def close(self, reason: str = SHUTTING_DOWN) -> None:
        """Say goodbye on every link, and give what is queued on accepted ones a moment to leave."""
        for link in list(self._links.values()):
            link.leave(reason)
        for watched in self._listening:
            watched.close(linger_ms=500)
        self._context.term()

    def _on_error(self, link: Link, error: Exception) -> None:
        if not self._survives_errors:
            raise error
        log.error("dropping a link after an unexpected error", exc_info=error)
        # A message may be half handled, so the link's streams must resume from what they have.
        link.close("an unexpected error; the log has the details")

    def _forget(self, key: object) -> None:
        del self._links[key]

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        self._loop = asyncio.get_running_loop()
        made = self._context.socket(kind)
        made.sndhwm = made.rcvhwm = _QUEUED_MESSAGES
        made.maxmsgsize = CUT_OFF_BYTES
        # When a frozen peer stops reading, this ends its connection and frees the pages queued.
        made.tcp_maxrt = int(2000 * self._timeout)
        return made

    def _monitor(
        self, subject: zmq.Socket[bytes], events: int, on_event: Callable[[int], None]
    ) -> _Watched:
        def on_frames(frames: list[memoryview]) -> None:
            on_event(parse_monitor_message([*map(bytes, frames)])["event"])

        self._monitors += 1
        reports = subject.get_monitor_socket(events, f"inproc://monitor-{self._monitors}")
        return _Watched(reports, on_frames)

    def _authenticate_dialers(self, keys: ClusterKeys) -> None:
        def answer(frames: list[memoryview]) -> None:
            watched.send(keys.authenticate([*map(bytes, frames)]))

        requests = self._context.socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")  # ZMQ asks about each handshake at this address.
        watched = _Watched(requests, answer)
        self._listening.append(watched)


def _no_socket(error: zmq.ZMQError) -> WireError:
    return WireError(f"no socket could be opened ({error.strerror}); is `ulimit -n` too low?")
