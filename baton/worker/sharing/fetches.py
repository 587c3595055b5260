"""Bringing what a sequence's prefix lacks into the cache, from a peer or from disk.

    wait for the source ─▶ reserve pages ─▶ copy and verify ─▶ cache the items

The pages are the fetch's own and not the sequence's. So a fetch that fails or is overdue is simply
dropped, with its pages in quarantine if need be, and the sequence goes on as if it had not been tried.
"""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

from baton.engine.kv.cache.exchange import CacheMiss
from baton.engine.kv.manager import KVManager
from baton.engine.sequence import Sequence
from baton.protocol.door import Admitted
from baton.protocol.ledger import FETCHES, TRANSFERS
from baton.protocol.messages import Holder, Want
from baton.protocol.prefix import CachedBlocks
from baton.protocol.requests import Prompt, Request
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.receiver import Receiver
from baton.worker.sharing.disk_tier import DiskLoad, DiskTier
from baton.worker.sharing.peers import Peers
from baton.worker.sharing.rates import FREE_SECONDS, FetchRates
from baton.worker.step_costs import StepCosts

log = logging.getLogger(__name__)

DISK = "disk"


@dataclass(frozen=True)
class FetchTools:
    """What all of a worker's fetches share."""

    kv: KVManager
    handoffs: Handoffs
    peers: Peers
    rates: FetchRates
    costs: StepCosts

    def computing_seconds(self, miss: CacheMiss, end: int) -> float:
        """How long it would take to compute what a fetch up to block `end` would bring."""
        return self.costs.seconds_for((end - miss.held.blocks) * miss.tables.page_size)

    def pays(self, source: str, miss: CacheMiss, end: int) -> bool:
        """Whether a fetch up to block `end` brings anything, and sooner than computing would."""
        if end <= miss.held.blocks:
            return False
        seconds = self.rates.seconds_for(source, miss.pages(end))
        return seconds <= max(FREE_SECONDS, self.computing_seconds(miss, end))


class Fetch(ABC):
    """Owns one attempt's pages and deadline. It is a part of its sequence's account."""

    def __init__(self, tools: FetchTools, sequence: Sequence, miss: CacheMiss, source: str) -> None:
        self.sequence = sequence
        self.miss = miss
        self.error: str | None = None
        self._tools = tools
        self._source = source
        self._clock = tools.handoffs.clock
        self._account = sequence.account.open_part(FETCHES)
        self._deadline = self._clock() + tools.handoffs.read_timeout
        self._pages: list[int] = []
        self._copying_since = math.inf

    @property
    def has_ended(self) -> bool:
        return self._account.closed

    def poll(self) -> None:
        if not self.has_ended:
            self._advance()
        if not self.has_ended and self._clock() > self._deadline:
            self._on_overdue()

    @abstractmethod
    def _advance(self) -> None: ...

    def _on_overdue(self) -> None:
        self._note_rate(len(self._pages))
        self._end("it took too long")

    def _reserve(self, end: int) -> bool:
        """Take pages for the items up to block `end`, and return whether the copy can start."""
        tools = self._tools
        if tools.kv.exchange.room_after(self.miss, end) < 0:
            self._end("the pool has no room")
            return False
        self._pages = tools.kv.exchange.reserve(self.miss, end, self._account) or []
        if self._pages:
            self._copying_since = self._clock()
            self._deadline = self._copying_since + self._patience(end)
        return bool(self._pages)

    def _patience(self, end: int) -> float:
        """How long the copy may take. Waiting for longer than computing takes would gain nothing."""
        handoffs = self._tools.handoffs
        computing = min(handoffs.timeout, self._tools.computing_seconds(self.miss, end))
        return max(handoffs.read_timeout, computing)

    def _take_in(self, end: int) -> None:
        self._note_rate(self.miss.pages(end))
        self._tools.kv.exchange.take_in(self.sequence, self.miss.items(end, self._pages))
        self._end(None)

    def _note_rate(self, pages: int) -> None:
        if pages:
            self._tools.rates.note(self._source, pages, self._clock() - self._copying_since)

    def _end(self, error: str | None) -> None:
        self.error = error
        if error is not None:
            facts = {"request_id": self.sequence.prompt.log_id, "error": error}
            log.info("cached pages were not fetched", extra={"facts": facts})
        self.sequence.account.give_back(FETCHES)


