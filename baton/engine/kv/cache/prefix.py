"""What a sequence takes from the cache, and what it leaves there.

    open ─▶ must_wait, find ─▶ claim ─▶ advanced ─────────▶ finish
             while it waits             its prompt goes in    its output goes in

A prompt goes in only once all of its KV is there and verified, and an output only if the reply
ended by itself. So an abort adds nothing to the cache, and no exit has to know of it.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from baton.engine.kv.cache import Archive, CopyPages, Item, checkpoint_of, is_checkpoint
from baton.engine.kv.cache.checkpoints import Checkpoints
from baton.engine.kv.cache.index import CacheIndex
from baton.engine.kv.cache.loads import Loads
from baton.engine.kv.cache.trail import Trail
from baton.engine.kv.tables import Tables
from baton.engine.sequence import Sequence
from baton.protocol.ledger import CACHE_CLAIMS, REQUESTS
from baton.protocol.prefix import NO_BLOCKS, CachedBlocks, extend_keys

_TRAIL_POOLS = 16
"""The trail remembers as many keys as would fill the pool this many times."""
_OPENING_TOKENS = 4
"""A chat's next turn may lack this many of a prompt's last tokens, which open a thought."""


@dataclass(frozen=True)
class PrefixHit:
    """The part of a waiting sequence's prefix that it will take from the cache."""

    held: CachedBlocks = NO_BLOCKS
    shared: list[int] = field(default_factory=list)
    """The pool's pages of its first blocks, which it will share."""
    names_to_copy: list[bytes] = field(default_factory=list)
    """The items that it will copy: the blocks from the first not in the pool, and a checkpoint."""
    to_copy: list[int] = field(default_factory=list)
    """Those items' pages in the pool, which making room for the sequence must not evict."""
    lower_tier_blocks: int = 0
    """For this many of its blocks, it has a lower tier to thank."""


@dataclass(frozen=True)
class _Match:
    """How far the index matches a sequence, in blocks."""

    resumable: int = 0
    matched: int = 0
    """Where the sequence parts from the cached blocks, which may be past the last checkpoint."""
    in_pool: int = 0
    version: int = -1
    """The index's version when this was looked up."""


@dataclass(eq=False)
class _Prefill:
    """A running sequence's prompt, until it is cached.

    Other sequences may wait for its blocks rather than compute them too.
    """

    blocks: range
    computed: int
    arriving: bool
    """Whether its KV is on the way from a hand-off or a lower tier, which may take long."""
    checkpoints_due: set[int]
    by_handoff: bool
    planned: int = 0
    """The steps planned so far reach this position."""
    under_way: bool = True
    cached: bool = False


@dataclass(eq=False)
class _State:
    """What the cache knows of one sequence."""

    may_store: bool
    keys: list[bytes] = field(default_factory=list)
    match: _Match = _Match()
    prefill: _Prefill | None = None
    waits_for: _Prefill | None = None
    waited_at: int = -1
    """The length of its match when it last began to wait."""
    patient: bool = True


