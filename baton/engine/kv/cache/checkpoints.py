"""Context checkpoints: copies of the state that forgets, at which a later sequence can resume.

Window layers reuse their pages in a ring, and recurrent layers their frames, so a prefix can be
resumed only where a copy was kept. A checkpoint is a frame's snapshot, and then the window.
"""

from dataclasses import dataclass
from functools import partial

from baton.engine.kv.allocator import PageAllocator
from baton.engine.kv.cache import CopyPages, checkpoint_of
from baton.engine.kv.cache.index import CacheIndex
from baton.engine.kv.tables import Tables
from baton.engine.sequence import Sequence
from baton.protocol.ledger import CACHE_CLAIMS, CHECKPOINTS

_SPARSENESS = 2
"""By default, checkpoints take about 1 / this of the memory of the KV between them."""


@dataclass(frozen=True)
class CheckpointPolicy:
    """How often to take a checkpoint, and how many the pool may hold, counting pending ones."""

    interval: int
    """The number of blocks between two checkpoints within a prompt."""
    most: int
    most_pages: int

    @classmethod
    def choose(
        cls, tables: Tables, pool_pages: int, tokens: int | None, most: int | None
    ) -> "CheckpointPolicy":
        """Fill in what the user left open. By default, checkpoints may take half of the pool."""
        as_large = max(tables.window, tables.snapshot * tables.page_size)
        interval = max(1, tables.blocks_for(tokens or _SPARSENESS * as_large))
        if most is None:
            return cls(interval, pool_pages, pool_pages // 2)
        return cls(interval, most, pool_pages)


class Checkpoints:
    """Copies state out of rings and frames, and owns the copies until their prompt is cached."""

    def __init__(
        self,
        tables: Tables,
        allocator: PageAllocator,
        index: CacheIndex,
        copy: CopyPages,
        policy: CheckpointPolicy,
    ) -> None:
        self.policy = policy
        self._tables = tables
        self._allocator = allocator
        self._index = index
        self._copy = copy
        self._pending: dict[Sequence, dict[bytes, list[int]]] = {}
        """Checkpoints that are not in the index yet, since their sequence may still be aborted."""

    def due_between(self, after: int, before: int) -> set[int]:
        """The blocks between two others at which a checkpoint is to be taken."""
        interval = self.policy.interval
        return set(range(after // interval * interval + interval, before, interval))

    def take(self, sequence: Sequence, block: int, key: bytes) -> None:
        """Copy the state at `block`'s start, if there is room. The sequence must still have it."""
        name = checkpoint_of(key)
        if name in self._index.in_pool:
            self._index.touch(name)
            return
        state = self._tables.in_snapshot(sequence.frames, block)
        state += self._tables.in_window(sequence.pages, block)
        if not self._make_room(len(state)):
            return
        if sequence not in self._pending:
            self._pending[sequence] = {}
            sequence.account.enter(CACHE_CLAIMS, 0, partial(self._pending.pop, sequence, None))
        copy = self._allocator.take(len(state), sequence.account.open_part(CHECKPOINTS))
        self._pending[sequence][name] = copy
        self._copy(state, copy)
        self._allocator.evict_ahead()

    def publish(self, sequence: Sequence) -> None:
        """Hand a sequence's checkpoints to the index, which must have their blocks."""
        for name, pages in self._pending.pop(sequence, {}).items():
            self._index.put(name, pages)
        sequence.account.give_back(CHECKPOINTS)

    def adopt(self, name: bytes, pages: list[int]) -> None:
        """Cache a checkpoint that has come from elsewhere into held pages, if the budget allows."""
        if self._evict_down_to_budget(len(pages)):
            self._index.put(name, pages)

    def _make_room(self, pages: int) -> bool:
        """Return whether one more checkpoint can be had, in the budget and in the pool."""
        if pages + self._allocator.headroom > self._allocator.available:
            return False
        # Those that were just evicted may still be on their way to a lower tier.
        return self._evict_down_to_budget(pages) and pages <= self._allocator.available

    def _evict_down_to_budget(self, pages: int) -> bool:
        """Evict the oldest checkpoints until one more is in budget, and return whether it is."""
        index = self._index
        pending = [copy for own in self._pending.values() for copy in own.values()]
        most_others = self.policy.most - len(pending) - 1
        most_other_pages = self.policy.most_pages - sum(map(len, pending)) - pages
        if most_others < 0 or most_other_pages < 0:
            return False
        while len(index.checkpoints) > most_others or index.checkpoint_pages > most_other_pages:
            oldest = next(iter(index.checkpoints))
            index.evict(list(index.in_pool[oldest]), save=True)
        return True
