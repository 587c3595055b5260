"""Matrix products over packed weights.

A weight's output columns are cut into panels of PANEL_COLUMNS, and a panel is stored depth by depth, so that a tile
reads it as one forward stream. Within a panel:

    float32, float16          [depth][column]
    bfloat16                  [depth][lane][2]        columns `lane` and `lane + LANES` share a word
    bfloat16 with a dot unit  [depth / 2][column][2]  two neighbouring depths share a word
"""

from typing import Any

import numpy as np
import torch

from engine.kernels.cpu.primitives import address_of, advance, load, pointer, store
from engine.kernels.cpu.target import HAS_BFLOAT16_DOT, LANES, kernel
from engine.kernels.cpu.tile import PANEL_COLUMNS, TILE_COLUMNS, TILE_ROWS, weight_tile

PLAIN, PAIRED_COLUMNS, PAIRED_DEPTHS = range(3)

_PANELS_PER_TILE = TILE_COLUMNS // PANEL_COLUMNS
_LEFT_BLOCK_BYTES = 256 << 10
"""How much of the left operand is taken against all the weights at a time, so that it stays in the L2 cache."""


def padded(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS


def packing_for(dtype: torch.dtype, depth: int) -> int:
    if dtype != torch.bfloat16:
        return PLAIN
    return PAIRED_DEPTHS if HAS_BFLOAT16_DOT and depth % 2 == 0 else PAIRED_COLUMNS


def pack(weight: torch.Tensor, packed: torch.Tensor) -> None:
    """Fill the flat tensor `packed` from a [columns, depth] weight."""
    columns, depth = weight.shape
    if padded(columns) != columns:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padded(columns) - columns))
    packing = packing_for(packed.dtype, depth)
    if packing == PAIRED_DEPTHS:
        ordered = weight.reshape(-1, PANEL_COLUMNS, depth // 2, 2).permute(0, 2, 1, 3)
    elif packing == PAIRED_COLUMNS:
        ordered = weight.reshape(-1, 2, LANES, depth).permute(0, 3, 2, 1)
    else:
        ordered = weight.reshape(-1, PANEL_COLUMNS, depth).permute(0, 2, 1)
    packed.view(ordered.shape).copy_(ordered)


@kernel
def unpack_column(weights: Any, packing: int, depth: int, column: int, out: Any) -> None:
    """Read one row of the original weight, so that tied embeddings need no second copy."""
    panel = advance(weights, column // PANEL_COLUMNS * PANEL_COLUMNS * depth)
    within = column % PANEL_COLUMNS
    if packing == PAIRED_COLUMNS:
        within = within % LANES * 2 + within // LANES
    for k in range(depth):
        if packing == PAIRED_DEPTHS:
            out[k] = load(panel, (k >> 1) * 2 * PANEL_COLUMNS + within * 2 + (k & 1))
        else:
            out[k] = load(panel, k * PANEL_COLUMNS + within)


@kernel
def to_bfloat16(x: Any, out: Any, count: int) -> None:
    for i in range(count):
        store(out, i, x[i])


@kernel
def matmul(
    x: Any,
    x_stride: int,
    rows: int,
    weights: Any,
    depth: int,
    out: Any,
    columns: int,
    accumulate: bool,
    part: int,
    parts: int,
    scratch: Any,
) -> None:
    """One of `parts` shares of out[rows, columns] = (or +=) x @ weights. `columns` is already padded."""
    table = pointer(address_of(scratch, 0), np.int64)
    left_bytes = address_of(x, 1) - address_of(x, 0)
    steps = depth * left_bytes // 4
    panel_bytes = address_of(weights, PANEL_COLUMNS * depth) - address_of(weights, 0)
    step_bytes = panel_bytes // steps
    strips = columns // TILE_COLUMNS
    most_rows = max(8, _LEFT_BLOCK_BYTES // (depth * left_bytes * TILE_ROWS)) * TILE_ROWS
    blocks = (rows + most_rows - 1) // most_rows
    for item in range(blocks * strips * part // parts, blocks * strips * (part + 1) // parts):
        block, strip = item // strips, item % strips
        first = rows * block // blocks
        height = rows * (block + 1) // blocks - first
        tiles = (height + TILE_ROWS - 1) // TILE_ROWS
        for tile in range(tiles):
            for source in range(_PANELS_PER_TILE):
                panel = address_of(weights, 0) + (strip * _PANELS_PER_TILE + source) * panel_bytes
                table[2 * source] = panel
                # Each tile fetches its share of the next strip, so that memory and arithmetic overlap.
                table[2 * source + 1] = panel + _PANELS_PER_TILE * panel_bytes + panel_bytes * tile // tiles
            top = first + height * tile // tiles
            weight_tile(
                first + height * (tile + 1) // tiles - top,
                advance(x, top * x_stride),
                x_stride,
                table,
                step_bytes,
                (step_bytes + tiles - 1) // tiles,
                steps,
                advance(out, top * columns + strip * TILE_COLUMNS),
                columns,
                LANES,
                accumulate,
                weights,
            )
