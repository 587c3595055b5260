"""Resolving the names in --workers again and again, so that workers may come and go behind them."""

import asyncio
import logging
import socket
from collections.abc import Sequence

from baton.protocol.address import join_address, split_address

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 3.0


class Discovery:
    """Keeps the last addresses found for each name, and the error of each name that fails."""

    def __init__(self, names: Sequence[str]) -> None:
        self.errors: dict[str, str] = {}
        self._found: dict[str, list[str]] = {name: [] for name in names}

    async def refresh(self) -> list[str]:
        # A name that was found to be its own address never changes, and there may be thousands.
        names = [name for name, found in self._found.items() if found != [name]]
        await asyncio.gather(*map(self._look_up, names))
        addresses = [address for found in self._found.values() for address in found]
        return list(dict.fromkeys(addresses))

    async def _look_up(self, name: str) -> None:
        host, port = split_address(name)
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                answers = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except Exception as error:
            # Only "no such name" empties the list. Workers may be well while a name server is down.
            if getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA):
                self._found[name] = []
            cause = str(error) or "timed out"
            if name not in self.errors:
                log.warning("cannot look up %s: %s", host, cause)
            self.errors[name] = f"cannot look up {host}: {cause}"
        else:
            self.errors.pop(name, None)
            self._found[name] = sorted(join_address(str(answer[4][0]), port) for answer in answers)
