"""Sharing a few places, such as threads or processes, between tenants."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from baton.router.tenants.tenant import Tenant


@dataclass
class _Share:
    """The jobs of a tenant that has some."""

    weight: float = 1.0
    used: float = 0.0
    """The seconds for which it has held places, divided by its weight."""
    running: int = 0
    waiting: deque[asyncio.Event] = field(default_factory=deque)


class Turns:
    """A semaphore with start-time fair queueing: the tenant that has used the least goes next.

    A running job cannot be preempted, so the last free place is only for a tenant that has none.
    """

    def __init__(self, places: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._free = places
        self._clock = clock
        self._shares: dict[str, _Share] = {}
        self._charged_at = clock()
        self._virtual_time = 0.0
        """A tenant that starts to wait has used at least this, so idling saves nothing up."""

    @asynccontextmanager
    async def take(self, tenant: Tenant) -> AsyncIterator[None]:
        """Hold a place for the length of the block. A job that is cancelled leaves the queue."""
        self._charge()
        share = self._shares.setdefault(tenant.id, _Share())
        share.weight = tenant.weight
        if not share.waiting:
            share.used = max(share.used, self._virtual_time)
        turn = asyncio.Event()
        share.waiting.append(turn)
        try:
            self._give_turns()
            await turn.wait()
            yield
        finally:
            self._charge()
            if turn.is_set():
                share.running -= 1
                self._free += 1
            else:
                share.waiting.remove(turn)
            if not share.running and not share.waiting:
                del self._shares[tenant.id]
            self._give_turns()

    def _charge(self) -> None:
        now = self._clock()
        for share in self._shares.values():
            share.used += share.running * (now - self._charged_at) / share.weight
        self._charged_at = now

    def _give_turns(self) -> None:
        while self._free:
            waiting = (share for share in self._shares.values() if share.waiting)
            share = min(waiting, key=lambda share: (share.used, share.running), default=None)
            if share is None or (self._free == 1 and share.running):
                return
            self._virtual_time = max(self._virtual_time, share.used)
            self._free -= 1
            share.running += 1
            share.waiting.popleft().set()
