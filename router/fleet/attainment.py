"""How many requests are within the targets, and how far off the predictions were."""

import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from baton.transport.links.clock import Clock

_RECENT_SECONDS = 60.0
_MOST_RECENT = 4096


class Promise(NamedTuple):
    """What was predicted for a request when it was first placed, and its targets, in seconds."""

    predicted_first_token: float
    first_token: float
    gap: float


@dataclass(slots=True)
class TokenTimes:
    """When one generation's tokens have reached the router."""

    latest: float
    """When its last token came, or else the request."""
    promise: Promise | None = None
    first_token: float | None = None
    longest_gap: float = 0.0

    def note_token(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now - self.latest
        elif now - self.latest > self.longest_gap:
            self.longest_gap = now - self.latest
        self.latest = now


class _Verdict(NamedTuple):
    at: float
    version: str
    is_met: bool
    prediction_error: float | None


class Attainment:
    """Owns the verdicts on the generations that have lately ended, and the counts of all."""

    def __init__(self, clock: Clock) -> None:
        self.counts = {"met": 0, "missed": 0}
        self._clock = clock
        self._verdicts: deque[_Verdict] = deque(maxlen=_MOST_RECENT)

    def judge(self, version: str, times: TokenTimes, is_complete: bool, has_failed: bool) -> None:
        """One whose client has left counts only if it had missed a target by then."""
        now, promise = self._clock(), times.promise
        is_missed = has_failed
        error = None
        if promise is not None and times.first_token is None:
            is_missed |= now - times.latest > promise.first_token
        elif promise is not None and times.first_token:
            gap = max(times.longest_gap, now - times.latest)
            is_missed |= times.first_token > promise.first_token or gap > promise.gap
            error = abs(promise.predicted_first_token / times.first_token - 1)
        if is_missed or is_complete:
            self.counts["missed" if is_missed else "met"] += 1
            self._verdicts.append(_Verdict(now, version, not is_missed, error))

    def share_missed(self, version: str) -> float:
        """Of one version's requests in the last minute. With none, none has missed."""
        missed = [not each.is_met for each in self._recent() if each.version == version]
        return statistics.fmean(missed) if missed else 0.0

    def describe(self) -> dict[str, Any]:
        """The last minute's figures. A share or a median of no requests is None."""
        verdicts = self._recent()
        errors = [each.prediction_error for each in verdicts if each.prediction_error is not None]
        return {
            "requests": len(verdicts),
            "share_met": statistics.fmean(each.is_met for each in verdicts) if verdicts else None,
            "prediction_error": statistics.median(errors) if errors else None,
        }

    def _recent(self) -> list[_Verdict]:
        since = self._clock() - _RECENT_SECONDS
        return [each for each in self._verdicts if each.at > since]
