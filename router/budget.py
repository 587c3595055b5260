"""The memory that requests may hold in a router, and each request's claim on it.

Sizes are estimates, charged before the memory is used. Claims grow on any thread.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from baton.protocol.errors import Failure, overloaded
from baton.router.errors import CLIENT_LEFT, ApiError

_TURN_SECONDS = 10.0
"""A long text waits this long at most for the memory that other texts are being tokenized in."""

Result = TypeVar("Result")


class Budget:
    """Owns the count of bytes held, in all and by each tenant.

    A tenant may hold only a multiple of what it leaves free, so there is always some for the next
    one. Alone, it can fill 3/4 with long requests, and 15/16 with short ones. The long requests of
    all tenants together leave an eighth.
    """

    def __init__(self, mebibytes: int) -> None:
        self.total = mebibytes << 20
        self.used = 0
        self.borrowers = 0
        self.changed = threading.Condition()
        """Its lock guards the budget and all claims."""
        self._held: Counter[str] = Counter()
        limit = f"{mebibytes} MiB for requests (--request-memory)"
        self.full = overloaded(f"Too little is free of the router's {limit}. Retry later.")
        self.never = Failure(
            413, f"This request needs more than 3/4 of the router's {limit}.", "request_too_large"
        )

    def has_room(self, tenant: str, size: int, is_long: bool) -> bool:
        free = self.total - self.used - size
        held = self._held[tenant] + size
        if is_long:
            return held <= 3 * free and free >= self.total // 8
        return held <= 15 * free

    def add(self, tenant: str, size: int) -> None:
        self.used += size
        self._held[tenant] += size
        if not self._held[tenant]:
            del self._held[tenant]


class Claim:
    """What one request holds of the budget. Whoever makes a claim must `close` it."""

    def __init__(self, budget: Budget) -> None:
        self.tenant = ""
        self.has_long_body = False
        self._budget = budget
        self._size = 0
        self._passing = 0
        self._is_closed = False

    def take(self, size: int, passing: bool = False) -> None:
        """Take `size` more bytes, or raise `ApiError`. If `passing`, `settle` gives them back."""
        budget = self._budget
        with budget.changed:
            if self._is_closed:
                raise ApiError(CLIENT_LEFT)
            if 4 * (self._size + size) > 3 * budget.total:
                raise ApiError(budget.never)
            if not self._has_room(size):
                raise ApiError(budget.full)
            budget.add(self.tenant, size)
            self._size += size
            self._passing += size if passing else 0

    @contextmanager
    def borrow(self, size: int) -> Iterator[None]:
        """Hold `size` bytes during work that waits for no client."""
        budget = self._budget
        with budget.changed:
            # A long body's work is never on the event loop, so it may wait.
            if self.has_long_body:
                budget.changed.wait_for(
                    lambda: self._has_room(size) or not budget.borrowers, _TURN_SECONDS
                )
            self.take(size)
            budget.borrowers += 1
        try:
            yield
        finally:
            with budget.changed:
                budget.borrowers -= 1
                self._give_back(size)

    def settle(self) -> None:
        """Give back what was needed only until the request went to the workers."""
        with self._budget.changed:
            self._give_back(self._passing)
            self._passing = 0

    def close(self) -> None:
        with self._budget.changed:
            self._give_back(self._size)
            self._is_closed = True

    def pay_for(self, work: Callable[[], Result]) -> Result:
        """Do `work`, during which `charge` and `borrow` draw on this claim."""
        previous = _payer.set(self)
        try:
            return work()
        finally:
            _payer.reset(previous)

    def _has_room(self, size: int) -> bool:
        is_long = self.has_long_body or self._size + size > self._budget.total // 32
        return self._budget.has_room(self.tenant, size, is_long)

    def _give_back(self, size: int) -> None:
        if not self._is_closed:
            self._budget.add(self.tenant, -size)
            self._size -= size
        self._budget.changed.notify_all()


_payer: ContextVar[Claim | None] = ContextVar("payer", default=None)


def charge(size: int, passing: bool = False) -> None:
    """Call `take` on the claim of the request whose work this is, if there is one."""
    claim = _payer.get()
    if claim is not None:
        claim.take(size, passing)


@contextmanager
def borrow(size: int) -> Iterator[None]:
    """Call `borrow` on the claim of the request whose work this is, if there is one."""
    claim = _payer.get()
    if claim is None:
        yield
    else:
        with claim.borrow(size):
            yield
