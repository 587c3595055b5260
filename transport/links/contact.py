"""Staying in touch with the worker at one address."""

from baton.protocol.messages import Hello, Message, Status
from baton.transport.links.clock import Clock
from baton.transport.links.link import Handler, Link, Network, Payload, WireError

SILENT_AFTER_SECONDS = 2.0
"""New work avoids a worker that has been quiet this long. Running work waits for a lost link."""
_REDIAL_SECONDS = 0.2
_NO_SOCKET_SECONDS = 1.0


class Contact:
    """Owns the link to one address, and dials again whenever that is lost.

    A link leads to one incarnation of a worker, so `status` is forgotten with the link.
    """

    def __init__(self, address: str, network: Network, handler: Handler, clock: Clock) -> None:
        self.address = address
        self.link: Link | None = None
        self.status: Status | None = None
        self.error: str | None = None
        """This says why the last link was lost, until a new one answers."""
        self.last_id: str | None = None
        """The id of the last worker that answered here."""
        self._network = network
        self._handler = handler
        self._clock = clock
        self._dial_at = 0.0

    @property
    def state(self) -> str:
        if self.link is None or self.status is None:
            return "unreachable"
        return "silent" if self.link.silence > SILENT_AFTER_SECONDS else self.status.state

    def tick(self) -> None:
        if self.link is None and self._clock() >= self._dial_at:
            try:
                self.link = self._network.dial(self.address, self)
            except WireError as error:
                self.error = str(error)
                self._dial_at = self._clock() + _NO_SOCKET_SECONDS
            else:
                self.link.send(Hello())

    def hang_up(self, reason: str) -> None:
        if self.link is not None:
            self.link.close(reason)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Status):
            self.status = message
            self.last_id = message.id
            self.error = None
        self._handler.on_message(link, message, payload)

    def on_lost(self, link: Link, reason: str) -> None:
        self.link = None
        self.status = None
        self.error = reason
        self._dial_at = self._clock() + _REDIAL_SECONDS
        self._handler.on_lost(link, reason)
