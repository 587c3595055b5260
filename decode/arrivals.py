"""The target's side of a live migration. `router/fleet/migrations.py` shows the whole exchange.

Streams come in waves. A wave's bulk is fetched, and then its streams move while no bulk does. A
stream's pause lasts up to two steps, which on a CPU are much slower beside a large copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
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


@dataclass(eq=False)
class _Arrival:
    router: Link
    admitted: Admitted[Request]
    source: Holder
    sequence: Sequence
    """This only names the stream's prefix. It never enters the scheduler."""
    ends_at: float
    grammars: dict[str, NewGuide] = field(default_factory=dict)
    guide: Guide | None = None
    fetch: PeerFetch | None = None
    is_ready: bool = False
    """Whether its router has been told so."""


class Arrivals:
    """Owns the streams that are on their way here: their room, their bulk and their grammar."""

    def __init__(self, core: Core, grammars: Callable[[str, Prompt], NewGuide]) -> None:
        self._core = core
        self._kv = core.scheduler.kv
        self._grammars = grammars
        self._arrivals: dict[str, _Arrival] = {}
        self._last_ready_at = -math.inf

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

    def grammars_of(self, source: Holder | None) -> dict[str, NewGuide]:
        """The grammar that was compiled for a stream which has now been submitted, if any."""
        for arrival in self._arrivals.values() if source else ():
            if arrival.source == source:
                return arrival.grammars
        return {}

    def on_abort(self, router: Link, request_id: str) -> None:
        arrival = self._arrivals.get(request_id)
        if arrival is not None and arrival.router is router:
            arrival.sequence.account.close()

    def on_lost(self, router: Link) -> None:
        for request_id in list(self._arrivals):
            self.on_abort(router, request_id)

    def poll(self) -> None:
        if not self._arrivals:
            return
        now = self._core.clock()
        for arrival in list(self._arrivals.values()):
            if self._core.health.state != "ready" or now > arrival.ends_at:
                self._refuse(arrival)
        if not any(_is_fetching(each) for each in self._arrivals.values()):
            self._start_wave()
        for arrival in list(self._arrivals.values()):
            if arrival.fetch is not None:
                arrival.fetch.poll()
                if arrival.fetch.error:
                    self._refuse(arrival)
        if not any(_is_fetching(each) for each in self._arrivals.values()):
            self._announce()

    def _start_wave(self) -> None:
        arrivals = self._arrivals.values()
        is_recent = self._core.clock() - self._last_ready_at < self._core.handoffs.read_timeout
        if any((each.is_ready and is_recent) or _is_due(each) for each in arrivals):
            return  # The last wave is moving.
        tools = self._core.prefetcher.tools
        for arrival in [each for each in arrivals if each.fetch is None][:_WAVE]:
            sequence = arrival.sequence
            lack = self._kv.exchange.lack(sequence, blocks_alone=True)
            arrival.fetch = PeerFetch(tools, arrival.admitted, sequence, lack, arrival.source)

    def _announce(self) -> None:
        for arrival in filter(_is_due, self._arrivals.values()):
            arrival.is_ready = True
            arrival.router.send(Prepared(arrival.admitted.work.id, is_ready=True))
            self._last_ready_at = self._core.clock()

    def _has_room(self, sequence: Sequence, is_optional: bool) -> bool:
        """Whether the stream could be admitted at once, beside those that have been promised room."""
        scheduler, kv = self._core.scheduler, self._kv
        coming = [sequence, *(arrival.sequence for arrival in self._arrivals.values())]
        sequences = len(scheduler.running) + self._core.ledger.held[QUEUE_PLACES.name] + len(coming)
        if sequences > len(scheduler.slots.sequences) or kv.out_of_buffers:
            return False
        headroom = kv.allocator.headroom + len(coming) * kv.tables.count
        pages = sum(map(kv.pages_for, coming)) + headroom * (_SPARE_BLOCKS if is_optional else 1)
        return not scheduler.short_of_pages and pages <= kv.allocator.obtainable()

    def _refuse(self, arrival: _Arrival) -> None:
        arrival.router.send(Prepared(arrival.admitted.work.id, is_ready=False))
        arrival.sequence.account.close()


def _is_fetching(arrival: _Arrival) -> bool:
    return arrival.fetch is not None and not arrival.fetch.has_ended


def _is_due(arrival: _Arrival) -> bool:
    """Whether it has all that it needs, and its router has yet to be told."""
    if arrival.is_ready or arrival.fetch is None or not arrival.fetch.has_ended:
        return False
    return arrival.guide is None or arrival.guide.mask(patience=0) is not None
