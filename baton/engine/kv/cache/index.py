"""Where the cache's items are, in the pool or in the tiers below. It knows nothing of sequences."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from itertools import chain

from baton.engine.kv.cache import Item, Tier, checkpoint_of, is_checkpoint, key_of
from baton.engine.kv.pool import PagePool
from baton.engine.kv.tables import Tables
from baton.protocol.ledger import EVICTED_PAGES, Account, Ledger
from baton.protocol.outcome import Outcome

log = logging.getLogger(__name__)


class CacheIndex:
    """Owns the map from an item's name to its pages, and moves evicted items to the lower tiers."""

    def __init__(
        self, pool: PagePool, tables: Tables, ledger: Ledger, tiers: Collection[Tier] = ()
    ) -> None:
        self.tiers = tiers
        self.pool_pages = pool.total
        self.in_pool: dict[bytes, tuple[int, ...]] = {}
        """Each item's pages, in a tuple so that the garbage collector does not walk them."""
        self.checkpoints: OrderedDict[bytes, None] = OrderedDict()
        """The checkpoints that are in the pool, the least recently used first."""
        self.checkpoint_pages = 0
        self.changed: set[bytes] = set()
        """The keys whose items have come or gone since this was last cleared."""
        self.version = 0
        """This grows at every change, so that a look-up can be remembered until then."""
        # A checkpoint cannot wait for pages, so what it would evict has to be saved beforehand.
        self.reserve = 2 * tables.checkpoint_pages if tiers else 0
        """How many pages to keep free for the next checkpoints."""
        self._pool = pool
        self._tables = tables
        self._names: dict[int, bytes] = {}
        self._ledger = ledger
        self._saves: list[tuple[list[Outcome], Account]] = []

    @property
    def leaving(self) -> int:
        """How many evicted pages will be free once they have been copied."""
        return self._ledger.held[EVICTED_PAGES.name]

    @property
    def usage(self) -> dict[str, int]:
        usage = Counter(host_pages=0, host_total=0, checkpoints=len(self.checkpoints))
        for tier in self.tiers:
            usage.update(tier.usage)
        return dict(usage)

    def __contains__(self, name: bytes) -> bool:
        return name in self.in_pool or any(name in tier for tier in self.tiers)

    def resumable(self, key: bytes) -> bool:
        """Whether a sequence could go on from the end of this block, given the blocks before it."""
        return (checkpoint_of(key) if self._tables.forgets else key) in self

    def every_name(self) -> list[bytes]:
        return list(chain(self.in_pool, *self.tiers))

    def put(self, name: bytes, pages: Sequence[int]) -> None:
        """Cache held pages under a name.

        They replace any earlier copy, so that they are evicted in order with the blocks after them.
        """
        if name in self.in_pool:
            self._take_out(name)
        self.in_pool[name] = tuple(pages)
        for page in pages:
            self._names[page] = name
        self._pool.keep(pages)
        if is_checkpoint(name):
            self.checkpoints[name] = None
            self.checkpoint_pages += len(pages)
        self._review(name)

    def touch(self, name: bytes) -> None:
        self._pool.touch(self.in_pool.get(name, ()))
        if name in self.checkpoints:
            self.checkpoints.move_to_end(name)

    def evict(self, pages: list[int], save: bool) -> None:
        """Take these pages' items out of the pool. With `save`, the lower tiers get them first."""
        going: dict[bytes, Sequence[int]] = {}
        for page in pages:
            block = self._names[page]
            for name in (block, checkpoint_of(block)):
                if name in self.in_pool:
                    going[name] = self.in_pool[name]
        dropped = self._save(list(going.items())) if save and self.tiers else []
        for name in going:
            self._take_out(name)
        for name in (*going, *dropped):
            self._review(name)

    def drop(self, name: bytes) -> None:
        """Remove an item from the pool and from every tier."""
        self._remove(name)
        self._review(name)

    def flush(self) -> None:
        """Remove every item at once. Nothing is noted in `changed`."""
        self._pool.discard_all()
        for books in (self.in_pool, self._names, self.checkpoints, self.changed):
            books.clear()
        for tier in self.tiers:
            tier.clear()
        self.checkpoint_pages = 0
        self.version += 1

    def poll(self) -> None:
        """Let go of the evicted pages whose copies have ended."""
        if not self._saves:
            return
        for copies, account in self._saves:
            if all(copy.done for copy in copies):
                account.close()
                for error in (copy.error for copy in copies if copy.error):
                    log.warning("evicted pages could not be saved: %s", error)
        self._saves = [(copies, account) for copies, account in self._saves if not account.closed]

    def _save(self, items: list[Item]) -> list[bytes]:
        """Start saving items to the tiers, and return the names that those dropped to make room.

        The items' pages stay held until they are copied.
        """
        account = self._ledger.open()
        self._pool.share([page for _, pages in items for page in pages], account, EVICTED_PAGES)
        copies = []
        all_dropped = []
        for tier in self.tiers:
            copy, dropped = tier.save(items)
            all_dropped += dropped
            if copy is not None:
                copies.append(copy)
        if copies:
            self._saves.append((copies, account))
        else:
            account.close()
        return all_dropped

    def _take_out(self, name: bytes) -> None:
        pages = self.in_pool.pop(name, ())
        if name in self.checkpoints:
            del self.checkpoints[name]
            self.checkpoint_pages -= len(pages)
        self._pool.discard(pages)
        for page in pages:
            del self._names[page]

    def _remove(self, name: bytes) -> None:
        self._take_out(name)
        for tier in self.tiers:
            tier.drop(name)

    def _review(self, name: bytes) -> None:
        """Note a change to an item, and drop a checkpoint whose block is in no tier any more."""
        key = key_of(name)
        if self._tables.full and self._tables.forgets and key not in self:
            self._remove(checkpoint_of(key))
        self.changed.add(key)
        self.version += 1
