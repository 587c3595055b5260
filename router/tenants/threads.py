"""The threads that parse, render and tokenize, so that no stream waits for that work."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton.router.tenants.tenant import Tenant
from baton.router.tenants.turns import Turns

THREADS = min(max(4, os.cpu_count() or 1), 16)

Result = TypeVar("Result")


class Threads:
    """Runs requests' slow work off the event loop. Tenants take turns."""

    def __init__(self) -> None:
        self._turns = Turns(THREADS)
        self._executor = ThreadPoolExecutor(THREADS)

    async def run(self, tenant: Tenant, work: Callable[[], Result]) -> Result:
        async with self._turns.take(tenant):
            result = asyncio.get_running_loop().run_in_executor(self._executor, work)
            try:
                return await asyncio.shield(result)
            except asyncio.CancelledError:
                # A thread cannot be stopped, so its place stays taken until the work ends.
                await asyncio.gather(result, return_exceptions=True)
                raise
