"""Intel's matrix unit (AMX), which multiplies bfloat16 tiles some fifteen times as fast as the vector units can.

Its right operand is a *panel* of 32 columns, laid out [depth / 2][column][2]. Each sum is formed in float32, in the
same order whatever other rows there are.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.kernels.cpu.primitives import BFLOAT16, I8, I16, I32, I64, Lowering, call, emit_prefetch
from engine.kernels.cpu.target import HAS_MATRIX_UNIT
from engine.kernels.cpu.tile import forbid_unrolling, place

SIDE = 32
"""The rows and columns of one product, and the depth of one of its steps."""
SHAPE_FLOATS = 16
"""What the registers' shapes take at the start of a thread's scratch."""
CACHE_LINE = 64
STREAMS = 8
"""A core reads memory half as fast again from this many places in turn as from one."""
NOTHING_AHEAD = (0, 0, 0)

_HALF = SIDE // 2
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
_PAIR_ROW_BYTES = 4 * SIDE
_ROW_BYTES_AT, _ROWS_AT = 16, 48
_LOAD, _LOAD_ONCE = "tileloadd64", "tileloaddt164"


def _instruction(builder: Any, name: str, *args: Any) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *(I8(arg) if isinstance(arg, int) else arg for arg in args))


def _bytes(builder: Any, base: Any, offset: Any) -> Any:
    return builder.gep(builder.bitcast(base, I8.as_pointer()), [offset])


def _emit_shapes(builder: Any, shapes: Any, rows: Any) -> None:
    """Shape the registers for `rows` rows. That takes about as long as two steps, so the last shape is kept."""

    def field(offset: int, kind: Any = I8) -> Any:
        return place(builder, _bytes(builder, shapes, I64(offset)), kind)

    tall = builder.icmp_signed(">", rows, I64(_HALF))
    # A register cannot have no rows, so one that is not used has them all.
    upper, lower = (
        builder.select(tall, I64(_HALF), rows),
        builder.select(tall, builder.sub(rows, I64(_HALF)), I64(_HALF)),
    )
    heights = [builder.trunc(height, I8) for height in (upper, lower)]
    same = builder.and_(
        *(builder.icmp_signed("==", builder.load(field(_ROWS_AT + r)), h) for r, h in zip(_LEFT, heights, strict=True))
    )
    with builder.if_then(builder.not_(same)):
        builder.store(I8(1), field(0))
        for half in range(2):
            for register in (*_SUMS[half], _LEFT[half], _RIGHT[half]):
                builder.store(I16(CACHE_LINE), field(_ROW_BYTES_AT + 2 * register, I16))
                builder.store(I8(_HALF) if register in _RIGHT else heights[half], field(_ROWS_AT + register))
        _instruction(builder, "ldtilecfg", field(0))


def _emit_fetch(builder: Any, panel: Any, depth: Any, first_line: Any, lines: Any) -> None:
    """A panel has `depth` lines. They are counted across its STREAMS parts."""
    with cgutils.for_range(builder, builder.add(first_line, lines), start=first_line) as line:
        stream, along = builder.urem(line.index, I64(STREAMS)), builder.udiv(line.index, I64(STREAMS))
        index = builder.add(builder.mul(stream, builder.udiv(depth, I64(STREAMS))), along)
        emit_prefetch(
            builder, builder.inttoptr(builder.add(panel, builder.mul(index, I64(CACHE_LINE))), I8.as_pointer())
        )


@intrinsic
def fetch_panel(_: Any, address: Any, depth: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        _emit_fetch(builder, args[0], args[1], I64(0), args[1])

    return types.void(address, depth), emit


def _emit_product(builder: Any, halves: int, keeps_left: bool, args: Any) -> None:
    _, _, left, left_stride, panel, depth, out, out_stride, accumulate, ahead = args
    left_bytes, out_bytes = builder.mul(left_stride, I64(2)), builder.mul(out_stride, I64(4))
    sums = {
        _SUMS[half][side]: _bytes(builder, out, builder.add(builder.mul(out_bytes, I64(half * _HALF)), I64(64 * side)))
        for half in range(halves)
        for side in range(2)
    }
    with builder.if_else(accumulate) as (adding, starting):
        with adding:
            for register, address in sums.items():
                _instruction(builder, _LOAD, register, address, out_bytes)
        with starting:
            for register in sums:
                _instruction(builder, "tilezero", register)
    load_left, load_right = (_LOAD, _LOAD_ONCE) if keeps_left else (_LOAD_ONCE, _LOAD)
    next_panel, first_line, lines = cgutils.unpack_tuple(builder, ahead)
    with cgutils.for_range(builder, builder.udiv(depth, I64(SIDE))) as step:
        _emit_fetch(builder, next_panel, depth, builder.add(first_line, builder.mul(step.index, lines)), lines)
        right = _bytes(builder, panel, builder.mul(step.index, I64(_HALF * _PAIR_ROW_BYTES)))
        for half in range(halves):
            offset = builder.add(builder.mul(left_bytes, I64(half * _HALF)), builder.mul(step.index, I64(2 * SIDE)))
            _instruction(builder, load_left, _LEFT[half], _bytes(builder, left, offset), left_bytes)
            for side in range(2):
                if not half:
                    columns = builder.gep(right, [I64(64 * side)])
                    _instruction(builder, load_right, _RIGHT[side], columns, I64(_PAIR_ROW_BYTES))
                _instruction(builder, "tdpbf16ps", _SUMS[half][side], _LEFT[half], _RIGHT[side])
        body = builder.block
    forbid_unrolling(body.terminator)
    for register, address in sums.items():
        _instruction(builder, "tilestored64", register, address, out_bytes)


def _product(keeps_left: bool) -> Any:
    @intrinsic
    def product(
        _: Any,
        scratch: Any,
        rows: Any,
        left: Any,
        left_stride: Any,
        panel: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        accumulate: Any,
        ahead: Any,
    ) -> Lowering:
        """out[rows, SIDE] = (or +=) left[rows, depth] @ panel.

        `ahead` is another panel's address, the first of its lines to fetch meanwhile, and how many in each step.
        """

        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            _emit_shapes(builder, *args[:2])
            with builder.if_else(builder.icmp_signed(">", args[1], I64(_HALF))) as branches:
                for halves, branch in zip((2, 1), branches, strict=True):
                    with branch:
                        _emit_product(builder, halves, keeps_left, args)

        count = types.int64
        return types.void(
            scratch, count, left, count, panel, count, out, count, types.boolean, types.UniTuple(count, 3)
        ), emit

    return product


# Only one operand fits the L1 cache, and the other should not push it out.
product_keeping_left, product_keeping_panel = _product(keeps_left=True), _product(keeps_left=False)


@intrinsic
def interleave(_: Any, first: Any, second: Any, out: Any) -> Lowering:
    """Write half of a panel's row: 16 elements of `first`, each followed by one of `second`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        halves = (builder.load(place(builder, each, ir.VectorType(I16, _HALF)), align=2) for each in args[:2])
        order = ir.VectorType(I32, SIDE)([index // 2 + index % 2 * _HALF for index in range(SIDE)])
        builder.store(
            builder.shuffle_vector(*halves, order), place(builder, args[2], ir.VectorType(I16, SIDE)), align=2
        )

    return types.void(first, second, out), emit


@intrinsic
def clear_depth(_: Any, panel: Any, depth: Any) -> Lowering:
    """Zero one depth of a panel, in every column."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        words = ir.VectorType(I32, SIDE)
        row = builder.gep(place(builder, args[0], words), [builder.lshr(args[1], I64(1))])
        kept = builder.select(builder.trunc(args[1], ir.IntType(1)), words(0xFFFF), words(-0x10000))
        builder.store(builder.and_(builder.load(row, align=2), kept), row, align=2)

    return types.void(panel, types.int64), emit


def on_matrix_unit(function: Callable[..., None]) -> Any:
    """Make a kernel into `call(arguments, like)`. Its last argument is the thread's scratch.

    It is compiled only where it can be run: on a CPU with the unit, and for a pool `like` of bfloat16.
    """

    @intrinsic
    def run(typing: Any, arguments: Any, like: Any) -> Lowering:
        signature = types.void(arguments, like)
        if not HAS_MATRIX_UNIT or like.dtype != BFLOAT16:
            return signature, lambda *_: None
        callee = typing.resolve_value_type(function)
        inner = typing.resolve_function_type(callee, tuple(map(types.unliteral, arguments)), {})

        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[0])
            cgutils.memset(builder, values[-1], I64(4 * SHAPE_FLOATS), 0)
            context.get_function(callee, inner)(builder, values)
            _instruction(builder, "tilerelease")  # or each switch of threads would save 8 KB of registers

        return signature, emit

    return run
