"""What a sequence takes from the cache, and what it leaves there.

    open ─▶ awaits, head_start ─▶ (seated) resume, fill ─▶ stepped, arrived ─▶ finish
             while it is queued                            its prompt goes in    its output goes in

A prompt goes in only once all of its KV is there and verified, and an output only if the reply ended by itself. So
nothing of aborted work is kept, and no exit has to know of the cache.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from engine.cache import Item, Memory, checkpoint_of
from engine.cache.checkpoints import CheckpointPolicy, Checkpoints
from engine.cache.shelf import Shelf
from engine.scheduler import HeadStart, Scheduler, Sequence
from protocol.ledger import CACHE_CLAIMS, HOST_PAGES, REQUESTS
from protocol.prefix import extend_keys

log = logging.getLogger(__name__)

LOWER_TIER = "lower tier"
"""In `Sequence.awaited`."""


@dataclass(frozen=True)
class _Hit:
    blocks: int = 0
    """Where the sequence can resume."""
    matched: int = 0
    """Where it leaves the cached blocks, which with a window may be further on."""
    shared: int = 0
    """How many of the first blocks are in the pool."""
    version: int = -1


@dataclass(eq=False)
class _Use:
    """One sequence's dealings with the cache."""

    keys: list[bytes] = field(default_factory=list)
    hit: _Hit = _Hit()
    leader: Sequence | None = None
    may_store: bool = True
    stored: int = 0
    """How many of its first blocks are known to be on the shelf."""
    promised: range | None = None
    """While its prompt is under way: the blocks that others may wait for."""
    stops: set[int] = field(default_factory=set)
    """The blocks at which a checkpoint is still to be taken."""
    load: "_Load | None" = None


@dataclass(eq=False)
class _Load:
    sequence: Sequence
    names: list[bytes]
    copies: list[Future[None]]


