"""Taking pages from the pool, and evicting cached ones to make room."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from baton.engine.kv.cache.index import CacheIndex
from baton.engine.kv.pool import PagePool
from baton.protocol.ledger import BORROWED_PAGES, SLOTS, Account, Kind


class PageAllocator:
    """The evictor: it decides when cached pages must go, the least recently used first.

    Eviction ahead of need leaves time to copy pages to a lower tier. Eviction at the moment of need
    drops them.
    """

    def __init__(self, pool: PagePool, index: CacheIndex, kind: Kind) -> None:
        self.kind = kind
        """What a sequence's pages count as in the ledger."""
        self.headroom = 0
        """How many pages to keep for running streams. A newcomer taking them would be preempted."""
        self._pool = pool
        self._index = index
        self._borrowed: Counter[int] = Counter()
        """How many copies to or from a peer or the disk hold each page."""

    @property
    def available(self) -> int:
        """How many pages could be taken at once."""
        return self._pool.free + self._pool.idle

    def obtainable(self, spared: Collection[int] = ()) -> int:
        """How many pages could be taken soon, with `spared` left in the cache."""
        return self.available + self._index.leaving - self._pool.idle_among(spared)

    @property
    def only_borrowed(self) -> int:
        """How many pages will be available once the copies that hold them have ended."""
        return sum(self._pool.holders(page) == count for page, count in self._borrowed.items())

    def add_headroom(self, pages: int, account: Account) -> None:
        self._change_headroom(pages)
        account.enter(SLOTS, 0, partial(self._change_headroom, -pages))

    def evict_ahead(self, count: int = 0, spared: Sequence[int] = ()) -> None:
        """Evict until `count` pages and the headroom are free or about to be, but not `spared`."""
        wanted = count + self.headroom + self._index.reserve
        lacking = wanted - self._pool.free - self._index.leaving
        if lacking > 0:
            self._pool.touch(spared)
            evictable = self._pool.idle - self._pool.idle_among(spared)
            self._index.evict(self._pool.oldest_idle(min(lacking, evictable)), save=True)

    def take(self, count: int, account: Account, kind: Kind | None = None) -> list[int]:
        """Take pages that `available` has shown to be there."""
        if count > self._pool.free:
            self._index.evict(self._pool.oldest_idle(count - self._pool.free), save=False)
        return self._pool.take(count, account, kind or self.kind)

    def share(self, pages: Sequence[int], account: Account, kind: Kind | None = None) -> None:
        self._pool.share(pages, account, kind or self.kind)

    def borrow(self, pages: Sequence[int], account: Account) -> None:
        """Share pages for the length of a copy. A stream waits for those, rather than preempt."""
        self.share(pages, account, BORROWED_PAGES)
        self._note_borrowed(pages, account)

    def borrow_free(self, count: int, account: Account) -> list[int]:
        """Take pages for a copy to fill."""
        pages = self.take(count, account, BORROWED_PAGES)
        self._note_borrowed(pages, account)
        return pages

    def _note_borrowed(self, pages: Sequence[int], account: Account) -> None:
        # A Counter's += and -= would go through every page that any copy holds.
        self._borrowed.update(pages)
        account.enter(BORROWED_PAGES, 0, partial(self._forget_borrowed, tuple(pages)))

    def _forget_borrowed(self, pages: Sequence[int]) -> None:
        for page in pages:
            if others := self._borrowed.pop(page) - 1:
                self._borrowed[page] = others

    def _change_headroom(self, pages: int) -> None:
        self.headroom += pages
