"""What a tenant has used of one router, and whether its limits let it have more."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.protocol.errors import Failure
from baton.router.tenants.tenant import Tenant

OUTCOMES = ("finished", "refused", "failed", "abandoned")


class OpenRequest(Protocol):
    completion_tokens: int


class Refusal(NamedTuple):
    failure: Failure
    retry_after: int


class _Bucket:
    """A leaky bucket that holds one minute's allowance.

    A request's cost is known only afterwards, so the bucket may overflow. That is a debt, which
    drains at the same rate.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.per_minute: int | None = None
        self._clock = clock
        self._level = 0.0
        self._drained_at = clock()

    def drain(self, meanwhile: int = 0) -> None:
        """Bring the level up to date. `meanwhile` was used bit by bit since the last call."""
        now = self._clock()
        if self.per_minute is None:
            self._level = 0.0
        else:
            drained = (now - self._drained_at) * self.per_minute / 60
            self._level = max(0.0, self._level + meanwhile - drained)
        self._drained_at = now

    def add(self, amount: int) -> None:
        self._level += amount

    def seconds_until_room(self) -> int:
        if self.per_minute is None:
            return 0
        return max(0, math.ceil((self._level + 1 - self.per_minute) * 60 / self.per_minute))


class Usage:
    """One tenant's counts and buckets.

    Open requests are asked for their tokens when needed, so that a token costs nothing here.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.requests = dict.fromkeys(OUTCOMES, 0)
        self.prompt_tokens = self.cached_tokens = 0
        self._open: set[OpenRequest] = set()
        self._generated_by_ended = self._generated_and_charged = 0
        self._request_bucket = _Bucket(clock)
        self._token_bucket = _Bucket(clock)

    @property
    def generation_tokens(self) -> int:
        return self._generated_by_ended + sum(request.completion_tokens for request in self._open)

    def admit(self, tenant: Tenant) -> Refusal | None:
        """Count a new request against the tenant's present limits, or refuse it at no cost."""
        self._request_bucket.drain()
        if tenant.tokens_per_minute:
            self._charge_generated()
        self._request_bucket.per_minute = tenant.requests_per_minute
        self._token_bucket.per_minute = tenant.tokens_per_minute
        buckets = {"requests": self._request_bucket, "tokens": self._token_bucket}
        unit = max(buckets, key=lambda unit: buckets[unit].seconds_until_room())
        seconds = buckets[unit].seconds_until_room()
        if not seconds:
            self._request_bucket.add(1)
            return None
        limit = f"{buckets[unit].per_minute} {unit} a minute ({unit}_per_minute)"
        message = f"{tenant.name} has reached its limit of {limit}. Retry in {seconds} s."
        return Refusal(Failure(429, message, "rate_limit_exceeded"), seconds)

    def start(self, request: OpenRequest, prompt_tokens: int) -> None:
        """Charge for the prompt before it is computed, so that hanging up saves nothing."""
        self._charge(prompt_tokens)
        self._open.add(request)

    def end(self, request: OpenRequest, outcome: str, refund: int) -> None:
        self.requests[outcome] += 1
        self._open.discard(request)
        self._generated_by_ended += request.completion_tokens
        self._charge(-refund)

    def _charge(self, tokens: int) -> None:
        if self._token_bucket.per_minute:
            self._charge_generated()
            self._token_bucket.add(tokens)

    def _charge_generated(self) -> None:
        generated = self.generation_tokens
        self._token_bucket.drain(generated - self._generated_and_charged)
        self._generated_and_charged = generated
