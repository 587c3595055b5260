"""Matrix products over packed weights.

A weight's output columns are cut into panels of PANEL_COLUMNS, and a panel is stored depth by
depth, so that a tile reads it as one forward stream. Within a panel:

    float32, float16          [depth][column]
    bfloat16                  [depth][lane][2]        columns `lane` and `lane + LANES` share a word
    bfloat16, for panels.py   [depth / 2][column][2]  two neighbouring depths share a word
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from baton.engine.kernels.cpu.panels import SIDE
from baton.engine.kernels.cpu.primitives import address_of, advance, load, pointer, store
from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT, LANES, inlined, kernel
from baton.engine.kernels.cpu.tile import PANEL_COLUMNS, TILE_COLUMNS, TILE_ROWS, weight_tile

PLAIN, PAIRED_COLUMNS, PAIRED_DEPTHS = range(3)
SILU, GELU = 1, 2

_PANELS_PER_TILE = TILE_COLUMNS // PANEL_COLUMNS
_LEFT_BLOCK_BYTES = 256 << 10


def padded(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS


def packing_for(dtype: torch.dtype, depth: int) -> int:
    if dtype != torch.bfloat16:
        return PLAIN
    return PAIRED_DEPTHS if HAS_BFLOAT16_DOT and depth % SIDE == 0 else PAIRED_COLUMNS


def pack(blocks: Iterable[torch.Tensor], packed: torch.Tensor) -> None:
    """Pack the rows of a [columns, depth] weight into panels.

    `packed` is [padded columns, depth], and must be zero.
    """
    waiting = packed[:0]
    for block in blocks:
        waiting = torch.cat([waiting.float(), block]) if len(waiting) else block
        whole = len(waiting) // PANEL_COLUMNS * PANEL_COLUMNS
        if whole:
            _pack_panels(waiting[:whole], packed[:whole])
            waiting, packed = waiting[whole:], packed[whole:]
    if len(waiting):
        last_panel = torch.nn.functional.pad(waiting, (0, 0, 0, PANEL_COLUMNS - len(waiting)))
        _pack_panels(last_panel, packed[:PANEL_COLUMNS])


def _pack_panels(weight: torch.Tensor, packed: torch.Tensor) -> None:
    depth = weight.shape[1]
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
def narrow(x: Any, out: Any, count: int) -> None:
    """Copy floats, rounded to `out`'s type."""
    for i in range(count):
        store(out, i, x[i])


@kernel
def _rows_of(op: Any, piece: int, rows: int, tile_rows: int) -> tuple[int, int, int]:
    """Return the first row, the number of rows and the rough cost of one matrix of a stack."""
    top = 0
    if op.starts:
        starts = pointer(op.starts, np.int64)
        top = starts[piece]
        rows = starts[piece + 1] - starts[piece]
    # Fetching the weights takes as long as a tile, so that counts as `tile_rows` more rows.
    return top, rows, rows + tile_rows if rows else 0


class Strip(NamedTuple):
    """Some columns of a product, over a block of its rows."""

    column: int
    rows: int
    out_at: int
    preceded: bool
    """The same thread computed the strip before this one, and fetched this one's weights ahead."""
    followed: bool
    """The same thread computes the next strip. Only then are its weights worth fetching ahead."""


def strip_by_strip(
    multiply: Callable[..., None], tile_rows: int, strip_columns: int, left_block_bytes: int
) -> Any:
    """Build a matrix product out of `multiply`, which computes one `Strip`.

    A block of rows meets all the weights before the next block does, so `left_block_bytes` should
    fit the L2 cache.
    """

    def matmul(
        op: Any, x: Any, weights: Any, all_rows: int, part: int, parts: int, scratch: Any
    ) -> None:
        """Compute one of `parts` shares of x @ weights, for each of `op.pieces` matrices.

        With `op.starts`, they are experts, and each has its own rows. Otherwise each has its own
        columns of every row.
        """
        depth = op.width
        columns = op.columns
        strips = op.columns // strip_columns
        most_tiles = max(
            8, left_block_bytes // (address_of(x, depth * tile_rows) - address_of(x, 0))
        )
        total = 0
        for piece in range(op.pieces):
            total += _rows_of(op, piece, all_rows, tile_rows)[2]
        # This share starts here, in costs times `parts`, counted from the current piece's start.
        begin = total * part
        for piece in range(op.pieces):
            first_row, rows, cost = _rows_of(op, piece, all_rows, tile_rows)
            if not rows:
                continue
            across = 0 if op.starts else piece
            span = cost * parts
            tiles = (rows + tile_rows - 1) // tile_rows
            blocks = (tiles + most_tiles - 1) // most_tiles
            items = blocks * strips
            matrix = advance(weights, piece * op.matrix_step)
            first_item = items * max(begin, 0) // span
            last_item = items * min(begin + total, span) // span - 1
            for item in range(first_item, last_item + 1):
                block = item // strips
                column = item % strips * strip_columns
                first = tiles * block // blocks * tile_rows
                top = first_row + first
                height = min(rows, tiles * (block + 1) // blocks * tile_rows) - first
                left = advance(x, top * op.x_stride + across * depth)
                out_at = top * op.out_stride + across * columns
                preceded = item > first_item and column > 0
                followed = item < last_item and column + strip_columns < columns
                multiply(
                    op,
                    left,
                    matrix,
                    Strip(column, height, out_at + column, preceded, followed),
                    scratch,
                )
            begin -= span

    # Machine code is linked by this name, and that of several products may come from the cache.
    matmul.__qualname__ = f"{multiply.__module__}.{multiply.__name__}_in_strips"
    return kernel(matmul)


@inlined
def _multiply(op: Any, x: Any, weights: Any, strip: Strip, scratch: Any) -> None:
    table = pointer(address_of(scratch, 0), np.int64)
    out = advance(pointer(op.out, np.float32), strip.out_at)
    panel_bytes = address_of(weights, PANEL_COLUMNS * op.width) - address_of(weights, 0)
    step_bytes = panel_bytes // op.width
    tiles = (strip.rows + TILE_ROWS - 1) // TILE_ROWS
    # Each tile fetches its share of the next strip, so that memory and arithmetic overlap.
    ahead = _PANELS_PER_TILE * panel_bytes if strip.followed else 0
    for tile in range(tiles):
        for source in range(_PANELS_PER_TILE):
            table[2 * source] = address_of(weights, strip.column * op.width) + source * panel_bytes
            table[2 * source + 1] = table[2 * source] + ahead + panel_bytes * tile // tiles
        top = strip.rows * tile // tiles
        weight_tile(
            strip.rows * (tile + 1) // tiles - top,
            advance(x, top * op.x_stride),
            op.x_stride,
            table,
            step_bytes,
            (step_bytes + tiles - 1) // tiles,
            op.width,
            advance(out, top * op.out_stride),
            op.out_stride,
            LANES,
            op.accumulate != 0,
            weights,
        )


matmul = strip_by_strip(_multiply, TILE_ROWS, TILE_COLUMNS, _LEFT_BLOCK_BYTES)
