"""`--transport zmq`: pages travel behind their `Chunk` on the link itself, sent straight from the pool."""

from collections.abc import Hashable, Sequence

from protocol.messages import Offer
from transport.movers import Finished, PageStore, Parcel, Route


class InlineSource:
    offer = Offer()

    def __init__(self, store: PageStore) -> None:
        self._store = store

    def expose(self, pages: Sequence[int], peer: Hashable) -> Parcel:
        return Parcel(payload=self._store.read(pages))


class InlineRoute(Route):
    def __init__(self, store: PageStore, offer: Offer) -> None:
        self._store = store

    def fetch(self, parcel: Parcel, pages: Sequence[int]) -> Finished:
        if [content.nbytes for content in parcel.payload] != [self._store.page_bytes] * len(pages):
            return Finished("a chunk is not whole")
        self._store.write(pages, parcel.payload)
        return Finished()
