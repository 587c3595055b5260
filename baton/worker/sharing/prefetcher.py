"""Fetching a sequence's prefix into the cache when its turn comes, just before it is admitted.

The sequence stays in the queue meanwhile, and is then admitted with an ordinary prefix hit.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from baton.engine.kv.cache.exchange import CacheMiss
from baton.engine.kv.manager import Allocation
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.protocol.door import Admitted
from baton.protocol.ledger import QUEUE_PLACES
from baton.protocol.messages import TOKEN_SOURCES, Holder
from baton.protocol.requests import Prompt, Request
from baton.worker.journal import Journal
from baton.worker.sharing.disk_tier import DiskTier
from baton.worker.sharing.fetches import DISK, DiskFetch, Fetch, FetchTools, PeerFetch

_PEER = "peer"
_ANOTHER = "pool"
"""Another sequence's fetch. What that brings is in the pool, as far as this one is concerned."""


@dataclass
class _Turn:
    """What has been tried for a sequence during one stay in the queue. Nothing is tried twice."""

    tried: set[str] = field(default_factory=set)
    gains: Counter[str] = field(default_factory=Counter)
    """How many more of its tokens are cached thanks to each source."""


@dataclass
class _Wait:
    fetch: Fetch
    source: str
    started: float
    promised: int = 0
    """How many more pages the sequence will need when it is admitted."""


class Prefetcher:
    """Owns the waits of queued sequences for fetches, and counts where cached tokens came from."""

    def __init__(
        self,
        tools: FetchTools,
        scheduler: Scheduler,
        journal: Journal,
        disk: DiskTier | None,
        incarnation: str,
    ) -> None:
        self.tools = tools
        self.tokens_from = Counter(dict.fromkeys(TOKEN_SOURCES, 0))
        self._scheduler = scheduler
        self._kv = scheduler.kv
        self._journal = journal
        self._disk = disk
        self._incarnation = incarnation
        self._turns: dict[Sequence, _Turn] = {}
        self._waits: dict[Sequence, _Wait] = {}
        self._pool_is_promised = False

    @property
    def holds_up_admission(self) -> bool:
        """Whether the room that is left belongs to sequences whose turn has already come."""
        slots = len(self._scheduler.slots.sequences) - len(self._scheduler.running)
        return bool(self._waits) and (self._pool_is_promised or len(self._waits) >= slots)

    def defers(
        self,
        admitted: Admitted[Request] | Admitted[Prompt],
        sequence: Sequence,
        holders: Iterable[Holder],
    ) -> bool:
        """Start any fetch that pays for a sequence, and return whether it must wait for now."""
        if not self._kv.cache.may_store(sequence):
            return False
        miss = self._kv.exchange.miss(sequence)
        if miss.held.blocks == len(miss.keys):
            return False
        tried = self._turn_of(sequence).tried
        holder = None if _PEER in tried else self._best_holder(miss, holders)
        disk = self._disk if self._disk and self._disk.is_readable and DISK not in tried else None
        if holder is None and disk is None:
            return False

        other = None if _ANOTHER in tried else self._fetch_of_same_blocks(miss)
        # The disk may turn out to have all of it.
        end = min(holder.blocks, len(miss.keys)) if holder else len(miss.keys)
        if other is not None:
            self._wait(sequence, other, _ANOTHER)
        elif self._kv.exchange.room_after(miss, end) < self._promised_pages():
            # It tries again when a fetch has ended. With none under way, it would not fit anyway.
            self._pool_is_promised = bool(self._waits)
            return self._pool_is_promised
        elif holder is not None:
            fetch = PeerFetch(self.tools, admitted, sequence, miss, holder)
            self._begin(fetch, _PEER, miss.pages(end))
        elif disk is not None:
            self._begin(DiskFetch(self.tools, sequence, miss, disk), DISK, 0)
        return True

    def poll(self) -> None:
        """Go on with the fetches, and end the waits for those that are over."""
        for sequence, wait in self._waits.items():
            if wait.fetch.sequence is sequence:
                wait.fetch.poll()
        for sequence, wait in list(self._waits.items()):
            if not wait.fetch.has_ended:
                continue
            self._stop_waiting(sequence)
            gain, seconds = 0, self.tools.handoffs.clock() - wait.started
            if wait.fetch.sequence is sequence:
                before = wait.fetch.miss.held.blocks * self._kv.tables.page_size
                gain = max(0, self._kv.cache.cached_tokens(sequence) - before)
                self._turns[sequence].gains[wait.source] = gain
                if gain and wait.source == _PEER:
                    self.tools.costs.note_transfer(gain, seconds)
            self._journal.fetched(sequence, wait.source if gain else None, seconds)

    def gains(self, sequence: Sequence) -> Counter[str]:
        """How many of a waiting sequence's cached tokens were fetched for it, by their source."""
        return self._turns[sequence].gains if sequence in self._turns else Counter()

    def count(self, allocation: Allocation, gains: Counter[str]) -> None:
        """Count the cached tokens of a prompt whose rest this worker computes."""
        left = allocation.cached_tokens
        for source, tokens in (*gains.items(), ("host", allocation.lower_tier_tokens)):
            self.tokens_from[source] += min(tokens, left)
            left -= min(tokens, left)
        self.tokens_from["pool"] += left

    def _turn_of(self, sequence: Sequence) -> _Turn:
        if sequence not in self._turns:
            self._turns[sequence] = _Turn()
            sequence.account.enter(QUEUE_PLACES, 0, partial(self._forget, sequence))
        return self._turns[sequence]

    def _promised_pages(self) -> int:
        return sum(wait.promised for wait in self._waits.values())

    def _best_holder(self, miss: CacheMiss, holders: Iterable[Holder]) -> Holder | None:
        for holder in sorted(holders, key=lambda holder: -holder.blocks):
            end = min(holder.blocks, len(miss.keys))
            if holder.incarnation == self._incarnation:
                continue
            if not self.tools.pays(holder.incarnation, miss, end):
                continue
            if self.tools.peers.is_worth_waiting_for(holder):
                return holder
        return None

    def _fetch_of_same_blocks(self, miss: CacheMiss) -> Fetch | None:
        first = miss.held.blocks
        fetches = (wait.fetch for wait in self._waits.values() if not wait.fetch.has_ended)
        same = (each for each in fetches if miss.keys[first] in each.miss.keys[first : first + 1])
        return next(same, None)

    def _begin(self, fetch: Fetch, source: str, pages: int) -> None:
        """`pages` are those that the fetch takes at once."""
        held = len(self._kv.exchange.pages_held(fetch.miss))
        promised = max(0, self._kv.pages_for(fetch.sequence) - held - pages)
        self._wait(fetch.sequence, fetch, source, promised)
        fetch.poll()
        if fetch.has_ended:
            self.poll()

    def _wait(self, sequence: Sequence, fetch: Fetch, source: str, promised: int = 0) -> None:
        self._turns[sequence].tried.add(source)
        self._waits[sequence] = _Wait(fetch, source, self.tools.handoffs.clock(), promised)
        sequence.prefetching = True

    def _stop_waiting(self, sequence: Sequence) -> None:
        if self._waits.pop(sequence, None):
            sequence.prefetching = self._pool_is_promised = False

    def _forget(self, sequence: Sequence) -> None:
        self._stop_waiting(sequence)
        del self._turns[sequence]
