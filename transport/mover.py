"""The seam for ways of moving page bytes. A mover knows nothing of the hand-off's rules."""

from collections.abc import Sequence
from typing import Protocol

from protocol.messages import Chunk
from transport.link import Flight, Link, Payload


class PageStore(Protocol):
    """A worker's pool, as bytes."""

    page_bytes: int

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        """Views that may be of the pool itself, so the pages must not change while they are in use."""

    def write(self, pages: Sequence[int], contents: Sequence[memoryview]) -> None: ...

    def checksums(self, pages: Sequence[int]) -> bytes:
        """One for each page and KV head."""

    def clear_tail(self, page: int, tokens: int) -> None:
        """Zero all but a page's first `tokens` tokens."""


class Mover(Protocol):
    name: str

    def send(self, link: Link, chunk: Chunk, pages: Sequence[int]) -> Flight | None:
        """Start moving `pages`, and see that `chunk` reaches the receiver no sooner than they do."""

    def land(self, pages: Sequence[int], payload: Payload) -> bool:
        """Put a chunk's bytes in the receiver's `pages`. False if they are not whole."""


class ZmqMover:
    """Pages travel behind their `Chunk` on the link itself, sent straight from the pool.

    Only `land` writes to the receiver's pool, and only for a live hand-off, so no byte can arrive late and no page
    needs quarantine.
    """

    name = "zmq"

    def __init__(self, store: PageStore) -> None:
        self._store = store

    def send(self, link: Link, chunk: Chunk, pages: Sequence[int]) -> Flight | None:
        return link.send(chunk, self._store.read(pages))

    def land(self, pages: Sequence[int], payload: Payload) -> bool:
        whole = len(payload) == len(pages) and all(content.nbytes == self._store.page_bytes for content in payload)
        if whole:
            self._store.write(pages, payload)
        return whole
