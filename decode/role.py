"""A decode worker: admits requests, has a prefill worker fill their pages or fills them itself, and generates."""

import itertools
import logging
from dataclasses import dataclass, field
from functools import partial

from decode.peers import PrefillPeers
from engine.scheduler import Scheduler, Sequence
from protocol.door import Admitted, admit
from protocol.errors import Failure, invalid
from protocol.ledger import REQUESTS
from protocol.messages import LOCAL, Abort, Introduce, Message, Output, Outputs, Pair, Submit
from protocol.quota import Quota
from protocol.requests import Token
from transport.handoff import Handoffs
from transport.link import Link, Network, Payload
from transport.receiver import Receiver
from worker.role import Profile, Role

log = logging.getLogger(__name__)

MAX_HANDOFF_ATTEMPTS = 2
"""Then decode computes the prompt itself. Few, because the prompt may be what kills prefill workers."""

_NOT_NUMBERS = Failure(500, "The model's output is not a number; try --dtype bfloat16 or float32.", "model_error")


@dataclass(eq=False)
class _Job:
    sequence: Sequence
    router: Link
    prefill_choices: list[str]
    failed_on: list[str] = field(default_factory=list)
    prefilled_by: str = LOCAL


class DecodeRole(Role):
    name = "decode"

    def __init__(self, profile: Profile, scheduler: Scheduler, handoffs: Handoffs, network: Network) -> None:
        super().__init__(profile, scheduler, handoffs, network)
        self.counters.update(handoffs_failed=0, local_prefills=0)
        self._peers = PrefillPeers(network, handoffs, self._publish)
        self._quota = Quota()
        self._jobs: dict[str, _Job] = {}
        self._outbox: dict[Link, list[Output]] = {}
        self._handoff_numbers = itertools.count()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Submit):
            self._submit(link, message)
        elif isinstance(message, Abort):
            if (job := self._jobs.get(message.request_id)) and job.router is link:
                job.sequence.account.close()
        elif isinstance(message, Introduce):
            self._peers.introduce(link, message.prefill)
        else:
            super().on_message(link, message, payload)

    def on_lost(self, link: Link, reason: str) -> None:
        super().on_lost(link, reason)
        self._peers.forget(link)
        for job in [job for job in self._jobs.values() if job.router is link]:
            job.sequence.account.close()

    def tick(self) -> None:
        self._peers.tick()
        super().tick()

    def _seat(self) -> None:
        for sequence in self.scheduler.seat():
            self._fetch_kv(self._jobs[sequence.request.id])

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
            self.counters["requests_refused"] += 1
            for request in submit.requests:
                self._report(router, Output(request.id, failure=verdict))
            return
        for admitted in verdict:
            request, account = admitted.request, self.ledger.open()
            self._jobs[request.id] = _Job(self.scheduler.add(admitted, account, request.tenant), router, submit.prefill)
            account.enter(REQUESTS, 1, partial(self._jobs.pop, request.id))
            self._quota.charge(request, self.scheduler.pool.page_size, account)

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
                pages = sequence.pages.tolist()
                Receiver(
                    self.handoffs, sequence.admitted, sequence.account, path, handoff_id, sequence.tokens, pages, on_end
                )
                return
        sequence.parked, job.prefilled_by = False, LOCAL
        self.counters["local_prefills"] += 1

    def _prefill_candidates(self, job: _Job) -> list[str]:
        short = job.sequence.uncomputed <= max(1, self.profile.limits.local_prefill_tokens)
        if short or len(job.failed_on) >= MAX_HANDOFF_ATTEMPTS:
            return []
        # Workers that started while this request waited come after the router's choices.
        known = dict.fromkeys([*job.prefill_choices, *(pair.incarnation for pair in self._peers.pairs)])
        return sorted(known, key=job.failed_on.count)

    def _handoff_ended(self, job: _Job, incarnation: str, error: str | None) -> None:
        if error is None:
            job.sequence.computed, job.sequence.parked = len(job.sequence.tokens) - 1, False
            return
        self.counters["handoffs_failed"] += 1
        log.warning("the hand-off of %s from %s failed: %s", job.sequence.request.id, job.prefilled_by, error)
        job.failed_on.append(incarnation)
        self.scheduler.unseat(job.sequence)  # the next attempt needs other pages: bytes may yet land in these

    def _advanced(self, sequence: Sequence, token: Token | None) -> None:
        job = self._jobs[sequence.request.id]
        if token is not None:
            self.counters["tokens_generated"] += 1
            job.failed_on.clear()
            first = sequence.generated == len(sequence.request.output) + 1
            output = Output(sequence.request.id, token, sequence.finish_reason, job.prefilled_by if first else None)
        elif not sequence.uncomputed:
            output = Output(sequence.request.id, failure=_NOT_NUMBERS)
        else:
            return
        self._report(job.router, output)
        if output.finish_reason or output.failure:
            sequence.account.close()

    def _hand_back(self, sequence: Sequence) -> None:
        self._report(self._jobs[sequence.request.id].router, Output(sequence.request.id, handed_back=True))
        sequence.account.close()

    def _report(self, router: Link, output: Output) -> None:
        self._outbox.setdefault(router, []).append(output)

    def _pairs(self) -> tuple[Pair, ...]:
        return self._peers.pairs
