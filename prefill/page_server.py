"""The half of a worker that computes prompts for others, and sends each page once it is full."""

from dataclasses import dataclass
from functools import partial

from baton.engine.scheduler.progress import Progress
from baton.engine.sequence import NO_SLOT, Room, Sequence
from baton.protocol.door import Admitted
from baton.protocol.errors import Failure, overloaded, unavailable
from baton.protocol.ledger import REQUESTS
from baton.protocol.messages import Cancel, Grant, Message
from baton.protocol.requests import Prompt
from baton.transport.handoff.sender import Sender, SenderProgress
from baton.transport.links.link import Link, Payload
from baton.worker.halves import Core, Role

MAX_GRANTS = 16_384
"""The most grants held at once. Only a decode worker that grants beyond its slots gets near it."""


@dataclass
class _Job:
    admitted: Admitted[Prompt]
    grant: Grant
    sender: Sender
    cached_tokens: int
    """The fewest at any admission, since after a preemption the prompt may hit its own KV."""


class PageServer:
    """The `Half` that computes prompts. It owns a sequence and a `Sender` per admitted grant."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._kv = core.scheduler.kv
        self._jobs: dict[Sequence, _Job] = {}
        self._unsent: dict[Sequence, None] = {}
        """The sequences that have more KV than their senders have been told of."""

    @property
    def is_needed(self) -> bool:
        return False  # A decode worker can always compute a prompt itself.

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._jobs

    def on_message(self, link: Link, message: Message, payload: Payload) -> bool:
        if not isinstance(message, Grant):
            return False
        self._on_grant(link, message)
        return True

    def on_lost(self, link: Link) -> None:
        """The link's hand-offs have failed, and each has ended its sequence."""

    def tick(self) -> None:
        """Nothing here has a timer but the hand-offs, which the worker ticks."""

    def start(self, sequence: Sequence) -> bool:
        job = self._jobs[sequence]
        if self._core.prefetcher.defers(job.admitted, sequence, job.grant.holders):
            return True
        allocation = self._core.admit_to_compute(sequence)
        if allocation is None:
            return False
        self._core.journal.admitted(sequence)
        job.cached_tokens = min(job.cached_tokens, allocation.cached_tokens)
        self._core.journal.note(sequence, cached_tokens=job.cached_tokens)
        if allocation.cached_tokens and not allocation.loading:
            self._unsent[sequence] = None
        return True

    def on_progress(self, progress: Progress) -> None:
        for sequence, _ in progress.prefilled:
            if self.owns(sequence):
                self._unsent[sequence] = None

    def on_loaded(self, sequence: Sequence, succeeded: bool) -> None:
        if succeeded:
            self._core.journal.loaded(sequence)
            self._unsent[sequence] = None
        else:
            # The receiver asks again, and the prompt is then computed.
            self._jobs[sequence].sender.fail("cached pages could not be loaded")

    def hand_back(self, sequence: Sequence) -> None:
        """End a sequence, which cancels its hand-off, so the receiver asks another worker."""
        self._core.end(sequence, "handed_back")

    def turn_away(self, sequence: Sequence) -> None:
        self._jobs[sequence].sender.turn_away()

    def send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for sequence in unsent:
            if sequence.slot == NO_SLOT:
                continue  # It has ended or been preempted.
            job = self._jobs[sequence]
            computed = self._scheduler.computed(sequence)
            progress = SenderProgress(
                pages=self._kv.pages_to_transfer(sequence, job.grant.held),
                finished=self._kv.seal_pages(sequence, job.grant.held, computed),
                prompt_logprobs=sequence.prompt_logprobs,
                timeline=self._core.journal.timeline(
                    sequence, settle=computed == sequence.kv_target
                ),
                cached_tokens=job.cached_tokens,
            )
            sequence.preemptible = not progress.finished
            job.sender.send(progress)

    def _on_grant(self, link: Link, grant: Grant) -> None:
        admitted = self._door(link, grant)
        if isinstance(admitted, Failure):
            self._core.refusals[admitted.reason] += 1
            link.send(Cancel(grant.handoff_id, admitted.message))
            return
        account = self._core.ledger.open()
        sequence = Sequence.for_pages(admitted, account, lane=link)
        sequence.lane_cap = self._receiver_cap()
        self._core.enqueue(sequence)
        sender = Sender(
            self._core.handoffs,
            admitted,
            account,
            link,
            grant,
            partial(self._handoff_ended, sequence),
        )
        self._jobs[sequence] = _Job(admitted, grant, sender, len(sequence.tokens))
        account.enter(REQUESTS, 1, partial(self._jobs.pop, sequence))

    def _receiver_cap(self) -> Room:
        """What one receiver may pin, so that a slow or frozen one leaves room for the others."""
        slots = len(self._scheduler.slots.sequences)
        if len(self._core.lender.prompt_receivers) > 1:
            slots = max(1, slots // 2)
        return Room(slots, self._kv.pool.total // 2)

    def _door(self, link: Link, grant: Grant) -> Admitted[Prompt] | Failure:
        core = self._core
        name = core.profile.id
        if core.health.state != "ready":
            return unavailable(f"{name} is {core.health.state}")
        if len(self._jobs) >= MAX_GRANTS:
            return overloaded(f"{name} has {MAX_GRANTS} prompts queued")
        return core.lender.door(link, grant)

    def _handoff_ended(self, sequence: Sequence, error: str | None) -> None:
        if self._jobs[sequence].sender.damaged:
            self._distrust(sequence)
        self._core.end(sequence, "failed" if error else "sent")

    def _distrust(self, damaged: Sequence) -> None:
        """Drop a prompt from the cache, and fail the hand-offs that share its pages.

        The damage may be in this pool, where another attempt would give the same bytes a fresh
        checksum.
        """
        self._kv.cache.distrust(damaged)
        suspects = set(damaged.pages.ravel().tolist())
        for other in list(filter(self.owns, self._scheduler.running)):
            if other is not damaged and not suspects.isdisjoint(other.pages.ravel().tolist()):
                self._kv.cache.distrust(other)  # Its later pages were computed from those.
                self._jobs[other].sender.fail("it shares pages with a prompt that arrived damaged")


PREFILL = Role("prefill", (PageServer,))
