import threading
from functools import partial
from queue import SimpleQueue

from baton.decode.threads import TenantThreads
from baton.protocol.requests import Prompt

LIGHT, HEAVY = Prompt([], "light"), Prompt([], "heavy", weight=3)


def test_a_tenant_whose_jobs_fill_every_thread_does_not_hold_up_another():
    threads, free = TenantThreads(2, "test"), threading.Event()
    backlog = [threads.submit(HEAVY, partial(free.wait, 60)) for _ in range(10)]
    assert threads.submit(LIGHT, lambda: "done").result(60) == "done" and backlog[2].cancel()
    free.set()
    assert backlog[-1].result(60)


def test_free_threads_go_to_tenants_in_proportion_to_their_weights():
    threads, started = TenantThreads(8, "test"), SimpleQueue()
    first, rest = threading.Event(), threading.Event()

    def work(tenant):
        started.put(tenant)
        rest.wait(60)

    for _ in range(8):
        threads.submit(Prompt([], "earlier"), partial(first.wait, 60))
    for owner in [LIGHT] * 10 + [HEAVY] * 10:
        threads.submit(owner, partial(work, owner.tenant))
    first.set()
    running = sorted(started.get(timeout=60) for _ in range(8))
    rest.set()
    assert running == ["heavy"] * 6 + ["light"] * 2
