"""Products of integer weights with rows that are rounded to 8 bits, on x86's byte instructions.

A row is rounded in blocks, each with a scale of its own:

    block    its signed bytes │ their scale, as float32 │ minus their sum, as int32

A block's products are summed exactly, as integers. The sum of its bytes takes out the zero points.
Blocks are then added in order, so a token's result does not depend on what it was batched with.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.matmul import Strip
from baton.engine.kernels.cpu.packed.layout import WORDS, Layout, read
from baton.engine.kernels.cpu.primitives import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Lowering,
    advance,
    call,
    call_routine,
    emit_prefetch,
    pointer,
)
from baton.engine.kernels.cpu.target import HAS_BYTE_DOT, LANES, REGISTERS, inlined, routine
from baton.engine.kernels.cpu.tile import (
    FLOATS,
    PANEL_COLUMNS,
    TILE_COLUMNS,
    broadcast,
    forbid_unrolling,
    place,
)

TILE_ROWS = REGISTERS // 4
BLOCK_TAIL_BYTES = 8
_LONGEST_BLOCK = 64
"""A longer block is quicker, but an outlier in it costs more numbers their precision."""
_TURN_DEPTHS = 8
_CACHE_LINE = 64
_STREAMING_AHEAD = 8192
"""With a single tile of rows, weights are fetched this many bytes before they are used."""

_BYTES = ir.VectorType(I8, 4 * LANES)
_HALVES = ir.VectorType(I16, 2 * LANES)
_OCTETS = types.CPointer(types.uint8)
_FLOATS = types.CPointer(types.float32)


def block_length(layout: Layout) -> int:
    return math.gcd(layout.group, _LONGEST_BLOCK)


@cache
def rounding_routine(block: int) -> int:
    """Compile `round_row(x, out, depth)`."""

    @intrinsic
    def round_blocks(_: Any, x: Any, out: Any, depth: Any) -> Lowering:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            with cgutils.for_range(builder, builder.udiv(args[2], I64(block))) as each:
                source = builder.gep(args[0], [builder.mul(each.index, I64(block))])
                offset = builder.mul(each.index, I64(block + BLOCK_TAIL_BYTES))
                _emit_rounding(builder, block, source, builder.gep(args[1], [offset]))

        return types.void(x, out, depth), emit

    def round_row(x: Any, out: Any, depth: int) -> None:
        round_blocks(x, out, depth)

    return routine(f"round_row_{block}", round_row, _FLOATS, _OCTETS, types.int64)


def _emit_rounding(builder: Any, block: int, source: Any, target: Any) -> None:
    floats, words, octets = (ir.VectorType(kind, block) for kind in (F32, I32, I8))
    x = builder.load(place(builder, source, floats), align=4)
    # Sizes order as their bits do, and a NaN is above all, so that it reaches the result.
    sizes = builder.and_(builder.bitcast(x, words), words(0x7FFFFFFF))
    most = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{block}i32", I32, sizes), F32)
    most = builder.select(builder.fcmp_ordered("<", most, F32(2**-100)), F32(2**-100), most)
    inverse = builder.insert_element(floats(ir.Undefined), builder.fdiv(F32(127), most), I32(0))
    scaled = builder.fmul(x, builder.shuffle_vector(inverse, inverse, words(0)))
    # In a sum with 1.5 * 2**23, a float's low bits are the nearest whole number.
    whole = builder.bitcast(builder.fadd(scaled, floats(1.5 * 2**23)), words)
    rounded = builder.trunc(whole, octets)
    total = call(builder, f"llvm.vector.reduce.add.v{block}i32", I32, builder.sext(rounded, words))
    tail = builder.gep(target, [I64(block)])
    builder.store(rounded, place(builder, target, octets), align=1)
    builder.store(builder.fdiv(most, F32(127)), place(builder, tail, F32), align=1)
    builder.store(builder.neg(total), place(builder, tail, I32, 1), align=1)


@inlined
def multiply(op: Any, x: Any, weights: Any, strip: Strip, scratch: Any) -> None:
    """Compute one strip, with the `tile_routine` at `op.inner_routine`."""
    size = op.panel_bytes
    first_panel = advance(weights, strip.column // PANEL_COLUMNS * size)
    panels = TILE_COLUMNS // PANEL_COLUMNS
    tiles = (strip.rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (_CACHE_LINE + tiles - 1) // tiles
    for tile in range(tiles):
        top = strip.rows * tile // tiles
        height = strip.rows * (tile + 1) // tiles - top
        left = advance(x, top * op.x_stride)
        # Each tile fetches its share of the next strip, so that memory and arithmetic overlap.
        lead = _STREAMING_AHEAD if tiles == 1 else panels * size + size * tile // tiles
        for number in range(panels):
            panel = advance(first_panel, number * size)
            at = strip.out_at + top * op.out_stride + number * PANEL_COLUMNS
            out = advance(pointer(op.out, np.float32), at)
            for row in range(0 if op.accumulate else height):
                for column in range(PANEL_COLUMNS):
                    out[row * op.out_stride + column] = 0
            arguments = (height, left, op.x_stride, panel, op.width, out, op.out_stride, lead, pace)
            call_routine(op.inner_routine, arguments)


@cache
def tile_routine(layout: Layout) -> int:
    """Compile the code that adds left[rows, depth] @ panel to out[rows, PANEL_COLUMNS].

    Meanwhile it fetches what lies `lead` bytes after the panel, `pace` bytes for each line it reads.
    """

    @intrinsic
    def tile(_: Any, arguments: Any) -> Lowering:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            rows, *rest = cgutils.unpack_tuple(builder, args[0])
            done = builder.append_basic_block("done")
            by_height = builder.switch(rows, done)
            for height in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block(f"rows{height}")
                by_height.add_case(I64(height), block)
                builder.position_at_end(block)
                _Tile(builder, layout, height, rest).emit()
                builder.branch(done)
            builder.position_at_end(done)

        return types.void(arguments), emit

    def run(
        rows: int,
        left: Any,
        left_stride: int,
        panel: Any,
        depth: int,
        out: Any,
        out_stride: int,
        lead: int,
        pace: int,
    ) -> None:
        tile((rows, left, left_stride, panel, depth, out, out_stride, lead, pace))

    count = types.int64
    arguments = (count, _OCTETS, count, _OCTETS, count, _FLOATS, count, count, count)
    return routine(f"tile_{layout}", run, *arguments)


class _Tile:
    """Emits the product for one height. Integer sums stay in registers, and the totals in `out`."""

    def __init__(self, builder: Any, layout: Layout, height: int, args: list[Any]) -> None:
        left, left_stride, self._panel, self._depth, out, out_stride, self._lead, self._pace = args
        self._builder = builder
        self._layout = layout
        self._block = block_length(layout)
        rows = [I64(row) for row in range(height)]
        self._lefts = [builder.gep(left, [builder.mul(left_stride, row)]) for row in rows]
        self._outs = [builder.gep(out, [builder.mul(out_stride, row)]) for row in rows]
        self._sums = [[cgutils.alloca_once(builder, WORDS) for _ in range(2)] for _ in rows]
        # Without VNNI, a pair of products must fit 16 bits, so 8-bit codes are taken as signed.
        self._signs_codes = layout.form.bits == 8 and not HAS_BYTE_DOT

    def emit(self) -> None:
        builder, layout = self._builder, self._layout
        blocks_a_group = I64(layout.group // self._block)
        with cgutils.for_range(builder, builder.udiv(self._depth, I64(self._block))) as block:
            group = layout.emit_group(
                builder, self._panel, builder.udiv(block.index, blocks_a_group)
            )
            within = builder.urem(block.index, blocks_a_group)
            self._emit_block(block.index, group, within)
            body = builder.block
        forbid_unrolling(body.terminator)

    def _emit_fetch(self, steps: Any, turn_bytes: int) -> None:
        """Fetch as much as one turn reads. Requests in a burst would stall the arithmetic."""
        builder = self._builder
        done = builder.sub(builder.ptrtoint(steps, I64), builder.ptrtoint(self._panel, I64))
        first = builder.add(
            self._lead, builder.udiv(builder.mul(done, self._pace), I64(_CACHE_LINE))
        )
        for line in range(-(-turn_bytes // _CACHE_LINE)):
            offset = builder.add(first, builder.mul(self._pace, I64(line)))
            emit_prefetch(builder, builder.gep(self._panel, [offset]), cache=1)

    def _emit_block(self, block: Any, group: Any, within: Any) -> None:
        builder, layout = self._builder, self._layout
        offset = builder.mul(block, I64(self._block + BLOCK_TAIL_BYTES))
        lefts = [builder.gep(left, [offset]) for left in self._lefts]
        zeros = [layout.emit_zeros(builder, group, vector) for vector in range(2)]
        if self._signs_codes:
            zeros = [builder.sub(each, WORDS(128)) for each in zeros]
        for left, sums in zip(lefts, self._sums, strict=True):
            minus_sum = self._spread(left, self._block + 4, I32)
            for total, zero in zip(sums, zeros, strict=True):
                builder.store(builder.mul(minus_sum, zero), total)

        turns = I64(self._block // _TURN_DEPTHS)
        turn_bytes = _TURN_DEPTHS // layout.step_depths * layout.step_bytes
        with cgutils.for_range(builder, turns) as turn:
            number = builder.add(builder.mul(within, turns), turn.index)
            steps = builder.gep(group, [builder.mul(number, I64(turn_bytes))])
            self._emit_fetch(steps, turn_bytes)
            depth = builder.mul(turn.index, I64(_TURN_DEPTHS))
            self._emit_turn(steps, [builder.gep(left, [depth]) for left in lefts])
            body = builder.block
        forbid_unrolling(body.terminator)

        scales = [layout.emit_scales(builder, self._panel, group, vector) for vector in range(2)]
        for left, sums, out in zip(lefts, self._sums, self._outs, strict=True):
            left_scale = self._spread(left, self._block, F32)
            for vector in range(2):
                dots = builder.sitofp(builder.load(sums[vector]), FLOATS)
                total = place(builder, out, FLOATS, vector)
                terms = dots, builder.fmul(left_scale, scales[vector]), builder.load(total, align=4)
                builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *terms), total, 4)

    def _emit_turn(self, steps: Any, lefts: list[Any]) -> None:
        """Emit the products of eight depths, four at a time."""
        builder, layout = self._builder, self._layout
        for half in range(2):
            # Without this barrier, LLVM loads both halves first and runs out of registers.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
            at = layout.steps_at + (half * layout.step_bytes if layout.form.bits == 8 else 0)
            codes = [read(builder, steps, at, I32, vector) for vector in range(2)]
            if layout.form.bits == 4:
                shifted = (builder.lshr(each, WORDS(4 * half)) for each in codes)
                codes = [builder.and_(each, WORDS(0x0F0F0F0F)) for each in shifted]
            for left, sums in zip(lefts, self._sums, strict=True):
                four = self._spread(left, 4 * half, I32)
                for total, own in zip(sums, codes, strict=True):
                    builder.store(self._emit_dot(builder.load(total), own, four), total)

    def _emit_dot(self, total: Any, codes: Any, four: Any) -> Any:
        """Emit `total` plus, in each word, the products of its unsigned and its signed bytes."""
        builder = self._builder
        if HAS_BYTE_DOT:
            return call(
                builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, codes, four
            )
        codes, four = builder.bitcast(codes, _BYTES), builder.bitcast(four, _BYTES)
        if self._signs_codes:
            signed = builder.xor(codes, _BYTES(-128))
            codes, four = self._emit_sign(signed, signed), self._emit_sign(four, signed)
        name = "llvm.x86.avx512.{}.512" if LANES == 16 else "llvm.x86.avx2.{}"
        names = ("pmaddubs.w", "pmaddw.d") if LANES == 16 else ("pmadd.ub.sw", "pmadd.wd")
        pairs = call(builder, name.format(names[0]), _HALVES, codes, four)
        return builder.add(total, call(builder, name.format(names[1]), WORDS, pairs, _HALVES(1)))

    def _emit_sign(self, octets: Any, signs: Any) -> Any:
        """Emit the bytes, negated where `signs` is negative. Where that is 0, any result will do."""
        builder = self._builder
        if LANES == 8:
            return call(builder, "llvm.x86.avx2.psign.b", _BYTES, octets, signs)
        negative = builder.icmp_signed("<", signs, _BYTES(0))
        return builder.select(negative, builder.sub(_BYTES(0), octets), octets)

    def _spread(self, base: Any, offset: int, kind: Any) -> Any:
        builder = self._builder
        address = place(builder, builder.gep(base, [I64(offset)]), kind)
        return broadcast(builder, builder.load(address, align=1))
