"""A worker's pages on all of its ranks. What rank 0 does to its heads, it orders of the others."""

from collections.abc import Sequence

from baton.protocol.orders import ClearPages, ClearTail, Connect, CopyPages, Expose, Fetch, Offer
from baton.transport.handoff.connection import RankConnection
from baton.transport.handoff.pages import Exposure, Pages
from baton.transport.handoff.transfer import Transfer
from baton.transport.movers import Parcel
from baton.worker.tp.group import PendingOperation, TpGroup


class GroupPages(Pages):
    """Rank 0's pages. A page has the same number on every rank, so one list serves for all."""

    def __init__(self, own: Pages, group: TpGroup) -> None:
        super().__init__(own.store, own.movers, own.shard, own.kv_heads)
        self.group = group

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.group.tell(CopyPages(list(sources), list(targets)))
        super().copy(sources, targets)

    def clear(self, pages: Sequence[int]) -> None:
        self.group.tell(ClearPages(list(pages)))
        super().clear(pages)

    def clear_tail(self, page: int, tokens: int, table: int) -> None:
        self.group.tell(ClearTail(page, tokens, table))
        super().clear_tail(page, tokens, table)

    def expose(self, mover: str, pages: Sequence[int], peer: int, checksums: bool) -> Exposure:
        """Expose the pages on every rank. They stage in lockstep, so rank 0's places serve all."""
        own = super().expose(mover, pages, peer, checksums)
        if not own.parcel.count:
            return own
        taken = list(pages[: own.parcel.count])
        others = self.group.ask(lambda ticket: Expose(ticket, mover, peer, taken, checksums))
        return GroupExposure(own, others)

    def connect(self, transport: str, offers: tuple[Offer, ...]) -> RankConnection:
        return GroupConnection(self, transport, offers)


class GroupExposure(Exposure):
    """Rank 0's parcel, together with each follower's. Their replies bring their checksums."""

    def __init__(self, own: Exposure, others: PendingOperation) -> None:
        super().__init__(own.parcel, own.own)
        self._others = others

    @property
    def done(self) -> bool:
        return super().done and self._others.done

    @property
    def checksums(self) -> list[bytes]:
        return [*super().checksums, *(reply.checksums for reply in self._others.replies)]

    def release(self) -> None:
        self._others.drop()  # This only sends, which never raises.
        super().release()


class GroupConnection(RankConnection):
    """Rank 0's connection to a sender, together with each follower's own."""

    def __init__(self, pages: GroupPages, transport: str, offers: tuple[Offer, ...]) -> None:
        super().__init__(pages.store, pages.movers, pages.shard, pages.kv_heads, transport, offers)
        self._group = pages.group
        self._opening = self._group.ask(lambda ticket: Connect(ticket, transport, offers))

    @property
    def done(self) -> bool:
        return super().done and self._opening.done

    @property
    def error(self) -> str | None:
        return super().error or self._opening.error

    def fetch(self, parcel: Parcel, pages: Sequence[int]) -> Transfer:
        def order(ticket: int) -> Fetch:
            return Fetch(
                ticket,
                self._opening.ticket,
                tuple(parcel.places),
                list(pages),
                tuple(parcel.checksums),
            )

        # The followers are asked first, so that all ranks copy at the same time.
        others = self._group.ask(order, writes=pages)
        transfer = super().fetch(parcel, pages)
        transfer.landings.append(others)
        return transfer

    def close(self) -> None:
        self._opening.drop()
        super().close()
