"""The half of a worker that takes requests from routers, and sends them tokens."""

import itertools
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from baton.decode.acceptances import Acceptances, grammar_failure
from baton.decode.arrivals import Arrivals
from baton.decode.departures import Departures
from baton.decode.fetcher import PromptFetcher
from baton.decode.grammars import Grammars, NewGuide
from baton.decode.job import DecodeJob, Family
from baton.decode.outbox import Outbox
from baton.engine.scheduler.progress import Progress, TokenNote
from baton.engine.sequence import NO_SLOT, Sequence
from baton.protocol.door import Admitted, admit
from baton.protocol.errors import Failure, invalid, unavailable
from baton.protocol.ledger import GRAMMARS, REQUESTS
from baton.protocol.messages import (
    LOCAL,
    Abort,
    Introduce,
    Message,
    Needed,
    Output,
    Prepare,
    Release,
    Submit,
)
from baton.protocol.quota import Quota
from baton.protocol.requests import Prompt, Request
from baton.transport.links.link import Link, Payload
from baton.worker.halves import Core, Role

_STAY_SECONDS = 0.5
"""A draining worker stays this long after its last request has ended or been handed back.

Its last tokens are still on their way. And the version's other workers may have left so lately that
the router has not said so yet, and will send the stream here again.
"""
_QUARANTINE_PATIENCE_SECONDS = 60.0
_QUARANTINED = unavailable(
    "The pages that this request needs are held for a transfer that has not ended."
)
_NOT_NUMBERS = Failure(
    500, "The model's output is not a number; try --dtype bfloat16 or float32.", "model_error"
)


