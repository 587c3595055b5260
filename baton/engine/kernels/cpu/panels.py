"""Panels, which are the right operand of a CPU's bfloat16 units.

A panel has 32 columns, and is laid out as [depth / 2][column][2].
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.primitives import (
    FP8,
    I8,
    I16,
    I32,
    I64,
    Lowering,
    emit_prefetch,
    emit_widen,
)
from baton.engine.kernels.cpu.tile import place

SIDE = 32
"""A product has at most this many rows and exactly this many columns, and its depth is a multiple
of this.
"""
PAIR_ROW_BYTES = 4 * SIDE
CACHE_LINE = 64
STREAMS = 8
"""A core reads memory half as fast again from this many places in turn as from one."""
NOTHING_AHEAD = (0, 0, 0)

_HALF = SIDE // 2


def bytes_from(builder: Any, base: Any, offset: Any) -> Any:
    return builder.gep(builder.bitcast(base, I8.as_pointer()), [offset])


def emit_fetch(builder: Any, panel: Any, depth: Any, first_line: Any, lines: Any) -> None:
    """Prefetch some of a panel's `depth` cache lines, taken from its STREAMS parts in turn."""
    with cgutils.for_range(builder, builder.add(first_line, lines), start=first_line) as line:
        stream = builder.urem(line.index, I64(STREAMS))
        along = builder.udiv(line.index, I64(STREAMS))
        index = builder.add(builder.mul(stream, builder.udiv(depth, I64(STREAMS))), along)
        address = builder.add(panel, builder.mul(index, I64(CACHE_LINE)))
        emit_prefetch(builder, builder.inttoptr(address, I8.as_pointer()))


@intrinsic
def fetch_panel(_: Any, address: Any, depth: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_fetch(builder, args[0], args[1], I64(0), args[1])

    return types.void(address, depth), emit


@intrinsic
def interleave(_: Any, first: Any, second: Any, out: Any) -> Lowering:
    """Write half of a panel's row: 16 elements of `first`, each followed by one of `second`.

    They are bfloat16, or else FP8, which is widened to that.
    """

    def read(builder: Any, address: Any) -> Any:
        stored = ir.VectorType(ir.IntType(first.dtype.bitwidth), _HALF)
        return builder.load(place(builder, address, stored), align=1)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        order = [index // 2 + index % 2 * _HALF for index in range(SIDE)]
        halves = [read(builder, each) for each in args[:2]]
        row = builder.shuffle_vector(*halves, ir.VectorType(I32, SIDE)(order))
        if first.dtype == FP8:
            words = ir.VectorType(I32, SIDE)
            wide = builder.bitcast(emit_widen(builder, row, FP8), words)
            row = builder.trunc(builder.lshr(wide, words(16)), ir.VectorType(I16, SIDE))
        builder.store(row, place(builder, args[2], ir.VectorType(I16, SIDE)), align=2)

    return types.void(first, second, out), emit


@intrinsic
def clear_depth(_: Any, panel: Any, depth: Any) -> Lowering:
    """Zero one depth of a panel, in every column."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        words = ir.VectorType(I32, SIDE)
        row = builder.gep(place(builder, args[0], words), [builder.lshr(args[1], I64(1))])
        odd = builder.trunc(args[1], ir.IntType(1))
        kept = builder.select(odd, words(0xFFFF), words(-0x10000))
        builder.store(builder.and_(builder.load(row, align=2), kept), row, align=2)

    return types.void(panel, types.int64), emit
