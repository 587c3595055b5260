"""Mooncake's reads, started and watched by one thread that sleeps between looks. Mooncake's own wait spins a core."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

_SHORTEST_SLEEP = 0.0001
_LONGEST_SLEEP = 0.005
_STUCK_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Piece:
    local: int
    remote: int
    size: int
    pages: Sequence[int]


class ReadEngine(Protocol):
    def start_read(self, peer: str, local: int, remote: int, size: int) -> int:
        """A ticket, or 0 if nothing was started."""

    def outcome(self, ticket: int) -> bool | None:
        """None while bytes may still land. After anything else, the ticket is spent."""

    def has_ended(self, peer: str) -> bool:
        """Whether there is proof that nothing more can come from `peer`. This may block."""


class Reads:
    """One chunk's pieces: a `Landing`."""

    def __init__(self, pieces: Iterable[Piece], lock: threading.Condition) -> None:
        self.error: str | None = None
        self.queued = deque(pieces)
        self.started: set[Piece] = set()
        self._lock = lock

    @property
    def done(self) -> bool:
        with self._lock:
            return not self.queued and not self.started

    def abandon(self) -> Sequence[int]:
        with self._lock:
            self.queued.clear()
            return [page for piece in self.started for page in piece.pages]


@dataclass
class _Lane:
    """One peer's reads. Each peer has a window of its own, so a frozen one holds up no other."""

    waiting: deque[Reads] = field(default_factory=deque)
    tickets: dict[int, tuple[Reads, Piece]] = field(default_factory=dict)
    heard_at: float = field(default_factory=time.monotonic)
    peer_ended: bool = False


class Reader:
    def __init__(self, engine: ReadEngine, window: int, wake: Callable[[], object]) -> None:
        self._engine = engine
        self._window = window
        self._wake = wake
        self._lock = threading.Condition()
        self._lanes: dict[str, _Lane] = {}
        self._active_at = 0.0
        threading.Thread(target=self._run, name="mooncake-reads", daemon=True).start()

    def start(self, peer: str, pieces: Iterable[Piece]) -> Reads:
        with self._lock:
            self._lanes.setdefault(peer, _Lane()).waiting.append(reads := Reads(pieces, self._lock))
            self._lock.notify()
        return reads

    def _run(self) -> None:
        while True:
            with self._lock:
                self._lanes = {peer: lane for peer, lane in self._lanes.items() if lane.waiting or lane.tickets}
                if not any(lane.waiting and len(lane.tickets) < self._window for lane in self._lanes.values()):
                    quiet = time.monotonic() - self._active_at
                    self._lock.wait(min(max(quiet / 4, _SHORTEST_SLEEP), _LONGEST_SLEEP) if self._lanes else None)
                lanes = list(self._lanes.items())
            for peer, lane in lanes:
                self._collect(lane)
                self._fill(peer, lane)
                if time.monotonic() - lane.heard_at > _STUCK_SECONDS:
                    lane.heard_at = math.inf
                    threading.Thread(target=self._look_for, args=(peer, lane), name="mooncake-ask", daemon=True).start()

    def _look_for(self, peer: str, lane: _Lane) -> None:
        lane.peer_ended, lane.heard_at = self._engine.has_ended(peer), time.monotonic()

    def _collect(self, lane: _Lane) -> None:
        for ticket in list(lane.tickets):
            if (landed := self._engine.outcome(ticket)) is not None or lane.peer_ended:
                lane.heard_at = time.monotonic()
                self._end(*lane.tickets.pop(ticket), bool(landed))

    def _fill(self, peer: str, lane: _Lane) -> None:
        while lane.waiting and len(lane.tickets) < self._window:
            reads = lane.waiting[0]
            with self._lock:
                if not reads.queued:
                    lane.waiting.popleft()
                    continue
                # Marked before it is started, so that `abandon` cannot miss it.
                reads.started.add(piece := reads.queued.popleft())
            self._active_at = time.monotonic()
            if not lane.peer_ended and (ticket := self._engine.start_read(peer, piece.local, piece.remote, piece.size)):
                lane.tickets[ticket] = reads, piece
            else:
                self._end(reads, piece, landed=False)

    def _end(self, reads: Reads, piece: Piece, landed: bool) -> None:
        self._active_at = time.monotonic()
        with self._lock:
            if not landed:
                reads.error = "Mooncake could not read the sender's pages"
                reads.queued.clear()
            reads.started.remove(piece)
        if reads.done or not landed:
            self._wake()
