"""Which split was best, and whether the run can tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from baton.bench.figures import Point, Run

_RUN_TO_RUN = 0.05
"""A lead below this share is taken for noise, however many requests there were."""
_KEPT_UP = 0.1


@dataclass(frozen=True)
class Verdict:
    measure: str
    lines: list[str]
    best: str | None = None
    too_close_to_call: list[str] = field(default_factory=list)
    """The splits that the best one did not clearly beat."""
    disaggregation_helps: bool | None = None
    """None if this run cannot tell."""


def judge(runs: Sequence[Run], has_targets: bool) -> Verdict:
    """Each split counts at the load where it did best."""
    measure = "goodput" if has_targets else "throughput"
    peaks = [(run, max(run.points, key=lambda point: point.goodput)) for run in runs if run.points]
    peaks.sort(key=lambda peak: -peak[1].goodput)
    if len(peaks) < 2:
        return Verdict(measure, ["No verdict: fewer than two splits ran."])
    (best, top), *others = peaks
    if not top.goodput:
        cause = "met the targets; loosen them or lower the load" if has_targets else "succeeded"
        return Verdict(measure, [f"No verdict: no request to any split {cause}."])
    close = [run.name for run, point in others if not _clearly_ahead(top, point)]
    lines = [
        f"Best by {measure}: {best.name}{'' if best.prefill else ' (no disaggregation)'}, "
        f"with {top.goodput:.3g} requests a second (load: {top.load.name})."
    ]
    if close:
        lines.append(f"Its lead over {' and '.join(close)} is too small to call; more --num-prompts may settle it.")
    helps = None
    rival = next((peak for peak in others if bool(peak[0].prefill) != bool(best.prefill)), None)
    if rival is None:
        lines.append(f"No split {'without' if best.prefill else 'with'} disaggregation ran, to compare it with.")
    elif any(run.prefill and 2 * point.local_prefills > len(point.requests) for run, point in (peaks[0], rival)):
        lines.append("This says nothing of disaggregation: decode computed most of the prompts itself.")
    elif rival[0].name in close:
        lines.append("Disaggregation makes no clear difference here.")
    else:
        helps = bool(best.prefill)
        says = "helps here: the best split without it" if helps else "does not help here: the best split with it"
        lines.append(f"Disaggregation {says}, {rival[0].name}, reached {rival[1].goodput:.3g}.")
    if not has_targets:
        lines.append(
            "Throughput ignores the pauses that disaggregation removes; give targets, as in --goodput itl:200."
        )
    elif all(point.met_targets == len(point.requests) for run in runs for point in run.points):
        lines.append("Every request met the targets, so a heavier load would say more.")
    return Verdict(measure, lines, best.name, close, helps)


def _clearly_ahead(first: Point, second: Point) -> bool:
    if first.load == second.load and _kept_up(first) and _kept_up(second):
        # Only the last reply's length sets their times apart.
        second = replace(second, seconds=first.seconds, goodput=second.met_targets / first.seconds)
    chance = 2 * math.hypot(_standard_error(first), _standard_error(second))
    return first.goodput - second.goodput > max(_RUN_TO_RUN * first.goodput, chance)


def _kept_up(point: Point) -> bool:
    """With a schedule of arrivals: no first token was late by much of its length."""
    schedule = max(reply.due for reply in point.requests) if point.load.request_rate or point.load.speed_up else 0
    return point.latency_ms["ttft"].get("max", math.inf) < 1000 * _KEPT_UP * schedule


def _standard_error(point: Point) -> float:
    """Of goodput, as a binomial count. One more hit and miss keep a short run with no miss from seeming certain."""
    count = len(point.requests)
    share = (point.met_targets + 1) / (count + 2)
    return math.sqrt(share * (1 - share) / (count + 2)) * count / point.seconds
