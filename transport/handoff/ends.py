"""What the two ends of a hand-off share. The clock, the links and the movers are passed in.

    receiving worker                    sending worker
    Receiver ── Grant ────────────────▶ door, Sender
    fetches  ◀─ Chunk ───────────────── after each step: where its pages are, and their checksums
    verifies ── Landed ───────────────▶
             ── Ack ──────────────────▶ after the last chunk: frees its pages
             ◀─ Ack ─────────────────── only with checksums off: the pages were still its own
             ◀─ Cancel ───────────────▶ from either end, at any time

The receiver pulls, so only a page's owner ever writes to it.

The grant says what is wanted. A *read* asks only for pages that exist, so its sender has nothing to
wait for, and both ends give it up after a short silence.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable

from baton.protocol.door import Admitted
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.ledger import HANDOFF_SLOTS, TRANSFERS, Account, Ledger
from baton.protocol.messages import Ack, Cancel, Chunk, Grant, Holder, Landed, Message, Want
from baton.protocol.prefix import CachedBlocks
from baton.protocol.requests import Prompt, Request
from baton.transport.handoff.machine import ENDED, Event, State, advance
from baton.transport.handoff.pages import Exposure, Pages
from baton.transport.handoff.quarantine import Pool, Quarantine
from baton.transport.links.clock import Clock
from baton.transport.links.link import Flight, Link, Payload

OnEnd = Callable[[str | None], None]
"""Called once, with None or why the hand-off failed, unless its own request gave it up."""

_OUTCOMES = ("done", "failed", "abandoned")
_OUTCOME_OF = {State.DONE: "done", State.FAILED: "failed"}
_COUNTERS = (
    "senders_created",
    "receivers_created",
    "kv_bytes_sent",
    "kv_bytes_received",
    "checksum_failures",
    *(f"{kind}_{outcome}" for kind in ("handoffs", "reads") for outcome in _OUTCOMES),
)


class Handoffs:
    """One worker's live hand-offs. It routes messages to them, polls them, and times them out."""

    def __init__(
        self,
        pages: Pages,
        pool: Pool,
        ledger: Ledger,
        fingerprint: Fingerprint,
        clock: Clock,
        timeout: float,
        checksums: bool,
        read_timeout: float,
    ) -> None:
        self.pages = pages
        self.ledger = ledger
        self.quarantine = Quarantine(pool, ledger)
        self.fingerprint = fingerprint
        self.clock = clock
        self.timeout = timeout
        self.read_timeout = read_timeout
        self.checksums = checksums
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self.live: dict[tuple[Link, str], End] = {}
        self.waiting_on_mover: dict[End, None] = {}
        self.flights: list[tuple[Flight, Account]] = []
        """The sends that a link is still making straight from the pool. Each pins its account."""
        self._withdrawn: list[tuple[Exposure, Account]] = []
        """The parcels that have been given up, but that the device or a link still uses."""
        self._progress_at: dict[Link, float] = {}
        self._read_at: dict[Link, float] = {}
        """When any read on each link last moved a chunk. Reads take turns at the staging."""
        self._numbers = itertools.count()

    def new_grant(
        self,
        prompt: Prompt,
        held: CachedBlocks,
        transport: str,
        want: Want = Want.PROMPT,
        holders: tuple[Holder, ...] = (),
        stream: str = "",
    ) -> Grant:
        return Grant(
            handoff_id=str(next(self._numbers)),
            prompt=prompt,
            fingerprint=self.fingerprint,
            # A read's sender soon gives up and reuses its pages, so a read is always verified.
            checksums=self.checksums or want is not Want.PROMPT,
            transport=transport,
            held=held,
            tp_size=self.pages.shard.tp_size,
            on_device=self.pages.store.on_device,
            want=want,
            holders=holders,
            stream=stream,
        )

    def withdraw(self, exposure: Exposure, account: Account) -> None:
        """Release a parcel as soon as nothing uses it. Call this before its pages are given up."""
        if not exposure.in_use:
            exposure.release()
            return
        if not exposure.done:
            account.pin(exposure)
        self._withdrawn.append((exposure, account))

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        """Pass a message to its hand-off, or ignore it if that has ended."""
        if not isinstance(message, Chunk | Landed | Ack | Cancel):
            return
        if not isinstance(message, Cancel):
            self.note_progress(link)
        if end := self.live.get((link, message.handoff_id)):
            end.on_message(message, payload)

    def note_progress(self, link: Link) -> None:
        """Restart a link's timeouts: while a peer gets work done, its queue is not dead."""
        self._progress_at[link] = self.clock()

    def note_read(self, link: Link) -> None:
        self._read_at[link] = self.clock()

    def on_lost(self, link: Link, reason: str) -> None:
        self._progress_at.pop(link, None)
        self._read_at.pop(link, None)
        self.fail_all(link, reason)

    def fail_all(self, link: Link, reason: str) -> None:
        for end in [end for end in self.live.values() if end.link is link]:
            end.fail(reason)

    def poll(self) -> None:
        """Take up what the movers have finished."""
        self.pages.movers.poll()
        self.quarantine.poll()
        withdrawn, self._withdrawn = self._withdrawn, []
        for exposure, account in withdrawn:
            if exposure.in_use:
                self._withdrawn.append((exposure, account))
            else:
                exposure.release()
                account.unpin(exposure)
        for end in list(self.waiting_on_mover):
            end.poll()

    def tick(self) -> None:
        for end in list(self.live.values()):
            if reason := self._overdue(end):
                end.fail(reason)
        flights, self.flights = self.flights, []
        for flight, account in flights:
            if flight.done:
                account.unpin(flight)
            else:
                self.flights.append((flight, account))

    def _overdue(self, end: "End") -> str | None:
        now = self.clock()
        if not end.is_read:
            timeout = self.timeout
            quiet_since = max(end.waiting_since, self._progress_at.get(end.link, 0))
        elif now - end.started > self.timeout:
            return f"the read did not end in {self.timeout:g} s"
        else:
            timeout = self.read_timeout
            quiet_since = max(end.started, self._read_at.get(end.link, 0))
        return f"no progress for {timeout:g} s" if now - quiet_since > timeout else None


