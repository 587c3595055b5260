"""The workers that this one fetches pages from, and which of them it may use.

A decode worker stays paired with the prefill workers that routers introduce. Any other worker is
dialed when it is first named as a holder, and dropped when it has not been for a while.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from baton.protocol.messages import Holder, Message, Pair, ProbeAnswer, Status
from baton.transport.handoff.connection import RankConnection
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.pairing import Pairing
from baton.transport.links.contact import Contact
from baton.transport.links.link import Link, Network, Payload

log = logging.getLogger(__name__)

_MOST_HOLDERS = 64
_KEEP_SECONDS = 600.0
_KEEP_UNREACHABLE_SECONDS = 10.0
"""A holder that cannot be reached is remembered too, so that only one read waits for it."""


class Peer(NamedTuple):
    """A worker that pages can be fetched from now."""

    link: Link
    connection: RankConnection
    status: Status


@dataclass
class _Interest:
    """When a worker was first and last named as a holder."""

    first: float
    last: float
    was_reported: bool = False
    """Whether the log has said that it cannot be read from."""


class Peers:
    """Owns the link and the pairing with each such worker, and handles what comes on them."""

    def __init__(self, network: Network, handoffs: Handoffs, only_reads: bool) -> None:
        self.pairs: tuple[Pair, ...] = ()
        """How things stand with each prefill worker that has been introduced."""
        self._network = network
        self._handoffs = handoffs
        self._only_reads = only_reads
        self._introduced: dict[Link, dict[str, str]] = {}
        """By router, the address of each prefill worker's incarnation that it knows."""
        self._prefillers: dict[str, None] = {}
        """All of those incarnations."""
        self._holders: dict[str, _Interest] = {}
        """By incarnation, with the one named longest ago first."""
        self._contacts: dict[str, Contact] = {}
        self._pairings: dict[Link, Pairing] = {}
        self._steps_seen: dict[Link, int] = {}

    def introduce(self, router: Link, addresses: dict[str, str]) -> None:
        self._introduced[router] = addresses
        for incarnation, address in addresses.items():
            self._contact(incarnation, address)
        self._list_prefillers()
        self.tick()

    def forget(self, router: Link) -> None:
        self._introduced.pop(router, None)
        self._list_prefillers()

    def prefiller(self, incarnation: str) -> Peer | None:
        """The prefill worker of this incarnation, if it can be asked to compute a prompt."""
        if incarnation not in self._prefillers or not self._judge(incarnation).ready:
            return None
        return self._peer(incarnation)

    def holder(self, holder: Holder) -> Peer | None:
        """The holder, if it can be read from now. If it is not known yet, it is dialed."""
        now = self._handoffs.clock()
        interest = self._holders.pop(holder.incarnation, None) or _Interest(now, now)
        interest.last = now
        self._holders[holder.incarnation] = interest
        self._contact(holder.incarnation, holder.address).tick()
        return self._peer(holder.incarnation)

    def is_worth_waiting_for(self, holder: Holder) -> bool:
        """Whether a holder can be read from now, or has only just been dialed and may be soon."""
        if self.holder(holder) is not None:
            return True
        interest = self._holders[holder.incarnation]
        problem = self._problem_with(holder.incarnation)
        if problem is None and interest.last - interest.first < self._handoffs.read_timeout:
            return True
        if not interest.was_reported:
            interest.was_reported = True
            problem = problem or "it has not been paired with in --cache-read-timeout"
            log.warning("cannot read from the worker at %s: %s", holder.address, problem)
        return False

    def tick(self) -> None:
        self._lose_interest()
        in_use = {link for link, _ in self._handoffs.live}
        for incarnation, contact in list(self._contacts.items()):
            if contact.link is not None and contact.state == "silent":
                # The link may recover, but its hand-offs fail now: they could hold the whole pool.
                self._handoffs.fail_all(contact.link, "the sender has gone silent")
            if incarnation in self._prefillers or incarnation in self._holders:
                contact.tick()
            elif contact.link not in in_use:
                del self._contacts[incarnation]
                contact.hang_up("no router names this worker any more")
        for pairing in self._pairings.values():
            pairing.tick()
        self._review()

    def poll(self) -> None:
        """Go on with the test transfers that are under way, since a read may be waiting for one."""
        for pairing in self._pairings.values():
            pairing.poll()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Status):
            self._on_status(link, message)
        elif isinstance(message, ProbeAnswer) and link in self._pairings:
            self._pairings[link].on_answer(message, payload)
            self._review()
        else:
            self._handoffs.on_message(link, message, payload)

    def on_lost(self, link: Link, reason: str) -> None:
        self._steps_seen.pop(link, None)
        self._handoffs.on_lost(link, reason)
        if pairing := self._pairings.pop(link, None):
            pairing.close()

    def _contact(self, incarnation: str, address: str) -> Contact:
        if incarnation not in self._contacts:
            clock = self._handoffs.clock
            self._contacts[incarnation] = Contact(address, self._network, self, clock)
        contact = self._contacts[incarnation]
        if contact.status is None:
            contact.address = address
        return contact

    def _peer(self, incarnation: str) -> Peer | None:
        """A worker that is draining or stuck can still be read from."""
        contact = self._contacts[incarnation]
        if contact.link is None or contact.status is None or contact.state == "silent":
            return None
        pairing = self._pairings.get(contact.link)
        connection = pairing.connection if pairing else None
        return Peer(contact.link, connection, contact.status) if connection else None

    def _problem_with(self, incarnation: str) -> str | None:
        """Why a holder cannot be read from, or None if pairing with it may yet succeed."""
        contact = self._contacts[incarnation]
        if contact.link is None or contact.status is None:
            return contact.error
        if contact.status.incarnation != incarnation:
            return f"that is now another worker, {contact.status.id}"
        if contact.state == "silent":
            return "it is silent"
        pairing = self._pairings.get(contact.link)
        return pairing.error if pairing else None

    def _list_prefillers(self) -> None:
        self._prefillers = dict.fromkeys(
            incarnation for addresses in self._introduced.values() for incarnation in addresses
        )

    def _lose_interest(self) -> None:
        now = self._handoffs.clock()
        for incarnation, interest in list(self._holders.items()):
            keep = _KEEP_SECONDS if self._peer(incarnation) else _KEEP_UNREACHABLE_SECONDS
            if now - interest.last > keep or len(self._holders) > _MOST_HOLDERS:
                del self._holders[incarnation]

    def _on_status(self, link: Link, status: Status) -> None:
        if self._steps_seen.get(link) != status.steps:
            self._steps_seen[link] = status.steps
            self._handoffs.note_progress(link)
        contact = self._contacts.get(status.incarnation)
        alike = status.fingerprint == self._handoffs.fingerprint
        if contact is not None and contact.link is link and alike and link not in self._pairings:
            self._pairings[link] = Pairing(
                self._handoffs, link, status.id, contact.address, self._only_reads
            )
        self._review()

    def _judge(self, incarnation: str) -> Pair:
        """Say whether a prefill worker can be used, or why not."""
        contact = self._contacts[incarnation]
        status = contact.status
        if status is None or contact.link is None:
            return Pair(
                incarnation,
                False,
                contact.error and f"cannot reach {contact.address}: {contact.error}",
            )
        if status.incarnation != incarnation:
            return Pair(
                incarnation, False, f"{contact.address} leads to another worker, {status.id}"
            )
        if mismatch := self._handoffs.fingerprint.mismatch(status.fingerprint):
            return Pair(incarnation, False, f"{status.id} does not match: its {mismatch}")
        if contact.state != "ready":
            return Pair(incarnation, False, f"{status.id} is {contact.state}")
        pairing = self._pairings[contact.link]
        if pairing.connection is None:
            return Pair(incarnation, False, pairing.error)
        return Pair(incarnation, True, None, pairing.connection.transport, pairing.passed_over)

    def _review(self) -> None:
        before, self.pairs = self.pairs, tuple(map(self._judge, self._prefillers))
        for pair in self.pairs:
            if pair.error and pair not in before:
                log.warning("a prefill worker is not usable: %s", pair.error)
