"""A link delivers every message once and in order, or it is lost and both ends learn so.

A lost link is never repaired, so nothing above it has to ask whether a message arrived. Whatever
depended on it is ended, and a new link starts from nothing.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from baton.protocol import wire
from baton.protocol.messages import Beat, Goodbye, Message
from baton.transport.links.clock import Clock

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25
_SLOWEST_BEAT_SECONDS = 1.25

Payload = Sequence[memoryview]
"""Bytes that travel behind a message without being copied into it."""


class Flight(Protocol):
    """A payload on its way out."""

    @property
    def done(self) -> bool:
        """Whether its memory may be reused."""


class WireError(Exception):
    """A frame could not be queued, which costs the link, or there is no socket for a new link."""


class Wire(Protocol):
    """The connection under a link: a ZMQ socket, or the simulator's stand-in for one."""

    def send(self, frame: bytes, payload: Payload) -> Flight | None:
        """Queue a frame without blocking, or raise `WireError`."""

    def close(self) -> None: ...


class Handler(Protocol):
    """Whoever takes a link's messages, and is told once if the link is lost."""

    def on_message(self, link: "Link", message: Message, payload: Payload) -> None: ...

    def on_lost(self, link: "Link", reason: str) -> None: ...


class Network(Protocol):
    """Where a process gets its links from."""

    counters: Counter[str]

    def dial(self, address: str, handler: Handler) -> "Link":
        """Start a link, or raise `WireError`."""

    def wake(self) -> None:
        """Have the loop that reads the links look again for work. Any thread may call this."""


class Link:
    """One end of a link. It numbers messages, sends heartbeats, and closes on a gap or on silence.

    It does no I/O of its own, so that the simulator can run it: its `Wire` moves the frames.
    """

    def __init__(
        self,
        wire: Wire,
        handler: Handler,
        clock: Clock,
        timeout: float,
        counters: Counter[str],
        follows: bool = False,
    ) -> None:
        """An end that `follows` beats less often for a peer that does, which has many links."""
        self.lost = False
        self._wire = wire
        self._handler = handler
        self._clock = clock
        self._timeout = timeout
        self._counters = counters
        self._follows = follows
        self._beat_seconds = BEAT_SECONDS
        self._sent = self._received = 0
        self._last_sent = self._last_heard = clock()
        self._send_error: str | None = None

    @property
    def silence(self) -> float:
        return self._clock() - self._last_heard

    def send(self, message: Message, payload: Payload = ()) -> Flight | None:
        """Send a message.

        This never raises and never calls the handler. A failure is reported at the next tick.
        """
        if self.lost or self._send_error:
            return None
        frame = wire.encode(self._sent, message)
        self._sent += 1
        self._last_sent = self._clock()
        try:
            return self._wire.send(frame, payload)
        except WireError as error:
            self._send_error = str(error)
            return None

    def receive(self, frame: bytes | memoryview, payload: Payload) -> None:
        if self.lost:
            return
        try:
            number, message = wire.decode(frame)
        except wire.MalformedFrame as error:
            self.drop_frame(str(error))
            return
        if isinstance(message, Goodbye):
            self.close(f"the peer closed the link: {message.reason}")
        elif number != self._received:
            self.close("messages were lost")
        else:
            self._received += 1
            now = self._clock()
            if self._follows:
                # A peer that beats slowly has many links, and each of our beats costs it time.
                pace = 1.25 * (now - self._last_heard)
                self._beat_seconds = min(max(pace, BEAT_SECONDS), _SLOWEST_BEAT_SECONDS)
            self._last_heard = now
            if not isinstance(message, Beat):
                self._handler.on_message(self, message, payload)

    def drop_frame(self, reason: str) -> None:
        self._counters["frames_dropped"] += 1
        log.warning("dropped a frame and its link: %s", reason)
        self.close(reason)

    def tick(self) -> None:
        if self._send_error:
            self.close(self._send_error)
        elif self.silence > self._timeout:
            self.close(f"no answer for {self._timeout:g} s")
        elif self._clock() - self._last_sent >= self._beat_seconds:
            self.send(Beat())

    def close(self, reason: str) -> None:
        if not self.lost:
            self.leave(reason)
            self._handler.on_lost(self, reason)

    def leave(self, reason: str) -> None:
        """Close without telling the handler, as a process does when it ends."""
        self.send(Goodbye(reason))
        self.lost = True
        self._wire.close()
