"""The threads that parse, render and tokenize, so that no stream waits for that work."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from baton.router.tenants.tenant import Tenant

Result = TypeVar("Result")


class Threads:
    """Runs requests' slow work off the event loop."""

    async def run(self, tenant: Tenant, work: Callable[[], Result]) -> Result:
        return await asyncio.to_thread(work)
