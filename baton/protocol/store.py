"""A pool as bytes: the seam between the engine, which owns the memory, and the transports.

On a GPU, a store only queues its work, in this order:

    edits       copy, clear, clear_tail       before every later step and transfer
    transfers   checksums, regions' copies    one after another, and beside the steps

Nothing else is ordered. So the caller holds a transfer's pages and slots until it is `done`, and
asks for a `fence` before a network card or another process touches a page. On a CPU, all work is
done when the call returns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

_T_co = TypeVar("_T_co", covariant=True)


class Queued(Protocol[_T_co]):
    """Work that a store has started. It cannot be recalled."""

    @property
    def done(self) -> bool: ...

    def result(self) -> _T_co:
        """Wait for the work and return what it gave. An event loop calls this only once `done`."""


@dataclass(frozen=True)
class Ready(Generic[_T_co]):
    """Work that was over before its call returned."""

    value: _T_co
    done: bool = True

    def result(self) -> _T_co:
        return self.value


DONE = Ready(None)


class StoreError(Exception):
    """The device's driver refused to pin, export or map memory. The message says why."""


class Cut(NamedTuple):
    """The bytes of each sender's page that a connection brings, and their place in our page."""

    their_page: int
    their_offset: int
    own_offset: int
    size: int

    @classmethod
    def whole(cls, page_bytes: int) -> "Cut":
        return cls(page_bytes, 0, 0, page_bytes)


@dataclass(frozen=True)
class PoolHandle:
    """What another process of this host needs to map a pool that is on a GPU."""

    card: str
    """The GPU's UUID. Its number differs between processes, with CUDA_VISIBLE_DEVICES."""
    allocation: bytes
    """CUDA's handle of the whole allocation in which the pool lies."""
    offset: int


class Region(Protocol):
    """Memory outside the pool that a store copies pages to or from. A *place* is a page of it."""

    @property
    def opening(self) -> bool:
        """Whether it is still being pinned or mapped. Until then, nothing may be copied."""

    @property
    def error(self) -> str | None:
        """Why it could not be opened."""

    def copy_to_pool(
        self, places: Sequence[int], pages: Sequence[int], cut: Cut
    ) -> Queued[None]: ...

    def copy_from_pool(self, pages: Sequence[int], places: Sequence[int]) -> Queued[None]: ...

    def close(self) -> None:
        """Let go of the memory as soon as the queued copies have ended. This does not wait."""


class PageStore(Protocol):
    """One rank's pool. Its last page belongs to no request, and serves test transfers."""

    pages: int
    page_bytes: int
    address: int
    on_device: bool

    # These never wait for a device.

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None: ...

    def clear(self, pages: Sequence[int]) -> None:
        """Zero one or more pages."""

    def clear_tail(self, page: int, tokens: int, table: int = 0) -> None:
        """Zero all but the first `tokens` tokens of a page, which belongs to this page table."""

    def fence(self) -> Queued[None]:
        """Return work that is done once every edit so far has ended."""

    def start_checksums(self, pages: Sequence[int]) -> Queued[bytes]:
        """Start taking a checksum of each page and KV head."""

    def attach(self, memory: memoryview) -> Region:
        """Start opening host memory for copies. A GPU pins it, for which it must be writable."""

    def open_pool(self, handle: PoolHandle, size: int) -> Region:
        """Start mapping `size` bytes of another process's pool, to copy from."""

    # On a GPU these wait, so there they are for start-up and for threads other than the loop's.

    def pin(self, memory: memoryview) -> Region:
        """Open host memory for copies, or raise `StoreError`."""

    def export(self) -> PoolHandle:
        """Let other processes map the pool, or raise `StoreError`."""

    def checksums(self, pages: Sequence[int]) -> bytes: ...

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        """Return the pages' bytes, in views of whole pages.

        The views may be of the pool itself, and those pages must then not change.
        """

    def write(self, pages: Sequence[int], contents: Sequence[memoryview], offset: int = 0) -> None:
        """Write each of `contents` at `offset` bytes into its page."""
