"""Running requests on the fleet: the router's door, failover and migration. It does no I/O."""

import logging
from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace

from baton.protocol.door import admit
from baton.protocol.errors import Failure, unavailable
from baton.protocol.ledger import REQUESTS, Ledger
from baton.protocol.messages import Abort, Output, Outputs, Prepared, Submit
from baton.protocol.requests import Request
from baton.router.fleet import gathering
from baton.router.fleet.attainment import Attainment, TokenTimes
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.generation import Generation, OnOutput, Submission
from baton.router.fleet.holders import best_holders, prefix_hints, shortlist
from baton.router.fleet.member import Member
from baton.router.fleet.migrations import Migrations
from baton.router.fleet.models import NO_DECODE_WORKER
from baton.router.fleet.options import Demand
from baton.router.fleet.placement import EXPECTATIONS, Placement
from baton.router.fleet.version import Version
from baton.router.fleet.view import describe
from baton.router.settings import RouterSettings
from baton.transport.links.clock import Clock
from baton.transport.links.link import BEAT_SECONDS, Network

log = logging.getLogger(__name__)

VERSION_GONE = unavailable("The model was replaced before this request began. Send it again.")
"""Another version could serve the request. It must be tokenized again, so the API does that."""

_MOST_LOST_WORKERS = 10
"""A stream fails once it has lost this many workers, even if it gained tokens between them."""
_QUIET_SECONDS = 2.5 * BEAT_SECONDS


