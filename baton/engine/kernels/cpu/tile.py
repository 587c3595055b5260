"""The one inner loop behind matrix products and attention, written as LLVM vector IR.

A tile multiplies up to TILE_ROWS rows of the left operand by TILE_COLUMNS columns of the right one.
The columns are read from several *sources*, each a stream of vectors with an address of its own: a
packed panel of weights, or a stretch of one page. Sums stay in float32 registers, and each is
formed in the same order whatever the tile's height, so a token's result does not depend on what it
was batched with.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton.engine.kernels.cpu.primitives import (
    BFLOAT16,
    F32,
    I8,
    I32,
    I64,
    Lowering,
    call,
    emit_prefetch,
    emit_widen,
)
from baton.engine.kernels.cpu.target import LANES, REGISTERS

TILE_ROWS = 6
TILE_COLUMNS = 64
TILE_VECTORS = TILE_COLUMNS // LANES
PANEL_COLUMNS = 2 * LANES

FLOATS = ir.VectorType(F32, LANES)
_WORDS = ir.VectorType(I32, LANES)
_CACHE_LINE = 64


@dataclass(frozen=True)
class _Format:
    """How one step of a source becomes vectors."""

    element: Any
    vectors: int

    @property
    def step_bytes(self) -> int:
        return self.vectors * LANES * int(self.element.bitwidth) // 8

    def read(self, builder: Any, address: Any) -> list[Any]:
        if self.element == BFLOAT16 and self.vectors == 2:
            # A word holds columns j and j + LANES, so a shift and a mask widen both.
            words = _load(builder, address, _WORDS)
            halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-0x10000))
            return [builder.bitcast(half, FLOATS) for half in halves]
        stored = FLOATS
        if self.element != types.float32:
            stored = ir.VectorType(ir.IntType(self.element.bitwidth), LANES)
        loads = (_load(builder, address, stored, index) for index in range(self.vectors))
        return [emit_widen(builder, loaded, self.element) for loaded in loads]


def place(builder: Any, address: Any, kind: Any, index: int = 0) -> Any:
    """Emit a pointer to item `index` of an array of `kind` that starts at `address`."""
    return builder.gep(builder.bitcast(address, kind.as_pointer()), [I64(index)])


def _load(builder: Any, address: Any, kind: Any, index: int = 0) -> Any:
    return builder.load(place(builder, address, kind, index), align=1)


def broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first_lane, undefined, _WORDS(0))


def forbid_unrolling(back_edge: Any) -> None:
    """Keep LLVM from unrolling a loop.

    Unrolled, it no longer fits the registers, and runs at a third of the speed.
    """
    module = back_edge.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)
    back_edge.set_metadata("llvm.loop", loop)


def _emit_group(
    builder: Any, form: _Format, rows: int, sources: int, first_source: Any, args: Any
) -> None:
    """Emit the product for `sources` neighbouring sources, as many as the registers can hold."""
    (
        _,
        left,
        left_stride,
        table,
        source_step,
        ahead_step,
        depth,
        out,
        out_stride,
        out_step,
        accumulate,
        _,
    ) = args

    def stream(source: int, column: int) -> Any:
        number = builder.add(first_source, I64(source))
        index = builder.add(builder.mul(number, I64(2)), I64(column))
        return builder.inttoptr(builder.load(builder.gep(table, [index])), I8.as_pointer())

    def result(row: int, vector: int) -> Any:
        first_vector = builder.mul(first_source, I64(form.vectors))
        column = builder.mul(builder.add(first_vector, I64(vector)), out_step)
        offset = builder.add(builder.mul(out_stride, I64(row)), column)
        return place(builder, builder.gep(out, [offset]), FLOATS)

    cells = [(row, vector) for row in range(rows) for vector in range(sources * form.vectors)]
    totals = {cell: cgutils.alloca_once_value(builder, FLOATS(0.0)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(result(*cell), align=4), totals[cell])
    reads = [stream(source, 0) for source in range(sources)]
    aheads = [stream(source, 1) for source in range(sources)]
    left_rows = [builder.gep(left, [builder.mul(left_stride, I64(row))]) for row in range(rows)]

    with cgutils.for_range(builder, depth) as loop:
        for ahead in aheads:
            for line in range(0, form.step_bytes, _CACHE_LINE):
                distance = builder.add(builder.mul(loop.index, ahead_step), I64(line))
                emit_prefetch(builder, builder.gep(ahead, [distance]))
        offset = builder.mul(loop.index, source_step)
        right = []
        for read in reads:
            right += form.read(builder, builder.gep(read, [offset]))
        for row in range(rows):
            value = builder.load(builder.gep(left_rows[row], [loop.index]))
            splat = broadcast(builder, value)
            for vector, column in enumerate(right):
                total = totals[row, vector]
                so_far = builder.load(total)
                added = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, splat, column, so_far)
                builder.store(added, total)
        body = builder.block
    forbid_unrolling(body.terminator)

    # The stores go in column order. Where `out_step` is under a vector's width, each one overwrites
    # the excess of the one before.
    for cell in cells:
        builder.store(builder.load(totals[cell]), result(*cell), align=4)


def _emit_tile(builder: Any, form: _Format, args: Any) -> None:
    done = builder.append_basic_block("done")
    by_height = builder.switch(args[0], done)
    for rows in range(1, TILE_ROWS + 1):
        vectors = TILE_VECTORS
        # The registers must hold the sums, one step of the sources, a left value and a mask.
        while (rows + 1) * vectors + 2 > REGISTERS:
            vectors //= 2
        sources = vectors // form.vectors
        block = builder.append_basic_block(f"rows{rows}")
        by_height.add_case(I64(rows), block)
        builder.position_at_end(block)
        with cgutils.for_range(builder, I64(TILE_VECTORS // vectors)) as group:
            _emit_group(builder, form, rows, sources, builder.mul(group.index, I64(sources)), args)
        builder.branch(done)
    builder.position_at_end(done)


def _tile_reading(vectors_per_source: int) -> Any:
    @intrinsic
    def tile(
        _: Any,
        rows: Any,
        left: Any,
        left_stride: Any,
        table: Any,
        source_step: Any,
        ahead_step: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        out_step: Any,
        accumulate: Any,
        like: Any,
    ) -> Lowering:
        """Set out[rows, TILE_COLUMNS] to left[rows, depth] @ the sources, or add that to it.

        The sources' elements are of `like`'s type.

        `table` holds two addresses for each source: where to read, `source_step` bytes a step, and
        what to fetch into the cache meanwhile, `ahead_step` bytes a step. Result vectors lie
        `out_step` floats apart.
        """
        form = _Format(like.dtype, vectors_per_source)
        count = types.int64
        signature = types.void(
            count, left, count, table, count, count, count, out, count, count, types.boolean, like
        )
        return signature, lambda _, builder, __, args: _emit_tile(builder, form, args)

    return tile


weight_tile = _tile_reading(2)
"""Each source is a panel of packed weights, two vectors wide."""
page_tile = _tile_reading(1)
"""Each source is one vector's width of a page."""
