"""Taking a request in: reading its body, and doing the slow work that the body brings."""

import re
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from baton.protocol.errors import Failure
from baton.router.budget import Claim
from baton.router.errors import ApiError
from baton.router.http.body import Schema, parse_body, read_body
from baton.router.tenants.threads import Threads

_INLINE_BODY_BYTES = 8 << 10
"""A larger body is parsed and tokenized on a thread, so that it pauses no stream."""
_MAY_HAVE_SCHEMA = re.compile(rb"tools|schema|json|\\u00")
"""So is a body in which this is found, since even a short schema can be slow to compile."""

Result = TypeVar("Result")


class Intake:
    """One request, from its first byte until it is ready for the workers."""

    def __init__(self, request: Request, threads: Threads) -> None:
        self._request = request
        self._threads = threads
        self._is_quick = False
        self._claim: Claim = request.scope["claim"]
        self._claim.tenant = request.scope["tenant"].id

    async def body(self, schema: type[Schema]) -> Schema:
        """Read the body and validate it."""
        raw = await read_body(self._request, self._claim)
        self._request.scope["start_work"]()
        self._is_quick = len(raw) <= _INLINE_BODY_BYTES and not _MAY_HAVE_SCHEMA.search(raw)
        content_type = self._request.headers.get("content-type", "")
        return await self.run(lambda: parse_body(raw, content_type, schema))

    async def run(self, work: Callable[[], Result]) -> Result:
        """Do work that grows with the body, such as tokenizing it."""
        if self._is_quick:
            return self._claim.pay_for(work)

        def attempt() -> Result | Failure:
            # An exception that crosses threads is in a cycle with its frames, which hold the body.
            try:
                return self._claim.pay_for(work)
            except ApiError as error:
                return error.failure

        result = await self._threads.run(self._request.scope["tenant"], attempt)
        if isinstance(result, Failure):
            raise ApiError(result)
        return result
