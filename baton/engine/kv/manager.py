"""The one place that knows how a sequence's KV is laid out, cached and moved."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from baton.engine.kv.allocator import PageAllocator
from baton.engine.kv.cache import Tier
from baton.engine.kv.cache.checkpoints import CheckpointPolicy, Checkpoints
from baton.engine.kv.cache.exchange import CacheExchange
from baton.engine.kv.cache.index import CacheIndex
from baton.engine.kv.cache.prefix import PrefixCache, PrefixHit
from baton.engine.kv.hisparse.allocator import BufferAllocator, NoBuffers
from baton.engine.kv.pool import PagePool
from baton.engine.kv.recurrent import FRAMES
from baton.engine.kv.tables import Tables
from baton.engine.runner.batch import Indices
from baton.engine.sequence import NO_PAGES, Sequence
from baton.engine.step import SlotNumbers
from baton.protocol.ledger import QUARANTINED_PAGES, RECURRENT_PAGES, Ledger
from baton.protocol.prefix import NO_BLOCKS, CachedBlocks


class PageBytes(Protocol):
    """Changes to the pool's bytes, which every rank makes before it runs a later step."""

    def copy(self, sources: list[int], targets: list[int]) -> None: ...

    def clear(self, pages: list[int]) -> None: ...

    def clear_tail(self, page: int, tokens: int, table: int) -> None: ...


@dataclass(frozen=True)
class Allocation:
    """What a sequence has in the pages that it was just given."""

    held: CachedBlocks = NO_BLOCKS
    """The first blocks, which came from the cache."""
    cached_tokens: int = 0
    loading: bool = False
    """Whether some of those are still on their way from a lower tier."""
    lower_tier_tokens: int = 0
    """For this many of the cached tokens, it has that tier to thank."""


