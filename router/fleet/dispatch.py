"""Running requests on the fleet: the router's door, and failover. It does no I/O."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from baton.protocol.door import Limits, admit
from baton.protocol.errors import Failure, unavailable
from baton.protocol.ledger import REQUESTS, Account, Ledger
from baton.protocol.messages import Abort, Output, Outputs, Submit
from baton.protocol.quota import Allowance, Quota
from baton.protocol.requests import Request
from baton.router.fleet.members import Fleet, Member
from baton.router.fleet.placement import EXPECTATIONS, Placement
from baton.router.settings import RouterSettings
from baton.transport.links.clock import Clock
from baton.transport.links.link import Network

log = logging.getLogger(__name__)

NO_DECODE_WORKER = unavailable(
    "No decode worker is ready. GET /cluster shows what the router knows of each."
)

_MOST_LOST_WORKERS = 10
"""A stream fails once it has lost this many workers, even if it gained tokens between them."""

OnOutput = Callable[[Output, str], None]
"""Takes an output and its decode worker's id. The last call has a finish reason or a failure."""


@dataclass(eq=False)
class Generation:
    """One choice of one prompt, across however many decode workers it takes."""

    request: Request
    on_output: OnOutput
    account: Account
    group: object
    """This object is the same for all of one API request's generations."""
    streamed: bool
    output: list[int] = field(default_factory=list)
    member: Member | None = None
    attempts: int = 0
    waiting_since: float = 0.0
    workers_lost: int = 0
    workers_lost_in_a_row: int = 0
    """This count starts again at each token."""
    completed: bool = False
    accepted: bool = False
    """The worker that has it now has said that it will not refuse it."""

    @property
    def attempt_id(self) -> str:
        """The request id that its worker sees. It is new at each attempt, so stale outputs miss."""
        return f"{self.request.id}.{self.attempts}"

    @property
    def longest(self) -> int:
        """The most tokens that it can come to have."""
        return len(self.request.prompt.tokens) + self.request.sampling.max_tokens

    def as_request(self) -> Request:
        """The request for the current attempt, which goes on after the tokens so far."""
        return replace(self.request, id=self.attempt_id, output=list(self.output))

    def cancel(self) -> None:
        """End it, whether it has finished or not. A worker that still has it is told to stop."""
        self.account.close()

    def complete(self) -> None:
        """End a generation whose text is complete, as at a stop string its worker cannot see."""
        self.completed = True
        self.account.close()


