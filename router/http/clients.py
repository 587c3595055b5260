"""The cap on clients' connections, and which of them gives way to a new one."""

import logging
import resource
from collections import OrderedDict
from enum import Enum, auto
from typing import Protocol

from baton.protocol.errors import Failure, overloaded
from baton.router.errors import ApiError
from baton.transport.links.zmq_network import FILES_PER_LINK

log = logging.getLogger(__name__)

_OWN_FILES = 128
"""These are for the grammar processes, DNS, imports, and the links to workers not yet found."""
_FEWEST_CONNECTIONS = 32


class Stage(Enum):
    """What a connection is doing while it has no request at work."""

    NEW = auto()
    UPLOADING = auto()
    IDLE = auto()


class Client(Protocol):
    def dismiss(self, failure: Failure) -> None:
        """Close the connection. If its client may be waiting for a reply, that is `failure`."""


class Clients:
    """Owns the list of connections, and keeps it short enough to leave files for everything else.

    A new connection is always taken. At the cap, it displaces the stalest one of the most crowded
    stage, so a flood displaces its own kind. A request at work is never displaced, and those may
    fill only 7/8 of the cap, so a probe always finds a place.
    """

    def __init__(self, most: int) -> None:
        self._most = self._cap = most
        self._waiting: dict[Stage, OrderedDict[Client, None]] = {
            stage: OrderedDict() for stage in Stage
        }
        self._working: set[Client] = set()

    @property
    def batch(self) -> int:
        """So many may be accepted at once, and none is displaced before it has been read."""
        return max(1, self._cap // 8 // len(Stage))

    def leave_files_for(self, links: int) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if files == resource.RLIM_INFINITY:
            return
        spare = files - _OWN_FILES - FILES_PER_LINK * links
        spare -= spare // 8  # A few batches have files before they displace anything.
        # With too few files for all links, the router still serves through those that it has.
        cap = min(self._most, max(spare, _FEWEST_CONNECTIONS))
        if cap != self._cap:
            log.info("taking %d connections, with %d open files and %d links", cap, files, links)
        self._cap = cap
        self._make_room(0)

    def add(self, client: Client) -> None:
        self._make_room(1)
        self._waiting[Stage.NEW][client] = None

    def move(self, client: Client, stage: Stage) -> None:
        """Note a sign of life, unless the connection has a request at work or is gone."""
        if client not in self._working and self.remove(client):
            self._waiting[stage][client] = None

    def start_work(self, client: Client) -> None:
        """Keep the connection until `end_work`, or raise `ApiError`."""
        if len(self._working) >= self._cap - self._cap // 8:
            raise ApiError(self._refusal())
        if self.remove(client):
            self._working.add(client)

    def end_work(self, client: Client) -> None:
        if self.remove(client):
            self._waiting[Stage.IDLE][client] = None

    def remove(self, client: Client) -> bool:
        """Forget a connection, and say whether it was known."""
        for waiting in self._waiting.values():
            if client in waiting:
                del waiting[client]
                return True
        was_working = client in self._working
        self._working.discard(client)
        return was_working

    def _make_room(self, places: int) -> None:
        stages = self._waiting.values()
        # If the cap has fallen below the requests at work, probes still keep their eighth.
        room = max(self._cap - len(self._working), self._cap // 8, 1)
        while sum(map(len, stages)) + places > room:
            stalest, _ = max(stages, key=len).popitem(last=False)
            stalest.dismiss(self._refusal())

    def _refusal(self) -> Failure:
        limit = f"{self._cap} connections (--max-connections, or its limit on open files)"
        return overloaded(f"The router is at its cap of {limit}. Retry later.")
