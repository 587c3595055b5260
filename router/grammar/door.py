"""Checking a grammar before a worker sees it, and a finished reply before its client does.

Both happen in other processes, since a schema can hang or crash the compiler and the validator.
"""

import asyncio
import hashlib
import json
import re
import signal
from collections import OrderedDict
from weakref import WeakValueDictionary

from baton.protocol.errors import overloaded, unavailable
from baton.router.errors import ApiError
from baton.router.grammar.constraint import REFUSAL, Json
from baton.router.grammar.trial import CPU_SECONDS
from baton.router.grammar.trial_pool import TrialEnded, TrialPool
from baton.router.limits import MAX_WAITING_GRAMMARS

_COMPILERS = 3
_VALIDATORS = 2
_VALIDATION_SECONDS = 30
"""A reply waits this long at most, in line and in the validator together."""
_CACHED_VERDICTS = 4096
_TOO_MANY = overloaded(
    f"{MAX_WAITING_GRAMMARS} new schemas are waiting to be compiled. Retry later."
)


class GrammarDoor:
    """Owns the processes that compile grammars and validate replies, and a cache of verdicts.

    A verdict is the compiler's error, or "" if there is none. It is cached as a task, so that
    requests that bring the same grammar at once share one compilation.
    """

    def __init__(self) -> None:
        self._compilers = TrialPool("compile", _COMPILERS)
        self._validators = TrialPool("validate", _VALIDATORS)
        """These are apart, so that a finished reply never waits behind new grammars."""
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._verdicts: OrderedDict[bytes, asyncio.Task[str]] = OrderedDict()
        self._waiting = 0

    async def verdict(self, grammar: str, tenant: str) -> str:
        """Return why `grammar` does not compile, or "" if it does."""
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

    async def validate(self, schema: Json, text: str) -> str:
        """Return why `text` is not JSON that conforms to `schema`, or "" if it is."""
        # One schema has one validator at a time, so the many choices of a slow one leave room.
        turn = self._turns.setdefault(json.dumps(schema), asyncio.Lock())
        try:
            async with asyncio.timeout(_VALIDATION_SECONDS), turn:
                fault: str | None = await self._validators.ask(schema, text)
        except TimeoutError:
            cause = f"no validator answered within {_VALIDATION_SECONDS} s"
        except OSError as error:
            slow = isinstance(error, TrialEnded) and error.code == -signal.SIGPROF
            cause = f"that takes more than {CPU_SECONDS} s" if slow else str(error)
        else:
            if fault is not None:
                return fault
            cause = "the validator cannot handle one of them"
        raise ApiError(unavailable(f"The reply could not be checked against its schema: {cause}."))

    async def _check(self, grammar: str, key: bytes) -> str:
        try:
            return await self._compile(grammar)
        except OSError as error:
            self._verdicts.pop(key, None)  # It was not the grammar's fault, so it may be retried.
            raise ApiError(unavailable(f"The grammar could not be checked: {error}.")) from None
        finally:
            self._waiting -= 1

    async def _compile(self, grammar: str) -> str:
        try:
            return _brief(await self._compilers.ask(grammar))
        except TrialEnded as ended:
            if ended.code == -signal.SIGPROF:
                return f"it takes more than {CPU_SECONDS} s to compile"
            if ended.code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
                return "it is too large, or too deeply nested"
            raise


def _brief(error: str) -> str:
    """Strip the error's quotation of the generated grammar, which the user never saw."""
    error = re.split(r"\n\s*\d+ \|", error)[0]
    if refusal := re.search(f"`{REFUSAL}([^`]*)", error):
        error = refusal[1]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", error).split())[:500]
