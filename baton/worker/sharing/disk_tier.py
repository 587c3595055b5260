"""The disk tier as a worker's loop sees it: what is written behind the requests, and what is read.

Each prefix that enters the cache goes through these steps, one prefix at a time:

    touch its items on disk ─▶ copy a batch of the missing ones out of the pool ─▶ write it ─▶ ...

Pages are held only while they are copied, so an item that is evicted before its turn is not written.
"""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from baton.engine.kv.cache import Item
from baton.engine.kv.cache.exchange import CacheMiss
from baton.engine.kv.disk.jobs import DiskJob
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.kv.manager import KVManager
from baton.protocol.orders import DiskAction, DiskWork
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.transfer import Transfer
from baton.worker.tp.group import PendingOperation, TpGroup

log = logging.getLogger(__name__)

_MOST_PREFIXES = 1024
"""If more than this many wait to be written, the oldest is dropped."""
_REST_SECONDS = 5.0
"""How long the disk is left alone after a write has failed or a read was overdue."""
_COPY_SECONDS = 2.0
"""A copy takes longer only if some rank's thread is stuck in earlier work."""
_CLEAR_SECONDS = 60.0


class DiskLoad(NamedTuple):
    transfer: Transfer
    own: DiskJob[None]
    """This rank's part, whose progress shows that the disk is alive."""
    silence: float
    """The longest that it may go without progress. A large checkpoint is read in one piece."""


class _Work(NamedTuple):
    """The same action on every rank."""

    action: DiskAction
    own: DiskJob[Any]
    everywhere: PendingOperation
    started: float


class DiskTier:
    """Owns the prefixes that wait to be written, and the pages of the batch being copied."""

    def __init__(self, rank: DiskRank, group: TpGroup, kv: KVManager, handoffs: Handoffs) -> None:
        self.counters = Counter(disk_pages_saved=0, disk_pages_loaded=0, disk_errors=0)
        self._rank = rank
        self._group = group
        self._kv = kv
        self._handoffs = handoffs
        self._clock = handoffs.clock
        self._prefixes: OrderedDict[bytes, list[bytes]] = OrderedDict()
        """Each prefix's names, by its last."""
        self._missing: deque[bytes] = deque()
        """The names of the current prefix that are still to be written."""
        self._steps: deque[_Work] = deque()
        """The steps that have been ordered and have not ended."""
        self._batch = handoffs.ledger.open()
        """This holds the pages that are being copied."""
        self._batch_pages = 0
        self._clears: deque[tuple[_Work, Callable[[str | None], object]]] = deque()
        self._no_reads_until = self._no_writes_until = 0.0
        self._last_warning: str | None = None

    @property
    def usage(self) -> dict[str, int]:
        return {"disk_bytes": self._rank.files.used, "disk_total_bytes": self._rank.files.limit}

    @property
    def is_writing(self) -> bool:
        return bool(self._prefixes or self._missing or self._steps)

    @property
    def is_readable(self) -> bool:
        return not self._clears and self._clock() >= self._no_reads_until

    # Reading

    def find(self, miss: CacheMiss) -> DiskJob[int]:
        return self._rank.find(miss)

    def load(self, items: Sequence[Item]) -> DiskLoad:
        """Start filling pages. Each rank verifies its own heads."""
        pages = [page for _, pages in items for page in pages]
        work = self._start("load", items, writes=pages)
        transfer = Transfer(self._handoffs.pages.store, pages, [work.own, work.everywhere], None)
        batches = max(len(pages) for _, pages in items) / self._rank.batch_pages
        return DiskLoad(transfer, work.own, self._handoffs.read_timeout * max(1, batches))

    def note_failed_load(self, names: list[bytes], error: str) -> None:
        """Remove the items, since the bad one would fail every load and never be written again."""
        self._warn(f"pages could not be loaded, and will be computed again: {error}")
        self.forget(names)

    def note_overdue(self) -> None:
        self._warn("reading is too slow, so tokens are computed instead")
        self._no_reads_until = self._clock() + _REST_SECONDS

    # Writing

    def keep(self, names: list[bytes]) -> None:
        if names and self._clock() >= self._no_writes_until:
            self._prefixes[names[-1]] = names
            if len(self._prefixes) > _MOST_PREFIXES:
                self._prefixes.popitem(last=False)

    def forget(self, names: list[bytes]) -> None:
        self._start("remove", [(name, ()) for name in names])

    def clear(self, on_done: Callable[[str | None], object]) -> None:
        """Delete every entry, and then call `on_done` with None or with why some may be left."""
        self._drop_backlog()
        self._clears.append((self._start("clear", []), on_done))

    def poll(self) -> None:
        self._poll_clears()
        while self._steps and self._steps[0].everywhere.done:
            self._step_ended(self._steps.popleft())
        if not self._steps:
            self._start_next()
        elif self._steps[0].action == "copy":
            self._give_up_if_overdue(self._steps[0])

    def _give_up_if_overdue(self, copy: _Work) -> None:
        now = self._clock()
        if now - copy.started > _COPY_SECONDS and now > self._no_writes_until:
            copy.own.abandon()
            copy.everywhere.abandon()
            self._stop_writing("the disk does not answer")

    def _step_ended(self, work: _Work) -> None:
        self._batch.close()
        if work.everywhere.error:
            self._batch_pages = 0
            self._stop_writing(work.everywhere.error)
        elif work.action == "touch":
            self._missing = deque(work.own.result or ())
        elif work.action == "write":
            self.counters["disk_pages_saved"] += self._batch_pages

    def _start_next(self) -> None:
        in_pool = self._kv.index.in_pool
        batch: list[Item] = []
        pages: list[int] = []
        while self._missing and len(pages) < self._rank.batch_pages:
            name = self._missing.popleft()
            if name in in_pool:
                batch.append((name, in_pool[name]))
                pages += in_pool[name]
        if batch:
            self._batch, self._batch_pages = self._handoffs.ledger.open(), len(pages)
            self._kv.allocator.borrow(pages, self._batch)
            # Both are ordered at once, so that a flush cannot come between them.
            self._steps += [self._start("copy", batch, writes=pages), self._start("write", [])]
        elif self._prefixes:
            _, names = self._prefixes.popitem(last=False)
            self._steps.append(self._start("touch", [(name, ()) for name in names]))

    def _poll_clears(self) -> None:
        while self._clears:
            work, on_done = self._clears[0]
            if work.everywhere.done:
                on_done(work.everywhere.error)
            elif self._clock() - work.started > _CLEAR_SECONDS:
                on_done(f"deleting has not ended in {_CLEAR_SECONDS:g} s")
            else:
                return
            self._clears.popleft()

    def _start(
        self, action: DiskAction, items: Sequence[Item], writes: Sequence[int] = ()
    ) -> _Work:
        def order(ticket: int) -> DiskWork:
            return DiskWork(ticket, action, [(name, list(pages)) for name, pages in items])

        own = self._rank.start(action, items)
        return _Work(action, own, self._group.ask(order, own, writes), self._clock())

    def _stop_writing(self, error: str) -> None:
        self._warn(f"pages could not be written: {error}")
        self._no_writes_until = self._clock() + _REST_SECONDS
        self._drop_backlog()

    def _drop_backlog(self) -> None:
        self._prefixes.clear()
        self._missing.clear()
        # A touch that is under way would start its prefix again.
        self._steps = deque(work for work in self._steps if work.action != "touch")

    def _warn(self, problem: str) -> None:
        self.counters["disk_errors"] += 1
        if problem != self._last_warning:
            self._last_warning = problem
            log.warning("--disk-cache-dir: %s", problem)