class KVManager:
    """Allocates, shares, forks and checkpoints pages, and lists those to transfer.

    The scheduler owns it. Sliding windows, recurrent state and HiSparse live behind it: no caller
    knows which tables, frames or buffers a sequence has. Whatever it gives a sequence is entered in
    that sequence's account, so it has no method that frees.
    """

    def __init__(
        self,
        pool: PagePool,
        tables: Tables,
        ledger: Ledger,
        page_bytes: PageBytes,
        checkpoints: CheckpointPolicy,
        caching: bool = True,
        tiers: Collection[Tier] = (),
        buffers: BufferAllocator | NoBuffers | None = None,
    ) -> None:
        self.pool = pool
        self.tables = tables
        self.buffers = buffers or NoBuffers()
        self.index = CacheIndex(pool, tables, ledger, tiers)
        self.allocator = PageAllocator(pool, self.index, self.buffers.page_kind)
        copies = Checkpoints(tables, self.allocator, self.index, page_bytes.copy, checkpoints)
        # With state that forgets, a prefix is of no use without a checkpoint at its end.
        usable = checkpoints.most > 0 or not tables.forgets
        self.cache = PrefixCache(tables, self.index, copies, page_bytes.copy, caching and usable)
        self.exchange = CacheExchange(pool, tables, self.index, self.allocator, self.cache, copies)
        self._ledger = ledger
        self._page_bytes = page_bytes

    # Admission

    @property
    def spare_pages(self) -> int:
        """How many pages a newcomer could have soon."""
        return self.allocator.obtainable() - self.allocator.headroom

    @property
    def out_of_buffers(self) -> bool:
        """Whether a newcomer would find no device buffer, however many pages are free."""
        return self.buffers.exhausted

    @property
    def saving(self) -> bool:
        """Whether evicted pages are being copied to a lower tier, and so are about to be free."""
        return self.index.leaving > 0

    def pages_for(self, sequence: Sequence) -> int:
        return self.tables.pages_for(sequence.prefill_length)

    def needs_quarantined_pages(self, sequence: Sequence) -> bool:
        """Whether it cannot fit until a quarantine ends, whatever else is preempted."""
        quarantined = self._ledger.held[QUARANTINED_PAGES.name]
        return self.pages_for(sequence) > self.pool.total - quarantined

    def allocate(
        self, sequence: Sequence, slot: int, by_handoff: bool, alone: bool
    ) -> Allocation | None:
        """Give a sequence pages for all of its tokens, starting with its prefix hit.

        Return None if they cannot be had now. `by_handoff` says that a hand-off will bring the rest
        of the KV, and `alone` that no other sequence is running.
        """
        hit = self.cache.find(sequence, by_handoff)
        needed = self.pages_for(sequence) - len(hit.shared)
        if alone and hit.to_copy and needed > self.allocator.obtainable(hit.shared + hit.to_copy):
            # The pool will never hold both the sequence and the cached pages that it would copy.
            hit = PrefixHit()
        self.cache.spare(sequence, hit)
        if not self._take_pages(sequence, slot, hit.shared, hit.to_copy):
            return None
        if self.tables.frame:
            self._clear_frames(sequence, from_the_start=not by_handoff and not hit.held.blocks)
        loading = self.cache.claim(sequence, hit, by_handoff)
        size = self.tables.page_size
        return Allocation(hit.held, hit.held.blocks * size, loading, hit.lower_tier_blocks * size)

    def poll(self) -> Iterator[tuple[Sequence, bool]]:
        """Yield each sequence whose load from a lower tier has ended, with whether it succeeded."""
        self.index.poll()
        return self.cache.loads.poll()

    def forget_pages(self, sequence: Sequence) -> None:
        """Clear a sequence's page table as it leaves its slot. Its account releases the pages."""
        sequence.pages = sequence.frames = NO_PAGES

    # Forks

    def can_fork(self, fork: Sequence, parent: Sequence) -> bool:
        """Whether the parent still has the prompt's state, which rings and frames overwrite."""
        return not self.tables.forgets or self._last_block(parent) == self._last_block(fork)

    def allocate_fork(self, fork: Sequence, slot: int, parent: Sequence) -> Allocation | None:
        """Share the prompt's whole blocks with a parent, and take new pages for the rest."""
        shared = self.tables.in_blocks(parent.pages, 0, self._last_block(fork))
        return Allocation() if self._take_pages(fork, slot, shared, []) else None

    def copy_to_fork(self, fork: Sequence, parent: Sequence) -> None:
        """Copy the pages that parent and fork will each write to: the last, any window and frame.

        The parent must have the prompt's KV by now.
        """
        block = self._last_block(fork)

        def unshared(sequence: Sequence) -> list[int]:
            pages = self.tables.in_window(sequence.pages, block)
            if fork.reusable_length % self.tables.page_size:
                pages += sequence.pages[block].tolist()
            return pages + self.tables.in_frame(sequence.frames, block)

        self._page_bytes.copy(unshared(parent), unshared(fork))
        self.cache.inherit_keys(fork, parent)

    # Steps

    def capacity(self, sequence: Sequence) -> int:
        """How many tokens its pages have room for."""
        return len(sequence.pages) * self.tables.page_size

    def add_block(self, sequence: Sequence, from_headroom: bool) -> bool:
        """Give a sequence pages for one more block of tokens, and return whether there were any."""
        blocks = len(sequence.pages)
        needed = self.tables.pages_to_add(blocks)
        if needed + (0 if from_headroom else self.allocator.headroom) > self.allocator.available:
            return False
        fresh = self.allocator.take(needed, sequence.account)
        sequence.pages = self.tables.grown(sequence.pages, blocks + 1, fresh)
        return True

    def make_headroom(self) -> None:
        """Evict ahead of the streams' next blocks, while there is time to save those pages."""
        self.allocator.evict_ahead()

    def can_add_block_soon(self, sequence: Sequence) -> bool:
        """Whether `add_block` will succeed once the copies to tiers and peers have ended."""
        soon = self.allocator.obtainable() + self.allocator.only_borrowed
        return self.tables.pages_to_add(len(sequence.pages)) <= soon

    def pages_to_grow(self, sequence: Sequence, blocks: int) -> int:
        """How many more pages a running sequence will take within its next `blocks`."""
        tokens = min(sequence.kv_target, len(sequence.tokens) + blocks * self.tables.page_size)
        return max(0, self.tables.pages_for(tokens) - self.tables.pages_in(len(sequence.pages)))

    @property
    def most_in_flight(self) -> int:
        """The most tokens of one sequence that may be in steps which have not ended."""
        return self.tables.stride

    def longest_span(self, sequence: Sequence, start: int, in_flight: int) -> int:
        """The most tokens, perhaps 0, that a sequence may have in the step being planned."""
        most = self.most_in_flight - in_flight
        if self.tables.frame:
            # Its last token may be computed again, and a draft after it may be rejected.
            resumes_at = min(sequence.reusable_length, self.cache.next_checkpoint(sequence))
            most = min(most, self.tables.furthest_end(resumes_at) - start)
        return max(0, min(most, self.buffers.longest_span(sequence.slot, start)))

    def reserve_span(self, sequence: Sequence, start: int, length: int) -> None:
        """Note a span of known or drafted tokens, and set aside any scratch that it needs."""
        self.cache.planned(sequence, start + length)
        self.buffers.claim_scratch(sequence.slot, sequence.account, start, length)

    def begin_step(self, slots: SlotNumbers) -> Indices:
        """Turn the reservations into the step's `leases`, which last until its `end_step`."""
        return self.buffers.lend(slots)

    def end_step(self) -> None:
        self.buffers.take_back_scratch()

    # Hand-offs

    def leaves_pages_to_send(self, held: CachedBlocks, tokens: int) -> bool:
        """Whether the prefix that a receiver claims to hold is valid, and leaves a page to send."""
        if held == NO_BLOCKS:
            return True
        size = self.tables.page_size
        complete = held.blocks if self.tables.forgets else held.full
        return 0 <= held.blocks <= held.full <= tokens // size and complete * size < tokens

    def pages_to_transfer(self, sequence: Sequence, held: CachedBlocks) -> list[int]:
        """The pages that a hand-off carries, in its order. Both ends list their own this way."""
        tokens = sequence.reusable_length
        return self.tables.to_transfer(sequence.pages, sequence.frames, held, tokens)

    def seal_pages(self, sequence: Sequence, held: CachedBlocks, computed: int) -> int:
        """Return how many of `pages_to_transfer`, from the first, are final and may be sent.

        Once the prompt is complete, this also clears the unused tail of its last pages.
        """
        blocks, tail = divmod(computed, self.tables.page_size)
        if computed < sequence.reusable_length:
            # Rings and frames are still being reused, so they go only at the end.
            return max(0, blocks - held.full) * self.tables.full
        if tail:
            for table, page in enumerate(sequence.pages[blocks].tolist()):
                self._page_bytes.clear_tail(page, tail, table)  # It holds an earlier request's KV.
        return len(self.pages_to_transfer(sequence, held))

    # Reporting

    def page_counts(self) -> dict[str, int]:
        pool = self.pool
        quarantined = self._ledger.held[QUARANTINED_PAGES.name]
        used = pool.total - pool.free - pool.idle - quarantined
        return {
            "total": pool.total,
            "free": pool.free,
            "cached": pool.idle,
            "used": used,
            "quarantined": quarantined,
        }

    @property
    def usage(self) -> dict[str, int]:
        """The usage of the lower tiers, checkpoints and device buffers."""
        return self.index.usage | self.buffers.usage

    @property
    def counters(self) -> dict[str, int]:
        counters = self.cache.counters | self.buffers.counters
        counters["cache_loads_failed"] += self.exchange.failed_loads
        return counters

    def _take_pages(
        self, sequence: Sequence, slot: int, shared: list[int], to_copy: list[int]
    ) -> bool:
        allocator, account = self.allocator, sequence.account
        needed = self.pages_for(sequence) - len(shared)
        spared = shared + to_copy
        if needed + allocator.headroom > allocator.obtainable(spared):
            return False
        allocator.evict_ahead(needed, spared)
        if needed > self.pool.free:
            return False  # The evicted pages are still being saved.
        allocator.share(shared, account)
        fresh = shared + allocator.take(needed - self.tables.frame_pages, account)
        blocks = self.tables.blocks_for(sequence.prefill_length)
        sequence.pages = self.tables.grown(NO_PAGES, blocks, fresh)
        if self.tables.frame:
            self._take_frames(sequence)
        if sequence.generates:
            allocator.add_headroom(self.tables.count, account)
        self.buffers.attach(slot, account)
        return True

    def _take_frames(self, sequence: Sequence) -> None:
        pages = self.allocator.take(self.tables.frame_pages, sequence.account, RECURRENT_PAGES)
        sequence.frames = np.array(pages, np.int32).reshape(FRAMES, -1)

    def _clear_frames(self, sequence: Sequence, from_the_start: bool) -> None:
        """Zero whatever of their last owner's state could be read, or sent by a hand-off.

        A recurrence starts from a snapshot of zeros. All else is written before it is read. Clearing
        a stream's frames whole would hold up the others, so bytes that it has not written yet may
        travel with it in a migration, where they are not read either.
        """
        if not sequence.generates:
            self._page_bytes.clear(sequence.frames.ravel().tolist())
        elif from_the_start:
            self._page_bytes.clear(self.tables.in_snapshot(sequence.frames, 0))

    def _last_block(self, sequence: Sequence) -> int:
        return sequence.reusable_length // self.tables.page_size
