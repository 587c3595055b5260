"""Prometheus metrics of any role. They are made when scraped, so they cost a step nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from baton.protocol.ledger import DEVICE_BUFFERS, QUEUE_PLACES, SLOTS
from baton.protocol.messages import TOKEN_SOURCES, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_USUAL_REFUSALS = dict.fromkeys(("invalid_value", "context_length_exceeded", "queue_full"), 0)
"""These exist from the start, since Prometheus sees no increase in a series' first sample."""
_COUNTERS = {
    "checksum_failures": "Chunks of pages that failed their checksums.",
    "preemptions": "Sequences that were preempted to free their pages.",
    "local_prefills": "Prompts that a decode worker computed itself.",
    "prompts_turned_away": "Other workers' prompts that a flex worker had no room for.",
    "failed_releases": "Releases that raised an error. Each is a bug.",
    "computed_tokens": "Tokens that went through the model.",
    "cached_tokens": "Tokens whose KV this worker's cache had, in any tier.",
    "host_pages_saved": "Evicted pages that were copied to the host tier.",
    "host_pages_loaded": "Pages that were requested from the host tier.",
    "cache_loads_failed": "Loads from a lower cache tier that failed or were corrupt.",
    "disk_pages_saved": "Pages that were written to disk.",
    "disk_pages_loaded": "Pages that were loaded from disk.",
    "disk_errors": "Reads and writes of the disk tier that failed or were overdue.",
    "draft_tokens": "Draft tokens that speculative decoding proposed.",
    "draft_tokens_accepted": "Draft tokens that were accepted.",
    "hisparse_lookups": "Latents that were looked for in a device buffer, over all layers.",
    "hisparse_misses": "Latents that were not in a device buffer, and were loaded from the host.",
    "frames_dropped": "Malformed or oversized frames, each of which cost its sender the link.",
    "handshakes_refused": "Connections that did not hold the cluster secret.",
    "failovers": "Streams that a decode worker lost or handed back, and another resumed.",
    "migrations": "Running streams that were moved to another decode worker with their KV.",
    "migrations_in": "Streams that this worker took over with all of their KV.",
}
_TRANSFERS = {
    "handoffs": "Hand-offs that have ended.",
    "reads": "Reads of another worker's cache or stream that have ended, at either end.",
}


@dataclass(frozen=True)
class ProcessStats:
    """The counts that routers and workers alike export, and the labels to put on them."""

    role: str
    id: str
    held: Mapping[str, int]
    counters: Mapping[str, int]
    refusals: Mapping[str, int]

    @classmethod
    def of(cls, status: Status) -> "ProcessStats":
        return cls(status.role, status.id, status.held, status.counters, status.refusals)


