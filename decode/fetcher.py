"""Getting a prompt's KV into its pages: from the cache, a prefill worker or local steps."""

import logging
from functools import partial

from baton.decode.job import DecodeJob, PromptOrigin
from baton.decode.peers import PrefillPeer, PrefillPeers
from baton.engine.kv.manager import Allocation
from baton.engine.sequence import Room, Sequence
from baton.protocol.ledger import HANDOFF_SLOTS
from baton.protocol.messages import LOCAL
from baton.transport.handoff.receiver import Receiver
from baton.transport.links.link import Link
from baton.worker.halves import Core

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

    def __init__(self, core: Core, peers: PrefillPeers) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._kv = core.scheduler.kv
        self._peers = peers
        self._fetching: dict[Sequence, Link] = {}
        """Each sequence in a hand-off, with the link to its sender."""
        core.counters.update(local_prefills=0)

    def start(self, job: DecodeJob) -> bool:
        """Admit a sequence that has no parent, and return whether there was room for it."""
        peer = self._choose_peer(job)
        allocation = self._scheduler.admit(job.sequence, by_handoff=peer is not None)
        if allocation is None:
            return False
        job.origin = PromptOrigin(peer.status.id if peer else LOCAL, job.origin.cached_tokens)
        if peer is None:
            # The scheduler's own steps will compute whatever the cache did not have.
            job.origin.note_cached(allocation.cached_tokens)
            self._core.counters["local_prefills"] += 1
        else:
            self._start_handoff(job, allocation, peer)
        return True

    def hold_back_forks(self, parent: Sequence) -> bool:
        """Keep a parent's forks in the queue if its peer is at its cap. Return whether it is."""
        link = self._fetching.get(parent)
        if link is not None and sum(pair.ready for pair in self._peers.pairs) > 1:
            next_fork = self._kv.tables.frame_pages
            parent.holds_back_forks = self._excess(self._pinned()[link], next_fork) > 0
        return parent.holds_back_forks

    def _choose_peer(self, job: DecodeJob) -> PrefillPeer | None:
        length = len(job.sequence.tokens)
        failed_on = job.family.failed_on
        uncached = length - self._kv.cache.cached_tokens(job.sequence)
        # The last token is computed here in any case.
        few_enough = max(1, self._core.profile.limits.local_prefill_tokens)
        if uncached <= few_enough or len(failed_on) >= MAX_HANDOFF_ATTEMPTS:
            return None
        # Workers that started while this request waited come after the router's choices.
        known = dict.fromkeys(
            [*job.family.prefill_choices, *(pair.incarnation for pair in self._peers.pairs)]
        )
        ready = filter(None, map(self._peers.ready, known))
        # A resumed or preempted sequence can outgrow a prefill worker's pool.
        peers = [peer for peer in ready if length <= peer.status.limits.longest_sequence]
        if len(peers) < 2:
            return peers[0] if peers else None
        pinned = self._pinned()
        pages = self._kv.pages_for(job.sequence)

        def rank(peer: PrefillPeer) -> tuple[int, float]:
            over_cap = self._excess(pinned.get(peer.link), pages)
            return failed_on.count(peer.status.incarnation), over_cap

        return min(peers, key=rank)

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

    def _start_handoff(self, job: DecodeJob, allocation: Allocation, peer: PrefillPeer) -> None:
        sequence = job.sequence
        handoffs = self._core.handoffs
        grant = handoffs.new_grant(sequence.as_prompt(), allocation.held, peer.connection.transport)
        pages = self._kv.pages_to_transfer(sequence, allocation.held)
        on_end = partial(self._handoff_ended, job, peer, allocation.cached_tokens)
        self._fetching[sequence] = peer.link
        sequence.account.enter(HANDOFF_SLOTS, 0, partial(self._stop_fetching, sequence))
        # Making the receiver sends the grant. The account and `handoffs` keep it from here on.
        Receiver(
            handoffs,
            job.admitted,
            sequence.account,
            peer.link,
            peer.connection,
            grant,
            pages,
            on_end,
        )

    def _handoff_ended(
        self,
        job: DecodeJob,
        peer: PrefillPeer,
        cached_here: int,
        receiver: Receiver,
        error: str | None,
    ) -> None:
        sequence = job.sequence
        if receiver.sender_cached_tokens is not None:
            job.origin.note_cached(max(cached_here, receiver.sender_cached_tokens))
        if error is None:
            seconds = self._core.clock() - receiver.started
            self._core.journal.handed_over(sequence, seconds, receiver.sender_timeline)
            self._scheduler.kv_arrived(sequence, receiver.prompt_logprobs)
            return
        facts = {"request_id": sequence.prompt.log_id, "prefill": peer.status.id, "error": error}
        log.warning("a hand-off failed", extra={"facts": facts})
        job.family.failed_on.append(peer.status.incarnation)
        # The next attempt needs other pages, since bytes may yet land in these.
        self._scheduler.preempt(sequence)
