"""`--transport shm`: the receiver copies pages out of the sender's shared memory."""

from collections.abc import Hashable, Sequence

from baton.protocol.orders import Offer
from baton.protocol.store import Cut, PageStore
from baton.transport.movers import (
    CHUNK_BYTES,
    DEVICE_CHUNK_BYTES,
    Connection,
    Parcel,
    pages_in,
    segment,
)
from baton.transport.movers.mapped import MappedConnection, require_same_host
from baton.transport.movers.staging import Staging

_STAGED_CHUNKS = 8
"""A peer's share of these is two, so one is filled while the other is read."""


class SharedPoolSource:
    """The source for a pool that is itself in shared memory, so that a page is copied once."""

    def __init__(self, store: PageStore, pool: segment.Segment) -> None:
        self.offer = Offer(where=segment.ipc_namespace(), handle=pool.id, pages=store.pages)

    def expose(self, pages: Sequence[int], peer: Hashable) -> Parcel:
        return Parcel(len(pages), pages)


class StagingSource:
    """The source for any other pool. Pages wait for the receiver in slots of shared memory."""

    def __init__(self, store: PageStore, slots: int | None = None) -> None:
        chunk_bytes = DEVICE_CHUNK_BYTES if store.on_device else CHUNK_BYTES
        slots = slots or _STAGED_CHUNKS * pages_in(chunk_bytes, store)
        shared = segment.create(slots * store.page_bytes)
        self.offer = Offer(where=segment.ipc_namespace(), handle=shared.id, pages=slots)
        self._staging = Staging(store, shared.memory)

    def expose(self, pages: Sequence[int], peer: Hashable) -> Parcel:
        return self._staging.download(pages, peer)


def connect_shm(store: PageStore, offer: Offer, cut: Cut) -> Connection:
    require_same_host(offer)
    # A GPU copies straight from the segment once it is pinned. Not every card can pin a read-only
    # mapping, so there it is writable, though nothing writes to it.
    memory = segment.attach(offer.handle, offer.pages * cut.their_page, writable=store.on_device)
    return MappedConnection(store.attach(memory), offer, cut)
