"""Turns by tenant, on the threads and at the grammar door."""

import asyncio
import threading
from collections import Counter

import pytest

from baton.router.errors import ApiError
from baton.router.grammar import door as door_module
from baton.router.grammar.door import GrammarDoor
from baton.router.grammar.trial_pool import TrialPool
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.threads import THREADS, Threads
from baton.router.tenants.turns import Turns

A, B, C = Tenant("a"), Tenant("b"), Tenant("c")


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Jobs:
    """Jobs that take whole seconds of a clock that the test moves."""

    def __init__(self, places):
        self.now = 0
        self._running = {}
        self._tasks = []
        self._turns = Turns(places, lambda: self.now)

    def add(self, tenant, count, seconds=1):
        self._tasks += [asyncio.create_task(self._job(tenant, seconds)) for _ in range(count)]

    async def _job(self, tenant, seconds):
        async with self._turns.take(tenant):
            for _ in range(seconds):
                tick = asyncio.Event()
                self._running[tick] = tenant.id
                await tick.wait()

    async def run(self, seconds):
        """Return for how many seconds each tenant held a place."""
        held = Counter()
        for _ in range(seconds):
            await settle()
            self.now += 1
            running, self._running = self._running, {}
            held.update(running.values())
            for tick in running:
                tick.set()
        return held


@pytest.mark.parametrize(("weight", "seconds"), [(1, 1), (3, 1), (8, 1), (1, 5), (3, 5)])
def test_backlogged_tenants_get_time_in_proportion_to_their_weights(weight, seconds):
    async def scene():
        jobs = Jobs(4)
        jobs.add(A, 500, seconds)
        jobs.add(Tenant("b", weight=weight), 800)
        return await jobs.run(200)

    held = asyncio.run(scene())
    assert held["b"] / held["a"] == pytest.approx(weight, rel=0.1)


def test_a_tenant_that_comes_late_has_saved_nothing_up():
    async def scene():
        jobs = Jobs(4)
        jobs.add(A, 500)
        assert await jobs.run(50) == {"a": 150}
        jobs.add(B, 500)
        return await jobs.run(30)

    held = asyncio.run(scene())
    assert held["b"] / held["a"] == pytest.approx(1, rel=0.15)


def test_two_tenants_that_flood_leave_a_place_for_a_third():
    async def scene():
        jobs = Jobs(4)
        jobs.add(A, 50, seconds=7)
        jobs.add(B, 50, seconds=7)
        await jobs.run(10)
        jobs.add(C, 1)
        return await jobs.run(1)

    assert asyncio.run(scene())["c"] == 1


def test_a_flood_leaves_a_thread_and_its_queued_work_is_dropped_when_it_is_cancelled():
    release, started = threading.Event(), []

    def slow():
        started.append(True)
        release.wait(60)

    async def scene():
        threads = Threads()
        flood = [asyncio.create_task(threads.run(A, slow)) for _ in range(100)]
        await settle()
        assert await threads.run(B, release.is_set) is False
        for task in flood:
            task.cancel()
        await settle()
        assert sum(not task.done() for task in flood) == THREADS - 1
        release.set()
        await asyncio.wait(flood)
        assert await threads.run(A, lambda: len(started)) == THREADS - 1

    asyncio.run(scene())


@pytest.fixture
def compiling(monkeypatch):
    """The grammars that are being compiled. None is ever done."""
    grammars = []

    async def ask(pool, tenant, grammar):
        grammars.append(grammar)
        try:
            await asyncio.Event().wait()
        finally:
            grammars.remove(grammar)

    monkeypatch.setattr(TrialPool, "ask", ask)
    return grammars


def test_a_compilation_is_shared_and_is_cancelled_when_its_last_request_leaves(compiling):
    async def scene():
        door = GrammarDoor()
        for request in [asyncio.create_task(door.verdict("same", A)) for _ in range(2)]:
            await settle()
            assert compiling == ["same"]
            request.cancel()
        await settle()
        assert compiling == []

    asyncio.run(scene())


def test_a_tenant_whose_queue_of_grammars_is_full_takes_no_place_of_anothers(compiling, monkeypatch):
    monkeypatch.setattr(door_module, "MAX_WAITING_GRAMMARS", 1)

    async def scene():
        door = GrammarDoor()
        asked = [asyncio.create_task(door.verdict(*each)) for each in (("1", A), ("2", A), ("3", B))]
        await settle()
        assert compiling == ["1", "3"] and isinstance(asked[1].exception(), ApiError)

    asyncio.run(scene())
