"""Context checkpoints. A ring forgets, so a sequence can resume only where a copy of its window was kept."""

from dataclasses import dataclass
from functools import partial

from engine.cache import Memory, checkpoint_of
from engine.cache.shelf import Shelf
from engine.scheduler import Scheduler, Sequence
from protocol.ledger import CACHE_CLAIMS, CHECKPOINTS


@dataclass(frozen=True)
class CheckpointPolicy:
    interval: int
    """Blocks between two checkpoints within a prompt."""
    budget: int
    """How many the pool may have, those of unfinished prompts included."""


class Checkpoints:
    def __init__(self, scheduler: Scheduler, shelf: Shelf, memory: Memory, policy: CheckpointPolicy) -> None:
        self._scheduler = scheduler
        self._shelf = shelf
        self._memory = memory
        self._policy = policy
        self._pending: dict[Sequence, dict[bytes, list[int]]] = {}
        """Taken but not yet on the shelf, since their sequence may still be aborted."""

    def stops(self, after: int, before: int) -> set[int]:
        """The blocks to take one at, between two others."""
        interval = self._policy.interval
        return set(range(after // interval * interval + interval, before, interval))

    def take(self, sequence: Sequence, block: int, key: bytes) -> None:
        """Copy the window before `block`, if there is room. The ring must still have it."""
        shelf, pool, name = self._shelf, self._scheduler.pool, checkpoint_of(key)
        window = self._scheduler.tables.in_window(sequence.pages, block)
        if name in shelf.in_pool:
            shelf.touch(name)
            return
        pending = sum(map(len, self._pending.values()))
        if pending >= self._policy.budget or len(window) + self._scheduler.headroom > pool.available:
            return
        if pending + len(shelf.checkpoints) >= self._policy.budget:
            shelf.evict([*shelf.in_pool[next(iter(shelf.checkpoints))]], save=True)
        if len(window) > pool.available:
            return  # the one evicted is still being saved
        if sequence not in self._pending:
            self._pending[sequence] = {}
            sequence.account.enter(CACHE_CLAIMS, 0, partial(self._pending.pop, sequence, None))
        self._pending[sequence][name] = copy = pool.take(len(window), sequence.account.set_apart(CHECKPOINTS))
        self._memory.copy(window, copy)
        pool.clear(self._scheduler.headroom)

    def shelve(self, sequence: Sequence) -> None:
        """Hand a sequence's checkpoints to the cache, which must have their blocks."""
        for name, pages in self._pending.pop(sequence, {}).items():
            self._shelf.put(name, pages)
        sequence.account.give_back(CHECKPOINTS)
