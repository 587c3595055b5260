"""The half of a worker that computes prompts for others, and sends each page once it is full."""

from dataclasses import dataclass
from functools import partial

from baton.engine.scheduler.progress import Progress
from baton.engine.sequence import NO_SLOT, Room, Sequence
from baton.protocol.door import Admitted, admit_prompt
from baton.protocol.errors import Failure, invalid, overloaded, unavailable
from baton.protocol.ledger import REQUESTS
from baton.protocol.messages import Cancel, Grant, Message, Pair, Probe
from baton.protocol.orders import Pull
from baton.protocol.prefix import CachedBlocks
from baton.protocol.requests import Prompt
from baton.transport.handoff.pairing import ProbeResponder
from baton.transport.handoff.sender import Sender, SenderProgress
from baton.transport.links.link import Link, Payload
from baton.worker.halves import Core, Role

MAX_GRANTS = 16_384
"""The most grants held at once. Only a decode worker that grants beyond its slots gets near it."""


@dataclass
class _Job:
    sender: Sender
    held: CachedBlocks
    """The first blocks, which the receiver has already."""
    cached_tokens: int = 0


class PageServer:
    """The `Half` that computes prompts. It owns a sequence and a `Sender` per admitted grant."""

    pairs: tuple[Pair, ...] = ()

    def __init__(self, core: Core) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._kv = core.scheduler.kv
        self._pages = core.handoffs.pages
        self._responder = ProbeResponder(self._pages)
        self._jobs: dict[Sequence, _Job] = {}
        self._unsent: dict[Sequence, None] = {}
        """The sequences that have more KV than their senders have been told of."""
        self._receivers: set[Link] = set()
        """The decode workers that have paired with this one."""

    @property
    def is_needed(self) -> bool:
        return False  # A decode worker can always compute a prompt itself.

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._jobs

    def on_message(self, link: Link, message: Message, payload: Payload) -> bool:
        if isinstance(message, Grant):
            self._on_grant(link, message)
        elif isinstance(message, Probe):
            self._receivers.add(link)
            self._responder.answer(link, message)
        elif isinstance(message, Pull) and self._pages.movers.answer_pull:
            self._pages.movers.answer_pull(link, message)
        else:
            return False
        return True

    def on_lost(self, link: Link) -> None:
        # The link's hand-offs have failed, and each has ended its sequence.
        self._receivers.discard(link)

    def tick(self) -> None:
        """Nothing here has a timer but the hand-offs, which the worker ticks."""

    def start(self, sequence: Sequence) -> bool:
        allocation = self._scheduler.admit(sequence)
        if allocation is None:
            return False
        self._core.journal.admitted(sequence)
        self._core.journal.note(sequence, cached_tokens=allocation.cached_tokens)
        self._jobs[sequence].cached_tokens = allocation.cached_tokens
        if allocation.cached_tokens and not allocation.loading:
            self._unsent[sequence] = None
        return True

    def on_progress(self, progress: Progress) -> None:
        for sequence, _ in progress.prefilled:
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

    def send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for sequence in unsent:
            if sequence.slot == NO_SLOT:
                continue  # It has ended or been preempted.
            job = self._jobs[sequence]
            computed = self._scheduler.computed(sequence)
            progress = SenderProgress(
                pages=self._kv.pages_to_transfer(sequence, job.held),
                finished=self._kv.seal_pages(sequence, job.held, computed),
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
        self._jobs[sequence] = _Job(sender, grant.held)
        account.enter(REQUESTS, 1, partial(self._jobs.pop, sequence))

    def _receiver_cap(self) -> Room:
        """What one receiver may pin, so that a slow or frozen one leaves room for the others."""
        slots = len(self._scheduler.slots.sequences)
        if len(self._receivers) > 1:
            slots = max(1, slots // 2)
        return Room(slots, self._kv.pool.total // 2)

    def _door(self, link: Link, grant: Grant) -> Admitted[Prompt] | Failure:
        core = self._core
        name = core.profile.id
        if core.health.state != "ready":
            return unavailable(f"{name} is {core.health.state}")
        if mismatch := grant.fingerprint.mismatch(core.handoffs.fingerprint):
            return invalid(f"{name} does not match: its {mismatch}")
        if not self._responder.offers(grant.transport, grant.tp_size):
            return invalid(f"{name} does not offer that transport")
        if (link, grant.handoff_id) in core.handoffs.live:
            return invalid("the hand-off id is in use")
        if len(self._jobs) >= MAX_GRANTS:
            return overloaded(f"{name} has {MAX_GRANTS} prompts queued")
        if not self._kv.leaves_pages_to_send(grant.held, len(grant.prompt.tokens) - 1):
            return invalid("the grant leaves nothing to send")
        return admit_prompt(grant.prompt, core.profile.limits)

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
                self._jobs[other].sender.fail("it shares pages with a prompt that arrived damaged")


PREFILL = Role("prefill", (PageServer,))
