"""The workers that a router knows: keeping in touch with them, and sorting them into versions."""

import logging
from collections.abc import Collection
from typing import Protocol

from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import (
    CacheReport,
    Flush,
    Message,
    ModelCard,
    Outputs,
    Prepared,
    Status,
    WatchCache,
)
from baton.router.fleet.member import Member
from baton.router.fleet.version import Version, distinct
from baton.router.settings import RouterSettings
from baton.transport.links.clock import Clock
from baton.transport.links.contact import Contact
from baton.transport.links.link import Link, Network, Payload

log = logging.getLogger(__name__)

_LOOKS_PER_SECOND = 2000
"""Workers are checked for silence at every tick, or at this rate if there are very many."""


class Work(Protocol):
    """What the fleet needs from whoever runs requests on it."""

    def uses(self, member: Member) -> bool: ...

    def needs(self, member: Member, lengths: range) -> bool: ...

    def on_outputs(self, member: Member, outputs: Outputs) -> None: ...

    def on_prepared(self, member: Member, prepared: Prepared) -> None: ...

    def on_member_lost(self, member: Member, reason: str) -> None: ...


class Fleet:
    """Owns a contact for each worker address, a `Member` for each that answers, and their versions.

    Requests are not its business: it passes their outputs, and the loss of a worker, on to `work`.
    """

    def __init__(
        self, settings: RouterSettings, network: Network, clock: Clock, work: Work
    ) -> None:
        self.contacts: dict[str, Contact] = {}
        self.given_names = dict(zip(settings.workers, settings.worker_names, strict=False))
        self._settings = settings
        self._network = network
        self._clock = clock
        self._work = work
        self._addresses: frozenset[str] = frozenset()
        self._unanswered: dict[Contact, None] = {}
        self._members: dict[Link, Member] = {}
        self._versions: dict[tuple[tuple[str, ...], Fingerprint], Version] = {}
        self._version_of: dict[Member, Version] = {}
        self._look_at = 0.0

    @property
    def settled(self) -> bool:
        """Whether all addresses have answered or failed, and the decode workers' cards have come."""
        heard = all(contact.error for contact in self._unanswered)
        return heard and all(each.card or not each.all_decoders for each in self.versions)

    @property
    def members(self) -> list[Member]:
        return sorted(distinct(self._members.values()), key=lambda member: member.status.id)

    @property
    def versions(self) -> Collection[Version]:
        return self._versions.values()

    def set_addresses(self, addresses: Collection[str]) -> None:
        self._addresses = frozenset(addresses)
        for address in addresses:
            if address not in self.contacts:
                contact = Contact(address, self._network, self, self._clock)
                self.contacts[address] = contact
                self._unanswered[contact] = None
        self._look_at = 0.0
        self.tick()

    def tick(self) -> None:
        now = self._clock()
        if now >= self._look_at:
            self._look_at = now + len(self.contacts) / _LOOKS_PER_SECOND
            self._drop_unlisted()
            for member in self._members.values():
                self._update_state(member)
                member.forget_unreported(now)
        for contact in self._unanswered:
            contact.tick()
        for key, version in list(self._versions.items()):
            version.tick(now, self._work.needs)
            if self._is_retired(version):
                del self._versions[key]

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        member = self._members.get(link)
        if isinstance(message, Status) and member is None:
            self._join(link, message)
        elif member is None:
            link.close("it spoke before it said who it is")
        elif isinstance(message, Status):
            pairs_changed = message.pairs != member.status.pairs
            member.note_status(message, self._clock())
            if pairs_changed:
                self._update_pairs(member)
            self._update_state(member)
        elif isinstance(message, Outputs):
            self._work.on_outputs(member, message)
        elif isinstance(message, Prepared):
            self._work.on_prepared(member, message)
        elif isinstance(message, CacheReport):
            member.note(message)
        elif isinstance(message, Flush):
            member.flushes_done += 1
            member.flush_error = message.error
        elif isinstance(message, ModelCard):
            version = self._version_of[member]
            version.card = message
            log.info("serving %s, version %s", version.names[0], version.id)

    def on_lost(self, link: Link, reason: str) -> None:
        member = self._members.pop(link, None)
        if member is None:
            return
        level = logging.INFO if member.status.state == "draining" else logging.WARNING
        log.log(level, "lost %s: %s", member.status.id, reason)
        self._version_of.pop(member).remove(member)
        if member.contact.address in self.contacts:
            self._unanswered[member.contact] = None
        self._work.on_member_lost(member, reason)

    def _join(self, link: Link, status: Status) -> None:
        contact = next(contact for contact in self._unanswered if contact.link is link)
        del self._unanswered[contact]
        key = (self._settings.served_model_name or status.names, status.fingerprint)
        if key not in self._versions:
            self._versions[key] = Version(*key)
        member = self._members[link] = Member(contact, link, status, self._clock())
        self._version_of[member] = self._versions[key]
        self._versions[key].add(member)
        self._update_pairs(member)
        self._update_state(member)
        link.send(WatchCache())
        if status.role == "flex":
            link.send(self._settings.targets)
        log.info("%s joined from %s", status.id, contact.address)

    def _update_state(self, member: Member) -> None:
        is_listed = member.contact.address in self._addresses
        state = member.contact.state if is_listed else "leaving"
        if state != member.state:
            self._version_of[member].note_change(of_membership="leaving" in (state, member.state))
            member.state = state

    def _update_pairs(self, member: Member) -> None:
        member.paired = frozenset(pair.incarnation for pair in member.status.pairs if pair.ready)
        self._version_of[member].note_change()

    def _drop_unlisted(self) -> None:
        """Hang up on each worker whose address is no longer listed, once it has no work of ours."""
        for address in sorted(self.contacts.keys() - self._addresses):
            contact = self.contacts[address]
            member = self._members.get(contact.link) if contact.link else None
            if member is None or not self._work.uses(member):
                del self.contacts[address]
                self._unanswered.pop(contact, None)
                contact.hang_up("its address is no longer listed")

    def _is_retired(self, version: Version) -> bool:
        """A version outlives its workers by as long as a request would wait for one to restart.

        The only one that the router has known stays, so that it can still name its model.
        """
        outage = self._clock() - version.decoders_seen_at
        if version.members or outage <= self._settings.failover_timeout:
            return False
        return version.card is None or any(other.is_ready for other in self.versions)
