"""A router's /metrics: its requests, the fleet, and each worker that serves none of its own."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from baton.protocol.messages import GENERATING_ROLES, RoleName
from baton.protocol.timeline import Timeline
from baton.router.fleet.dispatch import Dispatcher
from baton.router.fleet.view import STATES, standings
from baton.router.tenants.usage import OUTCOMES, Usage
from baton.telemetry.metrics import Exposition, Families, ProcessStats

_SECONDS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
"""The buckets run from 1 ms to 10 minutes, to cover a GPU's token gap and a CPU's long prompt."""


class Histogram:
    """A cheap histogram. prometheus_client's takes two locks and a linear search for each value."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self._bounds = bounds
        self._names = [*map(floatToGoString, bounds), "+Inf"]
        self._counts = [0] * len(self._names)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> HistogramMetricFamily:
        buckets = list(zip(self._names, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._sum)
        return family


class Metrics:
    """Owns the counts and histograms that each `Record` adds to. Gauges are read at a scrape."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._exposition = Exposition(lambda: [*self._counts(), *self._usage(), *self._times()])
        self.refusals: Counter[str] = Counter()
        self.requests = dict.fromkeys(OUTCOMES, 0)
        self.usage: dict[str, Usage] = {}
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self.first_token = Histogram()
        self.token_gap = Histogram()
        self.latency = Histogram()
        # The stages have half the buckets, since each label multiplies the cost of a scrape.
        self.stages = {stage: Histogram(_SECONDS[::2]) for stage in ("router", *vars(Timeline()))}

    def render(self) -> bytes:
        return self._exposition.render()

    def set_tenants(self, names: list[str]) -> None:
        """Keep usage for just these names, so that no client can add a series."""
        self.usage = {name: self.usage.get(name) or Usage() for name in names}

    def _usage(self) -> Families:
        families = Families()
        for tenant, usage in self.usage.items():
            labels = {"tenant": tenant}
            for outcome, count in usage.requests.items():
                about = "A tenant's generation requests that have ended."
                families.add("tenant_requests_total", about, labels | {"outcome": outcome}, count)
            for name, about, count in (
                ("prompt", "Prompt tokens of a tenant's answered requests.", usage.prompt_tokens),
                ("cached_prompt", "A tenant's prompt tokens in a cache.", usage.cached_tokens),
                ("generation", "Tokens generated for a tenant.", usage.generation_tokens),
            ):
                families.add(f"tenant_{name}_tokens_total", about, labels, count)
        return families

    def _times(self) -> Iterator[Metric]:
        for name, about, histogram in (
            ("time_to_first_token", "From arrival to the first token.", self.first_token),
            ("inter_token_latency", "Between two tokens of one choice.", self.token_gap),
            ("e2e_request_latency", "From arrival to the reply's end.", self.latency),
        ):
            yield histogram.add_to(_family(name, about))
        stages = _family("first_token_stage", "The time to the first token, by stage.", "stage")
        for stage, histogram in self.stages.items():
            histogram.add_to(stages, stage)
        yield stages

    def _counts(self) -> Families:
        dispatcher = self._dispatcher
        families = Families()
        for name, about, count in (
            ("prompt_tokens_total", "Prompt tokens of answered requests.", self.prompt_tokens),
            ("cached_prompt_tokens_total", "Prompt tokens found in a cache.", self.cached_tokens),
            ("generation_tokens_total", "Tokens generated.", self.generation_tokens),
        ):
            families.add(name, about, {}, count)
        for outcome, count in self.requests.items():
            about = "Generation requests that have ended."
            families.add("requests_total", about, {"outcome": outcome}, count)
        for outcome, count in dispatcher.attainment.counts.items():
            about = "Choices that have ended, by whether they were within both latency targets."
            families.add("targets_total", about, {"outcome": outcome}, count)
        held = {"requests": dispatcher.in_flight}
        stats = ProcessStats("router", "router", held, dispatcher.all_counters, self.refusals)
        fleet = standings(dispatcher.fleet)
        workers = [(each.member.status, each.state) for each in fleet]
        ready = [status for status, state in workers if state == "ready"]
        pools = [status for status in ready if status.role in GENERATING_ROLES]
        running = dispatcher.running
        families.add_load(stats, dispatcher.in_flight - running, running, pools)
        families.add_stats(stats)
        states = Counter((status.role, state) for status, state in workers)
        for role in get_args(RoleName):
            for state in STATES:
                labels = {"role": role, "state": state}
                count = states[role, state]
                families.add("workers", "Workers that this router knows.", labels, count)
        serving = Counter(
            (each.version.names[0], each.version.id, each.member.status.role)
            for each in fleet
            if each.state == "ready"
        )
        for (model, version, role), count in serving.items():
            labels = {"model": model, "version": version, "role": role}
            families.add("model_workers", "Ready workers of each model's versions.", labels, count)
        flex = {
            each.member.status.id: each.version.id
            for each in fleet
            if each.member.status.role == "flex"
        }
        missed = {each: dispatcher.attainment.share_missed(each) for each in set(flex.values())}
        for worker, version in flex.items():
            # An autoscaler asks by pod, so each flex worker has its whole version's figure.
            about = "The share of the last minute's choices that missed a latency target, 0 to 1."
            families.add("targets_missed_ratio", about, {"worker": worker}, missed[version])
        # Only one worker is kept for each id, since a repeated series would spoil the whole scrape.
        by_id = {status.id: status for status, _ in workers if not status.serves_metrics}
        for status in by_id.values():
            families.add_worker(status)
        return families


def _family(name: str, about: str, *labels: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(f"baton_{name}_seconds", about, labels=labels)
