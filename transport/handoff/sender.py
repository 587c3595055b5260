"""The end of a hand-off that has the pages."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.protocol.door import Admitted
from baton.protocol.ledger import HANDOFF_SLOTS, TRANSFERS, Account, Entry
from baton.protocol.messages import Ack, Cancel, Chunk, Grant, Landed
from baton.protocol.requests import Prompt, Token
from baton.protocol.timeline import Timeline
from baton.transport.handoff.ends import End, Handoffs, OnEnd
from baton.transport.handoff.machine import Event, State
from baton.transport.handoff.pages import Exposure
from baton.transport.links.link import Flight, Link, Payload
from baton.transport.movers import CHUNK_BYTES, DEVICE_CHUNK_BYTES, mover_for, pages_in

_MOST_UNSENT = 8
"""The most parcels being made ready at once. A long cached prompt would else hold up the loop."""
_READ_WINDOW = 2
"""The most parcels of a read that have not landed. Either end may have streams to keep going."""
_READ_CHUNK_BYTES = 1 << 20
"""A read's pages come right after they were taken, when the system may not have backed them yet."""


class SenderProgress(NamedTuple):
    """How far the sender's worker has got with the prompt."""

    pages: Sequence[int]
    """Every page that the hand-off carries, in its order."""
    finished: int
    """How many of the first of them will not change again."""
    prompt_logprobs: Sequence[Token] = ()
    timeline: Timeline | None = None
    cached_tokens: int = 0


class Sender(End):
    """Exposes a prompt's finished pages chunk by chunk, and announces each to the receiver.

    Each parcel is a ledger entry, which goes back when the receiver says that it has landed.
    """

    _slot_kind = replace(HANDOFF_SLOTS, outlives_preemption=True)
    """A prompt is preempted only before it has finished a page, so its receiver need not know."""

    def __init__(
        self,
        handoffs: Handoffs,
        admitted: Admitted[Prompt],
        account: Account,
        link: Link,
        grant: Grant,
        on_end: OnEnd,
    ) -> None:
        super().__init__(handoffs, admitted, account, link, grant, on_end)
        handoffs.counters["senders_created"] += 1
        self._mover = mover_for(grant.transport, handoffs.pages.shard.tp_size, grant.tp_size)
        store = handoffs.pages.store
        large = store.on_device and grant.on_device and grant.transport != "zmq"
        small = _READ_CHUNK_BYTES if self.is_read else CHUNK_BYTES
        self._chunk_pages = pages_in(DEVICE_CHUNK_BYTES if large else small, store)
        self._progress = SenderProgress((), 0)
        self._pages_exposed = 0
        self._logprobs_sent = 0
        self._unsent: deque[tuple[Exposure, Entry]] = deque()
        """Parcels that not every rank has made ready yet."""
        self._unlanded: deque[Entry] = deque()
        self._flights: list[Flight] = []

    def send(self, progress: SenderProgress) -> None:
        self._progress = progress
        self.poll()

    def poll(self) -> None:
        while self.state is State.OPEN:
            if not self._send_ready_parcel() and not self._expose_next_parcel():
                break
        now = self._handoffs.clock()
        if self.state is State.OPEN and self._pages_moved < self._progress.finished:
            self._handoffs.waiting_on_mover[self] = None
            self.waiting_since = min(self.waiting_since, now)
        else:
            self._handoffs.waiting_on_mover.pop(self, None)
            # While more of the prompt is being computed, the sender waits for nobody.
            self.waiting_since = now if self.state is State.COMPLETE else math.inf

    def on_message(self, message: Chunk | Landed | Ack | Cancel, payload: Payload) -> None:
        if isinstance(message, Landed) and self._unlanded:
            self._account.give_back_entry(self._unlanded.popleft())
            if self.is_read:
                self._handoffs.note_read(self.link)
        elif isinstance(message, Ack):
            self._apply(Event.ACK)
            if self.state is State.DONE:
                self._confirm()
        elif isinstance(message, Cancel) and message.damaged:
            self.damaged = True
            self.fail("the receiver found a page damaged")
        elif isinstance(message, Cancel):
            # This is no failure of the sender's. Most often the client has left.
            self._account.close()
        else:
            super().on_message(message, payload)

    def _expose_next_parcel(self) -> bool:
        """Expose the next finished pages. Return False if none is due or there is no room."""
        end = min(self._progress.finished, self._pages_exposed + self._chunk_pages)
        due = self._progress.pages[self._pages_exposed : end]
        window_is_full = self.is_read and len(self._unsent) + len(self._unlanded) >= _READ_WINDOW
        if not due or len(self._unsent) >= _MOST_UNSENT or window_is_full:
            return False
        exposure = self._handoffs.pages.expose(
            self._mover, due, id(self.link), self._grant.checksums
        )
        if not exposure.parcel.count:
            return False
        withdraw = partial(self._handoffs.withdraw, exposure, self._account)
        self._unsent.append((exposure, self._account.enter(TRANSFERS, 1, withdraw)))
        self._pages_exposed += exposure.parcel.count
        return True

    def _send_ready_parcel(self) -> bool:
        """Announce the oldest parcel, if every rank has made it ready. Return whether one was."""
        if not self._unsent or not self._unsent[0][0].done:
            return False
        exposure, entry = self._unsent.popleft()
        parcel = exposure.parcel
        self._unlanded.append(entry)
        progress = self._progress
        chunk = Chunk(
            handoff_id=self._id,
            first=self._pages_moved,
            count=parcel.count,
            checksums=tuple(exposure.checksums) if self._grant.checksums else (),
            places=tuple(parcel.places),
            prompt_logprobs=tuple(progress.prompt_logprobs[self._logprobs_sent :]),
            timeline=progress.timeline,
            cached_tokens=progress.cached_tokens,
        )
        self._logprobs_sent = len(progress.prompt_logprobs)
        flight = self.link.send(chunk, parcel.payload)
        if flight is not None and parcel.payload:
            # The link reads the pool only when the bytes leave, which may be after an abort.
            self._account.pin(flight)
            exposure.flight = flight
            self._flights.append(flight)
            self._handoffs.flights.append((flight, self._account))
        self._moved(parcel.count, len(progress.pages), "kv_bytes_sent")
        return True

    def _confirm(self) -> None:
        # The bytes have arrived, so they have left, whether or not the link has said so yet.
        for flight in self._flights:
            self._account.unpin(flight)
        if not self._grant.checksums:
            self.link.send(Ack(self._id))
