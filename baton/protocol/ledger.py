"""The ledger: everything that a request holds is entered here, and only the ledger gives it back.

Each resource is one entry with its own release, so a release that raises cannot strand another
resource. A new kind of resource is one more `Kind` and one call of `Account.enter`. No exit has to
learn about it.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

from msgspec import Struct

log = logging.getLogger(__name__)


class Order(IntEnum):
    """When a kind is given back. Lower goes first."""

    AT_ONCE = 0
    """No step or send can be using it, so it does not wait for them."""
    SIDE_STATE = 1
    KV = 2


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    """Its key under `held` in /cluster, and its label in the metrics."""
    order: Order
    outlives_preemption: bool = False


REQUESTS = Kind("requests", Order.AT_ONCE, outlives_preemption=True)
QUEUE_PLACES = Kind("queue_places", Order.AT_ONCE)
SLOTS = Kind("seats", Order.AT_ONCE)
"""A running sequence's slot in the scheduler. It is reported under its released name."""
HANDOFF_SLOTS = Kind("handoff_slots", Order.AT_ONCE)
TRANSFERS = Kind("transfers", Order.AT_ONCE)
"""A chunk of pages that is on its way, at either end of a hand-off."""
FETCHES = Kind("fetches", Order.AT_ONCE)
"""A prefix that is on its way into the cache, from a peer or from disk."""
MIGRATIONS = Kind("migrations", Order.AT_ONCE)
"""A running stream that is on its way to another worker."""
CACHE_CLAIMS = Kind("cache_claims", Order.AT_ONCE)
HOST_PAGES = Kind("host_pages", Order.SIDE_STATE)
CHECKPOINTS = Kind("checkpoints", Order.SIDE_STATE)
RECURRENT_PAGES = Kind("recurrent_pages", Order.SIDE_STATE)
"""The pages that hold a running sequence's recurrent state."""
GRAMMARS = Kind("grammars", Order.SIDE_STATE, outlives_preemption=True)
DRAFTERS = Kind("drafters", Order.SIDE_STATE, outlives_preemption=True)
DRAFT_PAGES = Kind("draft_pages", Order.SIDE_STATE)
"""Pages of a draft model's own pool."""
DEVICE_BUFFERS = Kind("device_buffers", Order.SIDE_STATE)
SCRATCH = Kind("scratch", Order.SIDE_STATE)
PAGES = Kind("pages", Order.KV)
PAGES_ON_HOST = Kind(HOST_PAGES.name, Order.KV)
"""Pages of a pool that lies in host memory. They count as host pages, but go back last, as KV."""
QUARANTINED_PAGES = Kind("quarantined_pages", Order.KV)
"""Pages that no request owns, but that a transfer may still write to."""
EVICTED_PAGES = Kind("evicted_pages", Order.KV)
"""Pages that the cache holds until they have been copied to a lower tier."""
BORROWED_PAGES = Kind("borrowed_pages", Order.KV)
"""Pages that are held only for as long as a copy to or from a peer or the disk lasts."""

KINDS = (
    REQUESTS,
    QUEUE_PLACES,
    HANDOFF_SLOTS,
    SLOTS,
    CACHE_CLAIMS,
    HOST_PAGES,
    CHECKPOINTS,
    RECURRENT_PAGES,
    GRAMMARS,
    DRAFTERS,
    DRAFT_PAGES,
    DEVICE_BUFFERS,
    SCRATCH,
    PAGES,
    TRANSFERS,
    QUARANTINED_PAGES,
    EVICTED_PAGES,
    BORROWED_PAGES,
    FETCHES,
    MIGRATIONS,
)


class Entry(Struct, eq=False):
    """One resource, with the call that gives it back."""

    kind: Kind
    amount: int
    release: Callable[[], object]


class Ledger:
    """The totals over all of one process's accounts. A worker has exactly one."""

    def __init__(self) -> None:
        self.held = {kind.name: 0 for kind in KINDS}
        self.failed_releases = 0
        """Once this is not 0, a worker distrusts its pool, hands its work back and exits."""

    def open(self) -> "Account":
        return Account(self)


class Account:
    """The resources held by one request, or by a worker's own task such as a quarantine."""

    def __init__(self, ledger: Ledger) -> None:
        self.closed = False
        self._ledger = ledger
        self._entries: dict[Entry, None] = {}
        self._due: list[Entry] = []
        """Entries that have been given up, and wait only for the pins to go."""
        self._pins: set[object] = set()

    def enter(self, kind: Kind, amount: int, release: Callable[[], object]) -> Entry:
        """Record what was just taken. On a closed account it goes straight back.

        An amount of 0 shows in no total, and is for a clean-up to run when its kind goes back.
        """
        held = self._ledger.held
        held[kind.name] = held.get(kind.name, 0) + amount
        entry = Entry(kind, amount, release)
        self._entries[entry] = None
        if self.closed:
            self.close()
        return entry

    def open_part(self, kind: Kind) -> "Account":
        """Open an account that counts as one of `kind` here, and closes when that goes back."""
        part = self._ledger.open()
        self.enter(kind, 1, part.close)
        return part

    def pin(self, user: object) -> None:
        """Keep memory from going back while `user`, a step or a copy, may touch it."""
        self._pins.add(user)

    def unpin(self, user: object) -> None:
        self._pins.discard(user)
        self._settle()

    def give_back_entry(self, entry: Entry) -> None:
        """Give back one resource early, unless it has gone back already."""
        if entry in self._entries:
            self._give_up([entry])

    def give_back(self, kind: Kind) -> None:
        """Give back all of one kind early."""
        self._give_up(entry for entry in self._entries if entry.kind is kind)

    def preempt(self) -> None:
        """Give back all that the request can take again later."""
        self._give_up(entry for entry in self._entries if not entry.kind.outlives_preemption)

    def close(self) -> None:
        """Give back everything. This is a request's one exit, and calling it again does nothing."""
        self.closed = True
        self._give_up(self._entries)

    def _give_up(self, entries: Iterable[Entry]) -> None:
        # The newest go first. A prefix's pages then go idle after the pages that follow them, and
        # so outlast those in the cache.
        for entry in reversed(list(entries)):
            del self._entries[entry]
            self._due.append(entry)
        self._due.sort(key=lambda entry: entry.kind.order)
        self._settle()

    def _settle(self) -> None:
        while self._due and (not self._pins or self._due[0].kind.order is Order.AT_ONCE):
            # An entry leaves the list before its release runs, so a release that calls back into
            # this account cannot run twice.
            entry = self._due.pop(0)
            self._ledger.held[entry.kind.name] -= entry.amount
            try:
                entry.release()
            except Exception:
                self._ledger.failed_releases += 1
                log.exception(
                    "releasing %s failed; the other resources still go back", entry.kind.name
                )
