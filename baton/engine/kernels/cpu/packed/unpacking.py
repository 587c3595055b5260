"""Products that widen a piece of the packed weights, and give it to the loops for wide weights.

With few rows the piece stays in the L1 cache, so memory is read only at the packed size. With many
rows, widening is a small part of the work. Sums go on from piece to piece in the same order however
long the pieces are.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.amx import SHAPE_FLOATS
from baton.engine.kernels.cpu.matmul import Strip
from baton.engine.kernels.cpu.packed.layout import WORDS, Layout, read
from baton.engine.kernels.cpu.panel_product import product_keeping_panel
from baton.engine.kernels.cpu.panels import CACHE_LINE, NOTHING_AHEAD, SIDE
from baton.engine.kernels.cpu.primitives import (
    I8,
    I16,
    I32,
    I64,
    Lowering,
    address_of,
    advance,
    call,
    call_routine,
    emit_prefetch,
    emit_small_float,
    pointer,
)
from baton.engine.kernels.cpu.target import LANES, inlined, routine
from baton.engine.kernels.cpu.tile import (
    FLOATS,
    PANEL_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
    forbid_unrolling,
    place,
    weight_tile,
)
from baton.engine.kernels.cpu.vectors import PAIRS

UNIT_DEPTHS = 16
"""Weights are widened this many depths at a time, which no form's group is shorter than."""
_FEW_ROWS = 16
_FLOATS_FOR_FEW_ROWS = 1 << 10
_FLOATS_FOR_MANY_ROWS = 16 << 10
_TABLE_FLOATS = 32
PIECE_AT = SHAPE_FLOATS + _TABLE_FLOATS
SCRATCH_FLOATS = PIECE_AT + _FLOATS_FOR_MANY_ROWS
_AHEAD_BYTES = 4096
_FLOAT_BITS = {"fp8": (4, 3), "fp4": (2, 1)}
"""These are the lengths of the exponent and the mantissa."""


