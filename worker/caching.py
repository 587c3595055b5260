"""Putting a worker's prefix cache together from its settings."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from engine.cache.checkpoints import CheckpointPolicy
from engine.cache.host import HostTier
from engine.cache.prefix import PrefixCache
from engine.cache.shelf import Shelf
from engine.scheduler import Scheduler
from engine.store import HostPageStore
from worker.settings import WorkerSettings

_WINDOWS_BETWEEN_CHECKPOINTS = 2
"""At 1, a prompt's checkpoints would take as much memory as never forgetting."""


def make_cache(
    scheduler: Scheduler, store: HostPageStore, host_pages: int, settings: WorkerSettings, wake: Callable[[], object]
) -> PrefixCache:
    tables, copier = scheduler.tables, ThreadPoolExecutor(1, "host-tier")

    def in_background(job: Callable[[], None]) -> Future[None]:
        future = copier.submit(job)
        future.add_done_callback(lambda _: wake())
        return future

    tiers = [HostTier(host_pages, store.twin(), in_background)] if host_pages else []
    interval = settings.checkpoint_interval or _WINDOWS_BETWEEN_CHECKPOINTS * tables.window
    total = scheduler.pool.total
    budget = (total, total // 2) if settings.max_checkpoints is None else (settings.max_checkpoints, total)
    policy = CheckpointPolicy(max(1, tables.blocks_for(interval)), *budget)
    shelf = Shelf(scheduler.pool, tables, tiers)
    return PrefixCache(scheduler, shelf, store, policy, settings.enable_prefix_caching)
