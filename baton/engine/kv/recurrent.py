"""Where a sequence's recurrent state lies in the pool's pages.

A recurrence cannot be rewound, but steps guess and run ahead. So the state is kept in *frames*,
each for one block of tokens:

    snapshot   the matrices and the convolution's tail, as they were at the block's start
    records    what each of the block's tokens has added since

A token is computed from the snapshot and the earlier records, which is the chunked form with one
block as the chunk. The records of rejected tokens are written over, just as their KV is.

A sequence has two frames, and block b uses frame b % 2. So it can go on from any position in the
last two blocks that its steps have reached, where reaching a block's start counts.

A frame is a list of pages: the snapshot's, which are all that a checkpoint needs, then the
records'. Each head of those pages holds an equal share of the recurrent heads, so ranks exchange
them as they do KV heads. Over the frame's pages, one head is a flat array of floats:

    float i lies in page frame[i // page_floats], at i % page_floats within that head
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from baton.engine.loading.config import Recurrence
from baton.protocol.errors import StartupError

FRAMES = 2
_PAGE_SIZES = range(4, 65)
"""Two frames must have room for the steps in flight, and the kernels hold a block in registers."""


class FramePlace(NamedTuple):
    """Where each of one layer's arrays starts in a frame, in floats.

    The counts of heads are those of one share. No vector crosses the end of a page.
    """

    matrices: int
    """[value heads, key_dim] vectors of value_dim."""
    tail_keys: int
    """[conv_width - 1, 2 * key heads] vectors of key_dim: the convolution's last inputs before the
    block, the oldest token first. Each token has its queries and then its keys."""
    tail_values: int
    """[conv_width - 1, value heads] vectors of value_dim."""
    input_keys: int
    """[page_size, 2 * key heads] vectors of key_dim: the convolution's inputs within the block."""
    input_values: int
    """[page_size, value heads] vectors of value_dim."""
    keys: int
    """[key heads, page_size] vectors of key_dim: each token's key, as the recurrence takes it."""
    updates: int
    """[value heads, page_size] vectors of value_dim: each token's `update` in `Kernels.recur`."""
    decays: int
    """[value heads, page_size] floats: the logarithm of the decay from the block's start up to and
    including each token."""


_SNAPSHOT_ARRAYS = FramePlace._fields.index("input_keys")


@dataclass(frozen=True)
class FrameLayout:
    """The shape of a frame. It is the same at any number of ranks."""

    share: Recurrence
    """One head of a page holds this part of each recurrent layer."""
    layers: tuple[int, ...]
    """The model's recurrent layers."""
    page_size: int
    page_floats: int
    """This many floats of each head of a page are used, from its start."""

    @classmethod
    def fitting(
        cls, whole: Recurrence, layers: Sequence[int], heads: int, page_size: int, head_bytes: int
    ) -> "FrameLayout":
        """Lay a frame out over pages that have `heads` heads over all ranks."""
        share = replace(
            whole, key_heads=whole.key_heads // heads, value_heads=whole.value_heads // heads
        )
        vectors = math.lcm(whole.key_dim, whole.value_dim)
        page_floats = head_bytes // 4 // vectors * vectors
        if page_size not in _PAGE_SIZES or not page_floats:
            raise StartupError(
                f"--block-size {page_size} does not suit this model's recurrent state; use 16 to 64"
            )
        return cls(share, tuple(layers), page_size, page_floats)

    @cached_property
    def snapshot_pages(self) -> int:
        return self._pages_of(self._sizes[:_SNAPSHOT_ARRAYS])

    @cached_property
    def pages(self) -> int:
        """The number of pages in a frame."""
        return self.snapshot_pages + self._pages_of(self._sizes[_SNAPSHOT_ARRAYS:])

    @property
    def floats(self) -> int:
        """How many floats of one head of a frame are in use."""
        return len(self.layers) * sum(self._sizes)

    def place(self, layer: int) -> FramePlace:
        """Find the arrays of a layer, by the model's own number for it."""
        sizes = self._sizes
        parts = (
            (0, sizes[:_SNAPSHOT_ARRAYS]),
            (self.snapshot_pages * self.page_floats, sizes[_SNAPSHOT_ARRAYS:]),
        )
        starts = []
        for origin, arrays in parts:
            first = origin + self.layers.index(layer) * sum(arrays)
            starts += [first + sum(arrays[:index]) for index in range(len(arrays))]
        return FramePlace(*starts)

    @cached_property
    def _sizes(self) -> FramePlace:
        """The floats in each of a layer's arrays, padded so that the next one's vectors align."""
        share, tokens = self.share, self.page_size
        keys = share.key_heads * share.key_dim
        values = share.value_heads * share.value_dim
        tail = share.conv_width - 1
        exact = FramePlace(
            matrices=share.key_dim * values,
            tail_keys=tail * 2 * keys,
            tail_values=tail * values,
            input_keys=tokens * 2 * keys,
            input_values=tokens * values,
            keys=tokens * keys,
            updates=tokens * values,
            decays=tokens * share.value_heads,
        )
        vectors = math.lcm(share.key_dim, share.value_dim)
        return FramePlace(*(-(-size // vectors) * vectors for size in exact))

    def _pages_of(self, arrays: Sequence[int]) -> int:
        return -(-len(self.layers) * sum(arrays) // self.page_floats)
