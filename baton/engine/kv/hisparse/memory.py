"""One rank's device memory under HiSparse. `Kernels.attend_latent` says how a step fills it."""

import numpy as np
import torch

from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.kv.layout import PageLayout
from baton.engine.runner.batch import Batch

EMPTY = -1


class DeviceBuffers:
    """Owns HiSparse's memory on the device.

    That is an LRU buffer of latents for each running sequence, scratch for spans of several tokens,
    and a copy of the index keys if they fit. `BufferAllocator` decides who has which buffer.
    """

    def __init__(
        self, sizes: Sizes, layout: PageLayout, host_pool: torch.Tensor, device: torch.device
    ) -> None:
        self.sizes = sizes
        slots = torch.Size((sizes.buffers, layout.layers, sizes.buffer_tokens))
        self.first_scratch_row = slots.numel()
        rows = self.first_scratch_row + sizes.scratch_rows
        # The extra rows are for the CPU's tiles, which read whole vectors and so past the end.
        self.latents = torch.empty(
            (rows + 64) * layout.head_dim, dtype=layout.stored_dtype, device=device
        )
        """This has a row for each slot of `held`, and then the rows of scratch."""
        self.held = torch.empty(slots, dtype=torch.int32, device=device)
        """Each [buffer, layer, slot] names the position whose latent is there, or is `EMPTY`."""
        self.order = torch.empty_like(self.held)
        """This lists each buffer's and layer's slots, the least recently used first."""
        self.tally = torch.zeros((sizes.buffers, 2), dtype=torch.int64, device=device)
        """Each buffer counts its lookups and its misses here. Only a span's first token counts."""
        self._paged_keys = self.index_keys = layout.index_keys(host_pool)
        if sizes.index_keys_on_device:
            self.index_keys = torch.empty(
                self._paged_keys.shape, dtype=layout.stored_dtype, device=device
            )
        self._leases = np.full(sizes.buffers, -1)
        self._layout = layout
        pinned = device.type == "cuda"
        self._copied_tally = torch.zeros(self.tally.shape, dtype=torch.int64, pin_memory=pinned)

    def totals(self) -> list[int]:
        """Return the lookups and the misses of all buffers together.

        On a GPU they are a step old, so that asking never waits for a step.
        """
        counts = self._copied_tally if self.tally.is_cuda else self.tally
        totals: list[int] = counts.numpy().sum(0).tolist()
        return totals

    def prepare(self, batch: Batch) -> None:
        """Make the buffers ready for a step.

        A buffer that has changed hands is emptied, and its new sequence's index keys are fetched.
        """
        if len(batch.leases) != len(batch.row_starts) - 1:
            raise ValueError("a span has no room on the device")
        self._copied_tally.copy_(self.tally, non_blocking=True)
        buffers, leases, _ = batch.leases.T
        for span in np.flatnonzero(self._leases[buffers] != leases):
            buffer = buffers[span]
            self.held[buffer] = EMPTY
            self.order[buffer] = torch.arange(self.sizes.buffer_tokens, device=self.order.device)
            if self.sizes.index_keys_on_device:
                blocks = self._layout.pages_for(int(batch.positions[batch.row_starts[span]]))
                self._fetch_index_keys(batch.pages[batch.page_starts[span] :, 0][:blocks].tolist())
        self._leases[buffers] = leases

    def _fetch_index_keys(self, pages: list[int]) -> None:
        # A page's keys are one piece of pinned memory, so the host need not wait for their copy.
        for page in pages:
            self.index_keys[page].copy_(self._paged_keys[page], non_blocking=True)
