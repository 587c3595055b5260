"""Checking a grammar before a worker sees it, since a schema can hang or crash the compiler."""

import asyncio
import hashlib
import json
import re
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from baton.protocol.errors import invalid, overloaded, unavailable
from baton.router.errors import ApiError
from baton.router.grammar import trial as grammar_trial
from baton.router.limits import MAX_WAITING_GRAMMARS

_PROCESSES = 3
_CACHED_VERDICTS = 4096
_TOO_MANY = overloaded(
    f"{MAX_WAITING_GRAMMARS} new schemas are waiting to be compiled. Retry later."
)


class GrammarDoor:
    """Owns the processes that test-compile grammars, and an LRU cache of their verdicts.

    A verdict is the compiler's error, or "" if there is none. It is cached as a task, so that
    requests that bring the same grammar at once share one compilation.
    """

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._process_slots = asyncio.Semaphore(_PROCESSES)
        self._verdicts: OrderedDict[bytes, asyncio.Task[str]] = OrderedDict()
        self._waiting = 0

    async def choose(self, grammars: Sequence[str], param: str, tenant: str) -> str:
        """Return the first of `grammars` that compiles, or raise the last one's error."""
        error = ""
        for grammar in grammars:
            error = await self.verdict(grammar, tenant)
            if not error:
                return grammar
        raise ApiError(invalid(f"{param} cannot be enforced: {error}", param, "invalid_grammar"))

    async def verdict(self, grammar: str, tenant: str) -> str:
        # The tenant is in the key, so that a quick answer reveals nothing of another's schemas.
        key = hashlib.sha256(f"{tenant} {grammar}".encode()).digest()
        if key not in self._verdicts:
            if self._waiting >= MAX_WAITING_GRAMMARS:
                raise ApiError(_TOO_MANY)
            self._waiting += 1
            self._verdicts[key] = asyncio.create_task(self._check(grammar, key))
            if len(self._verdicts) > _CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        return await asyncio.shield(self._verdicts[key])

    async def _check(self, grammar: str, key: bytes) -> str:
        try:
            async with self._process_slots:
                return await self._compile(grammar)
        except OSError as error:
            self._verdicts.pop(key, None)  # It was not the grammar's fault, so it may be retried.
            raise ApiError(unavailable(f"The grammar could not be checked: {error}.")) from None
        finally:
            self._waiting -= 1

    async def _compile(self, grammar: str) -> str:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _start_process()
        assert process.stdin is not None and process.stdout is not None
        with suppress(RuntimeError):  # If the process has just ended, the read below finds out.
            process.stdin.write(f"{json.dumps(grammar)}\n".encode())
        if line := await process.stdout.readline():
            self._idle.append(process)
            return _brief(json.loads(line))
        code = await process.wait()
        if code == -signal.SIGPROF:
            return f"it takes more than {grammar_trial.CPU_SECONDS} s to compile"
        if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return "it is too large, or too deeply nested"
        raise OSError(f"the process that checks grammars exited with status {code}")


async def _start_process() -> Process:
    command = (sys.executable, "-P", grammar_trial.__file__)
    return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)


def _brief(error: str) -> str:
    """Strip the error's quotation of the generated grammar, which the user never saw."""
    error = re.split(r"\n\s*\d+ \|", error)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", error).split())[:500]
