"""Starting and reusing the processes of `trial`."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import Any

from baton.router.grammar import trial
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.turns import Turns


class TrialEnded(OSError):
    """A process ended before it answered. `code` is its status, or a signal's number negated."""

    def __init__(self, code: int) -> None:
        super().__init__(f"the process that checks it exited with status {code}")
        self.code = code


class TrialPool:
    """Owns up to `size` processes that do one job, and starts each when it is first needed."""

    def __init__(self, job: str, size: int) -> None:
        self._job = job
        self._idle: list[Process] = []
        self._turns = Turns(size)

    async def ask(self, tenant: Tenant, *arguments: object) -> Any:
        async with self._turns.take(tenant):
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            assert process.stdin is not None and process.stdout is not None
            with suppress(RuntimeError):  # If the process has just ended, the read below finds out.
                process.stdin.write(f"{json.dumps(arguments)}\n".encode())
            try:
                line = await process.stdout.readline()
            except asyncio.CancelledError:
                with suppress(ProcessLookupError):
                    process.kill()  # Its answer would be taken for the next question's.
                raise
            if not line:
                raise TrialEnded(await process.wait())
            self._idle.append(process)
            return json.loads(line)

    async def _start(self) -> Process:
        command = (sys.executable, "-P", trial.__file__, self._job)
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
