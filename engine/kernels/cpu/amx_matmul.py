"""Matrix products on the matrix unit, over the weights as they are packed for the dot unit."""

from typing import Any

import numpy as np

from engine.kernels import GELU_CUBIC, GELU_LINEAR
from engine.kernels.cpu.amx import CACHE_LINE, SHAPE_FLOATS, SIDE, on_matrix_unit, product
from engine.kernels.cpu.matmul import GELU, strip_by_strip
from engine.kernels.cpu.primitives import address_of, advance, pointer
from engine.kernels.cpu.target import LANES, inlined
from engine.kernels.cpu.vectors import exp2, multiply_add, read, spread, write_bfloat16

SCRATCH_FLOATS = SHAPE_FLOATS + 2 * SIDE * SIDE

_LEFT_BLOCK_BYTES = 1 << 20
_STEP_LINES = 2 * SIDE * SIDE // CACHE_LINE
_LEAD_BYTES = 4096
_TO_BASE_TWO = -1 / np.log(2)


@inlined
def _gated(sums: Any, at: int, linear: Any, cubic: Any) -> Any:
    gate = read(sums, at)
    return (
        gate * read(sums, at + SIDE) / (spread(np.float32(1)) + exp2(gate * multiply_add(cubic * gate, gate, linear)))
    )


@inlined
def _multiply(op: Any, x: Any, weights: Any, strip: int, rows: int, out_at: int, scratch: Any) -> None:
    """One panel's columns. With `op.gate`, the panel that it gates too, so that their sums never leave the cache."""
    depth, tiles, sums = op.width, (rows + SIDE - 1) // SIDE, advance(scratch, SHAPE_FLOATS)
    linear = spread(np.float32((GELU_LINEAR if op.gate == GELU else 1) * _TO_BASE_TWO))
    cubic = spread(np.float32((GELU_CUBIC if op.gate == GELU else 0) * _TO_BASE_TWO))
    # Each tile fetches its share of the next panel. A lone tile waits for memory anyway, and looks less far.
    lines, lead = (_STEP_LINES + tiles - 1) // tiles, 2 * SIDE * depth if tiles > 1 else _LEAD_BYTES
    for tile in range(tiles):
        height, at = min(SIDE, rows - tile * SIDE), out_at + tile * SIDE * op.out_stride + strip * SIDE
        left = advance(x, tile * SIDE * op.x_stride)
        for half in range(2 if op.gate else 1):
            panel = advance(weights, (half * op.columns + strip * SIDE) * depth)
            out = advance(sums, half * SIDE) if op.gate else advance(pointer(op.out, np.float32), at)
            stride, ahead = 2 * SIDE if op.gate else op.out_stride, lead + 2 * SIDE * depth * tile // tiles
            ahead += address_of(panel, 0)
            product(scratch, height, left, op.x_stride, panel, depth, out, stride, op.accumulate != 0, ahead, lines)
        for row in range(height if op.gate else 0):
            first, second = (
                _gated(sums, 2 * SIDE * row, linear, cubic),
                _gated(sums, 2 * SIDE * row + LANES, linear, cubic),
            )
            write_bfloat16(pointer(op.out, np.uint16), at + row * op.out_stride, first, second)


matmul = on_matrix_unit(strip_by_strip(_multiply, SIDE, SIDE, _LEFT_BLOCK_BYTES))
