"""The target's side of a live migration. `router/fleet/migrations.py` shows the whole exchange.

Streams come in waves. A wave's bulk is fetched, and then its streams move while no bulk does. A
stream's pause lasts up to two steps, which on a CPU are much slower beside a large copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from baton.decode.grammars import NewGuide
from baton.engine.sampling.guide import Guide
from baton.engine.sequence import Sequence
from baton.protocol.door import Admitted, admit
from baton.protocol.errors import Failure
from baton.protocol.ledger import GRAMMARS, MIGRATIONS, QUEUE_PLACES
from baton.protocol.messages import Holder, Prepare, Prepared
from baton.protocol.requests import Prompt, Request
from baton.transport.links.link import Link
from baton.worker.halves import Core
from baton.worker.sharing.fetches import PeerFetch

_WAVE = 4
"""A larger wave would take longer, and so leave more new tokens to move during the pause."""
_SPARE_BLOCKS = 4
"""A stream that need not move does so only if every stream here could then grow by this much.

That is more than makes a worker ask for a move, so the stream is not sent straight back.
"""


class _Stage(Enum):
    QUEUED = auto()
    FETCHING = auto()
    FETCHED = auto()
    """Its grammar may still be compiling, and the rest of its wave fetching."""
    READY = auto()
    """Its router has been told so."""


@dataclass(eq=False)
class _Arrival:
    router: Link
    admitted: Admitted[Request]
    source: Holder
    sequence: Sequence
    """This only names the stream's prefix. It never enters the scheduler."""
    ends_at: float
    stage: _Stage = _Stage.QUEUED
    fetch: PeerFetch | None = None
    grammars: dict[str, NewGuide] = field(default_factory=dict)
    guide: Guide | None = None
    was_admitted: bool = False
    """Its stream has had the room that was promised, and keeps it only as any other stream does."""


