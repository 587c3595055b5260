"""A rank other than 0. Like a worker it does no I/O, and unlike one it decides nothing."""

import hmac
from collections.abc import Callable

from baton.engine.kv.cache.host_memory import HostMemory, Trip
from baton.engine.kv.disk.jobs import DiskJob
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.step import ModelInput
from baton.protocol.messages import Message
from baton.protocol.orders import (
    ClearPages,
    ClearTail,
    Compute,
    Connect,
    CopyPages,
    DiskWork,
    Drop,
    Expose,
    Fetch,
    HostCopy,
    Lead,
    Pull,
    Reply,
)
from baton.protocol.outcome import Outcome
from baton.transport.handoff.connection import RankConnection
from baton.transport.handoff.pages import Exposure, Pages
from baton.transport.handoff.transfer import Transfer
from baton.transport.links.link import Link, Payload
from baton.transport.movers import Finished, MoverError, Parcel
from baton.worker.tp.steps import unpack


class Follower:
    """Starts rank 0's orders as they come, and owns what each ticket has started.

    Steps run on another thread, so orders about pages do not wait for them, just as on rank 0.
    """

    def __init__(
        self,
        pages: Pages,
        host: HostMemory | None,
        disk: DiskRank | None,
        tables: int,
        token: str,
        launch: Callable[[ModelInput], None],
    ) -> None:
        """`launch` starts a step elsewhere. Its last collective tells rank 0 that it has ended."""
        self.leader: Link | None = None
        self.lost: str | None = None
        """Why rank 0 is gone."""
        self._pages = pages
        self._host = host
        self._disk = disk
        self._tables = tables
        self._token = token
        self._launch = launch
        self._connections: dict[int, RankConnection] = {}
        self._under_way: dict[int, tuple[Outcome, Reply]] = {}
        """By ticket, the work that has not ended, with what was last reported of it."""
        self._on_drop: dict[int, Callable[[], object]] = {}

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if link is self.leader:
            self._obey(message)
        elif isinstance(message, Pull) and self._pages.movers.answer_pull:
            self._pages.movers.answer_pull(link, message)
        elif isinstance(message, Lead) and not self.leader and self._knows_token(message):
            self.leader = link
        else:
            link.close("this is a rank of a worker; dial the worker's own port")

    def on_lost(self, link: Link, reason: str) -> None:
        if link is self.leader:
            self.lost = reason

    def report(self) -> None:
        """Tell rank 0 of whatever has ended or failed since the last call."""
        self._pages.movers.poll()
        for ticket, (outcome, reported) in list(self._under_way.items()):
            reply = Reply(ticket, outcome.done, outcome.error)
            if reply.done and isinstance(outcome, Exposure):
                reply = Reply(ticket, done=True, checksums=outcome.checksums[0])
            if reply != reported and self.leader is not None:
                self.leader.send(reply)
                self._under_way[ticket] = outcome, reply
            if reply.done:
                del self._under_way[ticket]
                # A parcel or a connection is held until it is dropped, but a fetch is over.
                if isinstance(outcome, Transfer | DiskJob):
                    self._on_drop.pop(ticket, None)

    def _knows_token(self, lead: Lead) -> bool:
        return hmac.compare_digest(lead.token.encode(), self._token.encode())

    def _obey(self, order: Message) -> None:
        match order:
            case Compute():
                self._launch(unpack(order, self._tables))
            case CopyPages(sources, targets):
                self._pages.copy(sources, targets)
            case ClearPages(pages):
                self._pages.clear(pages)
            case ClearTail(page, tokens, table):
                self._pages.clear_tail(page, tokens, table)
            case HostCopy(ticket, load, pages, slots, stamps) if self._host is not None:
                self._watch(ticket, self._host.start(Trip(load, pages, slots, stamps)))
            case DiskWork(ticket, action, items) if self._disk is not None:
                job = self._disk.start(action, items)
                self._on_drop[ticket] = job.abandon
                self._watch(ticket, job)
            case Expose(ticket, mover, peer, pages, checksums):
                exposure = self._pages.expose(mover, pages, peer, checksums)
                self._on_drop[ticket] = exposure.release
                self._watch(ticket, exposure)
            case Connect():
                self._connect(order)
            case Fetch():
                self._fetch(order)
            case Drop(ticket):
                self._connections.pop(ticket, None)
                self._on_drop.pop(ticket, lambda: None)()
            case _:
                raise ValueError(
                    f"rank 0 sent a {type(order).__name__}, which this rank cannot carry out"
                )

    def _connect(self, order: Connect) -> None:
        try:
            connection = self._pages.connect(order.transport, order.offers)
        except MoverError as error:
            self._watch(order.ticket, Finished(f"on rank {self._pages.shard.rank}, {error}"))
            return
        self._connections[order.ticket] = connection
        self._on_drop[order.ticket] = connection.close
        self._watch(order.ticket, connection)

    def _fetch(self, order: Fetch) -> None:
        if order.connection not in self._connections:
            self._watch(order.ticket, Finished("its connection has been closed"))
            return
        parcel = Parcel(len(order.pages), order.places, checksums=order.checksums)
        transfer = self._connections[order.connection].fetch(parcel, order.pages)
        self._on_drop[order.ticket] = transfer.abandon
        self._watch(order.ticket, transfer)

    def _watch(self, ticket: int, outcome: Outcome) -> None:
        self._under_way[ticket] = outcome, Reply(ticket, done=False)
