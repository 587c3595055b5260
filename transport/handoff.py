"""Senders and receivers: the two ends of a hand-off, with the clock, the links and the mover passed in.

decode                              prefill
Receiver ── Grant ────────────────▶ door, Sender
         ◀─ Chunk + pages ───────── after each step
verifies ── Ack ──────────────────▶ frees its pages
         ◀─ Cancel ───────────────▶ from either end, at any time
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from protocol.door import Admitted
from protocol.fingerprint import Fingerprint
from protocol.ledger import HANDOFF_SLOTS, Account
from protocol.messages import Ack, Cancel, Chunk, Grant, Message
from transport.clock import Clock
from transport.link import Flight, Link, Payload
from transport.machine import ENDED, Event, State, advance
from transport.mover import Mover, PageStore

_CHUNK_BYTES = 4 << 20
"""A link counts as silent while one message arrives, and landing it holds up the worker's loop, so each is small."""

OnEnd = Callable[[str | None], None]
"""Called once, with None or why the hand-off failed. Not called if its own request gave it up."""


@dataclass
class Handoffs:
    """One worker's live hand-offs."""

    store: PageStore
    mover: Mover
    fingerprint: Fingerprint
    clock: Clock
    timeout: float
    checksums: bool = True
    counters: Counter[str] = field(
        default_factory=lambda: Counter(
            senders_created=0, receivers_created=0, kv_bytes_sent=0, kv_bytes_received=0, checksum_failures=0
        )
    )
    live: dict[tuple[Link, str], "_End"] = field(default_factory=dict)
    flights: list[tuple[Flight, Account]] = field(default_factory=list)
    _progress_at: dict[Link, float] = field(default_factory=dict)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        """A message for a hand-off that has ended does nothing."""
        if isinstance(message, Chunk | Ack):
            self.note_progress(link)
        if isinstance(message, Chunk | Ack | Cancel) and (end := self.live.get((link, message.handoff_id))):
            end.on_message(message, payload)

    def note_progress(self, link: Link) -> None:
        """While a peer gets work done, the hand-offs in its queue are waiting, not dead."""
        self._progress_at[link] = self.clock()

    def on_lost(self, link: Link, reason: str) -> None:
        self._progress_at.pop(link, None)
        for end in [end for end in self.live.values() if end.link is link]:
            end.fail(reason)

    def tick(self) -> None:
        for end in list(self.live.values()):
            if self.clock() - max(end.waiting_since, self._progress_at.get(end.link, 0)) > self.timeout:
                end.fail(f"no progress for {self.timeout:g} s")
        flights, self.flights = self.flights, []
        for flight, account in flights:
            if flight.done:
                account.unpin(flight)
            else:
                self.flights.append((flight, account))


class _End:
    def __init__(
        self, handoffs: Handoffs, admitted: Admitted, account: Account, link: Link, handoff_id: str, on_end: OnEnd
    ) -> None:
        if not isinstance(admitted, Admitted):
            raise TypeError("only a request that has passed the door can take part in a hand-off")
        self.link = link
        self.state = State.OPEN
        self.waiting_since = math.inf
        self._handoffs = handoffs
        self._account = account
        self._id = handoff_id
        self._on_end = on_end
        self._pages_moved = 0
        handoffs.live[link, handoff_id] = self
        account.enter(HANDOFF_SLOTS, 1, self._release)

    def on_message(self, message: Chunk | Ack | Cancel, payload: Payload) -> None:
        self.fail(message.reason if isinstance(message, Cancel) else f"an unexpected {type(message).__name__}")

    def fail(self, reason: str) -> None:
        self._apply(Event.FAULT, reason)

    def _apply(self, event: Event, reason: str | None = None) -> None:
        before, self.state = self.state, advance(self.state, event)
        if self.state in ENDED and before not in ENDED:
            self._account.give_back(HANDOFF_SLOTS)
            self._on_end(None if self.state is State.DONE else reason or f"{event.name} while {before.name}")

    def _moved(self, pages: int, last: bool, counter: str) -> None:
        self._pages_moved += pages
        self._handoffs.counters[counter] += pages * self._handoffs.store.page_bytes
        self._apply(Event.LAST_CHUNK if last else Event.CHUNK)

    def _release(self) -> None:
        del self._handoffs.live[self.link, self._id]
        self.state = advance(self.state, Event.FAULT)
        if self.state is State.FAILED:
            self.link.send(Cancel(self._id, "the other end gave the hand-off up"))


