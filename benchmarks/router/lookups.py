"""What a prompt costs the router's index and a worker's prefix cache as they grow. All in this process."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

from baton.engine.kv.cache.checkpoints import CheckpointPolicy
from baton.engine.kv.manager import KVManager
from baton.engine.kv.pool import PagePool
from baton.engine.kv.tables import Tables
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.protocol.costs import Load
from baton.protocol.door import Limits, admit
from baton.protocol.ledger import Ledger
from baton.protocol.messages import CacheReport, Targets
from baton.protocol.requests import Prompt, Request, Sampling
from baton.router.fleet.holders import prefix_hints, shortlist
from baton.router.fleet.member import Member
from baton.router.fleet.options import Demand
from baton.router.fleet.placement import Placement
from baton.worker.cache_reports import CacheReports

PAGE_SIZE = 16
PROMPT_PAGES = 128
ROUNDS = 300


class Cached:
    """A worker whose pool is full of cached prompts, and a router that has been told of them."""

    def __init__(self, pages: int) -> None:
        self._limits = Limits("decode", 1 << 30, 1 << 20, pages * PAGE_SIZE, caches_prefixes=True)
        self._ledger, self._placement = Ledger(), Placement(Targets(), time.monotonic)
        self._kv = KVManager(
            PagePool(pages), Tables(PAGE_SIZE), self._ledger, SimpleNamespace(copy=None), CheckpointPolicy(1, 0, 0)
        )
        self._scheduler = Scheduler(self._kv, SchedulerLimits(1, 1, 1, 1))
        self._reports = CacheReports(self._kv.index)
        status = SimpleNamespace(
            role="decode",
            limits=self._limits,
            pages={"total": pages, "used": 0, "quarantined": 0},
            queued_tokens=0,
            costs=None,
            load=Load(),
            deferred=Load(),
            slots=1,
            step_tokens=1,
            overlap_from=1,
        )
        self._members = [Member(None, None, status, 0.0) for _ in range(2)]
        self._reports.watch(self)
        self._prompts = 0
        self._kept = pages // PROMPT_PAGES - 2
        for _ in range(self._kept + 2):
            self.serve(self.new_request())

    def send(self, report: CacheReport) -> None:
        """As the link to the router."""
        self._members[0].note(report)

    def new_request(self) -> Request:
        self._prompts += 1
        return self._request(self._prompts)

    def cached_request(self) -> Request:
        return self._request(self._prompts - random.randrange(self._kept))

    def place(self, request: Request) -> None:
        account = self._ledger.open()
        hints = prefix_hints(request, PAGE_SIZE)
        likely = shortlist(self._members, hints)
        self._placement.choose(Demand([request], hints, PAGE_SIZE, 0), account, self._members, {}, likely)
        account.close()

    def look_up(self, request: Request) -> None:
        sequence = self._add(request)
        assert len(self._kv.cache.find(sequence, by_handoff=False).shared) == PROMPT_PAGES
        sequence.account.close()

    def serve(self, request: Request) -> None:
        sequence = self._add(request)
        assert self._scheduler.admit(sequence, by_handoff=True)
        self._scheduler.kv_arrived(sequence, [])
        sequence.account.close()
        self._reports.send()

    def _add(self, request: Request) -> Sequence:
        sequence = Sequence.for_generation(admit(request, self._limits), self._ledger.open(), None)
        self._scheduler.add(sequence)
        return sequence

    @staticmethod
    def _request(number: int) -> Request:
        return Request("", Prompt(list(range(number, number + PROMPT_PAGES * PAGE_SIZE + 1))), Sampling())


def _microseconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.thread_time()
    work(*arguments)
    return 1e6 * (time.thread_time() - started)


def lookups() -> None:
    caches = {}
    for pages in (10_000, 100_000):
        gc.collect()
        gc.freeze()  # as both processes do once they have started
        caches[pages] = Cached(pages)
        gc.collect()
        print(f"{pages:7,} cached pages: a full garbage collection takes {_microseconds(gc.collect):,.0f} CPU us")
    print(f"CPU us for a prompt of {PROMPT_PAGES * PAGE_SIZE:,} tokens, its hashing included: median (mean, longest)")
    parts = {
        "the router places it": (Cached.place, Cached.cached_request),
        "a worker finds it": (Cached.look_up, Cached.cached_request),
        "a miss evicts, is stored and is reported": (Cached.serve, Cached.new_request),
    }
    for name, (work, request) in parts.items():
        # The sizes take turns, so that a change in the machine's speed falls on both.
        rounds = [[_microseconds(work, each, request(each)) for each in caches.values()] for _ in range(ROUNDS)]
        for pages, spent in zip(caches, zip(*rounds, strict=True), strict=True):
            figures = f"{statistics.median(spent):5.0f} ({statistics.mean(spent):.0f}, {max(spent):.0f})"
            print(f"{pages:7,} cached pages, {name:41}{figures}")
