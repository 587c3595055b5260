"""The prefix cache, and the seam for tiers below the pool.

The cache holds items, each a few pages under a name:

    block        one block's pages in the full tables                named by its prefix's key
    checkpoint   a copy of the state that forgets, at a block's end   named by that key and a mark

`prefix.py` decides what a sequence reuses and leaves behind, `index.py` knows where each item is,
and `host.py` is a `Tier`. `exchange.py` lends items to other workers, and takes them in from those
and from the disk.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

from baton.protocol.outcome import Outcome

Item = tuple[bytes, Sequence[int]]
"""An item's name, and its pages in the pool."""

_KEY_BYTES = 32


def checkpoint_of(key: bytes) -> bytes:
    return key + b"c"


def key_of(name: bytes) -> bytes:
    return name[:_KEY_BYTES]


def is_checkpoint(name: bytes) -> bool:
    return len(name) > _KEY_BYTES


CopyPages = Callable[[list[int], list[int]], None]
"""Copies source pages to target pages within the pool, on every rank."""


class Tier(Protocol):
    """Storage that is slower and larger than the pool.

    No call blocks, and pages stay held until their copy ends.
    """

    counters: Counter[str]

    @property
    def usage(self) -> dict[str, int]: ...

    def __contains__(self, name: bytes, /) -> bool: ...

    def __iter__(self) -> Iterator[bytes]: ...

    def save(self, items: Sequence[Item]) -> tuple[Outcome | None, list[bytes]]:
        """Start copying evicted items, the least useful first. They can be loaded from now on.

        Return the copy, if any item was wanted, and the names of the items that were dropped to
        make room.
        """

    def load(self, items: Sequence[Item]) -> Outcome:
        """Start filling the given pages with each item's last pages. A bad checksum fails it."""

    def spare(self, names: Collection[bytes]) -> None:
        """Evict none of these until the next call."""

    def drop(self, name: bytes) -> None: ...

    def clear(self) -> None: ...


class Archive(Protocol):
    """Storage that other workers write to as well, so the index cannot know what it has."""

    def keep(self, names: list[bytes]) -> None:
        """Store a prefix's items in the background, from those that are still in the pool."""

    def forget(self, names: list[bytes]) -> None: ...
