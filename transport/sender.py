"""The prefill end of a hand-off."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from protocol.door import Admitted
from protocol.ledger import Account
from protocol.messages import Ack, Cancel, Chunk, Grant, Landed
from protocol.requests import Token
from protocol.timeline import Timeline
from transport.handoff import End, Handoffs, OnEnd
from transport.link import Flight, Link, Payload
from transport.machine import Event, State
from transport.movers import CHUNK_BYTES, Parcel


class Progress(NamedTuple):
    """What prefill has so far."""

    pages: Sequence[int]
    """All that the hand-off carries, in its order."""
    finished: int
    """How many of the first of them will not change again."""
    scores: Sequence[Token] = ()
    timeline: Timeline | None = None
    cached_tokens: int = 0


class Sender(End):
    def __init__(
        self, handoffs: Handoffs, admitted: Admitted, account: Account, link: Link, grant: Grant, on_end: OnEnd
    ) -> None:
        self._parcels: deque[Parcel] = deque()
        super().__init__(handoffs, admitted, account, link, grant.handoff_id, on_end)
        handoffs.counters["senders_created"] += 1
        self._source = handoffs.movers.sources[grant.transport]
        self._checksums = grant.checksums
        self._flights: list[Flight] = []
        self._progress = Progress((), 0)
        self._scores_sent = 0

    def send(self, progress: Progress) -> None:
        self._progress = progress
        self.poll()

    def poll(self) -> None:
        longest = max(1, CHUNK_BYTES // self._handoffs.store.page_bytes)
        while self.state is State.OPEN and self._pages_moved < (finished := self._progress.finished):
            due = self._progress.pages[self._pages_moved : min(finished, self._pages_moved + longest)]
            if not (parcel := self._source.expose(due, self.link)).count:
                self._handoffs.waiting_on_mover[self] = None
                self.waiting_since = min(self.waiting_since, self._handoffs.clock())
                return
            self._send(parcel, due[: parcel.count])
        self._handoffs.waiting_on_mover.pop(self, None)
        self.waiting_since = self._handoffs.clock() if self.state is State.COMPLETE else math.inf

    def on_message(self, message: Chunk | Landed | Ack | Cancel, payload: Payload) -> None:
        if isinstance(message, Landed) and self._parcels:
            self._parcels.popleft().release()
        elif isinstance(message, Ack):
            self._apply(Event.ACK)
            if self.state is State.DONE:
                self._confirm()
        elif isinstance(message, Cancel) and message.damaged:
            self.damaged = True
            self.fail("the receiver found a page damaged")
        elif isinstance(message, Cancel):
            self._account.close()  # not a failure of this end: most often the client has left
        else:
            super().on_message(message, payload)

    def _send(self, parcel: Parcel, pages: Sequence[int]) -> None:
        self._parcels.append(parcel)
        checksums = self._handoffs.store.checksums(pages) if self._checksums else b""
        so_far = self._progress
        scores, self._scores_sent = tuple(so_far.scores[self._scores_sent :]), len(so_far.scores)
        news = (scores, so_far.timeline, so_far.cached_tokens)
        chunk = Chunk(self._id, self._pages_moved, len(pages), checksums, tuple(parcel.places), *news)
        flight = self.link.send(chunk, parcel.payload)
        if flight is not None and parcel.payload:
            self._account.pin(flight)
            self._flights.append(flight)
            self._handoffs.flights.append((flight, self._account))
        self._moved(len(pages), self._pages_moved + len(pages) == len(so_far.pages), "kv_bytes_sent")

    def _confirm(self) -> None:
        # The bytes have arrived, so they have left, whether or not the link has said so yet.
        for flight in self._flights:
            self._account.unpin(flight)
        if not self._checksums:
            self.link.send(Ack(self._id))

    def _release(self) -> None:
        while self._parcels:
            self._parcels.popleft().release()
        super()._release()
