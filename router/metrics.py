"""What a router serves at /metrics: its requests, the fleet, and each worker that serves none of its own."""

from collections import Counter as Tally

from prometheus_client import Counter, Histogram, disable_created_metrics

from protocol.metrics import Books, Exposition, Families
from protocol.timeline import Timeline
from router.dispatch import Dispatcher
from router.fleet import STATES

_SECONDS = [round(step * 10**power, 3) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
"""From 1 ms to 10 minutes: a GPU's token gap, and a CPU's long prompt."""


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._dispatcher = dispatcher
        self._exposition = Exposition(self._collect)
        self._registry = self._exposition.registry
        self.refusals: Tally[str] = Tally()
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        stages = self._histogram("first_token_stage", "The time to the first token, by stage.", "stage")
        self.stages = {stage: stages.labels(stage) for stage in ("router", *vars(Timeline()))}
        self.token_gap = self._histogram("inter_token_latency", "Between two tokens of one choice.")
        self.latency = self._histogram("e2e_request_latency", "From a request's arrival to its finish.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts that were answered.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Those of them that a cache had.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        requests = self._counter("requests", "Requests for a generation that have ended.", "outcome")
        self.requests = {name: requests.labels(name) for name in ("finished", "refused", "failed", "abandoned")}

    def render(self) -> bytes:
        return self._exposition.render()

    def _histogram(self, name: str, about: str, *labels: str) -> Histogram:
        buckets = _SECONDS[::2] if labels else _SECONDS  # each label multiplies the cost of a scrape
        return Histogram(f"baton_{name}_seconds", about, labels, registry=self._registry, buckets=buckets)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"baton_{name}", about, labels, registry=self._registry)

    def _collect(self) -> Families:
        dispatcher, families = self._dispatcher, Families()
        books = Books("router", "router", {"requests": dispatcher.in_flight}, dispatcher.all_counters, self.refusals)
        workers = [(member.status, dispatcher.fleet.judge(member)[0]) for member in dispatcher.fleet.members]
        pools = [status for status, state in workers if status.role == "decode" and state == "ready"]
        running = dispatcher.running
        families.add_load(books, dispatcher.in_flight - running, running, pools)
        families.add_books(books)
        states = Tally((status.role, state) for status, state in workers)
        for role in ("prefill", "decode"):
            for state in STATES:
                labels = {"role": role, "state": state}
                families.add("workers", "The workers that this router knows.", labels, states[role, state])
        # By id: two series with the same labels would spoil the whole scrape.
        for status in {status.id: status for status, _ in workers if not status.serves_metrics}.values():
            families.add_worker(status)
        return families
