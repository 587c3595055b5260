"""A version of a model: the workers that have the same names and the same fingerprint.

Pages and streams never leave a version. Which one a worker belongs to depends only on what that
worker says of itself, so every router sorts the workers alike.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from baton.protocol.door import Limits
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import (
    GENERATING_ROLES,
    PREFILLING_ROLES,
    Describe,
    Introduce,
    ModelCard,
)
from baton.protocol.quota import Allowance, Quota
from baton.router.fleet.member import Member

MOST_PAIRS = 64
"""A decode worker pairs with this many prefill workers, unless it takes more to use them all."""

Needs = Callable[[Member, range], bool]
"""Says whether a worker has, or may have to take over, a stream whose length is in a range."""


@dataclass(frozen=True)
class Roster:
    """A version's workers by what they can do now. It is made anew only when that changes."""

    decoders: list[Member]
    """These decode workers are ready."""
    draining: list[Member]
    prefillers: dict[str, Member]
    """These prefill workers are ready, and paired with a decode worker. The key is incarnation."""
    prefill_limits: Limits | None
    """These are the roomiest prefill worker's."""
    holders: list[Member]
    """These workers' caches can be read. Prefill workers come first, since they have no streams."""


@dataclass(frozen=True)
class Capacity:
    """What a version's decode workers can hold. The door judges by this while they restart too."""

    roomiest: Limits
    longest_sequences: frozenset[int]
    allowance: Allowance


