"""The operations on packed weights. Each function here compiles one, and returns its address.

They are the same for every form. What differs is the code at an operation's `inner_routine`.
`width` is the matrix's packed depth, and `panel_bytes` the size of one of its panels.
"""

from functools import cache
from typing import Any

import numpy as np

from baton.engine.kernels.cpu import rowwise
from baton.engine.kernels.cpu.matmul import strip_by_strip
from baton.engine.kernels.cpu.packed import integers, unpacking
from baton.engine.kernels.cpu.panel_product import with_panels
from baton.engine.kernels.cpu.panels import SIDE
from baton.engine.kernels.cpu.primitives import advance, call_routine, load, pointer
from baton.engine.kernels.cpu.routines import operation
from baton.engine.kernels.cpu.tile import PANEL_COLUMNS, TILE_COLUMNS

_LEFT_BLOCK_BYTES = 512 << 10
_ROWS_A_FETCH = 16
"""Fetching and widening weights takes about as long as multiplying them with this many rows."""


@cache
def product(way: str) -> int:
    """Multiply rows of "int8" blocks, of "float32" or of "bfloat16" by a packed matrix."""
    element, multiply, strip_columns = {
        "int8": (np.uint8, integers.multiply, TILE_COLUMNS),
        "float32": (np.float32, unpacking.multiply_as_float32, TILE_COLUMNS),
        "bfloat16": (np.uint16, unpacking.multiply_as_bfloat16, SIDE),
    }[way]
    matmul = strip_by_strip(multiply, _ROWS_A_FETCH, strip_columns, _LEFT_BLOCK_BYTES)
    in_panels = with_panels(matmul)

    def plainly(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        weights = pointer(op.weights, np.uint8)
        matmul(op, pointer(op.x, element), weights, rows, part, parts, scratch)

    def on_the_unit(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        x = pointer(op.x, np.uint16)
        in_panels((op, x, pointer(op.weights, np.uint8), rows, part, parts, scratch), x)

    return operation(f"product_{way}", on_the_unit if way == "bfloat16" else plainly)


@cache
def rounding() -> int:
    """Round rows to blocks of int8."""

    def run(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            x = advance(pointer(op.x, np.float32), row * op.x_stride)
            out = advance(pointer(op.out, np.uint8), 4 * row * op.out_stride)
            call_routine(op.inner_routine, (x, out, op.width))

    return operation("rounding", run)


@cache
def gathering(from_bfloat16: bool) -> int:
    """Make float32 rows with an entry for each packed column.

    An `InputMap` may have its order at `places` and its gains at `shares`, for each of the experts at
    `starts`. Otherwise the first `columns` inputs are taken as they are, and zeros follow.
    """
    element = np.uint16 if from_bfloat16 else np.float32

    def run(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        expert = 0
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            x = advance(pointer(op.x, element), row * op.x_stride)
            out = advance(pointer(op.out, np.float32), row * op.out_stride)
            if not op.places:
                for i in range(op.columns):
                    out[i] = load(x, i)
                rowwise.clear(advance(out, op.columns), op.width - op.columns)
                continue
            while op.starts and pointer(op.starts, np.int64)[expert + 1] <= row:
                expert += 1
            order = advance(pointer(op.places, np.int32), expert * op.width)
            gains = advance(pointer(op.shares, np.float32), expert * op.width)
            for i in range(op.width):
                out[i] = load(x, order[i]) * gains[i]

    return operation(f"gathering_{from_bfloat16}", run)


@cache
def embedding() -> int:
    """Read each token's row of a packed table, as `program.EMBED` does of a wide one."""
    depths = unpacking.UNIT_DEPTHS

    def run(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            out = advance(pointer(op.out, np.float32), row * op.out_stride)
            token = tokens[row] - op.first
            if not 0 <= token < op.pieces:
                rowwise.clear(out, op.width)
                continue
            panel = advance(pointer(op.weights, np.uint8), token // PANEL_COLUMNS * op.panel_bytes)
            piece = advance(scratch, unpacking.PIECE_AT)
            for first in range(0, op.width, depths):
                call_routine(op.inner_routine, (panel, first, np.int64(depths), piece))
                for i in range(depths):
                    weight = piece[i * PANEL_COLUMNS + token % PANEL_COLUMNS]
                    out[first + i] = weight * np.float32(op.scale)

    return operation("embedding", run)
