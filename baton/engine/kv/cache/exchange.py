"""The cache's side of a read: lending its items to a peer, and taking in those from elsewhere.

Both ends list a prefix's items in the same way. For a reader that holds 2 of its 5 blocks:

    block 2    block 3    block 4    checkpoint at 5, if the model has state that forgets

Neither end takes a slot, or the pages that running streams are about to need.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from baton.engine.kv.allocator import PageAllocator
from baton.engine.kv.cache import Item, checkpoint_of, is_checkpoint
from baton.engine.kv.cache.checkpoints import Checkpoints
from baton.engine.kv.cache.index import CacheIndex
from baton.engine.kv.cache.loads import Loads
from baton.engine.kv.cache.prefix import PrefixCache
from baton.engine.kv.pool import PagePool
from baton.engine.kv.tables import Tables
from baton.engine.sequence import Sequence
from baton.protocol.ledger import Account
from baton.protocol.prefix import CachedBlocks


@dataclass(frozen=True)
class CacheMiss:
    """What a reader lacks of a prefix, for any length that the prefix may turn out to have."""

    tables: Tables
    keys: list[bytes]
    held: CachedBlocks
    with_checkpoint: bool

    def blocks(self, end: int) -> list[bytes]:
        return self.keys[self.held.full : end] if self.tables.full else []

    def sizes(self, end: int) -> list[tuple[bytes, int]]:
        """The name and the number of pages of each item that it lacks of the first `end` blocks."""
        sizes = [(key, self.tables.full) for key in self.blocks(end)]
        if self.with_checkpoint and end > self.held.blocks:
            sizes.append((checkpoint_of(self.keys[end - 1]), self.tables.checkpoint_size(end)))
        return sizes

    def pages(self, end: int) -> int:
        return sum(size for _, size in self.sizes(end))

    def items(self, end: int, pages: list[int]) -> list[Item]:
        """Deal the first of `pages` out to those items."""
        sizes = self.sizes(end)
        stops = accumulate(size for _, size in sizes)
        return [
            (name, pages[stop - size : stop])
            for (name, size), stop in zip(sizes, stops, strict=True)
        ]


@dataclass(frozen=True)
class Loan:
    """The pages that hold what a reader lacks of a prefix of so many `blocks`."""

    blocks: int
    pages: list[int]
    loading: bool = False
    """Whether some are still on their way from a lower tier."""
    pinned: int = 0
    """This many of them were available for other uses before."""


class CacheExchange:
    """Holds pages for reads in either direction. They go back through the accounts passed in."""

    def __init__(
        self,
        pool: PagePool,
        tables: Tables,
        index: CacheIndex,
        allocator: PageAllocator,
        cache: PrefixCache,
        checkpoints: Checkpoints,
    ) -> None:
        self._pool = pool
        self._tables = tables
        self._index = index
        self._allocator = allocator
        self._cache = cache
        self._checkpoints = checkpoints
        self._loads = Loads(index)

    @property
    def failed_loads(self) -> int:
        return self._loads.failed

    def miss(
        self, sequence: Sequence, held: CachedBlocks | None = None, blocks_alone: bool = False
    ) -> CacheMiss:
        """What a reader that has `held` lacks of a sequence. By default, that is this cache."""
        keys = self._cache.usable_keys(sequence)
        held = held or self._cache.held(sequence, blocks_alone=True)
        return CacheMiss(self._tables, keys, held, self._tables.forgets and not blocks_alone)

    # Lending

    def lend(self, sequence: Sequence, miss: CacheMiss, most_pinned: int) -> Loan | None:
        """Hold as long a prefix as the cache and the cap allow, which may have no pages.

        Return None if that must be asked again, since evicted pages are being saved to make room.
        """
        end = self._longest_loan(sequence, miss, most_pinned)
        sizes = miss.sizes(end)
        in_pool = {name: self._index.in_pool.get(name) for name, _ in sizes}
        resident = [page for pages in in_pool.values() for page in pages or ()]
        below = sum(size for name, size in sizes if not in_pool[name])
        if below and not self._free_pages(below, resident, [*miss.keys[:end], *in_pool]):
            return None
        pinned = below + self._pool.idle_among(resident)
        self._allocator.borrow(resident, sequence.account)
        fresh = iter(self._allocator.borrow_free(below, sequence.account))
        items: list[Item] = [
            (name, in_pool[name] or [next(fresh) for _ in range(size)]) for name, size in sizes
        ]
        if below:
            self._loads.start(sequence, [item for item in items if not in_pool[item[0]]])
        return Loan(end, [page for _, pages in items for page in pages], below > 0, pinned)

    def poll_loans(self) -> Iterator[tuple[Sequence, bool]]:
        """Yield each sequence whose loan has finished loading, with whether that succeeded."""
        return self._loads.poll()

    # Taking in

    def room_after(self, miss: CacheMiss, end: int) -> int:
        """How many pages a newcomer could have once these have come. It is negative if they cannot."""
        obtainable = self._allocator.obtainable(self.pages_held(miss))
        return obtainable - self._allocator.headroom - miss.pages(end)

    def pages_held(self, miss: CacheMiss) -> list[int]:
        """The pool's pages of the blocks that come before those that this cache lacks."""
        in_pool = self._index.in_pool
        return [page for key in miss.keys[: miss.held.full] for page in in_pool.get(key, ())]

    def reserve(self, miss: CacheMiss, end: int, account: Account) -> list[int] | None:
        """Take pages for what this cache lacks, once `room_after` has shown that there is room.

        Return None if that must be asked again, since evicted pages are still being saved.
        """
        held, count = self.pages_held(miss), miss.pages(end)
        if not self._free_pages(count, held, miss.keys):
            return None
        self._allocator.borrow(held, account)
        return self._allocator.borrow_free(count, account)

    def take_in(self, sequence: Sequence, items: list[Item]) -> None:
        """Cache items that have arrived in reserved pages for a sequence, and are verified."""
        if not self._cache.may_store(sequence):
            return  # The cache has been flushed meanwhile.
        for name, pages in items:
            if name in self._index.in_pool:
                continue
            if is_checkpoint(name):
                self._checkpoints.adopt(name, list(pages))
            else:
                self._index.put(name, pages)

    def _longest_loan(self, sequence: Sequence, miss: CacheMiss, most_pinned: int) -> int:
        """The most blocks that can be lent. Pages that nothing holds yet must be ones to spare."""
        tables, index = self._tables, self._index
        here = self._cache.held(sequence, blocks_alone=not miss.with_checkpoint).full
        spare = min(most_pinned, self._allocator.obtainable() - self._allocator.headroom)

        def unheld(name: bytes, size: int) -> int:
            pages = index.in_pool.get(name)
            return self._pool.idle_among(pages) if pages else size

        totals = [0, *accumulate(unheld(key, tables.full) for key in miss.blocks(here))]
        for end in range(here, miss.held.blocks, -1):
            if miss.with_checkpoint and not index.resumable(miss.keys[end - 1]):
                continue
            blocks = min(max(0, end - miss.held.full), len(totals) - 1)
            state = tables.checkpoint_size(end) if miss.with_checkpoint else 0
            if totals[blocks] + state <= spare:
                return end
        return 0

    def _free_pages(self, count: int, spared: list[int], names: list[bytes]) -> bool:
        """Evict to free pages, but none of `spared` or `names`. Return whether they are free now."""
        for tier in self._index.tiers:
            tier.spare(set(names))
        self._allocator.evict_ahead(count, spared)
        for tier in self._index.tiers:
            tier.spare(())
        return count <= self._pool.free
