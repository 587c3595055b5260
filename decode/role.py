"""A decode worker: admits requests, has a prefill worker fill their pages or fills them itself, and generates."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from decode.grammars import Grammars, NewGuide
from decode.peers import PrefillPeers
from decode.siblings import Siblings
from engine.scheduler import Scheduler, Sequence
from protocol.door import Admitted, admit
from protocol.errors import Failure, invalid, unavailable
from protocol.ledger import GRAMMARS, REQUESTS
from protocol.messages import LOCAL, Abort, Introduce, Message, Output, Outputs, Pair, Submit
from protocol.quota import Quota
from protocol.requests import Request, Token
from transport.handoff import Handoffs
from transport.link import Link, Network, Payload
from transport.receiver import Receiver, Wanted
from worker.role import Profile, Role

log = logging.getLogger(__name__)

MAX_HANDOFF_ATTEMPTS = 2
"""Then decode computes the prompt itself. Few, because the prompt may be what kills prefill workers."""

_QUARANTINE_PATIENCE_SECONDS = 60.0
_QUARANTINED = unavailable("The pages that this request needs are held for a transfer that has not ended.")
_NOT_NUMBERS = Failure(500, "The model's output is not a number; try --dtype bfloat16 or float32.", "model_error")


@dataclass(eq=False)
class _Family:
    """The choices of one prompt."""

    router: Link
    prefill_choices: list[str]
    failed_on: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Job:
    sequence: Sequence
    family: _Family
    prefilled_by: str = LOCAL
    receiver: Receiver | None = None


class DecodeRole(Role):
    name = "decode"

    def __init__(
        self,
        profile: Profile,
        scheduler: Scheduler,
        handoffs: Handoffs,
        network: Network,
        grammars: Callable[[str], NewGuide] | None = None,
    ) -> None:
        super().__init__(profile, scheduler, handoffs, network)
        self.counters.update(local_prefills=0)
        self._grammars = grammars or Grammars(profile.card, profile.limits.vocab_size, network.wake)
        self._peers = PrefillPeers(network, handoffs, self._publish)
        self._siblings = Siblings(scheduler, handoffs.store, lambda sequence: self._job(sequence).family)
        self._quota = Quota()
        self._jobs: dict[str, _Job] = {}
        self._outbox: dict[Link, list[Output]] = {}
        self._crowded_out: dict[Sequence, float] = {}
        self._handoff_numbers = itertools.count()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Submit):
            self._submit(link, message)
        elif isinstance(message, Abort):
            if (job := self._jobs.get(message.request_id)) and job.family.router is link:
                job.sequence.account.close()
        elif isinstance(message, Introduce):
            self._peers.introduce(link, message.prefill)
        else:
            super().on_message(link, message, payload)

    def on_lost(self, link: Link, reason: str) -> None:
        super().on_lost(link, reason)
        self._peers.forget(link)
        for job in [job for job in self._jobs.values() if job.family.router is link]:
            job.sequence.account.close()

    def tick(self) -> None:
        self._peers.tick()
        self._review_crowded_out()
        super().tick()

    def _job(self, sequence: Sequence) -> _Job:
        return self._jobs[sequence.request.id]

    def _review_crowded_out(self) -> None:
        """A sequence that needs quarantined pages must not hold up the queue, nor wait for ever."""
        pool, quarantined, now = self.scheduler.pool, self.handoffs.quarantine.pages, self._clock()
        waiting = self.scheduler.waiting if quarantined else ()
        too_long = [sequence for sequence in waiting if pool.pages_for(len(sequence.tokens)) > pool.total - quarantined]
        self._crowded_out = {sequence: self._crowded_out.get(sequence, now) for sequence in too_long}
        for sequence, since in self._crowded_out.items():
            if now - since > _QUARANTINE_PATIENCE_SECONDS:
                self._report(self._job(sequence).family.router, Output(sequence.request.id, failure=_QUARANTINED))
                self._end(sequence, _QUARANTINED.reason)

    def _seat(self) -> None:
        self._start_followers()
        for sequence in self.scheduler.seat(shared=self._siblings.shared_pages, passed_over=self._crowded_out):
            self._journal.seated(sequence)
            if not self._siblings.follow(sequence):
                self._fetch_kv(self._job(sequence))
        self._start_followers()

    def _start_followers(self) -> None:
        for follower, elder in self._siblings.settle():
            self._job(follower).prefilled_by = self._job(elder).prefilled_by

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for router, outputs in outbox.items():
            router.send(Outputs(outputs))

    def _submit(self, router: Link, submit: Submit) -> None:
        if self.state != "ready":
            for request in submit.requests:
                self._report(router, Output(request.id, handed_back=True))
            return
        verdict = self._door(submit)
        if isinstance(verdict, Failure):
            self._count_refusal(verdict)
            for request in submit.requests:
                self._report(router, Output(request.id, failure=verdict))
            return
        grammars = cache(self._grammars)
        for _, choices in itertools.groupby(verdict, lambda admitted: _kinship(admitted.request)):
            family = _Family(router, submit.prefill)
            for admitted in choices:
                self._enter(admitted, family, grammars)

    def _enter(self, admitted: Admitted, family: _Family, grammars: Callable[[str], NewGuide]) -> None:
        request, account = admitted.request, self.ledger.open()
        sequence = self.scheduler.add(admitted, account, request.tenant)
        self._jobs[request.id] = _Job(sequence, family)
        account.enter(REQUESTS, 1, partial(self._jobs.pop, request.id))
        self._journal.open(sequence)
        self._quota.charge(request, self.scheduler.pool.page_size, account)
        if request.sampling and request.sampling.grammar is not None:
            sequence.guide = grammars(request.sampling.grammar)(request.output)
            account.enter(GRAMMARS, 1, sequence.guide.release)

    def _door(self, submit: Submit) -> list[Admitted] | Failure:
        requests = submit.requests
        if not requests or len({request.id for request in requests}.difference(self._jobs)) < len(requests):
            return invalid("A submission needs requests, each with an id of its own.")
        passed = []
        for request in requests:
            verdict = admit(request, self.profile.limits) if request.sampling else invalid("Sampling is missing.")
            if isinstance(verdict, Failure):
                return verdict
            passed.append(verdict)
        if submit.resumed:
            return passed
        return self._quota.refusal(requests, self.profile.allowance, self.scheduler.pool.page_size) or passed

    def _fetch_kv(self, job: _Job) -> None:
        """Start a hand-off into a seated sequence's pages, or else leave them for this worker's own steps."""
        sequence = job.sequence
        for incarnation in self._prefill_candidates(job):
            if peer := self._peers.ready(incarnation):
                path, status = peer
                if len(sequence.tokens) > status.limits.longest_sequence:
                    continue  # a resumed or preempted sequence can outgrow a prefill worker's pool
                sequence.parked, job.prefilled_by = True, status.id
                handoff_id = f"{self.profile.incarnation}-{next(self._handoff_numbers)}"
                on_end = partial(self._handoff_ended, job, incarnation)
                wanted = Wanted(sequence.tokens, sequence.pages.tolist(), sequence.scores if sequence.scoring else None)
                job.receiver = Receiver(
                    self.handoffs, sequence.admitted, sequence.account, path, handoff_id, wanted, on_end
                )
                return
        sequence.parked, job.prefilled_by = False, LOCAL
        self.counters["local_prefills"] += 1

    def _prefill_candidates(self, job: _Job) -> list[str]:
        short = job.sequence.uncomputed <= max(1, self.profile.limits.local_prefill_tokens)
        if short or len(job.family.failed_on) >= MAX_HANDOFF_ATTEMPTS:
            return []
        # Workers that started while this request waited come after the router's choices.
        known = dict.fromkeys([*job.family.prefill_choices, *(pair.incarnation for pair in self._peers.pairs)])
        return sorted(known, key=job.family.failed_on.count)

    def _handoff_ended(self, job: _Job, incarnation: str, error: str | None) -> None:
        if error is None:
            assert job.receiver is not None
            self._journal.handed_over(job.sequence, self._clock() - job.receiver.started, job.receiver.on_sender)
            job.sequence.computed, job.sequence.parked = len(job.sequence.tokens) - 1, False
            return
        facts = {"request_id": job.sequence.request.log_id, "prefill": job.prefilled_by, "error": error}
        log.warning("a hand-off failed", extra={"facts": facts})
        job.family.failed_on.append(incarnation)
        self.scheduler.unseat(job.sequence)  # the next attempt needs other pages: bytes may yet land in these

    def _advanced(self, sequence: Sequence, token: Token | None) -> None:
        if token is None and sequence.uncomputed:
            return
        job = self._job(sequence)
        job.family.failed_on.clear()
        output = self._output(job, token)
        self.counters["tokens_generated"] += output.token is not None
        self._report(job.family.router, output)
        if outcome := output.failure.reason if output.failure else output.finish_reason:
            if sequence.generated <= 1:
                self._start_followers()  # while they can still copy from it
            self._end(sequence, outcome)
        elif sequence.guide is not None:
            sequence.guide.accept(sequence.tokens[-1])

    def _output(self, job: _Job, token: Token | None) -> Output:
        sequence, request = job.sequence, job.sequence.request
        if token is None:
            error = sequence.guide and sequence.guide.error
            failure = invalid(f"The grammar cannot be followed: {error}", code="invalid_grammar") if error else None
            return Output(request.id, failure=failure or _NOT_NUMBERS)
        if sequence.generated > len(request.output) + 1:
            return Output(request.id, token, sequence.finish_reason)
        if any(score.logprob is None for score in sequence.scores):
            return Output(request.id, failure=_NOT_NUMBERS)
        self._journal.note(sequence, prefill=job.prefilled_by)
        timeline = self._journal.timeline(sequence, settle=True)
        first = partial(Output, request.id, prefill=job.prefilled_by, scores=sequence.scores, timeline=timeline)
        if request.sampling and not request.sampling.max_tokens:
            return first(None, "length")
        return first(token, sequence.finish_reason)

    def _hand_back(self, sequence: Sequence) -> None:
        self._report(self._job(sequence).family.router, Output(sequence.request.id, handed_back=True))
        self._end(sequence, "handed_back")

    def _report(self, router: Link, output: Output) -> None:
        self._outbox.setdefault(router, []).append(output)

    def _pairs(self) -> tuple[Pair, ...]:
        return self._peers.pairs


def _kinship(request: Request) -> object:
    """Equal for requests that can share a prompt's pages and scores."""
    return request.id if request.output else (request.prompt, request.tenant, request.prompt_logprobs)
