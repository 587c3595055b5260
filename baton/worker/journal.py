"""Where each request's time goes on this worker, and the one line that is logged when it ends."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial

from baton.engine.sequence import Sequence
from baton.protocol.ledger import REQUESTS
from baton.protocol.timeline import Timeline, Transfer, in_milliseconds
from baton.transport.links.clock import Clock

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    started: float
    starved_before: float | None
    """How long the worker had been short of pages when this request came, or None once it ran."""
    timeline: Timeline = field(default_factory=Timeline)
    transfers: list[Transfer] = field(default_factory=list)
    admitted_at: float = 0.0
    settled: bool = False
    """Whether its first token has gone out. The timeline then changes no more."""
    facts: dict[str, object] = field(default_factory=dict)


class Journal:
    """Owns each live sequence's timeline and log fields."""

    def __init__(self, clock: Clock) -> None:
        self.busy_seconds = 0.0
        self._clock = clock
        self._entries: dict[Sequence, _Entry] = {}
        # Time short of pages is counted once for the whole queue, so a long queue costs no more.
        self._starved_seconds = 0.0
        self._starved_since: float | None = None

    def open(self, sequence: Sequence) -> None:
        self._entries[sequence] = _Entry(self._clock(), self._starved())
        sequence.account.enter(REQUESTS, 0, partial(self._close, sequence))

    def note(self, sequence: Sequence, **facts: object) -> None:
        self._entries[sequence].facts |= facts

    def age(self, sequence: Sequence) -> float:
        return self._clock() - self._entries[sequence].started

    def note_pool(self, short_of_pages: bool) -> None:
        self._starved_seconds = self._starved()
        self._starved_since = self._clock() if short_of_pages else None

    def admitted(self, sequence: Sequence) -> None:
        entry = self._entries[sequence]
        entry.admitted_at = self._clock()
        if entry.starved_before is not None:
            entry.timeline.page_wait += self._starved() - entry.starved_before
            entry.starved_before = None

    def stepped(self, prefilled: list[tuple[Sequence, int]], seconds: float) -> None:
        """Count a step's `seconds` for each prompt of which it computed a chunk.

        `prefilled` has each such sequence, with its chunk's first position.
        """
        self.busy_seconds += seconds
        for sequence, start in prefilled:
            entry = self._entries[sequence]
            if entry.settled:
                continue
            if start == sequence.given_length - 1:
                entry.timeline.first_step += seconds
            else:
                entry.timeline.prefill += seconds

    def handed_over(
        self, sequence: Sequence, source: str, seconds: float, on_sender: Timeline
    ) -> None:
        """Count a hand-off's `seconds`, of which `on_sender` is the sender's breakdown."""
        entry = self._entries[sequence]
        if not entry.settled:
            entry.timeline.page_wait += on_sender.page_wait
            entry.timeline.prefill += on_sender.prefill
            entry.timeline.transfer += on_sender.transfer_within(seconds)
            self._note_transfer(entry, source, seconds - on_sender.queue - on_sender.page_wait)

    def handoff_failed(self, sequence: Sequence, source: str, seconds: float) -> None:
        entry = self._entries[sequence]
        if not entry.settled:
            self._note_transfer(entry, source, seconds, has_failed=True)

    def fetched(self, sequence: Sequence, source: str | None, seconds: float) -> None:
        """Count the `seconds` that a sequence waited for its prefix to come from a peer or disk.

        There is no `source` if no fetch of its own brought any.
        """
        entry = self._entries[sequence]
        if not entry.settled:
            entry.timeline.transfer += seconds
            if source:
                self._note_transfer(entry, source, seconds)

    def loaded(self, sequence: Sequence) -> None:
        """Count the time since admission as transfer, when only a lower tier's load filled it."""
        entry = self._entries[sequence]
        if not entry.settled:
            entry.timeline.transfer += self._clock() - entry.admitted_at
            self._note_transfer(entry, "host", self._clock() - entry.admitted_at)

    def transfers(self, sequence: Sequence) -> list[Transfer]:
        return self._entries[sequence].transfers

    def timeline(self, sequence: Sequence, settle: bool) -> Timeline:
        """Return the timeline so far, counting any unexplained time as time in the queue."""
        entry = self._entries[sequence]
        if not entry.settled:
            entry.timeline.queue += max(0.0, self._clock() - entry.started - entry.timeline.total)
            entry.settled = settle
        return replace(entry.timeline)

    def _note_transfer(
        self, entry: _Entry, source: str, seconds: float, has_failed: bool = False
    ) -> None:
        end = self._clock() - entry.started
        entry.transfers.append(Transfer(source, end - max(0.0, seconds), end, has_failed))

    def _starved(self) -> float:
        if self._starved_since is None:
            return self._starved_seconds
        return self._starved_seconds + self._clock() - self._starved_since

    def _close(self, sequence: Sequence) -> None:
        self.admitted(sequence)  # This counts the wait for pages of a request that never ran.
        timeline = self.timeline(sequence, settle=True)
        entry = self._entries.pop(sequence)
        if not log.isEnabledFor(logging.INFO):
            return
        prompt = sequence.prompt
        facts = {
            "request_id": prompt.log_id,
            "outcome": "abandoned",
            "prompt_tokens": len(prompt.tokens),
        }
        if sequence.generates:
            facts |= {"choice": sequence.sampling.choice, "completion_tokens": sequence.generated}
        times = in_milliseconds(vars(timeline) | {"total": self._clock() - entry.started})
        facts |= entry.facts
        facts |= {name: ms for name, ms in times.items() if ms}
        log.info("request", extra={"facts": facts})
