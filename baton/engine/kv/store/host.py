"""The store of a pool in host memory. All of its work is done when the call returns."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch

from baton.engine.kernels import Kernels
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kv.layout import PageLayout
from baton.engine.kv.store import driver
from baton.protocol.errors import StartupError
from baton.protocol.store import DONE, Cut, PoolHandle, Queued, Ready, Region, StoreError

_PAGES_PER_COPY = 32
_NOT_ON_A_GPU = "this worker's pool is in host memory"


def pinned_pool(pages: int, layout: PageLayout, device: torch.device) -> torch.Tensor:
    """Allocate a pool on the host that `device`'s kernels can reach.

    It is pinned here because torch would round pinned memory up to a power of two.
    """
    shape = torch.Size((pages, *layout.shape))
    pool = Arena().take(shape.numel(), layout.stored_dtype).view(shape)
    if device.type == "cuda":
        try:
            driver.pin(device.index, pool.data_ptr(), pool.nbytes)
        except StoreError as error:
            raise StartupError(
                f"cannot pin HiSparse's pool on the host ({error}); lower --host-cache-tokens"
            ) from None
    return pool


def zero_tail(pool: torch.Tensor, layout: PageLayout, page: int, tokens: int) -> None:
    """`layout` is that of the page's own table."""
    layout.keys(pool)[page, :, :, tokens:].zero_()
    layout.values(pool)[page, :, :, tokens:].zero_()
    if layout.indexers:
        layout.index_keys(pool)[page, :, tokens:].zero_()


class HostPageStore:
    """The `PageStore` for a pool in host memory, which it reads in place.

    It owns no page: callers must hold the pages that they name.
    """

    on_device = False

    def __init__(self, pool: torch.Tensor, layout: PageLayout, kernels: Kernels) -> None:
        self.pages = len(pool)
        self.page_bytes = layout.page_bytes
        self.address = pool.data_ptr()
        self._pool = pool
        self._bytes = pool.flatten(1).view(torch.uint8)
        self._layout = layout
        self._kernels = kernels

    def wake_with(self, wake: Callable[[], object]) -> None:
        """Have `wake` called, on any thread, whenever queued work ends. Here none is queued."""

    def before_step(self) -> None:
        """Order the step that is about to run behind the edits so far. Here they have ended."""

    def twin(self) -> Self:
        """Make a store of the same pool for another thread."""
        return self

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        indices = torch.tensor([sources, targets], dtype=torch.int64)
        # The calls are few, since each costs the scheduling loop microseconds. They are also small,
        # since each makes a temporary.
        for at in range(0, len(sources), _PAGES_PER_COPY):
            some = slice(at, at + _PAGES_PER_COPY)
            self._bytes.index_copy_(
                0, indices[1, some], self._bytes.index_select(0, indices[0, some])
            )

    def clear(self, pages: Sequence[int]) -> None:
        self._bytes.numpy()[list(pages)] = 0

    def clear_tail(self, page: int, tokens: int, table: int = 0) -> None:
        zero_tail(self._pool, self._layout.of_table(table), page, tokens)

    def fence(self) -> Queued[None]:
        return DONE

    def start_checksums(self, pages: Sequence[int]) -> Queued[bytes]:
        return Ready(self.checksums(pages))

    def attach(self, memory: memoryview) -> Region:
        return _HostRegion(self, memory)

    def open_pool(self, handle: PoolHandle, size: int) -> Region:
        raise StoreError(_NOT_ON_A_GPU)

    def pin(self, memory: memoryview) -> Region:
        return self.attach(memory)

    def export(self) -> PoolHandle:
        raise StoreError(_NOT_ON_A_GPU)

    def checksums(self, pages: Sequence[int]) -> bytes:
        return self._kernels.checksums(self._pool, pages).tobytes()

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        pool = self._bytes.numpy()
        # Each run of consecutive pages becomes one view.
        starts = [i for i in range(len(pages)) if i == 0 or pages[i] != pages[i - 1] + 1]
        runs = pairwise([*starts, len(pages)])
        return [pool[pages[start] : pages[end - 1] + 1].ravel().data for start, end in runs]

    def write(self, pages: Sequence[int], contents: Sequence[memoryview], offset: int = 0) -> None:
        pool = self._bytes.numpy()
        for page, content in zip(pages, contents, strict=True):
            pool[page, offset : offset + content.nbytes] = np.frombuffer(content, np.uint8)


class _HostRegion:
    """Host memory beside a pool in host memory. NumPy does the copies, without the GIL."""

    opening = False
    error = None

    def __init__(self, store: HostPageStore, memory: memoryview) -> None:
        self._store = store
        self._memory = memory

    def copy_to_pool(self, places: Sequence[int], pages: Sequence[int], cut: Cut) -> Queued[None]:
        starts = (place * cut.their_page + cut.their_offset for place in places)
        contents = [self._memory[start : start + cut.size] for start in starts]
        self._store.write(pages, contents, cut.own_offset)
        return DONE

    def copy_from_pool(self, pages: Sequence[int], places: Sequence[int]) -> Queued[None]:
        pool = self._store._bytes.numpy()
        slots = np.frombuffer(self._memory, np.uint8).reshape(-1, self._store.page_bytes)
        for page, place in zip(pages, places, strict=True):
            slots[place] = pool[page]
        return DONE

    def close(self) -> None:
        self._memory = memoryview(b"")
