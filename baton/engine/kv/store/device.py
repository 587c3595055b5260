"""The store of a pool on a GPU. It queues work on streams of its own, and the loop polls.

    edits      ── copy ── clear_tail ──┬──────────────
    steps      ── step ────────────────┼─▶ step ──────     waits for edits, never for transfers
    transfers  ── checksums ── copy ───┼─▶ checksums ─
    host tier  ── save ────────────────┴─▶ load ──────

Nothing here waits for a step. A page reaches the store only after the loop has the output of the
step that wrote it, and by then that step has ended on every rank.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
import torch

from baton.engine.kernels import Kernels
from baton.engine.kv.layout import PageLayout
from baton.engine.kv.store import driver
from baton.engine.kv.store.host import HostPageStore, zero_tail
from baton.engine.kv.store.regions import DeviceRegion, Words, peer_words, pinned_words, queue_move
from baton.engine.kv.store.streams import ORDINARY, URGENT, StoreStream
from baton.protocol.store import DONE, Cut, PoolHandle, Queued, Ready


class DevicePageStore(HostPageStore):
    """The `PageStore` for a pool on a GPU. It owns the streams of edits and of transfers."""

    on_device = True

    def __init__(self, pool: torch.Tensor, layout: PageLayout, kernels: Kernels) -> None:
        super().__init__(pool, layout, kernels)
        self._words = self._bytes.view(-1).view(torch.int64)
        self._edits = StoreStream(pool.device, URGENT)
        self._transfers = StoreStream(pool.device, URGENT, behind=self._edits)
        self._warm_up()

    def wake_with(self, wake: Callable[[], object]) -> None:
        self._transfers.wake_with(wake)

    def before_step(self) -> None:
        self._edits.go_first()

    def twin(self) -> Self:
        """The twin has its own stream of transfers, so no hand-off is queued behind its copies."""
        twin = copy.copy(self)
        twin._transfers = StoreStream(self._pool.device, ORDINARY, behind=self._edits)
        return twin

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            self._copy_within(self._words, sources, targets)

    def clear(self, pages: Sequence[int]) -> None:
        # Copies of one cleared page take a single launch, however many there are.
        with self._edits.queueing():
            self._pool[pages[0]].zero_()
        self.copy([pages[0]] * (len(pages) - 1), pages[1:])

    def clear_tail(self, page: int, tokens: int, table: int = 0) -> None:
        with self._edits.queueing():
            zero_tail(self._pool, self._layout.of_table(table), page, tokens)

    def fence(self) -> Queued[None]:
        if self._edits.idle:
            return DONE
        # The waker watches only the transfers, so an empty one stands for the edits before it.
        with self._transfers.queueing():
            pass
        return self._transfers.so_far(lambda: None)

    def start_checksums(self, pages: Sequence[int]) -> Queued[bytes]:
        # The import is here because a worker on a CPU may have no Triton.
        from baton.engine.kernels.gpu.checksum import launch_checksums

        if not pages:
            return Ready(b"")
        stream = self._transfers
        with stream.queueing():
            sums = launch_checksums(self._pool, stream.upload(list(pages)))
            on_host = stream.host_tensor(*sums.shape)
            on_host.copy_(sums, non_blocking=True)
        return stream.so_far(lambda: on_host.numpy().tobytes())

    def attach(self, memory: memoryview) -> DeviceRegion:
        return self._region(pinned_words(self._pool.device, memory))

    def open_pool(self, handle: PoolHandle, size: int) -> DeviceRegion:
        return self._region(peer_words(self._pool.device, handle, size))

    def pin(self, memory: memoryview) -> DeviceRegion:
        region = self.attach(memory)
        region.wait_until_open()
        return region

    def export(self) -> PoolHandle:
        return driver.export(self._pool.device.index, self.address, self._pool.nbytes)

    def checksums(self, pages: Sequence[int]) -> bytes:
        return self.start_checksums(pages).result()

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        staged = self._transfers.host_tensor(len(pages), self.page_bytes, dtype=torch.uint8)
        with self._transfers.queueing():
            for row, page in enumerate(pages):
                staged[row].copy_(self._bytes[page], non_blocking=True)
        return self._transfers.so_far(lambda: [staged.numpy().ravel().data]).result()

    def write(self, pages: Sequence[int], contents: Sequence[memoryview], offset: int = 0) -> None:
        staged = self._transfers.host_tensor(len(pages), self.page_bytes, dtype=torch.uint8)
        with self._transfers.queueing():
            for row, (page, content) in enumerate(zip(pages, contents, strict=True)):
                part = slice(offset, offset + content.nbytes)
                staged.numpy()[row, part] = np.frombuffer(content, np.uint8)
                self._bytes[page, part].copy_(staged[row, part], non_blocking=True)
        self._transfers.so_far(lambda: None).result()

    def _copy_within(self, words: Words, sources: Sequence[int], targets: Sequence[int]) -> None:
        whole = Cut.whole(self.page_bytes)
        queue_move(self._edits, words, sources, words, targets, whole, self.page_bytes)

    def _region(self, opener: AbstractContextManager[Words]) -> DeviceRegion:
        return DeviceRegion(self._words, self.page_bytes, self._transfers, opener)

    def _warm_up(self) -> None:
        """Compile and load the edits' kernels on scratch pages, since loading one may wait."""
        with self._edits.queueing():
            scratch = self._pool.new_zeros((2, *self._layout.shape))
            zero_tail(scratch, self._layout, 0, 1)
            scratch[0].zero_()
        self._copy_within(scratch.view(-1).view(torch.int64), [0], [1])
        if self._pool.is_cuda:
            # This also ends whatever the model's own warm-up still does to the pool.
            torch.cuda.synchronize(self._pool.device)