class End:
    """The base of `Sender` and `Receiver`. It owns the hand-off's state and its ledger slot."""

    _slot_kind = HANDOFF_SLOTS

    def __init__(
        self,
        handoffs: Handoffs,
        admitted: Admitted[Request] | Admitted[Prompt],
        account: Account,
        link: Link,
        grant: Grant,
        on_end: OnEnd,
    ) -> None:
        if not isinstance(admitted, Admitted):
            raise TypeError("only a request that has passed the door can take part in a hand-off")
        self.link = link
        self.state = State.OPEN
        self.is_read = grant.is_read
        self.started = handoffs.clock()
        self.waiting_since = math.inf
        """When this end began to wait for the other. The timeout counts from here."""
        self.damaged = False
        self._handoffs = handoffs
        self._account = account
        self._grant = grant
        self._id = grant.handoff_id
        self._on_end = on_end
        self._pages_moved = 0
        self.was_turned_away = False
        handoffs.live[link, self._id] = self
        account.enter(self._slot_kind, 1, self._release)

    def on_message(self, message: Chunk | Landed | Ack | Cancel, payload: Payload) -> None:
        if isinstance(message, Cancel):
            self.was_turned_away = message.turned_away
            self.fail(message.reason)
        else:
            self.fail(f"an unexpected {type(message).__name__}")

    def poll(self) -> None:
        """Go on with whatever waited on the mover."""

    def fail(self, reason: str) -> None:
        self._apply(Event.FAULT, reason)

    def turn_away(self) -> None:
        self.was_turned_away = True
        self.fail("there is no room for the prompt")

    def _apply(self, event: Event, reason: str | None = None) -> None:
        before = self.state
        self.state = advance(before, event)
        if before in ENDED or self.state not in ENDED:
            return
        self._account.give_back(TRANSFERS)
        self._account.give_back(self._slot_kind)
        if self.state is State.DONE:
            self._on_end(None)
        else:
            self._on_end(reason or f"{event.name} while {before.name}")

    def _moved(self, pages: int, total: int, counter: str) -> None:
        """Count one more chunk as sent or landed, of a hand-off that has `total` pages."""
        self._pages_moved += pages
        if self.is_read:
            self._handoffs.note_read(self.link)
        page_bytes = self._handoffs.pages.page_bytes_at(self._grant.tp_size)
        self._handoffs.counters[counter] += pages * page_bytes
        self._apply(Event.LAST_CHUNK if self._pages_moved == total else Event.CHUNK)

    def _release(self) -> None:
        """Remove the hand-off. The ledger runs this at every ending, and an abort runs no more.

        A hand-off that is not done fails here and tells the other end, with no call of `on_end`.
        """
        del self._handoffs.live[self.link, self._id]
        self._handoffs.waiting_on_mover.pop(self, None)
        kind = "reads" if self.is_read else "handoffs"
        outcome = None if self.was_turned_away else _OUTCOME_OF.get(self.state)
        self._handoffs.counters[f"{kind}_{outcome or 'abandoned'}"] += 1
        self.state = advance(self.state, Event.FAULT)
        if self.state is State.FAILED:
            reason = "the other end gave the hand-off up"
            self.link.send(Cancel(self._id, reason, self.damaged, self.was_turned_away))