class Version:
    """Owns one version's members, its model card and its quota, and tells its workers of each other."""

    def __init__(self, names: tuple[str, ...], fingerprint: Fingerprint) -> None:
        self.names = names
        self.fingerprint = fingerprint
        self.id = hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:8]
        self.members: dict[Member, None] = {}
        self.card: ModelCard | None = None
        self.capacity: Capacity | None = None
        self.quota = Quota()
        self.decoders_seen_at = -math.inf
        self.credit = 0.0
        """How many requests this version is owed, if its model has several."""
        self._roster: Roster | None = None
        self._roster_told: Roster | None = None
        self._card_source: Member | None = None
        self._membership_changed = False

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            self._roster = self._new_roster()
        return self._roster

    @property
    def is_ready(self) -> bool:
        return self.card is not None and bool(self.roster.decoders)

    @property
    def room(self) -> int:
        """About how many more tokens the ready decode workers could hold."""
        return sum(member.room for member in self.roster.decoders)

    @property
    def all_decoders(self) -> list[Member]:
        """The workers that generate, in any state."""
        return distinct(each for each in self.members if each.status.role in GENERATING_ROLES)

    @property
    def all_prefillers(self) -> list[Member]:
        """The workers that compute prompts for others, in any state."""
        return distinct(each for each in self.members if each.status.role in PREFILLING_ROLES)

    def add(self, member: Member) -> None:
        self.members[member] = None
        self.note_change(of_membership=True)

    def remove(self, member: Member) -> None:
        del self.members[member]
        if member is self._card_source:
            self._card_source = None
        self.note_change(of_membership=True)

    def note_change(self, of_membership: bool = False) -> None:
        """Note that a member's state or pairs have changed, or that one has come or gone."""
        self._roster = None
        self._membership_changed |= of_membership

    def tick(self, now: float, needs: Needs) -> None:
        if self._membership_changed:
            self._membership_changed = False
            self._ask_for_card()
            self._introduce()
        is_settled = self._roster_told is self.roster and self.roster.decoders
        self._roster_told = self.roster
        for member in self.roster.draining if is_settled else self.all_decoders:
            self._say_if_needed(member, needs)
        if self.roster.decoders or self.roster.draining:
            self.decoders_seen_at = now

    def door_limits(self, prompt_length: int) -> list[Limits]:
        """The limits of the roomiest workers that a prompt could pass through."""
        prefill = self.roster.prefill_limits
        assert self.capacity is not None
        decode = self.capacity.roomiest
        is_short = prompt_length <= decode.local_prefill_tokens
        may_stay_local = is_short or decode.outgrows_prefill or decode.role == "flex"
        return [decode] if may_stay_local or prefill is None else [decode, prefill]

    def room_after(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt.

        This is the least room among the decode workers that have any, so that the stream can move.
        """
        assert self.capacity is not None
        rooms = (longest - prompt_length for longest in self.capacity.longest_sequences)
        return min((room for room in rooms if room > 0), default=1)

    def decoders_for(self, length: int, has_begun: bool) -> list[Member]:
        """Return the decode workers that may take a sequence of this length.

        A draining one takes only what has begun and has nowhere else to go, so that it ends.
        """
        ready = self.roster.decoders
        if ready and self.capacity and length <= min(self.capacity.longest_sequences):
            return ready
        draining = self.roster.draining if has_begun else []
        return _with_room(ready, length) or _with_room(draining, length)

    def _new_roster(self) -> Roster:
        every_decoder = self.all_decoders
        ready = [member for member in every_decoder if member.state == "ready"]
        draining = [member for member in every_decoder if member.state == "draining"]
        if ready or draining:
            self.capacity = _capacity_of(ready or draining)
        paired = frozenset().union(*(member.paired for member in ready or draining))
        prefillers = {
            member.status.incarnation: member
            for member in self.all_prefillers
            if member.state == "ready" and member.status.incarnation in paired
        }
        prefill_limits = None
        if prefillers:
            prefill_limits = replace(_roomiest(list(prefillers.values())), role="prefill")
        every_worker = dict.fromkeys([*self.all_prefillers, *every_decoder])
        holders = [member for member in every_worker if member.state != "silent"]
        return Roster(ready, draining, prefillers, prefill_limits, holders)

    def _ask_for_card(self) -> None:
        if self.card is None and self._card_source is None:
            self._card_source = next(iter(self.all_decoders), None)
            if self._card_source is not None:
                self._card_source.link.send(Describe())

    def _say_if_needed(self, member: Member, needs: Needs) -> None:
        """Tell a decode worker whether its streams have nowhere else to go.

        The version's last one is told ahead of any drain.
        """
        ready = self.roster.decoders
        if member.state == "ready":
            is_needed = ready == [member]
        else:
            elsewhere = self.capacity.roomiest.longest_sequence if ready and self.capacity else 0
            only_here = range(elsewhere + 1, member.status.limits.longest_sequence + 1)
            is_needed = bool(only_here) and needs(member, only_here)
        member.tell_if_needed(is_needed)

    def _introduce(self) -> None:
        """Send prefill workers' addresses to each decode worker whose list is out of date.

        In a large version, each gets only a window of them. The windows are spread evenly, in an
        order that every router sees alike.
        """
        addresses = sorted(
            (member.status.incarnation, member.address_for_peers)
            for member in self.all_prefillers
            if member.state != "leaving"
        )
        decoders = sorted(self.all_decoders, key=lambda member: member.status.incarnation)
        ring = addresses * 2
        for place, member in enumerate(decoders):
            width = max(MOST_PAIRS, 2 * math.ceil(len(addresses) / len(decoders)))
            start = place * len(addresses) // len(decoders)
            window = dict(ring[start : start + width])
            window.pop(member.status.incarnation, None)
            if member.introduced != window:
                member.introduced = window
                member.link.send(Introduce(window))


def distinct(members: Iterable[Member]) -> list[Member]:
    """Keep one member for each worker, which may have two addresses. A listed one wins."""
    listed_last = sorted(members, key=lambda member: (member.state != "leaving", member.status.id))
    return list({member.status.incarnation: member for member in listed_last}.values())


def _with_room(decoders: list[Member], length: int) -> list[Member]:
    return [member for member in decoders if member.status.limits.longest_sequence >= length]


def _capacity_of(decoders: list[Member]) -> Capacity:
    allowances = [member.status.allowance for member in decoders]
    return Capacity(
        roomiest=_roomiest(decoders),
        longest_sequences=frozenset(member.status.limits.longest_sequence for member in decoders),
        allowance=Allowance(
            sum(each.sequences for each in allowances), sum(each.pages for each in allowances)
        ),
    )


def _roomiest(members: list[Member]) -> Limits:
    all_limits = [member.status.limits for member in members]
    return max(reversed(all_limits), key=lambda limits: limits.longest_sequence)
