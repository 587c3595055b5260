"""A worker is one scheduler with one or two *halves*: a page server, a generator, or both."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from baton.engine.kv.manager import Allocation
from baton.engine.scheduler.progress import Progress
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.protocol.ledger import Ledger
from baton.protocol.messages import Message, RoleName
from baton.transport.handoff.ends import Handoffs
from baton.transport.links.clock import Clock
from baton.transport.links.link import Link, Network, Payload
from baton.worker.health import Health
from baton.worker.journal import Journal
from baton.worker.profile import Profile
from baton.worker.sharing.disk_tier import DiskTier
from baton.worker.sharing.lender import Lender
from baton.worker.sharing.peers import Peers
from baton.worker.sharing.prefetcher import Prefetcher
from baton.worker.step_costs import StepCosts


@dataclass(frozen=True)
class Core:
    """The parts of a worker that its halves share. None of them knows of a half."""

    profile: Profile
    scheduler: Scheduler
    handoffs: Handoffs
    ledger: Ledger
    journal: Journal
    health: Health
    network: Network
    clock: Clock
    costs: StepCosts
    peers: Peers
    lender: Lender
    prefetcher: Prefetcher
    disk: DiskTier | None
    counters: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    """How many requests were refused at the door, by error code."""

    def enqueue(self, sequence: Sequence) -> None:
        self.journal.open(sequence)
        self.scheduler.add(sequence)

    def admit_to_compute(self, sequence: Sequence) -> Allocation | None:
        """Admit a sequence whose uncached tokens this worker computes, and count the others."""
        gains = self.prefetcher.gains(sequence)
        allocation = self.scheduler.admit(sequence)
        if allocation is not None:
            self.prefetcher.count(allocation, gains)
        return allocation

    def end(self, sequence: Sequence, outcome: str) -> None:
        """End a sequence by closing its account, and note `outcome` for its log line."""
        self.journal.note(sequence, outcome=outcome)
        sequence.account.close()


class Half(Protocol):
    """One kind of work that a worker does: computing pages for others, or generating.

    It admits requests at its own door, owns their sequences, and sends their results.
    """

    @property
    def is_needed(self) -> bool:
        """Whether a draining worker must stay, even with no work, since someone depends on it."""

    def owns(self, sequence: Sequence) -> bool: ...

    def on_message(self, link: Link, message: Message, payload: Payload) -> bool:
        """Handle a message if it is for this half, and return whether it was."""

    def on_lost(self, link: Link) -> None: ...

    def tick(self) -> None: ...

    def start(self, sequence: Sequence) -> bool:
        """Admit the sequence whose turn it is, or have it passed over for now.

        Return False if it does not fit, so that those behind it must wait.
        """

    def on_progress(self, progress: Progress) -> None:
        """Act on what concerns its own sequences. It must end each that has finished or failed."""

    def on_loaded(self, sequence: Sequence, succeeded: bool) -> None:
        """Act on the end of a sequence's load from a lower tier.

        If the load failed, the cache no longer offers those pages.
        """

    def hand_back(self, sequence: Sequence) -> None:
        """End one of its sequences here, so that whoever asked for it tries elsewhere.

        It may keep one that has nowhere else to go, as long as the worker is sound.
        """

    def send(self) -> None:
        """Send what has gathered. This runs after the next step starts, so the two overlap."""


@dataclass(frozen=True)
class Role:
    """Which halves a worker has. They are passed in, because their packages lie above this one."""

    name: RoleName
    halves: tuple[Callable[[Core], Half], ...]
