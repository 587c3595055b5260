"""Which pages a sequence needs.

Its `pages` have a row for each block of tokens, and a column for each page table.

    block     0   1   2   3   4   5   6
    full      a   b   c   d   e   f   g       grows with the sequence, and can be shared
    window    p   q   r   s   p   q   r       a ring, always the sequence's own

A model with no sliding window has one full table and nothing else. With recurrent layers, a
sequence also has two frames, which are always its own (`recurrent.py`).
"""

from dataclasses import dataclass

import numpy as np

from baton.engine.kv.recurrent import FRAMES
from baton.engine.runner.batch import Indices
from baton.protocol.prefix import CachedBlocks, blocks_for


@dataclass(frozen=True)
class Tables:
    """The shape of every sequence's page tables on one worker, and the arithmetic on them."""

    page_size: int
    full: int = 1
    """The number of tables for full-attention layers."""
    windowed: int = 0
    """The number of tables for sliding-window layers."""
    window: int = 0
    stride: int = 2**30
    """The most tokens of one sequence in flight. A ring has room for them beside the window."""
    frame: int = 0
    """The number of pages in a frame of recurrent state."""
    snapshot: int = 0
    """This many of them, the first, hold its snapshot."""

    @property
    def forgets(self) -> bool:
        """Whether some state is written over, so that a prefix can go on only from a checkpoint."""
        return bool(self.windowed or self.frame)

    @property
    def checkpoint_pages(self) -> int:
        """The most pages in a checkpoint."""
        return self.snapshot + self.reach * self.windowed

    def checkpoint_size(self, block: int) -> int:
        """The number of pages in the checkpoint at `block`'s start."""
        return self.snapshot + min(block, self.reach) * self.windowed

    @property
    def frame_pages(self) -> int:
        """The number of pages in all of a sequence's frames."""
        return FRAMES * self.frame

    @property
    def count(self) -> int:
        return self.full + self.windowed

    @property
    def reach(self) -> int:
        """How many earlier blocks a block's first token sees in a window layer."""
        return max(1, self.blocks_for(self.window - 1))

    @property
    def ring(self) -> int:
        """The number of pages in a window table, after which they repeat."""
        return self.reach + 1 + self.blocks_for(self.stride - 1)

    def blocks_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.page_size)

    def pages_in(self, blocks: int) -> int:
        in_rings = min(blocks, self.ring) * self.windowed if self.windowed else 0
        return blocks * self.full + in_rings + self.frame_pages

    def pages_to_add(self, blocks: int) -> int:
        """How many new pages it takes to give a sequence of `blocks` blocks one more."""
        return self.count if self.windowed and blocks < self.ring else self.full

    def pages_for(self, tokens: int) -> int:
        return self.pages_in(self.blocks_for(tokens))

    def longest(self, pages: int, context: int) -> int:
        """The most tokens that one sequence can have in a pool of `pages`."""
        fills_rings = self.windowed and pages >= self.pages_in(self.ring)
        pages = max(0, pages - self.frame_pages)
        if not fills_rings:
            return pages // self.count * self.page_size
        if not self.full:
            return max(context, pages // self.count * self.page_size)
        return (pages - self.ring * self.windowed) // self.full * self.page_size

    def grown(self, pages: Indices, blocks: int, fresh: list[int]) -> Indices:
        """Return `pages` extended to `blocks` rows, with the new pages taken from `fresh`.

        In `fresh`, the full tables' pages come first, block by block.
        """
        old = len(pages)
        for_full = (blocks - old) * self.full
        rows = np.array(fresh[:for_full], np.int32).reshape(blocks - old, self.full)
        if self.windowed:
            ring = np.array(fresh[for_full:], np.int32).reshape(-1, self.windowed)
            if old:
                ring = np.concatenate([pages[: self.ring, self.full :], ring])
            rows = np.hstack([rows, ring[np.arange(old, blocks) % self.ring]])
        return np.concatenate([pages, rows]) if old else rows

    def in_blocks(self, pages: Indices, first: int, end: int) -> list[int]:
        """The full tables' pages of these blocks."""
        found: list[int] = pages[first:end, : self.full].ravel().tolist()
        return found

    def in_window(
        self, pages: Indices, block: int, since: int = 0, until: int | None = None
    ) -> list[int]:
        """The window pages needed to go on from `block`, among the blocks `since` to `until`."""
        first = max(since, block - self.reach, 0)
        end = block if until is None else until
        found: list[int] = pages[first:end, self.full :].ravel().tolist()
        return found

    def in_frame(self, frames: Indices, block: int) -> list[int]:
        """The pages of recurrent state that are needed to go on from within `block`."""
        return frames[block % FRAMES].tolist() if self.frame else []

    def in_snapshot(self, frames: Indices, block: int) -> list[int]:
        """Those that are needed to go on from its start."""
        return self.in_frame(frames, block)[: self.snapshot]

    def furthest_end(self, position: int) -> int:
        """How far a span may reach while the frames must be able to go on from `position`.

        It stops short of the block that would reuse that frame, and leaves room for the one token
        that overlap scheduling may plan behind it.
        """
        return (position // self.page_size + FRAMES) * self.page_size - 2

    def to_transfer(
        self, pages: Indices, frames: Indices, held: CachedBlocks, tokens: int
    ) -> list[int]:
        """The pages, in order, that a receiver with `held` lacks to go on after `tokens`."""
        blocks = self.blocks_for(tokens)
        last = tokens // self.page_size
        full = self.in_blocks(pages, held.full, blocks)
        return full + self.in_window(pages, last, held.blocks, blocks) + self.in_frame(frames, last)
