"""Which split was best, and whether the run can tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from baton.bench.figures import Point, Run

_RUN_TO_RUN = 0.05
"""A lead below this share is taken for noise, however many requests there were."""
_KEPT_UP = 0.1
"""A server kept up if no first token took longer than this share of the schedule of arrivals."""


@dataclass(frozen=True)
class Verdict:
    """The conclusion of --compare, as lines to print and as fields of the JSON."""

    measure: str
    lines: list[str]
    best: str | None = None
    too_close_to_call: list[str] = field(default_factory=list)
    """The splits that the best one did not clearly beat."""
    disaggregation_helps: bool | None = None
    """This is None if the run cannot tell. It compares only workers with fixed roles."""
    command: str | None = None
    """The command line of the best split."""


class _Peak(NamedTuple):
    """A split, at the load where it did best."""

    run: Run
    point: Point

    @property
    def disaggregated(self) -> bool:
        return bool(self.run.prefill)

    @property
    def bypassed_prefill(self) -> bool:
        """Whether it had prefill workers, and decode computed most prompts itself all the same."""
        return self.disaggregated and 2 * self.point.local_prefills > len(self.point.requests)


def judge(runs: Sequence[Run], has_targets: bool) -> Verdict:
    """Name the best split. Each split counts at the load where it did best."""
    measure = "goodput" if has_targets else "throughput"
    measured = [run for run in runs if run.points]
    peaks = [_Peak(run, max(run.points, key=lambda point: point.goodput)) for run in measured]
    peaks.sort(key=lambda peak: -peak.point.goodput)
    if len(peaks) < 2:
        return Verdict(measure, ["No verdict: fewer than two splits ran."])
    best, *others = peaks
    if not best.point.goodput:
        cause = "met the targets; loosen them or lower the load" if has_targets else "succeeded"
        return Verdict(measure, [f"No verdict: no request to any split {cause}."])

    name = (
        best.run.name
        if best.disaggregated or best.run.flex
        else f"{best.run.name} (no disaggregation)"
    )
    lines = [
        f"Best by {measure}: {name}, with {best.point.goodput:.3g} requests a second (load: {best.point.load.name})."
    ]
    close = [other.run.name for other in others if not _clearly_ahead(best.point, other.point)]
    if close:
        cure = "more --num-prompts may settle it"
        lines.append(f"Its lead over {' and '.join(close)} is too small to call; {cure}.")
    helps, explanation = _does_disaggregation_help([peak for peak in peaks if not peak.run.flex])
    lines.append(explanation)
    if not has_targets:
        cure = "give targets, as in --goodput itl:200"
        lines.append(f"Throughput ignores the pauses that disaggregation removes; {cure}.")
    elif all(point.met_targets == len(point.requests) for run in runs for point in run.points):
        lines.append("Every request met the targets, so a heavier load would say more.")
    if best.run.command:
        lines.append(f"To run it: {best.run.command}")
    return Verdict(measure, lines, best.run.name, close, helps, best.run.command)


def _does_disaggregation_help(fixed: Sequence[_Peak]) -> tuple[bool | None, str]:
    """Compare the best split with the best of the other kind. Return the answer and a sentence."""
    if not fixed:
        return None, "No split with fixed roles ran."
    best, *others = fixed
    rival = next((other for other in others if other.disaggregated != best.disaggregated), None)
    other_kind = "without" if best.disaggregated else "with"
    if rival is None:
        return None, f"No split {other_kind} disaggregation ran, to compare it with."
    if best.bypassed_prefill or rival.bypassed_prefill:
        cause = "decode computed most of the prompts itself"
        return None, f"This says nothing of disaggregation: {cause}."
    if not _clearly_ahead(best.point, rival.point):
        return None, "Disaggregation makes no clear difference here."
    answer = "helps" if best.disaggregated else "does not help"
    return best.disaggregated, (
        f"Disaggregation {answer} here: the best split {other_kind} it, "
        f"{rival.run.name}, reached {rival.point.goodput:.3g}."
    )


def _clearly_ahead(first: Point, second: Point) -> bool:
    if first.load == second.load and _kept_up(first) and _kept_up(second):
        # Both followed the same schedule, so only their last replies set their times apart.
        second = replace(second, seconds=first.seconds, goodput=second.met_targets / first.seconds)
    chance = 2 * math.hypot(_standard_error(first), _standard_error(second))
    return first.goodput - second.goodput > max(_RUN_TO_RUN * first.goodput, chance)


def _kept_up(point: Point) -> bool:
    """Return whether requests came on a schedule, and the server did not fall behind it."""
    if not (point.load.request_rate or point.load.speed_up):
        return False
    schedule = max(reply.due for reply in point.requests)
    return point.latency_ms["ttft"].get("max", math.inf) < 1000 * _KEPT_UP * schedule


def _standard_error(point: Point) -> float:
    """Return the standard error of goodput, taken as a binomial count.

    One hit and one miss are added, so that a short run with no miss does not seem certain.
    """
    count = len(point.requests)
    share = (point.met_targets + 1) / (count + 2)
    return math.sqrt(share * (1 - share) / (count + 2)) * count / point.seconds
