"""How long fetches from each source have lately taken."""

from collections import deque
from typing import NamedTuple

from baton.transport.links.clock import Clock

FREE_SECONDS = 0.05
"""A wait this short does not count against a fetch, since the worker computes for others then."""

_KEPT = 8
_FORGOTTEN_AFTER_SECONDS = 30.0
"""A slow source is not fetched from, so it could not otherwise show that it has recovered."""


class _Timing(NamedTuple):
    pages: int
    seconds: float
    at: float


class FetchRates:
    """Owns the last few timings of each source, which is a peer's incarnation or the disk."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._timings: dict[str, deque[_Timing]] = {}

    def note(self, source: str, pages: int, seconds: float) -> None:
        timing = _Timing(pages, max(0.0, seconds - FREE_SECONDS), self._clock())
        self._timings = {each: kept for each, kept in self._timings.items() if self._recent(each)}
        self._timings.setdefault(source, deque(maxlen=_KEPT)).append(timing)

    def seconds_for(self, source: str, pages: int) -> float:
        """How long a fetch would take. A source that has not been timed twice is taken to be fast."""
        # The slowest is left out, so that one hiccup does not put a source out of use.
        timings = sorted(self._recent(source), key=lambda each: each.seconds / each.pages)[:-1]
        if not timings:
            return 0.0
        return pages * sum(each.seconds for each in timings) / sum(each.pages for each in timings)

    def _recent(self, source: str) -> list[_Timing]:
        since = self._clock() - _FORGOTTEN_AFTER_SECONDS
        return [each for each in self._timings.get(source, ()) if each.at > since]
