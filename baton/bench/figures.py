"""From replies to percentiles and goodput. Latencies have vLLM's names, and are in milliseconds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import get_args

import numpy as np

from baton.bench.client import Outcome, Reply
from baton.bench.load import Load

LATENCIES = ("ttft", "itl", "tpot", "e2el")


@dataclass(frozen=True)
class Point:
    """The figures of one server under one load."""

    load: Load
    seconds: float
    outcomes: dict[str, int]
    errors: dict[str, int]
    met_targets: int
    """How many requests met every target. With no targets, that is all that succeeded."""
    goodput: float
    request_throughput: float
    output_throughput: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    local_prefills: int
    tokens_per_chunk: float | None
    longest_send_delay_ms: float
    latency_ms: dict[str, dict[str, float]]
    """The keys are a latency and then a statistic. A latency that no reply had is empty."""
    requests: list[Reply]


@dataclass
class Run:
    """The figures of one server under every load, or the reason why there are none."""

    name: str
    prefill: int | None = None
    decode: int | None = None
    flex: int = 0
    chunk: int = 0
    """The --max-num-batched-tokens that --compare chose for it, if any."""
    command: str | None = None
    model: str | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)

    @property
    def peak_goodput(self) -> float:
        return max((point.goodput for point in self.points), default=0.0)


def summarize(
    load: Load, replies: list[Reply], targets: Mapping[str, float], percentiles: Sequence[float]
) -> Point:
    served = [reply for reply in replies if reply.succeeded]
    latencies = [_latencies(reply) for reply in served]
    met = sum(_meets(each, targets) for each in latencies)
    seconds = max((reply.ended for reply in replies), default=0.0)
    per_second = 1 / seconds if seconds else 0.0
    output_tokens = sum(reply.output_tokens for reply in served)
    cached = [reply.cached_tokens for reply in served if reply.cached_tokens is not None]
    delays = [reply.sent - reply.due for reply in replies if reply.sent is not None]
    outcomes = Counter(reply.outcome for reply in replies)
    chunks = sum(len(reply.arrivals) for reply in served)
    latency_ms = {}
    for name in LATENCIES:
        samples = [ms for each in latencies for ms in each[name]]
        latency_ms[name] = _statistics(samples, percentiles)
    return Point(
        load=load,
        seconds=seconds,
        outcomes={outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        errors=dict(Counter(reply.error for reply in replies if reply.error).most_common()),
        met_targets=met,
        goodput=met * per_second,
        request_throughput=len(served) * per_second,
        output_throughput=output_tokens * per_second,
        prompt_tokens=sum(reply.prompt_tokens for reply in served),
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        local_prefills=sum(reply.prefilled_by == "local" for reply in served),
        tokens_per_chunk=output_tokens / chunks if served else None,
        longest_send_delay_ms=1000 * max(delays, default=0.0),
        latency_ms=latency_ms,
        requests=replies,
    )


def percentile_name(percentile: float) -> str:
    return f"p{percentile:g}"


def _meets(latencies: Mapping[str, list[float]], targets: Mapping[str, float]) -> bool:
    return all(ms <= limit for name, limit in targets.items() for ms in latencies[name])


def _latencies(reply: Reply) -> dict[str, list[float]]:
    first = reply.arrivals[0]
    later_tokens = reply.output_tokens - 1
    return {
        "ttft": [1000 * (first - reply.due)],
        "itl": [1000 * (after - before) for before, after in pairwise(reply.arrivals)],
        "tpot": [1000 * (reply.ended - first) / later_tokens] if later_tokens else [],
        "e2el": [1000 * (reply.ended - reply.due)],
    }


def _statistics(values: list[float], percentiles: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    names = map(percentile_name, percentiles)
    found = zip(names, np.percentile(values, percentiles).tolist(), strict=True)
    return {"mean": sum(values) / len(values), **dict(found), "max": max(values)}
