"""A pool of threads in which tenants take turns."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.protocol.requests import Prompt

Result = TypeVar("Result")


class TenantThreads:
    """Runs `count` jobs at once. A free thread goes to the tenant with the fewest for its weight.

    A job cannot be preempted, so as many threads again are kept for tenants that have none.
    """

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._threads = ThreadPoolExecutor(2 * count, name)
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._queues: dict[str, deque[tuple[float, Callable[[], None]]]] = {}
        """Each tenant's jobs, with its weight when they came. The tenant served last comes last."""

    def submit(self, owner: Prompt, work: Callable[[], Result]) -> Future[Result]:
        """Queue `work` for the prompt's tenant. This may be called from any thread."""
        future: Future[Result] = Future()
        job = partial(self._run, owner.tenant, work, future)
        with self._lock:
            self._queues.setdefault(owner.tenant, deque()).append((owner.weight, job))
            self._start_jobs()
        return future

    def _start_jobs(self) -> None:
        while self._queues:
            tenant = min(self._queues, key=self._load)
            limit = self._count if self._running[tenant] else 2 * self._count
            if self._running.total() >= limit:
                return
            queue = self._queues.pop(tenant)
            _, job = queue.popleft()
            if queue:
                self._queues[tenant] = queue
            self._running[tenant] += 1
            self._threads.submit(job)

    def _load(self, tenant: str) -> float:
        weight, _ = self._queues[tenant][-1]
        return self._running[tenant] / weight

    def _run(self, tenant: str, work: Callable[[], Result], future: Future[Result]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:  # A panic in llguidance is not an `Exception`.
            future.set_exception(error)
        with self._lock:
            self._running -= Counter([tenant])
            self._start_jobs()