class Arrivals:
    """Owns the streams that are on their way here: their room, their bulk and their grammar."""

    def __init__(self, core: Core, grammars: Callable[[str, Prompt], NewGuide]) -> None:
        self._core = core
        self._kv = core.scheduler.kv
        self._grammars = grammars
        self._arrivals: dict[str, _Arrival] = {}
        self._last_ready_at = -math.inf
        self._held_back: list[Sequence] = []

    def prepare(self, router: Link, prepare: Prepare) -> None:
        request, core = prepare.request, self._core
        admitted = admit(request, core.profile.limits)
        if isinstance(admitted, Failure) or request.id in self._arrivals:
            router.send(Prepared(request.id, is_ready=False))
            return
        account = core.ledger.open()
        sequence = Sequence.for_generation(admitted, account, lane=None)
        if core.health.state != "ready" or not self._has_room(sequence, prepare.is_optional):
            router.send(Prepared(request.id, is_ready=False))
            return
        ends_at = core.clock() + core.handoffs.timeout
        arrival = _Arrival(router, admitted, prepare.source, sequence, ends_at)
        self._arrivals[request.id] = arrival
        account.enter(MIGRATIONS, 1, partial(self._arrivals.pop, request.id))
        self._kv.cache.open(sequence)
        grammar = request.sampling.grammar
        if grammar is not None:
            # The grammar compiles now, so that the pause does not include that.
            arrival.grammars[grammar] = self._grammars(grammar, request.prompt)
            arrival.guide = arrival.grammars[grammar](())
            account.enter(GRAMMARS, 1, arrival.guide.release)

    def grammars_of(self, prepared: str) -> dict[str, NewGuide]:
        """The grammar that was compiled for a stream which has now been submitted, if any."""
        return self._arrivals[prepared].grammars if prepared in self._arrivals else {}

    def holds_back(self, newcomer: Sequence, prepared: str) -> bool:
        """Have a waiting sequence passed over for now, if it would take another's promised room."""
        promised = self._promised()
        if not promised or prepared in promised or self._fit_together(newcomer, spare_blocks=1):
            return False
        newcomer.on_hold = True
        self._held_back.append(newcomer)
        return True

    def on_admitted(self, prepared: str) -> None:
        """A promise is kept once.

        If it outlasted a preemption, the stream would take back the room that it had just been made
        to give up to another tenant, again and again.
        """
        if prepared in self._arrivals:
            self._arrivals[prepared].was_admitted = True

    def on_abort(self, router: Link, request_id: str) -> None:
        arrival = self._arrivals.get(request_id)
        if arrival is not None and arrival.router is router:
            arrival.sequence.account.close()

    def on_lost(self, router: Link) -> None:
        for request_id in list(self._arrivals):
            self.on_abort(router, request_id)

    def poll(self) -> None:
        while self._held_back:
            self._held_back.pop().on_hold = False
        if not self._arrivals:
            return
        for arrival in list(self._arrivals.values()):
            if self._core.health.state != "ready" or self._core.clock() > arrival.ends_at:
                self._refuse(arrival)
        for arrival in self._at(_Stage.QUEUED)[: self._places_in_wave()]:
            self._start_fetch(arrival)
        for arrival in self._at(_Stage.FETCHING):
            self._follow_fetch(arrival)
        if not self._at(_Stage.FETCHING):
            for arrival in self._at(_Stage.FETCHED):
                self._announce_if_compiled(arrival)

    def _at(self, stage: _Stage) -> list[_Arrival]:
        return [arrival for arrival in self._arrivals.values() if arrival.stage is stage]

    def _promised(self) -> dict[str, Sequence]:
        """The streams for which room is kept, by the ids that they were prepared under."""
        arrivals = self._arrivals.items()
        return {name: each.sequence for name, each in arrivals if not each.was_admitted}

    def _places_in_wave(self) -> int:
        """How many more bulks may start now. Streams come one by one, so they join a wave late."""
        if fetching := self._at(_Stage.FETCHING):
            return max(0, _WAVE - len(fetching) - len(self._at(_Stage.FETCHED)))
        # A source that is slow to stop its streams holds the next wave up only briefly.
        is_recent = self._core.clock() - self._last_ready_at < self._core.handoffs.read_timeout
        return 0 if is_recent and self._at(_Stage.READY) else _WAVE

    def _start_fetch(self, arrival: _Arrival) -> None:
        tools, sequence = self._core.prefetcher.tools, arrival.sequence
        miss = self._kv.exchange.miss(sequence, blocks_alone=True)
        arrival.fetch = PeerFetch(tools, arrival.admitted, sequence, miss, arrival.source)
        arrival.stage = _Stage.FETCHING

    def _follow_fetch(self, arrival: _Arrival) -> None:
        assert arrival.fetch is not None
        arrival.fetch.poll()
        if arrival.fetch.error:
            self._refuse(arrival)
        elif arrival.fetch.has_ended:
            arrival.stage = _Stage.FETCHED

    def _announce_if_compiled(self, arrival: _Arrival) -> None:
        if arrival.guide is None or arrival.guide.mask(patience=0) is not None:
            arrival.stage = _Stage.READY
            arrival.router.send(Prepared(arrival.admitted.work.id, is_ready=True))
            self._last_ready_at = self._core.clock()

    def _has_room(self, stream: Sequence, is_optional: bool) -> bool:
        """Whether a stream could be admitted at once, without passing a sequence that waits."""
        if self._core.scheduler.short_of_pages or self._kv.out_of_buffers:
            return False
        waiting = self._core.ledger.held[QUEUE_PLACES.name]
        return self._fit_together(stream, _SPARE_BLOCKS if is_optional else 1, waiting)

    def _fit_together(self, sequence: Sequence, spare_blocks: int, waiting: int = 0) -> bool:
        """Whether a sequence fits beside the streams that have been promised room."""
        scheduler, kv = self._core.scheduler, self._kv
        coming = [sequence, *self._promised().values()]
        if len(scheduler.running) + waiting + len(coming) > len(scheduler.slots.sequences):
            return False
        headroom = kv.allocator.headroom + len(coming) * kv.tables.count
        pages = sum(map(kv.pages_for, coming)) + spare_blocks * headroom
        # The pages that a bulk is being copied into are among those of its stream.
        return pages <= kv.allocator.obtainable() + kv.allocator.only_borrowed

    def _refuse(self, arrival: _Arrival) -> None:
        arrival.router.send(Prepared(arrival.admitted.work.id, is_ready=False))
        arrival.sequence.account.close()