class PrefixCache:
    """Owns each sequence's block keys, and decides when its pages enter the index."""

    def __init__(
        self,
        tables: Tables,
        index: CacheIndex,
        checkpoints: Checkpoints,
        copy: CopyPages,
        enabled: bool,
    ) -> None:
        self.loads = Loads(index)
        self.archive: Archive | None = None
        self._tables = tables
        self._index = index
        self._checkpoints = checkpoints
        self._copy = copy
        self._enabled = enabled
        self._trail = Trail(_TRAIL_POOLS * index.pool_pages)
        self._cached_tokens = 0
        self._states: dict[Sequence, _State] = {}
        self._prefills: dict[bytes, _Prefill] = {}
        """For each block being computed or fetched, the first prefill that will cache it."""

    @property
    def counters(self) -> dict[str, int]:
        counters = Counter(cached_tokens=self._cached_tokens, cache_loads_failed=self.loads.failed)
        for tier in self._index.tiers:
            counters.update(tier.counters)
        return dict(counters)

    def open(self, sequence: Sequence) -> None:
        self._states[sequence] = _State(may_store=self._enabled)
        sequence.account.enter(REQUESTS, 0, partial(self._states.pop, sequence))

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence should let a running one finish their common prefix first."""
        state = self._states[sequence]
        if state.waits_for is None or not state.waits_for.under_way:
            state.waits_for = self._prefill_to_wait_for(sequence, state)
        return state.waits_for is not None

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens it would not have to compute."""
        return self._match(sequence).resumable * self._tables.page_size

    def held(self, sequence: Sequence, blocks_alone: bool) -> CachedBlocks:
        """How many of a waiting sequence's blocks are here.

        With `blocks_alone`, the window and the frame will come from elsewhere, so blocks past the
        last checkpoint are of use too.
        """
        match = self._match(sequence)
        full = match.matched if blocks_alone and self._tables.full else match.resumable
        return CachedBlocks(match.resumable, full)

    def may_store(self, sequence: Sequence) -> bool:
        return self._states[sequence].may_store

    def usable_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of the blocks that a sequence may take from the cache.

        There are none while it lacks prompt logprobs, which come only from computing.
        """
        if sequence.lacks_prompt_logprobs:
            return []
        return self._keys(sequence)[: sequence.reusable_length // self._tables.page_size]

    def find(self, sequence: Sequence, by_handoff: bool) -> PrefixHit:
        """Work out a waiting sequence's prefix hit. The rest may come `by_handoff`."""
        tables, in_pool = self._tables, self._index.in_pool
        held = self.held(sequence, blocks_alone=by_handoff)
        keys = self._states[sequence].keys
        shared_blocks = min(self._match(sequence).in_pool, held.full)
        names = keys[shared_blocks : held.full] if tables.full else []
        if self._needs_checkpoint(held, by_handoff):
            names.append(checkpoint_of(keys[held.blocks - 1]))
        shared = [page for key in keys[:shared_blocks] for page in in_pool[key]]
        to_copy = [page for name in names for page in in_pool.get(name, ())]
        below = [name for name in names if name not in in_pool]
        # Without its checkpoint, none of a prefix would be of use.
        lower_tier_blocks = held.blocks if any(map(is_checkpoint, below)) else len(below)
        return PrefixHit(held, shared, names, to_copy, lower_tier_blocks)

    def spare(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Keep the lower tiers from dropping a hit while the pool makes room for its sequence."""
        for tier in self._index.tiers:
            tier.spare({*self._states[sequence].keys[: hit.held.full], *hit.names_to_copy})

    def claim(self, sequence: Sequence, hit: PrefixHit, by_handoff: bool) -> bool:
        """Fill a sequence's new pages with its hit. Return whether a lower tier must load any."""
        state = self._states[sequence]
        cached_tokens = hit.held.blocks * self._tables.page_size
        self._cached_tokens += cached_tokens
        sequence.account.enter(CACHE_CLAIMS, 1, partial(self._end_prefill, state))
        loading = self._copy_in(sequence, hit, by_handoff)
        if state.may_store:
            blocks = range(hit.held.blocks, sequence.reusable_length // self._tables.page_size)
            # A hand-off brings only the latest state, so there is no earlier one to copy.
            due = set() if by_handoff else self._checkpoints_due(sequence, blocks, state.match)
            state.prefill = _Prefill(blocks, cached_tokens, by_handoff or loading, due, by_handoff)
            for key in self._keys(sequence)[blocks.start : blocks.stop]:
                self._prefills.setdefault(key, state.prefill)
        return loading

    def inherit_keys(self, fork: Sequence, parent: Sequence) -> None:
        """Give a fork its parent's block keys, so that the prompt is hashed only once."""
        blocks = fork.reusable_length // self._tables.page_size
        self._states[fork].keys = self._states[parent].keys[:blocks]

    def planned(self, sequence: Sequence, end: int) -> None:
        """Note that a step will compute a sequence's tokens up to `end`."""
        if prefill := self._states[sequence].prefill:
            prefill.planned = end

    def next_checkpoint(self, sequence: Sequence) -> int:
        """The first position at which a checkpoint is yet to be taken, or else the tokens' end."""
        prefill = self._states[sequence].prefill
        if prefill and prefill.checkpoints_due:
            return min(prefill.checkpoints_due) * self._tables.page_size
        return len(sequence.tokens)

    def advanced(self, sequence: Sequence, computed: int) -> None:
        """Note that `computed` tokens have their KV, and cache the prompt if that is all of it."""
        state = self._states[sequence]
        prefill = state.prefill
        if prefill is None:
            return
        prefill.computed = computed
        prefill.arriving = False
        for block in sorted(prefill.checkpoints_due):
            if block * self._tables.page_size <= computed:
                prefill.checkpoints_due.remove(block)
                self._checkpoints.take(sequence, block, state.keys[block - 1])
        if computed >= sequence.reusable_length:
            self._store(sequence, prefill.blocks.stop)
            prefill.cached = True
            self._end_prefill(state)

    def finish(self, sequence: Sequence, computed: int) -> None:
        """Cache a reply that has ended by itself, since the next turn may start with it."""
        state = self._states[sequence]
        if state.may_store and state.prefill is None:
            self._store(sequence, computed // self._tables.page_size)

    def distrust(self, sequence: Sequence) -> None:
        """Forget a sequence's prompt in every tier."""
        keys = self._keys(sequence)
        names = [*keys, *map(checkpoint_of, keys)]
        for name in names:
            self._index.drop(name)
        if self.archive:
            self.archive.forget(names)

    def flush(self) -> None:
        """Empty every tier. Sequences that are under way keep their pages, but add nothing."""
        self._index.flush()
        self._trail.clear()
        for state in self._states.values():
            state.may_store = False
            self._end_prefill(state)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        keys = self._states[sequence].keys
        if self._enabled and len(keys) < len(sequence.tokens) // self._tables.page_size:
            extend_keys(keys, sequence.prompt, sequence.tokens, self._tables.page_size)
        return keys

    def _match(self, sequence: Sequence) -> _Match:
        state, index = self._states[sequence], self._index
        if state.match.version == index.version:
            return state.match
        keys = self.usable_keys(sequence)
        in_pool = sum(1 for _ in takewhile(index.in_pool.__contains__, keys))
        if self._tables.full:
            matched = in_pool + sum(1 for _ in takewhile(index.__contains__, keys[in_pool:]))
            longest = matched
        else:
            matched = self._trail.matched(keys)
            longest = len(keys)
        resumable = next(
            (count for count in range(longest, 0, -1) if index.resumable(keys[count - 1])), 0
        )
        state.match = _Match(resumable, matched, in_pool, index.version)
        return state.match

    def _prefill_to_wait_for(self, sequence: Sequence, state: _State) -> _Prefill | None:
        if not self._prefills or sequence.lacks_prompt_logprobs:
            return None
        start = self._match(sequence).resumable
        if state.waits_for is not None and state.waits_for.cached and start <= state.waited_at:
            state.patient = False  # The pool had no room to keep what it waited for.
        rest = self.usable_keys(sequence)[start:]
        prefill = self._prefills.get(rest[0]) if rest and state.patient else None
        # Another worker may be waiting for this sequence, so it must not wait for one in turn.
        if prefill is None or (prefill.by_handoff and not sequence.generates):
            return None
        common = sum(1 for _ in takewhile(lambda key: self._prefills.get(key) is prefill, rest))
        # A prompt that is computed here is ahead in the steps anyway. One that is fetched may be
        # long in coming, so it is worth waiting for only if most of it is of use.
        if prefill.arriving and 2 * common < len(prefill.blocks):
            return None
        parting = start + common
        if self._tables.forgets and parting < prefill.blocks.stop:
            # The waiting sequence needs a checkpoint where the two part.
            if self._too_late_for_checkpoint(prefill, parting):
                return None
            prefill.checkpoints_due.add(parting)
        state.waited_at = start
        return prefill

    def _too_late_for_checkpoint(self, prefill: _Prefill, block: int) -> bool:
        tables = self._tables
        position = block * tables.page_size
        # A ring has room for the steps in flight, but a frame may be written over by them.
        overwritten = tables.frame > 0 and prefill.planned > tables.furthest_end(position)
        return prefill.arriving or prefill.computed > position or overwritten

    def _checkpoints_due(self, sequence: Sequence, blocks: range, match: _Match) -> set[int]:
        if not self._tables.forgets:
            return set()
        due = self._checkpoints.due_between(blocks.start, blocks.stop)
        if blocks.start < match.matched < blocks.stop:
            # Later prompts are likely to part from the cached ones where this one does.
            due.add(match.matched)
        # With tiny blocks, a quarter of one keeps this from doubling the number of checkpoints.
        size = self._tables.page_size
        before_reply = (len(sequence.tokens) - min(_OPENING_TOKENS, size // 4)) // size
        if blocks.start < before_reply < blocks.stop:
            due.add(before_reply)
        return due

    def _copy_in(self, sequence: Sequence, hit: PrefixHit, by_handoff: bool) -> bool:
        """Copy the hit's unshared items, and return whether any come from a lower tier."""
        tables, index, held = self._tables, self._index, hit.held
        targets = []
        if tables.full:
            shared_blocks = len(hit.shared) // tables.full
            targets += sequence.pages[shared_blocks : held.full, : tables.full].tolist()
        if self._needs_checkpoint(held, by_handoff):
            targets.append(self._checkpoint_targets(sequence, held.blocks, by_handoff))
        below: list[Item] = []
        for name, pages in zip(hit.names_to_copy, targets, strict=True):
            if pages and name in index.in_pool:
                self._copy(list(index.in_pool[name][-len(pages) :]), pages)
                index.touch(name)
            elif pages:
                below.append((name, pages))
        if below:
            self.loads.start(sequence, below)
        for tier in index.tiers:
            tier.spare(())
        return bool(below)

    def _needs_checkpoint(self, held: CachedBlocks, by_handoff: bool) -> bool:
        uses_snapshot = self._tables.frame and not by_handoff
        return bool(held.blocks and (self._tables.windowed or uses_snapshot))

    def _checkpoint_targets(self, sequence: Sequence, block: int, by_handoff: bool) -> list[int]:
        """The pages to fill from the end of the checkpoint at `block`."""
        tables = self._tables
        if by_handoff:
            # The hand-off brings the frame, and all but the oldest blocks of the last window.
            last = sequence.reusable_length // tables.page_size
            return tables.in_window(sequence.pages, last, until=block)
        return tables.in_snapshot(sequence.frames, block) + tables.in_window(sequence.pages, block)

    def _store(self, sequence: Sequence, blocks: int) -> None:
        keys = self._keys(sequence)
        tables = self._tables
        if tables.full:
            in_pool = self._index.in_pool
            rows = zip(*sequence.pages[:blocks, : tables.full].T.tolist(), strict=True)
            for key, pages in zip(keys, rows, strict=False):
                if in_pool.get(key) != pages:
                    self._index.put(key, pages)
        else:
            self._trail.add(keys[:blocks])
        if tables.forgets and blocks:
            # The earlier checkpoints go in first, so the last can displace one in the budget.
            self._checkpoints.publish(sequence)
            self._checkpoints.take(sequence, blocks, keys[blocks - 1])
            self._checkpoints.publish(sequence)
        if self.archive and blocks:
            names = (name for key in keys[:blocks] for name in (key, checkpoint_of(key)))
            self.archive.keep([name for name in names if name in self._index.in_pool])

    def _end_prefill(self, state: _State) -> None:
        """Let nobody wait for this sequence's prompt any longer."""
        prefill, state.prefill = state.prefill, None
        state.match = _Match()
        if prefill is None:
            return
        prefill.under_way = False
        for key in state.keys[prefill.blocks.start : prefill.blocks.stop]:
            if self._prefills.get(key) is prefill:
                del self._prefills[key]