class Dispatcher:
    """Owns the generations in flight: admits them, places them, and moves them off lost workers."""

    def __init__(self, settings: RouterSettings, network: Network, clock: Clock) -> None:
        self.fleet = Fleet(network, clock, self)
        self.ledger = Ledger()
        self.counters = Counter(requests_refused=0, requests_failed=0, failovers=0)
        self._settings = settings
        self._network = network
        self._clock = clock
        self._quota = Quota()
        self._placed: dict[str, Generation] = {}
        self._unplaced: dict[Generation, None] = {}
        self._placement = Placement()
        self._decoders: list[Member] = []
        """The last decode workers seen. The door judges by them while they restart."""
        self._decoders_seen_at = -math.inf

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
        return bool(self.fleet.in_state("decode", "ready"))

    def room_after(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt.

        This is the least room among the decode workers that have any, so that the stream can move.
        """
        self._note_decoders()
        rooms = [member.status.limits.longest_sequence - prompt_length for member in self._decoders]
        return min((room for room in rooms if room > 0), default=1)

    def door_limits(self, prompt_length: int) -> list[Limits]:
        """The limits of the roomiest workers that a prompt could pass through.

        The list is empty if no decode worker is known.
        """
        self._note_decoders()
        if not self._decoders:
            return []
        decode = _roomiest(self._decoders)
        prefillers = self.fleet.in_state("prefill", "ready")
        may_stay_local = prompt_length <= decode.local_prefill_tokens or decode.outgrows_prefill
        if may_stay_local or not prefillers:
            return [decode]
        return [decode, _roomiest(prefillers)]

    def submit(
        self,
        requests: list[Request],
        on_outputs: list[OnOutput],
        hints: list[int] | None = None,
        streamed: bool = False,
    ) -> list[Generation] | Failure:
        """Start one API request's generations, all or none.

        `hints` are the first prompt's `prefix_hints`, if the caller has computed them. If
        `streamed`, the workers say when they have accepted the generations.
        """
        if failure := self._door(requests):
            self.counters["requests_refused"] += 1
            return failure
        generations = []
        group = object()
        for request, on_output in zip(requests, on_outputs, strict=True):
            generation = Generation(request, on_output, self.ledger.open(), group, streamed)
            generations.append(generation)
            generation.account.enter(REQUESTS, 1, partial(self._withdraw, generation))
            self._quota.charge(request, self._page_size, generation.account)
        self._place(generations, resumed=False, hints=hints)
        return generations

    def tick(self) -> None:
        self.fleet.tick()
        self._note_decoders()
        self._place_waiting()

    def fail_all(self, failure: Failure) -> None:
        for generation in [*self._placed.values(), *self._unplaced]:
            self._fail(generation, failure)

    def view(self) -> dict[str, Any]:
        return {"in_flight": self.in_flight, **self.fleet.view(), "counters": self.all_counters}

    def uses(self, member: Member) -> bool:
        return any(generation.member is member for generation in self._placed.values())

    def on_outputs(self, member: Member, outputs: Outputs) -> None:
        for output in outputs:
            generation = self._placed.get(output.request_id)
            if generation is None or generation.member is not member:
                continue
            if output.handed_back or output.failure or output.finish_reason:
                self._unplace(generation)
            if output.handed_back and member.status.state == "stuck":
                self._charge_loss(generation, "a step outran --step-timeout")
            elif output.failure:
                self._fail(generation, output.failure)
            elif output.accepted:
                generation.accepted = True
            elif output.token or output.finish_reason:
                if output.prefill:
                    generation.account.give_back(EXPECTATIONS)
                generation.output += [output.token.id] if output.token else []
                generation.workers_lost_in_a_row = 0
                if output.finish_reason:
                    generation.cancel()
                generation.on_output(output, member.status.id)

    def on_member_lost(self, member: Member, reason: str) -> None:
        stranded = [each for each in self._placed.values() if each.member is member]
        for generation in stranded:
            if generation.account.closed:
                continue  # A sibling's failure has ended it too.
            self._unplace(generation)
            self._charge_loss(generation, reason)
        self._place_waiting()

    @property
    def _page_size(self) -> int:
        return self._decoders[0].status.fingerprint.page_size

    @property
    def _outage(self) -> float:
        """The seconds since a decode worker was last seen."""
        return self._clock() - self._decoders_seen_at

    def _door(self, requests: list[Request]) -> Failure | None:
        lengths = {len(request.prompt.tokens) for request in requests}
        limits = {length: self.door_limits(length) for length in lengths}
        if not self._decoders:
            return NO_DECODE_WORKER
        for request in requests:
            verdict = admit(request, *limits[len(request.prompt.tokens)])
            if isinstance(verdict, Failure):
                return verdict
        if self._outage > self._settings.failover_timeout and not self.ready:
            return NO_DECODE_WORKER
        allowances = [member.status.allowance for member in self._decoders]
        allowance = Allowance(
            sum(each.sequences for each in allowances), sum(each.pages for each in allowances)
        )
        return self._quota.refusal(requests, allowance, self._page_size)

    def _note_decoders(self) -> None:
        ready = self.fleet.in_state("decode", "ready")
        if decoders := ready or self.fleet.in_state("decode", "draining"):
            self._decoders = decoders
            self._decoders_seen_at = self._clock()

    def _place_waiting(self) -> None:
        """Place the generations that have no worker, and fail those that have waited too long."""
        if self._unplaced and self.ready:
            together: dict[object, list[Generation]] = {}
            for generation in self._unplaced:
                # Choices that have not begun can still share their prompt.
                key = generation if generation.output else generation.group
                together.setdefault(key, []).append(generation)
            for generations in together.values():
                self._place(generations, resumed=True)
        for generation in list(self._unplaced):
            waited = max(self._clock() - generation.waiting_since, self._outage)
            if generation in self._unplaced and waited > self._settings.failover_timeout:
                self._fail(generation, NO_DECODE_WORKER)

    def _place(
        self, generations: list[Generation], resumed: bool, hints: list[int] | None = None
    ) -> None:
        """Send generations to a decode worker, or leave them waiting for one."""
        longest = max(generation.longest for generation in generations)
        ready = self.fleet.in_state("decode", "ready")
        fitting = [member for member in ready if member.status.limits.longest_sequence >= longest]
        if fitting and any(map(self._on_last_chance, generations)):
            # A worker gets only one request that is on its last chance. Otherwise one that kills
            # workers would take blameless ones along.
            taken = {other.member for other in self._placed.values() if self._on_last_chance(other)}
            fitting = [member for member in fitting if member not in taken]
            for generation in generations:
                generation.waiting_since = self._clock()
        if not fitting:
            for generation in generations:
                self._wait(generation)
            return
        self.counters["failovers"] += sum(generation.attempts > 0 for generation in generations)
        for generation in generations:
            self._unplaced.pop(generation, None)
            generation.attempts += 1
        requests = [generation.as_request() for generation in generations]
        prefillers = self.fleet.in_state("prefill", "ready")
        decode, prefill = self._placement.choose(
            requests, generations[0].account, fitting, prefillers, hints
        )
        for generation in generations:
            generation.member = decode
            self._placed[generation.attempt_id] = generation
        incarnations = [member.status.incarnation for member in prefill]
        decode.link.send(Submit(requests, incarnations, resumed, generations[0].streamed))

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
        self._unplaced.pop(generation, None)
        if self._placed.pop(generation.attempt_id, None) and generation.member:
            generation.member.link.send(Abort(generation.attempt_id, generation.completed))

    def _fail(self, generation: Generation, failure: Failure) -> None:
        if not generation.account.closed:
            self.counters["requests_refused" if failure.status < 500 else "requests_failed"] += 1
            generation.cancel()
            generation.on_output(Output(generation.attempt_id, failure=failure), "")


def _roomiest(members: list[Member]) -> Limits:
    all_limits = [member.status.limits for member in members]
    return max(reversed(all_limits), key=lambda limits: limits.longest_sequence)