class PrefixCache:
    def __init__(
        self, scheduler: Scheduler, shelf: Shelf, memory: Memory, policy: CheckpointPolicy, enabled: bool = True
    ) -> None:
        self.shelf = shelf
        self._counters = Counter(cached_tokens=0, cache_loads_failed=0)
        self._scheduler = scheduler
        self._tables = scheduler.tables
        self._memory = memory
        self._enabled = enabled
        self._checkpoints = Checkpoints(scheduler, shelf, memory, policy)
        self._uses: dict[Sequence, _Use] = {}
        self._promises: dict[bytes, Sequence] = {}
        self._loads: list[_Load] = []

    @property
    def counters(self) -> dict[str, int]:
        counters = Counter(self._counters)
        for tier in self.shelf.tiers:
            counters.update(tier.counters)
        return counters

    def open(self, sequence: Sequence) -> None:
        self._uses[sequence] = _Use(may_store=self._enabled)
        sequence.account.enter(REQUESTS, 0, partial(self._uses.pop, sequence))

    def awaits(self, sequence: Sequence) -> bool:
        """Whether a queued sequence should let a seated one finish the prefix that they have in common."""
        use = self._uses[sequence]
        if not ((leading := use.leader and self._uses.get(use.leader)) and leading.promised):
            use.leader = self._leader(sequence, use)
        return use.leader is not None

    def head_start(self, sequence: Sequence) -> HeadStart:
        use, in_pool, pool = self._uses[sequence], self.shelf.in_pool, self._scheduler.pool
        hit = self._look_up(sequence, use)
        shared = [page for key in use.keys[: hit.shared] for page in in_pool[key]]
        names = self._to_copy(use)
        to_copy = [page for name in names for page in in_pool.get(name, ())]
        needed = self._tables.pages_for(len(sequence.tokens)) - len(shared)
        if to_copy and not self._scheduler.seated and needed > pool.obtainable(shared + to_copy):
            use.hit = _Hit(version=self.shelf.version)  # the pool will never hold both the sequence and the original
            shared, to_copy, names = [], [], []
        for tier in self.shelf.tiers:
            tier.spare({*use.keys[: use.hit.blocks], *names})
        return HeadStart(shared, to_copy)

    def resume(self, sequence: Sequence) -> int:
        """For a sequence just seated with its `head_start`. Return the tokens that it need not compute."""
        use, last = self._uses[sequence], sequence.prefix_length // self._tables.page_size
        hit = use.hit
        sequence.computed, use.stored = hit.blocks * self._tables.page_size, hit.shared
        self._counters["cached_tokens"] += sequence.computed
        sequence.account.enter(CACHE_CLAIMS, 1, partial(self._unclaim, sequence, use))
        if use.may_store:
            use.promised = range(hit.blocks, last)
            for key in self._keys(sequence, use)[hit.blocks : last]:
                self._promises.setdefault(key, sequence)
            if self._tables.windowed:
                # Where it leaves the cached blocks, others are likely to.
                use.stops = self._checkpoints.stops(hit.blocks, last) | {hit.matched} - {hit.blocks, last}
        return sequence.computed

    def fill(self, sequence: Sequence, goes_on_at: int) -> None:
        """After `resume`: copy in what is not shared, of the window only what the token `goes_on_at` sees."""
        use, tables = self._uses[sequence], self._tables
        hit = use.hit
        targets = sequence.pages[hit.shared : hit.blocks, : tables.full].tolist() if tables.full else []
        if tables.windowed and hit.blocks:
            targets.append(tables.in_window(sequence.pages, goes_on_at // tables.page_size, until=hit.blocks))
        items: list[Item] = [item for item in zip(self._to_copy(use), targets, strict=True) if item[1]]
        for name, pages in items:
            if name in self.shelf.in_pool:
                self._memory.copy(self.shelf.in_pool[name][-len(pages) :], pages)
                self.shelf.touch(name)
        if below := [item for item in items if item[0] not in self.shelf.in_pool]:
            self._start_load(sequence, use, below)
        for tier in self.shelf.tiers:
            tier.spare(())

    def poll(self) -> Iterator[tuple[Sequence, bool]]:
        """Each seated sequence whose load has ended, and whether it succeeded. Only this process is asked."""
        self.shelf.poll()
        for load in [load for load in self._loads if all(copy.done() for copy in load.copies)]:
            self._loads.remove(load)
            sequence, error = load.sequence, next(filter(None, map(Future.exception, load.copies)), None)
            if error is not None:
                log.warning("cached pages could not be loaded, and will be computed again: %s", error)
                self._counters["cache_loads_failed"] += 1
                for name in load.names:
                    self.shelf.drop(name)
            sequence.account.unpin(load)
            if (use := self._uses.get(sequence)) and use.load is load:
                sequence.account.give_back(HOST_PAGES)
                sequence.awaited.remove(LOWER_TIER)
                yield sequence, error is None

    def stepped(self, sequence: Sequence) -> None:
        use = self._uses[sequence]
        if use.promised is not None:
            for block in sorted(stop for stop in use.stops if stop * self._tables.page_size <= sequence.computed):
                use.stops.remove(block)
                self._checkpoints.take(sequence, block, use.keys[block - 1])
            self.arrived(sequence)

    def arrived(self, sequence: Sequence) -> None:
        """More of a sequence's KV is in its pages. Keep its prompt if that was the last of it."""
        use = self._uses[sequence]
        if use.promised is not None and not sequence.awaited and sequence.computed >= sequence.prefix_length:
            self._store(sequence, use, use.promised.stop)
            self._withdraw_promises(sequence, use)

    def finish(self, sequence: Sequence) -> None:
        """A reply has ended by itself, so the next turn may start with it."""
        use = self._uses[sequence]
        if use.may_store and use.promised is None and sequence.computed and not sequence.awaited:
            self._store(sequence, use, sequence.computed // self._tables.page_size)

    def distrust(self, sequence: Sequence) -> None:
        """Forget a sequence's prompt in every tier."""
        for key in self._uses[sequence].keys:
            self.shelf.drop(key)
            self.shelf.drop(checkpoint_of(key))

    def flush(self) -> None:
        """Sequences that are under way keep their pages, but add nothing."""
        self.shelf.flush()
        for sequence, use in self._uses.items():
            use.may_store = False
            self._withdraw_promises(sequence, use)

    def _keys(self, sequence: Sequence, use: _Use) -> list[bytes]:
        if self._enabled and len(use.keys) < len(sequence.tokens) // self._tables.page_size:
            extend_keys(use.keys, sequence.request, sequence.tokens, self._tables.page_size)
        return use.keys

    def _wanted(self, sequence: Sequence, use: _Use) -> list[bytes]:
        """The keys that it could use. Scores come only from computing, so a prompt that wants them can use none."""
        return [] if sequence.scoring else self._keys(sequence, use)[: sequence.prefix_length // self._tables.page_size]

    def _look_up(self, sequence: Sequence, use: _Use) -> _Hit:
        shelf = self.shelf
        if use.hit.version != shelf.version:
            keys = self._wanted(sequence, use)
            if self._tables.full:
                keys = list(takewhile(shelf.__contains__, keys))
            blocks = next((count for count in range(len(keys), 0, -1) if shelf.resumable(keys[count - 1])), 0)
            shared = sum(1 for _ in takewhile(shelf.in_pool.__contains__, keys[:blocks]))
            use.hit = _Hit(blocks, len(keys) if self._tables.full else blocks, shared, shelf.version)
        return use.hit

    def _to_copy(self, use: _Use) -> list[bytes]:
        hit = use.hit
        blocks = use.keys[hit.shared : hit.blocks] if self._tables.full else []
        return blocks + ([checkpoint_of(use.keys[hit.blocks - 1])] if self._tables.windowed and hit.blocks else [])

    def _leader(self, sequence: Sequence, use: _Use) -> Sequence | None:
        if not self._promises or sequence.scoring:
            return None
        start = self._look_up(sequence, use).blocks
        rest = self._wanted(sequence, use)[start:]
        if not rest or (leader := self._promises.get(rest[0])) is None:
            return None
        common = sum(1 for _ in takewhile(lambda key: self._promises.get(key) is leader, rest))
        leading = self._uses[leader]
        assert leading.promised is not None
        # A prompt that is computed here is ahead in the steps anyway. One that is fetched may be long in coming.
        if leader.awaited and 2 * common < len(leading.promised):
            return None
        if self._tables.windowed and (parting := start + common) < leading.promised.stop:
            if leader.awaited or leader.computed > parting * self._tables.page_size:
                return None
            leading.stops.add(parting)
        return leader

    def _start_load(self, sequence: Sequence, use: _Use, items: list[Item]) -> None:
        use.load = load = _Load(sequence, [name for name, _ in items], [])
        sequence.account.enter(HOST_PAGES, sum(len(pages) for _, pages in items), lambda: None)
        for tier in self.shelf.tiers:
            if here := [item for item in items if item[0] in tier]:
                items = [item for item in items if item[0] not in tier]
                load.copies.append(tier.load(here))
        self._loads.append(load)
        sequence.awaited.add(LOWER_TIER)
        sequence.account.pin(load)

    def _store(self, sequence: Sequence, use: _Use, blocks: int) -> None:
        keys, full = self._keys(sequence, use), self._tables.full
        if full:
            for key, pages in zip(
                keys[use.stored : blocks], sequence.pages[use.stored : blocks, :full].tolist(), strict=True
            ):
                self.shelf.put(key, pages)
        use.stored = max(use.stored, blocks)
        if self._tables.windowed and blocks:
            self._checkpoints.shelve(sequence)  # first, so that the last can take an earlier one's place in the budget
            self._checkpoints.take(sequence, blocks, keys[blocks - 1])
            self._checkpoints.shelve(sequence)

    def _withdraw_promises(self, sequence: Sequence, use: _Use) -> None:
        promised, use.promised, use.stops = use.promised or (), None, set()
        for block in promised:
            if self._promises.get(use.keys[block]) is sequence:
                del self._promises[use.keys[block]]

    def _unclaim(self, sequence: Sequence, use: _Use) -> None:
        """It has lost its seat."""
        self._withdraw_promises(sequence, use)
        use.hit, use.stored, use.load = _Hit(), 0, None
