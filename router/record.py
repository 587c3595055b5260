"""The metrics and the log line of one HTTP request."""

import logging
import time
from collections.abc import Callable, Mapping

from baton.protocol.errors import Failure
from baton.protocol.messages import LOCAL, Output
from baton.protocol.timeline import Timeline, in_milliseconds
from baton.router.fleet.generation import Move
from baton.router.journey import Journey
from baton.router.metrics import Metrics
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.usage import Usage

log = logging.getLogger(__name__)

_CLIENT_IS_GONE = (408, 499)

Trace = Callable[["Record", Mapping[str, str]], None]
"""Takes the record of a request that has ended, and the request's headers."""


class Record:
    """Counts and times one request as it goes, and logs it at its end. It never sees the text."""

    def __init__(self, request_id: str, route: str, metrics: Metrics, tenant: Tenant) -> None:
        self.id = request_id
        self.tenant = tenant
        self.usage = metrics.usage.get(tenant.name) or Usage()
        """A request with no key counts towards a usage that nobody reads."""
        self.completion_tokens = 0
        self.failure: Failure | None = None
        self.headers: dict[str, str] = {}
        """These say which workers made the first token, and how long each stage before it took."""
        self.route = route
        self._metrics = metrics
        self.arrived = time.monotonic()
        self.model = ""
        self.journey = Journey()
        self.prompt_tokens = self.cached_tokens = self._charged_tokens = 0
        self._first_token: dict[str, object] = {}

    def on_submit(self, prompt_tokens: int) -> None:
        """Charge for the prompt, only once if the request moves to another version."""
        self.usage.start(self, prompt_tokens - self._charged_tokens)
        self._charged_tokens = prompt_tokens

    def on_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self._metrics.cached_tokens += cached
        self._metrics.prompt_tokens += tokens
        self.usage.cached_tokens += cached
        self.usage.prompt_tokens += tokens

    def on_output(self, choice: int, output: Output, decode_id: str, move: Move | None) -> None:
        now = time.monotonic()
        if not self.journey.legs:
            self._on_first(now - self.arrived, output, decode_id)
        elif leg := self.journey.latest.get(choice):
            self._metrics.token_gap.observe(now - leg.last_at)
        self.journey.on_output(choice, output, decode_id, move, now)
        if output.token is not None:
            self.completion_tokens += 1
            self._metrics.generation_tokens += 1

    def close(self) -> None:
        seconds = time.monotonic() - self.arrived
        failure = self.failure
        if failure is None:
            outcome = "finished"
            self._metrics.latency.observe(seconds)
        elif failure.status in _CLIENT_IS_GONE:
            outcome = "abandoned"
        elif failure.status < 500:
            outcome = "refused"
            self._metrics.refusals[failure.reason] += 1
        else:
            outcome = "failed"
        self._metrics.requests[outcome] += 1
        # A tenant does not pay for a prompt that got no token, unless it hung up.
        unanswered = self._charged_tokens - self.prompt_tokens
        self.usage.end(self, outcome, refund=0 if outcome == "abandoned" else unanswered)
        facts: dict[str, object] = {"request_id": self.id, "route": self.route, "outcome": outcome}
        if self.tenant.name:
            facts["tenant"] = self.tenant.name
        if failure is not None:
            facts |= {"status": failure.status, "reason": failure.reason}
        if self._first_token:
            facts["prompt_tokens"] = self.prompt_tokens
            facts["cached_tokens"] = self.cached_tokens
            facts["completion_tokens"] = self.completion_tokens
            facts |= self._first_token
        facts |= self.journey.log_fields()
        facts |= in_milliseconds({"total": seconds})
        log.info("request", extra={"facts": facts})

    def _on_first(self, seconds: float, output: Output, decode_id: str) -> None:
        timeline = output.timeline or Timeline()
        prefill_id = output.prefill or LOCAL
        # Whatever time the workers do not account for was spent in the router or on the links.
        stages = {"router": max(0.0, seconds - timeline.total), **vars(timeline)}
        self._metrics.first_token.observe(seconds)
        for stage, spent in stages.items():
            self._metrics.stages[stage].observe(spent)
        timing = ", ".join(f"{stage};dur={1000 * spent:.2f}" for stage, spent in stages.items())
        self.headers = {
            "x-baton-decode": decode_id,
            "x-baton-prefill": prefill_id,
            "server-timing": timing,
        }
        self._first_token = {"prefill": prefill_id, "decode": decode_id, **in_milliseconds(stages)}