@cache
def unpacking_routine(layout: Layout, to_bfloat16: bool) -> int:
    """Compile `unpack(panel, first depth, depths, out)`.

    It writes float32 as [depth][column], or else a panel for a bfloat16 unit.
    """

    @intrinsic
    def unpack_units(_: Any, panel: Any, first: Any, depths: Any, out: Any) -> Lowering:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            with cgutils.for_range(builder, builder.udiv(args[2], I64(UNIT_DEPTHS))) as unit:
                done = builder.mul(unit.index, I64(UNIT_DEPTHS))
                vectors = _emit_unit(builder, layout, args[0], builder.add(args[1], done))
                floats_a_depth = I64(PANEL_COLUMNS // 2 if to_bfloat16 else PANEL_COLUMNS)
                target = builder.gep(args[3], [builder.mul(done, floats_a_depth)])
                _emit_stores(builder, vectors, target, to_bfloat16)
                body = builder.block
            forbid_unrolling(body.terminator)

        return types.void(panel, first, depths, out), emit

    def unpack(panel: Any, first: int, depths: int, out: Any) -> None:
        unpack_units(panel, first, depths, out)

    name = f"unpack_{layout}_to_{'bfloat16' if to_bfloat16 else 'float32'}"
    octets, floats = types.CPointer(types.uint8), types.CPointer(types.float32)
    return routine(name, unpack, octets, types.int64, types.int64, floats)


def _emit_unit(builder: Any, layout: Layout, panel: Any, first: Any) -> list[list[Any]]:
    """Emit the weights of UNIT_DEPTHS depths, as two vectors for each."""
    group = layout.emit_group(builder, panel, builder.udiv(first, I64(layout.group)))
    skipped = builder.udiv(builder.urem(first, I64(layout.group)), I64(layout.step_depths))
    steps = builder.gep(group, [builder.mul(skipped, I64(layout.step_bytes))])
    unit_bytes = UNIT_DEPTHS // layout.step_depths * layout.step_bytes
    for line in range(0, unit_bytes + layout.steps_at * UNIT_DEPTHS // layout.group, CACHE_LINE):
        emit_prefetch(builder, builder.gep(steps, [I64(_AHEAD_BYTES + line)]), cache=1)

    def emit_vector(depth: int, vector: int) -> Any:
        step, within = divmod(depth, layout.step_depths)
        nibble, byte = divmod(within, layout.column_bytes)
        at = layout.steps_at + step * layout.step_bytes
        form = layout.form
        if form.is_integer:
            words = builder.lshr(
                read(builder, steps, at, I32, vector), WORDS(8 * byte + 4 * nibble)
            )
            codes = builder.and_(words, WORDS(2**form.bits - 1))
            values = builder.sitofp(builder.sub(codes, zeros[vector]), FLOATS)
            return builder.fmul(values, scales[vector])
        octets = read(builder, steps, at, I8, vector)
        sign_bit = form.bits * (nibble + 1) - 1
        small, gain = emit_small_float(builder, octets, sign_bit, *_FLOAT_BITS[form.values])
        return builder.fmul(small, builder.fmul(scales[vector], FLOATS(gain)))

    scales = [layout.emit_scales(builder, panel, group, vector) for vector in range(2)]
    zeros = [layout.emit_zeros(builder, group, vector) for vector in range(2)]
    return [[emit_vector(depth, vector) for vector in range(2)] for depth in range(UNIT_DEPTHS)]


def _emit_stores(builder: Any, vectors: list[list[Any]], target: Any, to_bfloat16: bool) -> None:
    if not to_bfloat16:
        stored = [vector for both in vectors for vector in both]
    else:
        halves = ir.VectorType(I16, SIDE)
        in_pairs = ir.VectorType(I32, SIDE)([i // 2 + i % 2 * LANES for i in range(SIDE)])
        stored = []
        for evens, odds in zip(vectors[0::2], vectors[1::2], strict=True):
            for even, odd in zip(evens, odds, strict=True):
                both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, odd, even)
                both = builder.bitcast(both, halves)
                stored.append(builder.shuffle_vector(both, both, in_pairs))
    for index, vector in enumerate(stored):
        builder.store(vector, place(builder, target, vector.type, index), align=4)


@inlined
def _piece_floats(strip: Strip) -> int:
    return _FLOATS_FOR_FEW_ROWS if strip.rows <= _FEW_ROWS else _FLOATS_FOR_MANY_ROWS


@inlined
def multiply_as_float32(op: Any, x: Any, weights: Any, strip: Strip, scratch: Any) -> None:
    """Compute one strip of TILE_COLUMNS, with the `unpacking_routine` at `op.inner_routine`."""
    table = pointer(address_of(scratch, SHAPE_FLOATS), np.int64)
    piece = advance(scratch, PIECE_AT)
    longest = _piece_floats(strip) // TILE_COLUMNS
    out = advance(pointer(op.out, np.float32), strip.out_at)
    tiles = (strip.rows + TILE_ROWS - 1) // TILE_ROWS
    for first in range(0, op.width, longest):
        depths = min(longest, op.width - first)
        for source in range(TILE_COLUMNS // PANEL_COLUMNS):
            panel = advance(weights, (strip.column // PANEL_COLUMNS + source) * op.panel_bytes)
            widened = advance(piece, source * PANEL_COLUMNS * longest)
            call_routine(op.inner_routine, (panel, first, depths, widened))
            table[2 * source] = table[2 * source + 1] = address_of(widened, 0)
        adds = first > 0 or op.accumulate != 0
        for tile in range(tiles):
            top = strip.rows * tile // tiles
            rows = strip.rows * (tile + 1) // tiles - top
            left = advance(x, top * op.x_stride + first)
            sums = advance(out, top * op.out_stride)
            weight_tile(
                rows,
                left,
                op.x_stride,
                table,
                4 * PANEL_COLUMNS,
                0,
                depths,
                sums,
                op.out_stride,
                LANES,
                adds,
                piece,
            )


@inlined
def multiply_as_bfloat16(op: Any, x: Any, weights: Any, strip: Strip, scratch: Any) -> None:
    """Compute one panel's columns on a bfloat16 unit, likewise."""
    piece = advance(scratch, PIECE_AT)
    widened = pointer(address_of(piece, 0), np.uint16)
    longest = 2 * _piece_floats(strip) // SIDE
    panel = advance(weights, strip.column // SIDE * op.panel_bytes)
    for first in range(0, op.width, longest):
        depths = min(longest, op.width - first)
        call_routine(op.inner_routine, (panel, first, depths, piece))
        adds = first > 0 or op.accumulate != 0
        for top in range(0, strip.rows, SIDE):
            rows = min(SIDE, strip.rows - top)
            left = advance(x, top * op.x_stride + first)
            out = advance(pointer(op.out, np.float32), strip.out_at + top * op.out_stride)
            product_keeping_panel(
                scratch,
                rows,
                left,
                op.x_stride,
                widened,
                depths,
                out,
                op.out_stride,
                adds,
                NOTHING_AHEAD,
            )
