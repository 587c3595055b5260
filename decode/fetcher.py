"""Getting a prompt's KV into its pages: from a cache, another worker or local steps."""

import logging
from functools import partial

from baton.decode.job import DecodeJob, Family, PromptOrigin
from baton.decode.local_prefill import LocalPrefill
from baton.engine.kv.manager import Allocation
from baton.engine.sequence import Room, Sequence
from baton.protocol.ledger import HANDOFF_SLOTS
from baton.protocol.messages import LOCAL, Grant, Holder, Want
from baton.transport.handoff.receiver import Receiver
from baton.transport.links.link import Link
from baton.worker.halves import Core
from baton.worker.sharing.peers import Peer

log = logging.getLogger(__name__)

MAX_HANDOFF_ATTEMPTS = 2
"""After this many failed hand-offs, decode computes the prompt itself.

The number is small, because the prompt may be what kills workers.
"""

PEER_CAP = 0.75
"""The fraction of the slots, and of the pages, that may wait for one prefill worker of several.

A slow one is then passed over, whatever the router suggests. If all are at their caps, the one that
is least over it is asked.
"""


class PromptFetcher:
    """Decides who computes each prompt, and owns the receiving end of the hand-offs."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._kv = core.scheduler.kv
        self._peers = core.peers
        self._local = LocalPrefill(core)
        self._fetching: dict[Sequence, Link] = {}
        """Each sequence in a hand-off, with the link to its sender."""
        core.counters.update(local_prefills=0, migrations_in=0)

    def start(self, job: DecodeJob) -> bool:
        """Admit a sequence that has no parent, or defer it. Return False if it has no room."""
        sequence = job.sequence
        cached = self._kv.cache.cached_tokens(sequence)
        source = job.source and self._peers.holder(job.source)
        if source and cached < sequence.reusable_length:
            return self._start_handoff(job, source, Want.REST)
        is_short = self._local.takes(len(sequence.tokens) - cached, cached)
        peer = None if is_short else self._choose_peer(job)
        holders = job.family.holders if peer is None else self._holders_of_nearly_all(job)
        if self._core.prefetcher.defers(job.admitted, sequence, holders):
            return True
        if peer is not None:
            return self._start_handoff(job, peer, Want.PROMPT)
        # The scheduler's own steps will compute whatever the cache does not have.
        allocation = self._core.admit_to_compute(sequence)
        if allocation is None:
            return False
        if is_short or job.family.turned_away_by:
            self._local.pace(sequence)
        job.origin = PromptOrigin(LOCAL, job.origin.cached_tokens)
        job.origin.note_cached(allocation.cached_tokens)
        self._core.counters["migrations_in" if source else "local_prefills"] += 1
        job.source = None
        return True

    def hold_back_forks(self, parent: Sequence) -> bool:
        """Keep a parent's forks in the queue if its peer is at its cap. Return whether it is."""
        link = self._fetching.get(parent)
        if link is not None and sum(pair.ready for pair in self._peers.pairs) > 1:
            next_fork = self._kv.tables.frame_pages
            parent.holds_back_forks = self._excess(self._pinned()[link], next_fork) > 0
        return parent.holds_back_forks

    def _holders_of_nearly_all(self, job: DecodeJob) -> list[Holder]:
        """The holders whose pages would leave so little that no hand-off is needed.

        A prefill worker is not among them, since its hand-off brings the same pages and the rest.
        """
        holders = []
        for holder in job.family.holders:
            cached = holder.blocks * self._kv.tables.page_size
            leaves_little = self._local.takes(len(job.sequence.tokens) - cached, cached)
            if leaves_little and self._peers.prefiller(holder.incarnation) is None:
                holders.append(holder)
        return holders

    def _choose_peer(self, job: DecodeJob) -> Peer | None:
        length = len(job.sequence.tokens)
        failed_on = job.family.failed_on
        if len(failed_on) >= MAX_HANDOFF_ATTEMPTS:
            return None
        known = [
            each for each in self._worth_asking(job.family) if each not in job.family.turned_away_by
        ]
        ready = filter(None, map(self._peers.prefiller, known))
        # A resumed or preempted sequence can outgrow a prefill worker's pool.
        peers = [peer for peer in ready if length <= peer.status.limits.longest_sequence]
        if len(peers) < 2:
            return peers[0] if peers else None
        pinned = self._pinned()
        pages = self._kv.pages_for(job.sequence)

        def rank(peer: Peer) -> tuple[int, float]:
            over_cap = self._excess(pinned.get(peer.link), pages)
            return failed_on.count(peer.status.incarnation), over_cap

        return min(peers, key=rank)

    def _worth_asking(self, family: Family) -> list[str]:
        choices = family.prefill_choices
        if LOCAL in choices:
            return [
                each for each in choices[: choices.index(LOCAL)] if each not in family.failed_on
            ]
        # Workers that started while this request waited come after the router's choices.
        return list(dict.fromkeys([*choices, *(pair.incarnation for pair in self._peers.pairs)]))

    def _pinned(self) -> dict[Link, Room]:
        """What waits for each prefill worker: its hand-offs' slots and pages, and their forks'."""
        pinned: dict[Link, Room] = {}
        for sequence, link in self._fetching.items():
            slots, pages = pinned.get(link, (0, 0))
            forks = len(self._scheduler.forks_of(sequence))
            pages += self._kv.pages_for(sequence) + forks * self._kv.tables.frame_pages
            pinned[link] = Room(slots + 1 + forks, pages)
        return pinned

    def _excess(self, pinned: Room | None, pages: int) -> float:
        """How far one more sequence, of so many pages, would take a peer over its cap."""
        if pinned is None:
            return 0
        slots = pinned.slots + 1
        headroom = slots * self._kv.tables.count  # The pool keeps a block free for each stream.
        of_slots = slots / len(self._scheduler.slots.sequences)
        of_pages = (pinned.pages + pages + headroom) / self._kv.pool.total
        return max(0, of_slots - PEER_CAP, of_pages - PEER_CAP)

    def _stop_fetching(self, sequence: Sequence) -> None:
        del self._fetching[sequence]
        sequence.holds_back_forks = False

    def _start_handoff(self, job: DecodeJob, peer: Peer, want: Want) -> bool:
        """Admit a sequence whose KV a peer is to send, and return whether there was room for it."""
        sequence = job.sequence
        handoffs = self._core.handoffs
        allocation = self._scheduler.admit(sequence, by_handoff=True)
        if allocation is None:
            return False
        grant = self._grant(job, allocation, peer, want)
        job.origin = PromptOrigin(peer.status.id, job.origin.cached_tokens)
        job.source = None
        pages = self._kv.pages_to_transfer(sequence, allocation.held)
        on_end = partial(self._handoff_ended, job, peer, grant)
        self._fetching[sequence] = peer.link
        sequence.account.enter(HANDOFF_SLOTS, 0, partial(self._stop_fetching, sequence))
        # Making the receiver sends the grant. The account and `handoffs` keep it from here on.
        receiver = Receiver(
            handoffs,
            job.admitted,
            sequence.account,
            peer.link,
            peer.connection,
            grant,
            pages,
            on_end,
        )
        # Unlike `on_end`, this also runs if the sequence is preempted in mid-hand-off.
        sequence.account.enter(HANDOFF_SLOTS, 0, partial(self._note_cached, job, receiver))
        return True

    def _note_cached(self, job: DecodeJob, receiver: Receiver) -> None:
        """Go by what the sender did not compute. One that never said may have computed it all."""
        job.origin.note_cached(receiver.sender_cached_tokens or 0)

    def _grant(self, job: DecodeJob, allocation: Allocation, peer: Peer, want: Want) -> Grant:
        held, family = allocation.held, job.family
        holders = family.holders
        if held.blocks and family.own_address:
            # This worker knows best what it has. On a tie, one that has no streams is read first.
            own = Holder(self._core.profile.incarnation, family.own_address, held.blocks)
            holders = (*holders, own)
        stream = job.source.stream if job.source and want is Want.REST else ""
        prompt, transport = job.sequence.as_prompt(), peer.connection.transport
        return self._core.handoffs.new_grant(prompt, held, transport, want, holders, stream)

    def _note_transfer(self, grant: Grant, receiver: Receiver, seconds: float) -> None:
        unhidden = receiver.sender_timeline.transfer_within(seconds)
        held = grant.held.blocks * self._kv.tables.page_size
        self._core.costs.note_transfer(len(grant.prompt.tokens) - held, unhidden)

    def _handoff_ended(
        self, job: DecodeJob, peer: Peer, grant: Grant, receiver: Receiver, error: str | None
    ) -> None:
        sequence = job.sequence
        seconds = self._core.clock() - receiver.started
        source = "migration" if receiver.is_read else "hand-off"
        if error is None:
            self._core.journal.handed_over(sequence, source, seconds, receiver.sender_timeline)
            if not receiver.is_read:  # A migration's last page says nothing of the speed.
                self._note_transfer(grant, receiver, seconds)
            self._scheduler.kv_arrived(sequence, receiver.prompt_logprobs)
            self._core.counters["migrations_in"] += receiver.is_read
            return
        if receiver.was_turned_away:
            job.family.turned_away_by.append(peer.status.incarnation)
        else:
            facts = {
                "request_id": sequence.prompt.log_id,
                "prefill": peer.status.id,
                "error": error,
            }
            log.warning("a hand-off failed", extra={"facts": facts})
            self._core.journal.handoff_failed(sequence, source, seconds)
            if not receiver.is_read:
                job.family.failed_on.append(peer.status.incarnation)
        # The next attempt needs other pages, since bytes may yet land in these.
        self._scheduler.preempt(sequence)
