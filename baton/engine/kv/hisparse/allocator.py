"""Lending device buffers and scratch to sequences. Both come back only through the ledger."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.runner.batch import NO_LEASES, BufferLease, Indices, scratch_rows
from baton.engine.step import SlotNumbers
from baton.protocol.ledger import DEVICE_BUFFERS, PAGES, PAGES_ON_HOST, SCRATCH, Account, Entry

_SCRATCH_COLUMN = BufferLease._fields.index("scratch")


class NoBuffers:
    """Stands in for a `BufferAllocator` without HiSparse, where a sequence needs only its pages."""

    page_kind = PAGES
    pool_flag = "--kv-cache-tokens"
    outgrows_prefill = False
    exhausted = False
    most_sequences = 2**31

    @property
    def counters(self) -> dict[str, int]:
        return {}

    @property
    def usage(self) -> dict[str, int]:
        return {}

    def attach(self, slot: int, account: Account) -> None: ...

    def longest_span(self, slot: int, start: int) -> int:
        return 2**31

    def claim_scratch(self, slot: int, account: Account, start: int, length: int) -> None: ...

    def lend(self, slots: SlotNumbers) -> Indices:
        return NO_LEASES

    def take_back_scratch(self) -> None: ...


class BufferAllocator:
    """Owns which running sequence has which device buffer, and which span which scratch rows."""

    page_kind = PAGES_ON_HOST
    pool_flag = "--host-cache-tokens"
    outgrows_prefill = True
    """HiSparse is for prompts that no device's pool holds, so its worker computes those itself."""

    def __init__(self, sizes: Sizes, slots: int, totals: Callable[[], Sequence[int]]) -> None:
        """`totals` gives the lookups and misses so far, and must not wait for the device."""
        self._sizes = sizes
        self._totals = totals
        self._free = list(reversed(range(sizes.buffers)))
        self.most_sequences = len(self._free)
        self._lease_numbers = itertools.count()
        self._leases = np.zeros((slots, len(BufferLease._fields)), np.int32)
        self._spare_scratch = sizes.scratch_rows
        """The rows that the step being planned has not claimed."""
        self._claims: dict[int, tuple[Account, int]] = {}
        """By slot, the rows of scratch that the step being planned will need."""
        self._lent: deque[list[tuple[Account, Entry]]] = deque()
        """The scratch of each step in flight, the oldest first."""

    @property
    def exhausted(self) -> bool:
        """Whether one more sequence would find no buffer."""
        return not self._free

    @property
    def counters(self) -> dict[str, int]:
        lookups, misses = self._totals()
        return {"hisparse_lookups": lookups, "hisparse_misses": misses}

    @property
    def usage(self) -> dict[str, int]:
        return {
            "device_buffers": self._sizes.buffers,
            "device_buffer_tokens": self._sizes.buffer_tokens,
        }

    def attach(self, slot: int, account: Account) -> None:
        """Give a slot's new owner a buffer, under a new lease number so the device empties it."""
        buffer = self._free.pop()
        account.enter(DEVICE_BUFFERS, 1, partial(self._free.append, buffer))
        self._leases[slot] = BufferLease(buffer, next(self._lease_numbers) % 2**31)

    def longest_span(self, slot: int, start: int) -> int:
        """The longest span that the spare scratch allows. A single token needs none."""
        spare = self._spare_scratch + self._claimed(slot)
        return max(1 + spare // self._sizes.top_k, spare - start)

    def claim_scratch(self, slot: int, account: Account, start: int, length: int) -> None:
        if rows := scratch_rows(start, length, self._sizes.top_k):
            self._spare_scratch -= rows - self._claimed(slot)
            self._claims[slot] = account, rows

    def lend(self, slots: SlotNumbers) -> Indices:
        """Return each span's lease. Steps run one after another, so each has all of the scratch."""
        leases = self._leases[slots]
        lent = []
        first_row = 0
        for slot, (account, rows) in self._claims.items():
            # The scratch is free again when its step ends, so the entry has nothing to undo.
            lent.append((account, account.enter(SCRATCH, rows, lambda: None)))
            leases[slots == slot, _SCRATCH_COLUMN] = first_row
            first_row += rows
        self._claims.clear()
        self._spare_scratch = self._sizes.scratch_rows
        self._lent.append(lent)
        return leases

    def take_back_scratch(self) -> None:
        """Release the scratch of the oldest step in flight, which must have ended."""
        for account, entry in self._lent.popleft():
            account.give_back_entry(entry)

    def _claimed(self, slot: int) -> int:
        return self._claims[slot][1] if slot in self._claims else 0