class Dispatcher:
    """Owns the generations in flight: admits them, places them, and moves them off lost workers."""

    def __init__(self, settings: RouterSettings, network: Network, clock: Clock) -> None:
        self.fleet = Fleet(settings, network, clock, self)
        self.ledger = Ledger()
        self.counters = Counter(requests_refused=0, requests_failed=0, failovers=0, migrations=0)
        self._settings = settings
        self._network = network
        self._clock = clock
        self._placed: dict[str, Generation] = {}
        self._unplaced: dict[Generation, None] = {}
        self.attainment = Attainment(clock)
        self._placement = Placement(settings.targets, clock)
        self._gather_at = 0.0
        self._migrations = Migrations(self._placement)

    @property
    def in_flight(self) -> int:
        return self.ledger.held[REQUESTS.name]

    @property
    def running(self) -> int:
        """How many generations have had a token, and have a decode worker."""
        return sum(bool(generation.output) for generation in self._placed.values())

    @property
    def all_counters(self) -> dict[str, int]:
        return {**self.counters, **self._network.counters}

    @property
    def ready(self) -> bool:
        return any(version.is_ready for version in self.fleet.versions)

    def submit(
        self,
        submission: Submission,
        requests: list[Request],
        on_outputs: list[OnOutput],
        hints: list[int] | None = None,
    ) -> list[Generation] | Failure:
        """Start one API request's generations, all or none.

        `hints` are the first prompt's `prefix_hints`, if the caller has computed them.
        """
        version = submission.version
        if self._could_move(submission):
            return VERSION_GONE
        if failure := self._door(version, requests):
            self.counters["requests_refused"] += 1
            self.attainment.judge(
                version.id, TokenTimes(self._clock()), False, failure.status >= 500
            )
            return failure
        generations = []
        for request, on_output in zip(requests, on_outputs, strict=True):
            account = self.ledger.open()
            generation = Generation(
                request, on_output, account, submission, TokenTimes(self._clock())
            )
            generations.append(generation)
            generation.account.enter(REQUESTS, 1, partial(self._withdraw, generation))
            version.quota.charge(request, version.fingerprint.page_size, generation.account)
        self._place(generations, resumed=False, hints=hints)
        return generations

    def tick(self) -> None:
        self.fleet.tick()
        self._place_waiting()
        if self._clock() >= self._gather_at:
            self._gather_at = self._clock() + gathering.LOOK_SECONDS
            for version in self.fleet.versions:
                self._gather(version)

    def fail_all(self, failure: Failure) -> None:
        for generation in [*self._placed.values(), *self._unplaced]:
            self._fail(generation, failure)

    def view(self) -> dict[str, Any]:
        settings = self._settings
        given = {"ttft_ms": settings.target_ttft, "itl_ms": settings.target_itl}
        return {
            "in_flight": self.in_flight,
            **describe(self.fleet),
            "counters": self.all_counters,
            "targets": given | self.attainment.describe(),
        }

    def uses(self, member: Member) -> bool:
        runs_some = any(generation.member is member for generation in self._placed.values())
        return runs_some or self._migrations.uses(member)

    def needs(self, member: Member, lengths: range) -> bool:
        on_it = (each for each in self._placed.values() if each.member is member)
        stranded = (
            each
            for each in self._unplaced
            if each.submission.has_begun and member in each.submission.version.members
        )
        return any(generation.longest in lengths for generation in chain(on_it, stranded))

    def on_outputs(self, member: Member, outputs: Outputs) -> None:
        now = self._clock()
        for output in outputs:
            generation = self._placed.get(output.request_id)
            if generation is None or generation.member is not member:
                continue
            if output.token or output.finish_reason:
                generation.times.note_token(now)
                self._on_token(generation, member, output)
            else:
                self._on_output(generation, member, output)

    def on_prepared(self, member: Member, prepared: Prepared) -> None:
        self._migrations.on_prepared(member, prepared)

    def on_member_lost(self, member: Member, reason: str) -> None:
        stranded = [each for each in self._placed.values() if each.member is member]
        for generation in stranded:
            if generation.account.closed:
                continue  # A sibling's failure has ended it too.
            generation.note_interruption(member)
            self._migrations.give_up(generation)
            self._unplace(generation)
            self._charge_loss(generation, reason)
        self._place_waiting()

    def _on_output(self, generation: Generation, member: Member, output: Output) -> None:
        if output.failure:
            self._unplace(generation)
            self._fail(generation, output.failure)
        elif output.accepted:
            generation.accepted = True
        elif output.wants_to_move:
            self._migrations.on_move_wanted(generation, member)
        elif output.handed_back:
            if not output.unstarted:
                generation.note_interruption(member)
            is_migrating = self._migrations.on_handed_back(generation, output.keeps_pages)
            self._unplace(generation)
            if is_migrating:
                self._place([generation], resumed=True)  # Its client is waiting for the next token.
            elif member.status.state == "stuck":
                self._charge_loss(generation, "a step outran --step-timeout")

    def _on_token(self, generation: Generation, member: Member, output: Output) -> None:
        if output.prefill:
            generation.account.give_back(EXPECTATIONS)
            self._migrations.end(generation)
            generation.last_source = None
            generation.note_first_token(member)
            if generation.was_interrupted:
                # This attempt may have hit what an earlier one computed.
                cached = min(output.cached_tokens, generation.cached_at_first)
                output = replace(output, cached_tokens=cached)
        generation.output += [output.token.id] if output.token else []
        generation.workers_lost_in_a_row = 0
        generation.submission.has_begun = True
        if output.finish_reason:
            self._unplace(generation)
            generation.complete()
        generation.on_output(output, member.status.id)

    def _outage(self, version: Version) -> float:
        """The seconds since one of a version's decode workers was last seen."""
        return 0.0 if version.is_ready else self._clock() - version.decoders_seen_at

    def _door(self, version: Version, requests: list[Request]) -> Failure | None:
        for request in requests:
            verdict = admit(request, *version.door_limits(len(request.prompt.tokens)))
            if isinstance(verdict, Failure):
                return verdict
        if self._outage(version) > self._settings.failover_timeout or version.capacity is None:
            return NO_DECODE_WORKER
        allowance = version.capacity.allowance
        return version.quota.refusal(requests, allowance, version.fingerprint.page_size)

    def _could_move(self, submission: Submission) -> bool:
        """Whether a request would have to wait for its version, and need not."""
        if submission.has_begun or submission.version.is_ready:
            return False
        return any(each.is_ready and submission.model in each.names for each in self.fleet.versions)

    def _place_waiting(self) -> None:
        """Place the generations that have no worker, and fail those that have waited too long."""
        together: dict[object, list[Generation]] = {}
        for generation in self._unplaced:
            # Choices that have not begun can still share their prompt.
            key = generation if generation.output else generation.submission
            together.setdefault(key, []).append(generation)
        for generations in together.values():
            self._place(generations, resumed=True)
        for generation in list(self._unplaced):
            submission = generation.submission
            waited = max(self._clock() - generation.waiting_since, self._outage(submission.version))
            if self._could_move(submission):
                self._fail(generation, VERSION_GONE)
            elif waited > self._settings.failover_timeout:
                self._fail(generation, NO_DECODE_WORKER)

    def _place(
        self, generations: list[Generation], resumed: bool, hints: list[int] | None = None
    ) -> None:
        """Send generations to a decode worker, or leave them waiting for one."""
        first = generations[0]
        fitting = self._fitting(generations)
        migration = self._migrations.take_over(first, fitting)
        if not fitting:
            for generation in generations:
                self._wait(generation)
            return
        source = migration.source if migration and migration.keeps_pages else None
        moved = sum(generation.attempts > 0 for generation in generations)
        self.counters["migrations" if migration else "failovers"] += moved
        for generation in generations:
            self._unplaced.pop(generation, None)
            generation.attempts += 1
        requests = [generation.as_request() for generation in generations]

        version = first.submission.version
        page_size = version.fingerprint.page_size
        if hints is None:
            hints = prefix_hints(requests[0], page_size)
        likely = shortlist(version.roster.holders, hints)
        holders = best_holders(likely, hints)
        if first.last_source is not None:
            holders.insert(0, first.last_source)
        cached = holders[0].blocks * page_size if holders else 0
        prefillers = {} if source else version.roster.prefillers
        if len(fitting) == 1 and len(prefillers) <= 1 and not cached:
            hints = []  # There is no choice to make, so what is expected where does not matter.
        decode, prefill, promise = self._placement.choose(
            Demand(requests, hints, page_size, cached),
            first.account,
            [migration.target] if migration else fitting,
            prefillers,
            likely,
        )
        for generation in generations:
            generation.member = decode
            generation.is_migrating = migration is not None
            self._placed[generation.attempt_id] = generation
            if generation.attempts == 1:
                generation.cached_at_first = cached
                generation.times.promise = promise
        if decode.state == "draining":
            decode.tell_if_needed(True)  # Or it would hand these straight back.
        submit = Submit(
            requests=requests,
            prefill=prefill,
            resumed=resumed,
            streamed=first.submission.streamed,
            holders=tuple(
                each for each in holders if each.incarnation != decode.status.incarnation
            ),
            address=decode.address_for_peers,
            prepared=migration.id if migration else "",
            source=source,
        )
        decode.link.send(submit)

    def _gather(self, version: Version) -> None:
        flex = [each for each in version.roster.decoders if each.status.role == "flex"]
        busy = [each for each in flex if each.load.streams]
        move = gathering.find_move(self._placement.outlooks(busy), self._placement.usual_reply)
        if move is None:
            return
        source, target = move
        for generation in self._placed.values():
            fits = generation.longest <= target.status.limits.longest_sequence
            if generation.member is source and fits and gathering.is_worth_moving(generation):
                self._migrations.offer(generation, source, target)

    def _fitting(self, generations: list[Generation]) -> list[Member]:
        """The decode workers that may take these generations."""
        submission = generations[0].submission
        longest = max(generation.longest for generation in generations)
        fitting = submission.version.decoders_for(longest, submission.has_begun)
        if any(generation.workers_lost_in_a_row for generation in generations):
            # It has few failovers left, so it avoids a worker that may have just frozen too.
            fitting = [each for each in fitting if each.link.silence < _QUIET_SECONDS] or fitting
        if fitting and any(map(self._on_last_chance, generations)):
            # A worker gets only one request that is on its last chance. Otherwise one that kills
            # workers would take blameless ones along.
            taken = {other.member for other in self._placed.values() if self._on_last_chance(other)}
            fitting = [member for member in fitting if member not in taken]
            for generation in generations:
                generation.waiting_since = self._clock()
        return fitting

    def _on_last_chance(self, generation: Generation) -> bool:
        return 0 < generation.workers_lost_in_a_row == self._settings.max_failovers

    def _charge_loss(self, generation: Generation, reason: str) -> None:
        generation.workers_lost += 1
        generation.workers_lost_in_a_row += 1
        lost = generation.workers_lost
        out_of_failovers = generation.workers_lost_in_a_row > self._settings.max_failovers
        if out_of_failovers or lost > _MOST_LOST_WORKERS:
            message = f"{lost} decode workers were lost while running this request ({reason})."
            self._fail(generation, Failure(502, message, "workers_lost"))

    def _wait(self, generation: Generation) -> None:
        if generation not in self._unplaced:
            self._unplaced[generation] = None
            generation.waiting_since = self._clock()

    def _unplace(self, generation: Generation) -> None:
        """Note that a generation has left its worker. Unless closed, it will be placed again."""
        del self._placed[generation.attempt_id]
        generation.member = None
        generation.accepted = False
        generation.account.give_back(EXPECTATIONS)
        self._wait(generation)

    def _withdraw(self, generation: Generation) -> None:
        version = generation.submission.version.id
        self.attainment.judge(
            version, generation.times, generation.completed, generation.has_failed
        )
        if generation.completed:
            self._placement.note_reply(len(generation.output))
        self._unplaced.pop(generation, None)
        if self._placed.pop(generation.attempt_id, None) and generation.member:
            generation.member.link.send(Abort(generation.attempt_id, generation.completed))

    def _fail(self, generation: Generation, failure: Failure) -> None:
        if not generation.account.closed:
            if failure is not VERSION_GONE:
                self.counters[
                    "requests_refused" if failure.status < 500 else "requests_failed"
                ] += 1
                generation.has_failed = failure.status >= 500
            generation.cancel()
            generation.on_output(Output(generation.attempt_id, failure=failure), "")
