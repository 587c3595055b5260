"""Dot products of queries with keys that are stored by token, as latents are, written as LLVM
vector IR.

Dimensions lie across the vector here, so each sum ends by folding its lanes, in one fixed order.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.primitives import F32, I32, I64, Lowering, call, emit_widen
from baton.engine.kernels.cpu.target import LANES, REGISTERS
from baton.engine.kernels.cpu.tile import TILE_ROWS, broadcast, forbid_unrolling

KEYS_AT_ONCE = REGISTERS // 8
_FLOATS = ir.VectorType(F32, LANES)
_WORDS = ir.VectorType(I32, LANES)


def _folded(builder: Any, vector: Any) -> Any:
    while vector.type.count > 1:
        half = vector.type.count // 2
        halves = (ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, lanes) for lanes in halves))
    return builder.extract_element(vector, I32(0))


def _emit(builder: Any, element: Any, args: Any) -> None:
    queries, table, dim, out, out_stride, like = args
    keys = []
    for key in range(KEYS_AT_ONCE):
        address = builder.load(builder.gep(table, [I64(key)]))
        keys.append(builder.inttoptr(address, like.type))
    rows = [builder.gep(queries, [builder.mul(dim, I64(row))]) for row in range(TILE_ROWS)]
    totals = [[cgutils.alloca_once_value(builder, _FLOATS(0.0)) for _ in keys] for _ in rows]

    def add_step(first: Any, present: Any) -> None:
        def read(base: Any, kind: Any) -> Any:
            address = builder.gep(base, [first])
            place = builder.bitcast(address, ir.VectorType(base.type.pointee, LANES).as_pointer())
            vector = emit_widen(builder, builder.load(place, align=1), kind)
            return vector if present is None else builder.select(present, vector, _FLOATS(0.0))

        columns = [read(key, element) for key in keys]
        for row, sums in zip(rows, totals, strict=True):
            query = read(row, types.float32)
            for column, total in zip(columns, sums, strict=True):
                so_far = builder.load(total)
                added = call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, query, column, so_far)
                builder.store(added, total)

    with cgutils.for_range(builder, builder.udiv(dim, I64(LANES))) as loop:
        add_step(builder.mul(loop.index, I64(LANES)), None)
        body = builder.block
    forbid_unrolling(body.terminator)
    rest = builder.urem(dim, I64(LANES))
    with builder.if_then(builder.icmp_unsigned("!=", rest, I64(0))):
        # What lies past a key's end may be NaN.
        limit = broadcast(builder, builder.trunc(rest, I32))
        present = builder.icmp_unsigned("<", _WORDS(list(range(LANES))), limit)
        add_step(builder.sub(dim, rest), present)
    for row, sums in enumerate(totals):
        for key, total in enumerate(sums):
            place = builder.gep(out, [builder.add(builder.mul(out_stride, I64(row)), I64(key))])
            builder.store(_folded(builder, builder.load(total)), place)


@intrinsic
def dot_tile(
    _: Any, queries: Any, table: Any, dim: Any, out: Any, out_stride: Any, like: Any
) -> Lowering:
    """Compute out[TILE_ROWS, KEYS_AT_ONCE] = queries[TILE_ROWS, dim] @ keys.

    `table` has the keys' addresses, and their elements are of `like`'s type.
    """
    signature = types.void(queries, table, types.int64, out, types.int64, like)
    return signature, lambda _, builder, __, args: _emit(builder, like.dtype, args)
