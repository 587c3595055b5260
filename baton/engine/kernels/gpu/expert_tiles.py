"""Which rows a program of an expert's product has. `experts.py` says what a pair is."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Routes(NamedTuple):
    topk_ids: torch.Tensor
    pairs: torch.Tensor
    """This lists the pairs' numbers in order of expert."""
    starts: torch.Tensor
    """This says where each expert's pairs start in that list, and then where the last ends."""

    def most_tiles(self, rows: int) -> int:
        return len(self.pairs) // rows + min(len(self.starts) - 1, len(self.pairs))


@triton.jit
def find_tile(
    starts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's expert, or EXPERTS or more if it is spare, and its number among that one's."""
    experts = tl.arange(0, PADDED_EXPERTS)
    begins = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    tiles = (ends - begins + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    return tl.sum(earlier.to(tl.int64), 0), tile - tl.sum(tl.where(earlier, tiles, 0), 0)


@triton.jit
def pairs_of_tile(
    pairs: tl.tensor, starts: tl.tensor, expert: tl.tensor, number: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the numbers of a tile's pairs, and which of its rows have one."""
    places = tl.load(starts + expert) + number * ROWS + tl.arange(0, ROWS)
    present = places < tl.load(starts + expert + 1)
    return tl.load(pairs + places, mask=present, other=0).to(tl.int64), present