class PeerFetch(Fetch):
    """A read of a holder's cache, or of the bulk of a stream that runs there."""

    def __init__(
        self,
        tools: FetchTools,
        admitted: Admitted[Request] | Admitted[Prompt],
        sequence: Sequence,
        miss: CacheMiss,
        holder: Holder,
    ) -> None:
        super().__init__(tools, sequence, miss, holder.incarnation)
        self._admitted = admitted
        self._holder = holder
        self._blocks = min(holder.blocks, len(miss.keys))

    def _advance(self) -> None:
        if self._pages:
            return  # The receiver has taken over.
        peers, handoffs = self._tools.peers, self._tools.handoffs
        peer = peers.holder(self._holder)
        if peer is None:
            if not peers.is_worth_waiting_for(self._holder):
                self._end(f"cannot pair with the worker at {self._holder.address}")
        elif not self.miss.pages(self._blocks):
            self._end(None)
        elif self._reserve(self._blocks):
            stream = self._holder.stream
            want = Want.BULK if stream else Want.CACHED
            transport = peer.connection.transport
            grant = handoffs.new_grant(*self._prefix(), transport, want, stream=stream)
            # Making the receiver sends the grant. The account and `handoffs` keep it from here on.
            Receiver(
                handoffs,
                self._admitted,
                self._account,
                peer.link,
                peer.connection,
                grant,
                self._pages,
                self._read_ended,
                count_pages=lambda tokens: self.miss.pages(self._blocks_in(tokens)),
            )

    def _prefix(self) -> tuple[Prompt, CachedBlocks]:
        """The prompt to ask for, which ends a token after the holder's blocks, and what we have."""
        tokens = self.sequence.tokens[: self._blocks * self.miss.tables.page_size + 1]
        held = CachedBlocks(*(min(blocks, self._blocks) for blocks in self.miss.held))
        return replace(self.sequence.prompt, tokens=tokens, logprobs=None), held

    def _blocks_in(self, tokens: int) -> int:
        """How many blocks the holder says that it sends, or none if that cannot be right."""
        blocks = tokens // self.miss.tables.page_size
        return blocks if 0 <= blocks <= self._blocks else 0

    def _patience(self, end: int) -> float:
        # A stream goes on while its bulk moves, so nobody is waiting.
        return self._tools.handoffs.timeout if self._holder.stream else super()._patience(end)

    def _read_ended(self, receiver: Receiver, error: str | None) -> None:
        if error is None:
            self._take_in(self._blocks_in(receiver.sender_cached_tokens or 0))
        elif receiver.was_declined:
            self._end(None)  # The holder has none of it any more, or none to spare.
        else:
            self._note_rate(len(self._pages))
            self._end(error)


class DiskFetch(Fetch):
    """A look at the disk, and a load of what is there."""

    def __init__(
        self, tools: FetchTools, sequence: Sequence, miss: CacheMiss, disk: DiskTier
    ) -> None:
        super().__init__(tools, sequence, miss, DISK)
        self._disk = disk
        self._lookup = disk.find(miss)
        self._load: DiskLoad | None = None
        self._progress = (0, math.inf)
        """How far the load has got, and when that was first seen."""
        self._account.enter(TRANSFERS, 0, self._lookup.abandon)

    def _advance(self) -> None:
        if not self._lookup.done:
            return
        end = self._lookup.result or 0
        if self._load is not None:
            self._follow(self._load, end)
        elif not self._tools.pays(DISK, self.miss, end):
            self._end(self._lookup.error)
        elif self._reserve(end):
            self._load = self._disk.load(self.miss.items(end, self._pages))
            quarantine = self._tools.handoffs.quarantine
            self._account.enter(TRANSFERS, 1, partial(quarantine.abandon, self._load.transfer))
            self._progress = (0, self._clock())

    def _follow(self, load: DiskLoad, end: int) -> None:
        done, error = load.transfer.done, load.transfer.error
        if error:
            self._disk.note_failed_load([name for name, _ in self.miss.sizes(end)], error)
            self._end(error)
        elif done:
            self._disk.counters["disk_pages_loaded"] += len(load.transfer.pages)
            self._take_in(end)
        elif self._has_gone_silent(load):
            self._on_overdue()

    def _has_gone_silent(self, load: DiskLoad) -> bool:
        now = self._clock()
        if load.own.progress != self._progress[0]:
            self._progress = (load.own.progress, now)
        since = self._progress[1]
        # The other ranks report only their end, so they get as long again as this one took.
        for_others = since - self._copying_since if load.own.done else 0
        return now - since > load.silence + for_others

    def _on_overdue(self) -> None:
        if self._load is not None or not self._lookup.done:
            self._disk.note_overdue()
        super()._on_overdue()
