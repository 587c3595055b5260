"""Single instructions that Numba has no spelling for.

Numba knows no narrow floats, so an element's format travels as an integer type: uint16 stands for
bfloat16, int16 for float16 and uint8 for FP8 (e4m3).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.target import HAS_FLOAT16, kernel

BFLOAT16, FLOAT16, FP8 = types.uint16, types.int16, types.uint8
F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

Lowering = tuple[Any, Callable[..., Any]]
"""A Numba intrinsic returns its signature and a function that emits its IR."""


def call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call of an LLVM intrinsic or a C library function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=flags)


def shaped_like(value: Any, scalar: Any) -> Any:
    """Return the type of a scalar or vector like `value`, but with other elements."""
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(scalar, value.type.count)
    return scalar


def emit_widen(builder: Any, value: Any, element: Any) -> Any:
    """Emit the conversion of a stored scalar or vector to float32."""
    words, floats = shaped_like(value, I32), shaped_like(value, F32)
    if element == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)
    if element == FLOAT16 and not HAS_FLOAT16:
        # In a float32's places, a finite float16's bits are too small by a power of two.
        moved = builder.shl(builder.sext(value, words), words(13))
        tiny = builder.bitcast(builder.and_(moved, words(~0x70000000)), floats)
        return builder.fmul(tiny, floats(2.0**112))
    if element == FLOAT16:
        return builder.fpext(builder.bitcast(value, shaped_like(value, ir.HalfType())), floats)
    if element == FP8:
        small, gain = emit_small_float(builder, value, 7, 4, 3)
        return builder.fmul(small, floats(gain))
    return value


def emit_small_float(
    builder: Any, octets: Any, sign_bit: int, exponent_bits: int, mantissa_bits: int
) -> tuple[Any, float]:
    """Emit the float32 of an FP8 or FP4 code in each byte, but too small by the returned factor.

    The code's bits are moved to their places in a float16, whose exponent has a larger bias.
    """
    halves = shaped_like(octets, I16)
    at_top = builder.shl(builder.zext(octets, halves), halves(15 - sign_bit))
    moved = builder.ashr(at_top, halves(5 - exponent_bits))
    magnitude = ((1 << (exponent_bits + mantissa_bits)) - 1) << (10 - mantissa_bits)
    half = builder.and_(moved, halves(magnitude - 0x8000))
    return emit_widen(builder, half, FLOAT16), 2.0 ** (16 - 2 ** (exponent_bits - 1))


def _emit_to_fp8(builder: Any, value: Any) -> Any:
    """Emit a float32's nearest FP8. Beyond the largest, which is 448, that is the largest."""
    size = call(builder, "llvm.fabs.f32", F32, value)
    size = builder.select(builder.fcmp_ordered("<", size, F32(448)), size, F32(448))
    bits = builder.bitcast(size, I32)
    half = builder.add(builder.and_(builder.lshr(bits, I32(20)), I32(1)), I32(0x7FFFF))
    normal = builder.sub(builder.lshr(builder.add(bits, half), I32(20)), I32((127 - 7) << 3))
    # In a sum with 2**14, the last bit is worth 2**-9, which is the step between the least codes.
    least = builder.bitcast(builder.fadd(size, F32(2**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", size, F32(2**-6)), least, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), I8)


def emit_prefetch(builder: Any, address: Any, cache: int = 2) -> None:
    """Ask for a line to be brought into the L1 or L2 cache. The address need not be valid."""
    line = builder.bitcast(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - cache), I32(1))


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Lowering:
    """Return a pointer to `address`.

    Its element type is that of `like`: an array, another pointer or a NumPy type.
    """
    result = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, like), emit


@intrinsic
def address_of(_: Any, base: Any, index: Any) -> Lowering:
    """Return the address of base[index] as an integer."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.ptrtoint(builder.gep(args[0], [args[1]]), I64)

    return types.int64(base, types.int64), emit


@intrinsic
def advance(_: Any, base: Any, index: Any) -> Lowering:
    """Return a pointer to base[index]."""
    return base(base, types.int64), lambda _, b, __, args: b.gep(args[0], [args[1]])


@intrinsic
def load(_: Any, base: Any, index: Any) -> Lowering:
    """Read base[index] as float32."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return emit_widen(builder, builder.load(builder.gep(args[0], [args[1]])), base.dtype)

    return types.float32(base, types.int64), emit


@intrinsic
def store(_: Any, base: Any, index: Any, value: Any) -> Lowering:
    """Set base[index] to `value`, rounded to the nearest even."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        stored = args[2]
        if base.dtype == BFLOAT16:
            bits = builder.bitcast(stored, I32)
            half = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
            stored = builder.trunc(builder.lshr(builder.add(bits, half), I32(16)), I16)
        elif base.dtype == FLOAT16:
            stored = builder.bitcast(builder.fptrunc(stored, ir.HalfType()), I16)
        elif base.dtype == FP8:
            stored = _emit_to_fp8(builder, stored)
        builder.store(stored, builder.gep(args[0], [args[1]]))

    return types.void(base, types.int64, types.float32), emit


@intrinsic
def call_routine(_: Any, address: Any, arguments: Any) -> Lowering:
    """Call what `target.routine` has compiled. Nothing checks the types of the `arguments`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Lowering:
    return types.float32(types.int32), lambda _, b, __, args: b.bitcast(args[0], F32)


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Lowering:
    """Take the maximum, in a form that vectorizes as a reduction. It may drop a NaN."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return call(builder, "llvm.maxnum.f32", F32, *args, flags=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


@intrinsic
def plus(_: Any, total: Any, term: Any) -> Lowering:
    """Add `term` to `total`, in a form that vectorizes as a reduction."""
    signature = types.float32(types.float32, types.float32)
    return signature, lambda _, b, __, args: b.fadd(*args, flags=("reassoc",))


@intrinsic
def _fused(_: Any, first: Any, second: Any, addend: Any) -> Lowering:
    """Compute first * second + addend, in a form that LLVM may not regroup."""
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda _, b, __, args: call(b, "llvm.fmuladd.f32", F32, *args)


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], I32), I32(127))
        return builder.bitcast(builder.shl(biased, I32(23)), F32)

    return types.float32(types.float32), emit


@kernel
def exp(x: Any) -> Any:
    """Compute e**x for x <= 80, within 3e-7, in a form that vectorizes.

    It is 0 below -60, so no product goes denormal.
    """
    clamped = np.float32(-60) if x < np.float32(-60) else x
    whole = np.rint(clamped * np.float32(1.4426950408889634))
    # ln 2 is taken in two parts, so that the subtraction is exact.
    rest = _fused(
        whole, np.float32(2.12194440e-4), _fused(whole, np.float32(-0.693359375), clamped)
    )
    series = _fused(rest, np.float32(1 / 720), np.float32(1 / 120))
    series = _fused(rest, _fused(rest, series, np.float32(1 / 24)), np.float32(1 / 6))
    series = _fused(rest, _fused(rest, series, np.float32(1 / 2)), np.float32(1))
    return (
        np.float32(0)
        if x < np.float32(-60)
        else _fused(rest, series, np.float32(1)) * _power_of_two(whole)
    )


@intrinsic
def atomic_load(_: Any, base: Any, index: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        place = builder.gep(args[0], [args[1]])
        return builder.load_atomic(place, "acquire", base.dtype.bitwidth // 8)

    return base.dtype(base, types.int64), emit


@intrinsic
def atomic_increment(_: Any, base: Any, index: Any) -> Lowering:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), I64(1), "acq_rel")

    return types.void(base, types.int64), emit


@intrinsic
def atomic_claim(_: Any, base: Any, index: Any, expected: Any) -> Lowering:
    """Add one to base[index] if it is still `expected`, and say whether it was."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        place = builder.gep(args[0], [args[1]])
        following = builder.add(args[2], I64(1))
        exchange = builder.cmpxchg(place, args[2], following, "acq_rel", "acquire")
        return builder.extract_value(exchange, 1)

    return types.boolean(base, types.int64, types.int64), emit


@intrinsic
def yield_core(_: Any) -> Lowering:
    return types.int32(), lambda _, b, __, ___: call(b, "sched_yield", I32)
