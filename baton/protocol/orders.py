"""What the ranks of one worker say to each other, and to the ranks of another.

Rank 0 decides everything and sends orders. A follower carries them out in turn on its own pages,
which have the same numbers as rank 0's, and replies to each order that has a ticket. It never
decides, so it cannot fall out of step.
"""

from typing import Literal

from msgspec import Struct

from baton.protocol.store import PoolHandle


class Tagged(Struct, tag=True, frozen=True):
    """The base of every message. On the wire, its class name is its tag."""


class Offer(Struct, frozen=True, omit_defaults=True):
    """Where a mover finds a sender's pages. What each field means is the mover's own business."""

    where: str = ""
    handle: int = 0
    pages: int = 0
    protocol: str = ""
    name: str = ""
    pool: PoolHandle | None = None
    on_device: bool = False


class Lead(Tagged, frozen=True):
    """Rank 0's first message. The token, agreed at the start, tells it from any other dialer."""

    token: str


class Compute(Tagged, frozen=True):
    """Run a step's forward pass. The fields are `ModelInput`'s, with arrays as int32 bytes."""

    slots: bytes
    starts: bytes
    lengths: bytes
    logit_counts: bytes
    tokens: bytes
    leases: bytes
    new_pages: list[tuple[int, int, bytes, bytes]]


class CopyPages(Tagged, frozen=True):
    """Copy pages within the pool."""

    sources: list[int]
    targets: list[int]


class ClearPages(Tagged, frozen=True):
    pages: list[int]


class ClearTail(Tagged, frozen=True):
    """Zero all but the first `tokens` tokens of a page of this page table."""

    page: int
    tokens: int
    table: int


class HostCopy(Tagged, frozen=True):
    """Copy between pool pages and host tier slots. A stamp names the save that filled a slot."""

    ticket: int
    load: bool
    pages: list[int]
    slots: list[int]
    stamps: list[int]


DiskAction = Literal["touch", "copy", "write", "load", "remove", "clear"]
"""A `copy` takes pages out of the pool, and the next `write` puts those on disk."""


class DiskWork(Tagged, frozen=True):
    """Act on this rank's heads of the named items on disk. To copy or load, each has its pages."""

    ticket: int
    action: DiskAction
    items: list[tuple[bytes, list[int]]]


class Expose(Tagged, frozen=True):
    """Make pages ready for a receiver, and report their checksums if those are wanted."""

    ticket: int
    mover: str
    peer: int
    pages: list[int]
    checksums: bool


class Connect(Tagged, frozen=True):
    """Connect to each sending rank that has heads for this one. `offers` has every rank's."""

    ticket: int
    transport: str
    offers: tuple[Offer, ...]


class Fetch(Tagged, frozen=True):
    """Bring this rank's heads into `pages`, and verify them if the sender gave checksums."""

    ticket: int
    connection: int
    """The ticket of the `Connect` order."""
    places: tuple[int, ...]
    pages: list[int]
    checksums: tuple[bytes, ...]


class Drop(Tagged, frozen=True):
    """Undo an earlier order: release its pages, close its connection, or try to stop its fetch."""

    ticket: int


class Reply(Tagged, frozen=True):
    """Follower to rank 0. With `done`, nothing more of that order will touch a page."""

    ticket: int
    done: bool
    error: str | None = None
    checksums: bytes = b""


class Pull(Tagged, frozen=True):
    """Receiving rank to sending rank, under `--transport zmq`: asks for one byte range of pages."""

    number: int
    places: tuple[int, ...]
    offset: int
    size: int


class Pulled(Tagged, frozen=True):
    """The answer to a `Pull`. The bytes follow this message."""

    number: int


BetweenRanks = (
    Lead
    | Compute
    | CopyPages
    | ClearPages
    | ClearTail
    | HostCopy
    | DiskWork
    | Expose
    | Connect
    | Fetch
    | Drop
    | Reply
    | Pull
    | Pulled
)