class Generator:
    """The `Half` that generates. It owns a `DecodeJob` per admitted request, and unsent outputs."""

    def __init__(
        self, core: Core, grammars: Callable[[str, Prompt], NewGuide] | None = None
    ) -> None:
        profile = core.profile
        self._core = core
        self._scheduler = core.scheduler
        self._page_size = profile.card.fingerprint.page_size
        self._grammars = grammars or Grammars(
            profile.card, profile.limits.vocab_size, core.network.wake
        )
        self._fetcher = PromptFetcher(core)
        self._quota = Quota()
        self._acceptances = Acceptances()
        self._needed_by: dict[Link, bool] = {}
        self._stays_until = 0.0
        self._jobs: dict[Sequence, DecodeJob] = {}
        self._jobs_by_id: dict[str, DecodeJob] = {}
        self._outbox = Outbox(len(core.scheduler.slots.sequences))
        self._on_hold_since: dict[Sequence, float] = {}
        self._departures = Departures(core, self._outbox, self._jobs_by_id)
        self._arrivals = Arrivals(core, self._grammars)

    @property
    def is_needed(self) -> bool:
        may_get_some_back = self._core.clock() < self._stays_until and self._core.health.is_sound
        return may_get_some_back or any(map(self._must_finish_for, self._needed_by))

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._jobs

    def on_message(self, link: Link, message: Message, payload: Payload) -> bool:
        if isinstance(message, Submit):
            self._on_submit(link, message)
        elif isinstance(message, Abort):
            self._on_abort(link, message)
        elif isinstance(message, Introduce):
            self._core.peers.introduce(link, message.prefill)
        elif isinstance(message, Prepare):
            self._arrivals.prepare(link, message)
        elif isinstance(message, Release):
            if job := self._job_of(link, message.request_id):
                self._departures.stop(job)
        elif isinstance(message, Needed):
            self._needed_by[link] = message.is_needed
        else:
            return False
        return True

    def on_lost(self, link: Link) -> None:
        self._needed_by.pop(link, None)
        self._arrivals.on_lost(link)
        for job in [job for job in self._jobs.values() if job.router is link]:
            job.sequence.account.close()

    def tick(self) -> None:
        self._hold_for_quarantine()
        for job, failure in self._acceptances.verdicts():
            if failure is None:
                self._outbox.add(job.router, Output(job.id, accepted=True))
            else:
                self._fail(job.sequence, failure)

    def start(self, sequence: Sequence) -> bool:
        job = self._jobs[sequence]
        if self._departures.has_stopped(job):
            self._departures.end(job)  # It has been preempted since, and must not run again.
            return True
        if self._arrivals.holds_back(sequence, job.prepared):
            return True
        parent = self._scheduler.parent_for(sequence)
        if parent is not None:
            if self._fetcher.hold_back_forks(parent):
                return True  # It is passed over from now on, and the next in turn may start.
            if self._scheduler.admit(sequence) is None:
                return False
            job.origin = self._jobs[parent].origin
        elif not self._fetcher.start(job):
            return False
        if sequence.slot != NO_SLOT:
            self._arrivals.on_admitted(job.prepared)
            self._outbox.address(job)
            self._core.journal.admitted(sequence)
        return True

    def on_progress(self, progress: Progress) -> None:
        if len(progress.token_ids):
            self._on_tokens(progress)
        for sequence in filter(self.owns, progress.failed):
            self._fail(sequence, grammar_failure(sequence.guide) or _NOT_NUMBERS)

    def on_loaded(self, sequence: Sequence, succeeded: bool) -> None:
        if not succeeded:
            self._scheduler.preempt(sequence)
        elif self._jobs[sequence].origin.prefilled_by == LOCAL:
            # During a hand-off, the load's time would be part of the hand-off's.
            self._core.journal.loaded(sequence)

    def hand_back(self, sequence: Sequence) -> None:
        job = self._jobs[sequence]
        is_sound = self._core.health.is_sound
        if self._departures.has_stopped(job):
            if not is_sound:
                self._departures.end(job)
        elif not self._must_finish_for(job.router):
            if is_sound:
                # Whoever computes the stream again can read this for as long as the worker stays.
                self._scheduler.keep_output(sequence)
            unstarted = sequence.slot == NO_SLOT and not sequence.was_preempted
            self._outbox.add(job.router, Output(job.id, handed_back=True, unstarted=unstarted))
            self._core.end(sequence, "handed_back")

    def send(self) -> None:
        self._arrivals.poll()
        self._departures.poll()
        for job in self._departures.wanting_to_move():
            if not self._must_finish_for(job.router):
                self._outbox.add(job.router, Output(job.id, wants_to_move=True))
        self._outbox.send()

    def _job_of(self, router: Link, request_id: str) -> DecodeJob | None:
        job = self._jobs_by_id.get(request_id)
        return job if job is not None and job.router is router else None

    def _must_finish_for(self, router: Link) -> bool:
        """Whether a router's streams have nowhere else to go, and this worker is still sound."""
        return self._needed_by.get(router, False) and self._core.health.is_sound

    def _on_submit(self, router: Link, submit: Submit) -> None:
        is_last_resort = submit.resumed and self._must_finish_for(router)
        if self._core.health.state != "ready" and not is_last_resort:
            for request in submit.requests:
                self._outbox.add(router, Output(request.id, handed_back=True, unstarted=True))
            return
        verdict = self._door(submit)
        if isinstance(verdict, Failure):
            self._core.refusals[verdict.reason] += 1
            for request in submit.requests:
                self._outbox.add(router, Output(request.id, failure=verdict))
            return
        # The choices of one request compile their grammar once.
        sources = {request.sampling.grammar for request in submit.requests}
        owner = submit.requests[0].prompt
        compiled = self._arrivals.grammars_of(submit.prepared)
        grammars = {
            source: compiled.get(source) or self._grammars(source, owner)
            for source in sources
            if source is not None
        }
        holders = submit.holders
        for _, choices in itertools.groupby(verdict, _shared_prompt):
            family = Family(submit.prefill, holders, submit.address)
            holders = ()  # They are only the first prompt's.
            for admitted in choices:
                self._enqueue(admitted, router, family, grammars)
        first = self._jobs_by_id[submit.requests[0].id]
        first.prepared, first.source = submit.prepared, submit.source
        if submit.streamed:
            jobs = [self._jobs_by_id[request.id] for request in submit.requests]
            self._acceptances.add(jobs, grammars)

    def _door(self, submit: Submit) -> list[Admitted[Request]] | Failure:
        """Admit all of a submission's requests, or none."""
        requests = submit.requests
        new_ids = {request.id for request in requests if request.id not in self._jobs_by_id}
        if not requests or len(new_ids) < len(requests):
            return invalid("A submission needs requests, each with an id of its own.")
        passed = []
        for request in requests:
            verdict = admit(request, self._core.profile.limits)
            if isinstance(verdict, Failure):
                return verdict
            passed.append(verdict)
        if submit.resumed:
            return passed
        refusal = self._quota.refusal(requests, self._core.profile.allowance, self._page_size)
        return refusal or passed

    def _enqueue(
        self,
        admitted: Admitted[Request],
        router: Link,
        family: Family,
        grammars: dict[str, NewGuide],
    ) -> None:
        request = admitted.work
        account = self._core.ledger.open()
        sequence = Sequence.for_generation(admitted, account, lane=request.prompt.tenant)
        sequence.family = family
        self._core.enqueue(sequence)
        job = DecodeJob(admitted, sequence, router, family)
        self._jobs[sequence] = self._jobs_by_id[job.id] = job
        account.enter(REQUESTS, 1, partial(self._forget, job))
        self._quota.charge(request, self._page_size, account)
        if request.sampling.grammar is not None:
            sequence.guide = grammars[request.sampling.grammar](request.output)
            account.enter(GRAMMARS, 1, sequence.guide.release)

    def _forget(self, job: DecodeJob) -> None:
        del self._jobs[job.sequence], self._jobs_by_id[job.id]
        self._stays_until = self._core.clock() + _STAY_SECONDS

    def _on_abort(self, router: Link, abort: Abort) -> None:
        job = self._job_of(router, abort.request_id)
        if job is None:
            self._arrivals.on_abort(router, abort.request_id)
        elif self._departures.has_left(job):
            self._departures.end(job, is_still_wanted=abort.completed)
        elif abort.completed:
            self._finish(job.sequence, "stop")
        else:
            self._core.end(job.sequence, "abandoned")

    def _on_tokens(self, progress: Progress) -> None:
        """Queue a step's tokens, and end the sequences that have had their last."""
        items: list[int | Output] = progress.token_ids.tolist()
        generated = len(items)
        for index, note in progress.notes.items():
            job = self._jobs.get(note.sequence)
            if job is None:
                # It failed at an earlier token of this step, and its router will ignore the rest.
                continue
            items[index] = output = self._output(job, note)
            generated -= output.token is None
            if output.finish_reason:
                self._finish(note.sequence, output.finish_reason)
            elif output.failure:
                self._core.end(note.sequence, output.failure.reason)
        # A slot that was just freed keeps its address until the next admission.
        self._outbox.add_tokens(progress.slots, items)
        self._core.counters["tokens_generated"] += generated

    def _output(self, job: DecodeJob, note: TokenNote) -> Output:
        """Make a token's output. A job's very first also tells the router about the prompt."""
        sequence = job.sequence
        output = Output(job.id, note.token, note.finish_reason)
        if note.first:
            job.family.failed_on.clear()
            job.family.turned_away_by.clear()
        if job.reported:
            return output
        job.reported = True
        if any(token.logprob is None for token in sequence.prompt_logprobs):
            return Output(job.id, failure=_NOT_NUMBERS)
        if sequence.sampling.max_tokens == 0:
            output = Output(job.id, finish_reason="length")
        prefill = job.origin.prefilled_by
        cached_tokens = job.origin.cached_tokens or 0
        self._core.journal.note(sequence, prefill=prefill, cached_tokens=cached_tokens)
        return replace(
            output,
            prefill=prefill,
            prompt_logprobs=sequence.prompt_logprobs,
            timeline=self._core.journal.timeline(sequence, settle=True),
            transfers=self._core.journal.transfers(sequence),
            cached_tokens=cached_tokens,
        )

    def _finish(self, sequence: Sequence, reason: str) -> None:
        self._scheduler.keep_output(sequence)
        self._core.end(sequence, reason)

    def _fail(self, sequence: Sequence, failure: Failure) -> None:
        job = self._jobs[sequence]
        self._outbox.add(job.router, Output(job.id, failure=failure))
        self._core.end(sequence, failure.reason)

    def _hold_for_quarantine(self) -> None:
        """Let others pass the sequences that need quarantined pages, and in the end fail those."""
        now = self._core.clock()
        before, self._on_hold_since = self._on_hold_since, {}
        for sequence in before:
            sequence.on_hold = False
        if not self._core.handoffs.quarantine.pages:
            return
        for sequence in list(filter(self.owns, self._scheduler.waiting)):
            if self._scheduler.kv.needs_quarantined_pages(sequence):
                sequence.on_hold = True
                self._on_hold_since[sequence] = before.get(sequence, now)
                if now - self._on_hold_since[sequence] > _QUARANTINE_PATIENCE_SECONDS:
                    self._fail(sequence, _QUARANTINED)


def _shared_prompt(admitted: Admitted[Request]) -> object:
    """A key that is equal for requests that can share a prompt's pages and logprobs.

    A resumed stream shares nothing.
    """
    request = admitted.work
    return request.id if request.output else request.prompt


DECODE = Role("decode", (Generator,))