class Families:
    """One scrape's metrics, gathered by name, since each name may be announced only once."""

    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}

    def __iter__(self) -> Iterator[Metric]:
        return iter(self._by_name.values())

    def add(self, name: str, about: str, labels: dict[str, str], value: float) -> None:
        """Add a sample of a counter if `name` ends in _total, and otherwise of a gauge."""
        if name not in self._by_name:
            stem = name.removesuffix("_total")
            kind = "gauge" if stem == name else "counter"
            self._by_name[name] = Metric(f"baton_{stem}", about, kind)
        self._by_name[name].add_sample(f"baton_{name}", labels, value)

    def add_each(
        self, name: str, about: str, stats: ProcessStats, label: str, values: Mapping[str, int]
    ) -> None:
        """Add a sample for each of `values`, with its key as the value of `label`."""
        for key, value in values.items():
            self.add(name, about, _labels(stats) | {label: key}, value)

    def add_load(
        self, stats: ProcessStats, waiting: int, running: int, pools: Sequence[Status]
    ) -> None:
        """Add what Kubernetes' inference gateway reads. It expects each name once in a scrape."""
        labels = _labels(stats)
        taken = sum(status.pages["used"] + status.pages["quarantined"] for status in pools)
        usage = taken / sum(status.pages["total"] for status in pools) if pools else 0
        self.add("num_requests_waiting", "Sequences that are waiting.", labels, waiting)
        self.add("num_requests_running", "Sequences that are running.", labels, running)
        self.add(
            "kv_cache_usage_perc", "Share of KV pages in use or quarantined, 0 to 1.", labels, usage
        )

    def add_stats(self, stats: ProcessStats) -> None:
        self.add_each("held", "The ledger: what live requests hold.", stats, "kind", stats.held)
        refusals = {**_USUAL_REFUSALS, **stats.refusals}
        self.add_each("refusals_total", "Requests that were refused.", stats, "reason", refusals)
        for name, about in _COUNTERS.items():
            if name in stats.counters:
                self.add(f"{name}_total", about, _labels(stats), stats.counters[name])

    def add_worker(self, status: Status) -> None:
        stats = ProcessStats.of(status)
        labels = _labels(stats)
        cache = status.cache
        counters = status.counters
        self.add_stats(stats)

        pages = {state: count for state, count in status.pages.items() if state != "total"}
        self.add_each("pages", "The KV pool's pages.", stats, "state", pages)
        host = {"cached": cache["host_pages"], "free": cache["host_total"] - cache["host_pages"]}
        self.add_each("host_pages", "The host tier's pages.", stats, "state", host)
        self.add("checkpoints", "Context checkpoints, in any tier.", labels, cache["checkpoints"])
        if buffers := cache.get(DEVICE_BUFFERS.name):
            self.add("device_buffers", "HiSparse's buffers, held or free.", labels, buffers)
        if "disk_bytes" in cache:
            disk = {"cached": cache["disk_bytes"], "bound": cache["disk_total_bytes"]}
            self.add_each("disk_bytes", "The disk tier's size.", stats, "state", disk)
        sources = {each: counters.get(f"tokens_from_{each}", 0) for each in TOKEN_SOURCES}
        about = "Tokens of the prompts that this worker completed, by where their KV came from."
        self.add_each("prefill_tokens_total", about, stats, "source", sources)

        for kind, about in _TRANSFERS.items():
            ends = {
                end: counters.get(f"{kind}_{end}", 0) for end in ("done", "failed", "abandoned")
            }
            self.add_each(f"{kind}_total", about, stats, "outcome", ends)
        moved = {"sent": counters["kv_bytes_sent"], "received": counters["kv_bytes_received"]}
        self.add_each(
            "kv_bytes_total", "KV bytes moved between workers.", stats, "direction", moved
        )

        self.add("queued_tokens", "Prompt tokens not yet computed.", labels, status.queued_tokens)
        self.add("busy_seconds_total", "Time spent in steps.", labels, status.busy_seconds)


def worker_families(status: Status) -> Families:
    """Return the metrics that a worker serves on its own --metrics-port."""
    families = Families()
    waiting = status.held[QUEUE_PLACES.name]
    running = status.held[SLOTS.name]
    families.add_load(ProcessStats.of(status), waiting, running, [status])
    families.add_worker(status)
    return families


class Exposition:
    """Owns a process's registry, and renders it as text.

    Formatting is most of a scrape's cost, so a family's text is kept until its samples change.
    """

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Collector(collect))
        ProcessCollector(registry=self.registry)
        self._formatted: dict[str, tuple[Metric, bytes]] = {}

    def render(self) -> bytes:
        return b"".join(map(self._text, self.registry.collect()))

    def _text(self, family: Metric) -> bytes:
        previous, text = self._formatted.get(family.name, (None, b""))
        if previous is None or previous.samples != family.samples:
            text = generate_latest(_Collector(lambda: [family]))
            self._formatted[family.name] = family, text
        return text


class _Collector(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


def _labels(stats: ProcessStats) -> dict[str, str]:
    return {"role": stats.role, "worker": stats.id}
