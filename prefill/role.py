"""A prefill worker: admits grants, computes their prompts chunk by chunk, and sends each page once it is full."""

from functools import partial

from engine.scheduler import Scheduler, Sequence
from protocol.door import Admitted, admit
from protocol.errors import Failure, invalid, overloaded, unavailable
from protocol.ledger import REQUESTS
from protocol.messages import Cancel, Grant, Message, Probe
from protocol.requests import Request, Token
from transport.handoff import Handoffs
from transport.link import Link, Network, Payload
from transport.pairing import Samples
from transport.sender import Sender
from worker.role import Profile, Role

MAX_GRANTS = 16_384
"""Decode workers grant only what they have seats for, so this bound is for one that misbehaves."""


class PrefillRole(Role):
    name = "prefill"

    def __init__(self, profile: Profile, scheduler: Scheduler, handoffs: Handoffs, network: Network) -> None:
        super().__init__(profile, scheduler, handoffs, network)
        self._samples = Samples(handoffs.store, handoffs.movers)
        self._senders: dict[Sequence, Sender] = {}
        self._unsent: list[Sequence] = []

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Grant):
            self._grant(link, message)
        elif isinstance(message, Probe):
            self._samples.answer(link, message)
        else:
            super().on_message(link, message, payload)

    def _grant(self, link: Link, message: Grant) -> None:
        admitted = self._door(link, message)
        if isinstance(admitted, Failure):
            self._count_refusal(admitted)
            link.send(Cancel(message.handoff_id, admitted.message))
            return
        account = self.ledger.open()
        sequence = self.scheduler.add(admitted, account, link)
        self._journal.open(sequence)
        on_end = partial(self._handoff_ended, sequence)
        self._senders[sequence] = Sender(self.handoffs, admitted, account, link, message, on_end)
        account.enter(REQUESTS, 1, partial(self._senders.pop, sequence))

    def _handoff_ended(self, sequence: Sequence, error: str | None) -> None:
        self._end(sequence, "failed" if error else "sent")

    def _seat(self) -> None:
        for sequence in self.scheduler.seat(self._within_share):
            self._journal.seated(sequence)

    def _within_share(self, sequence: Sequence) -> bool:
        """One decode worker may pin half of the pool, or one prompt, so a frozen one leaves room for the others."""
        pool = self.scheduler.pool
        pinned = sum(len(other.pages) for other in self.scheduler.seated if other.lane is sequence.lane)
        return not pinned or pinned + pool.pages_for(len(sequence.tokens)) <= pool.total // 2

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        for sequence in unsent:
            if sender := self._senders.get(sequence):
                timeline = self._journal.timeline(sequence, settle=not sequence.uncomputed)
                sender.send_computed(sequence.pages.tolist(), sequence.computed, sequence.scores, timeline)

    def _door(self, link: Link, grant: Grant) -> Admitted | Failure:
        if self.state != "ready":
            return unavailable(f"{self.profile.id} is {self.state}")
        if mismatch := grant.fingerprint.mismatch(self.handoffs.fingerprint):
            return invalid(f"{self.profile.id} does not match: its {mismatch}")
        if grant.transport not in self.handoffs.movers.sources:
            return invalid(f"{self.profile.id} does not offer that transport")
        if (link, grant.handoff_id) in self.handoffs.live:
            return invalid("the hand-off id is in use")
        if len(self._senders) >= MAX_GRANTS:
            return overloaded(f"{self.profile.id} has {MAX_GRANTS} prompts queued")
        request = Request(grant.handoff_id, grant.tokens, None, grant.tenant, [], grant.prompt_logprobs, grant.log_id)
        return admit(request, self.profile.limits)

    def _advanced(self, sequence: Sequence, token: Token | None) -> None:
        self._unsent.append(sequence)

    def _hand_back(self, sequence: Sequence) -> None:
        self._end(sequence, "handed_back")
