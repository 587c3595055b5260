"""A worker's pages as hand-offs see them: a sender exposes them, and a receiver fetches them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from baton.protocol.orders import Offer
from baton.protocol.ranks import Shard
from baton.protocol.store import DONE, Queued
from baton.transport.handoff.connection import RankConnection
from baton.transport.links.link import Flight
from baton.transport.movers import Movers, PageStore, Parcel


class TestPage(Struct, frozen=True):
    """A sending rank's page for test transfers."""

    offers: dict[str, Offer]
    """Where each mover finds this rank's pages."""
    checksums: bytes


@dataclass(eq=False)
class Exposure:
    """A parcel on its sender, from when it is being made ready until it is released."""

    parcel: Parcel
    own: Queued[bytes | None]
    """This rank's checksums or, without those, a fence behind its edits of the pages."""
    flight: Flight | None = None
    """The payload on its way out, once it has been sent."""
    error: None = None

    @property
    def done(self) -> bool:
        """Whether a receiver may be told of it. Until then, the device may read its pages."""
        return self.parcel.staged.done and self.own.done

    @property
    def in_use(self) -> bool:
        """Whether the device or the link may still use what was set aside for it."""
        return not self.done or (self.flight is not None and not self.flight.done)

    @property
    def checksums(self) -> list[bytes]:
        """Once `done`, an entry for each rank. With checksums off, each is empty."""
        return [self.own.result() or b""]

    def release(self) -> None:
        self.parcel.release()


class Pages:
    """One rank's KV heads of every page, with the movers that can carry them.

    On rank 0, `worker/tp/pages.py` extends each method to all ranks, so a hand-off is the same at
    any tensor-parallel size.
    """

    def __init__(self, store: PageStore, movers: Movers, shard: Shard, kv_heads: int) -> None:
        """`kv_heads` is the whole model's number."""
        self.store = store
        self.movers = movers
        self.shard = shard
        self.kv_heads = kv_heads
        self.followers_test_pages: Sequence[TestPage] = ()

    def page_bytes_at(self, tp_size: int) -> int:
        """The size of a page over all the ranks of a worker that has `tp_size` of them."""
        head_bytes = self.store.page_bytes // len(self.shard.part(self.kv_heads))
        return tp_size * len(Shard(0, tp_size).part(self.kv_heads)) * head_bytes

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.store.copy(sources, targets)

    def clear(self, pages: Sequence[int]) -> None:
        self.store.clear(pages)

    def clear_tail(self, page: int, tokens: int, table: int) -> None:
        self.store.clear_tail(page, tokens, table)

    def expose(self, mover: str, pages: Sequence[int], peer: int, checksums: bool) -> Exposure:
        """Start making as many of the first `pages` ready as there is room for, which may be none.

        `peer` is any number that tells receivers apart.
        """
        parcel = self.movers.sources[mover].expose(pages, peer)
        if not parcel.count:
            return Exposure(parcel, DONE)
        if checksums:
            return Exposure(parcel, self.store.start_checksums(pages[: parcel.count]))
        return Exposure(parcel, self.store.fence())

    def connect(self, transport: str, offers: tuple[Offer, ...]) -> RankConnection:
        """Connect to a sender, given an offer from each of its ranks, or raise `MoverError`."""
        return RankConnection(self.store, self.movers, self.shard, self.kv_heads, transport, offers)

    def make_test_page(self) -> tuple[TestPage, dict[str, Parcel]]:
        """Fill the pool's spare page with noise, and expose it for good through every mover.

        This waits for the device, so it belongs to start-up.
        """
        page = [self.store.pages - 1]
        self.store.write(page, [memoryview(os.urandom(self.store.page_bytes))])
        offers = {name: source.offer for name, source in self.movers.sources.items()}
        parcels = {
            name: source.expose(page, "test") for name, source in self.movers.sources.items()
        }
        for parcel in parcels.values():
            parcel.staged.result()
        return TestPage(offers, self.store.checksums(page)), parcels
