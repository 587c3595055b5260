"""Checking a grammar before a worker sees it, and a finished reply before its client does.

Both happen in other processes, since a schema can hang or crash the compiler and the validator.
"""

import asyncio
import hashlib
import json
import re
import signal
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from baton.protocol.errors import overloaded, unavailable
from baton.router.errors import ApiError
from baton.router.grammar.constraint import REFUSAL, Json
from baton.router.grammar.trial import CPU_SECONDS
from baton.router.grammar.trial_pool import TrialEnded, TrialPool
from baton.router.limits import MAX_WAITING_GRAMMARS
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.threads import Threads

_COMPILERS = 4
_VALIDATORS = 3
"""One tenant can use all but one of the compilers, and all but one of the validators."""
_VALIDATION_SECONDS = 30
"""A reply waits this long at most, in line and in the validator together."""
_CACHED_VERDICTS = 4096
_TOO_MANY = overloaded(
    f"{MAX_WAITING_GRAMMARS} new schemas of this key are waiting to be compiled. Retry later."
)


@dataclass
class _Compilation:
    task: asyncio.Task[str]
    waiters: int = 0


class GrammarDoor:
    """Owns the processes that compile grammars and validate replies, and a cache of verdicts.

    A verdict is the compiler's error, or "" if there is none. A tenant's requests that bring the
    same grammar at once share one compilation, which is cancelled when the last of them leaves.
    """

    def __init__(self) -> None:
        self.threads = Threads()
        """These write the grammars that are tried when a request's own does not compile."""
        self._compilers = TrialPool("compile", _COMPILERS)
        self._validators = TrialPool("validate", _VALIDATORS)
        """These are apart, so that a finished reply never waits behind new grammars."""
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._verdicts: OrderedDict[bytes, str] = OrderedDict()
        self._compilations: defaultdict[str, dict[bytes, _Compilation]] = defaultdict(dict)
        """Each tenant has its own, so that none can take all the places in the queue."""

    async def verdict(self, grammar: str, tenant: Tenant) -> str:
        """Return why `grammar` does not compile, or "" if it does."""
        # The tenant is in the key, so that a quick answer reveals nothing of another's schemas.
        key = hashlib.sha256(f"{tenant.id} {grammar}".encode()).digest()
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        own = self._compilations[tenant.id]
        if key not in own:
            if len(own) >= MAX_WAITING_GRAMMARS:
                raise ApiError(_TOO_MANY)
            own[key] = _Compilation(asyncio.create_task(self._check(grammar, key, tenant)))
        compilation = own[key]
        compilation.waiters += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.waiters -= 1
            if not compilation.waiters:
                own.pop(key).task.cancel()

    async def validate(self, schema: Json, text: str, tenant: Tenant) -> str:
        """Return why `text` is not JSON that conforms to `schema`, or "" if it is."""
        # One schema has one validator at a time, so the many choices of a slow one leave room.
        lock = self._locks.setdefault((tenant.id, json.dumps(schema)), asyncio.Lock())
        try:
            async with asyncio.timeout(_VALIDATION_SECONDS), lock:
                fault: str | None = await self._validators.ask(tenant, schema, text)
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

    async def _check(self, grammar: str, key: bytes, tenant: Tenant) -> str:
        try:
            verdict = await self._compile(grammar, tenant)
        except OSError as error:
            # It was not the grammar's fault, so nothing is cached and it may be retried.
            raise ApiError(unavailable(f"The grammar could not be checked: {error}.")) from None
        self._verdicts[key] = verdict
        if len(self._verdicts) > _CACHED_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict

    async def _compile(self, grammar: str, tenant: Tenant) -> str:
        try:
            return _brief(await self._compilers.ask(tenant, grammar))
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