class Sender(_End):
    def __init__(
        self, handoffs: Handoffs, admitted: Admitted, account: Account, link: Link, grant: Grant, on_end: OnEnd
    ) -> None:
        super().__init__(handoffs, admitted, account, link, grant.handoff_id, on_end)
        handoffs.counters["senders_created"] += 1
        self._tokens = len(admitted.request.prompt) - 1
        self._checksums = grant.checksums
        self._flights: list[Flight] = []

    def send_computed(self, pages: Sequence[int], computed: int) -> None:
        """Send those of the prompt's `pages` that its first `computed` tokens have finished."""
        store, page_size = self._handoffs.store, self._handoffs.fingerprint.page_size
        finished = len(pages) if computed == self._tokens else computed // page_size
        while self.state is State.OPEN and self._pages_moved < finished:
            end = min(finished, self._pages_moved + max(1, _CHUNK_BYTES // store.page_bytes))
            piece = pages[self._pages_moved : end]
            if end == len(pages) and self._tokens % page_size:
                store.clear_tail(pages[-1], self._tokens % page_size)  # it holds an earlier request's KV
            chunk = Chunk(self._id, self._pages_moved, len(piece), store.checksums(piece) if self._checksums else b"")
            if (flight := self._handoffs.mover.send(self.link, chunk, piece)) is not None:
                self._account.pin(flight)
                self._flights.append(flight)
                self._handoffs.flights.append((flight, self._account))
            self._moved(len(piece), end == len(pages), "kv_bytes_sent")
        if self.state is State.COMPLETE:
            self.waiting_since = self._handoffs.clock()

    def on_message(self, message: Chunk | Ack | Cancel, payload: Payload) -> None:
        if not isinstance(message, Ack):
            super().on_message(message, payload)
            return
        self._apply(Event.ACK)
        if self.state is State.DONE:
            # The bytes have arrived, so they have left, whether or not the mover has said so yet.
            for flight in self._flights:
                self._account.unpin(flight)


class Receiver(_End):
    def __init__(
        self,
        handoffs: Handoffs,
        admitted: Admitted,
        account: Account,
        link: Link,
        handoff_id: str,
        tokens: list[int],
        pages: Sequence[int],
        on_end: OnEnd,
    ) -> None:
        """Ask for the KV of all but the last of `tokens`, into the first of `pages`."""
        super().__init__(handoffs, admitted, account, link, handoff_id, on_end)
        handoffs.counters["receivers_created"] += 1
        self._pages = pages[: math.ceil((len(tokens) - 1) / handoffs.fingerprint.page_size)]
        self.waiting_since = handoffs.clock()
        link.send(Grant(handoff_id, tokens, admitted.request.tenant, handoffs.fingerprint, handoffs.checksums))

    def on_message(self, message: Chunk | Ack | Cancel, payload: Payload) -> None:
        if not isinstance(message, Chunk):
            super().on_message(message, payload)
            return
        pages = self._pages[message.first : message.first + message.count]
        if message.first != self._pages_moved or not 0 < message.count == len(pages):
            self.fail("a chunk is out of place")
        elif not self._handoffs.mover.land(pages, payload):
            self.fail("a chunk is not whole")
        elif self._handoffs.checksums and self._handoffs.store.checksums(pages) != message.checksums:
            self._handoffs.counters["checksum_failures"] += 1
            self.fail("a page failed its checksum")
        else:
            self._moved(len(pages), message.first + message.count == len(self._pages), "kv_bytes_received")
        if self.state is State.COMPLETE:
            self.link.send(Ack(self._id))
            self._apply(Event.ACK)
