"""`Kernels.recur` on a CPU, in the chunked form, straight on a sequence's frames.

A chunk is one block. With S the block's snapshot, and d(t, j) the decay from token j to token t, or
d(t) that from the block's start:

    seen(x, t) = d(t) * x @ S + the sum over the earlier j of d(t, j) * (x . key j) * update j
    update t   = beta * (value t - seen(key t, t))              under the delta rule
    output t   = seen(query t, t), with j = t as well

So the matrix is only read, for all of a chunk's tokens at once, until the block is complete and is
folded into the next snapshot. Decoding is a chunk of one token that finds the earlier ones in the
records. Every sum has one order, so a token's result does not depend on how its prompt was cut.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from baton.engine.kernels import UNIT_LENGTH_EPS
from baton.engine.kernels.cpu import rowwise
from baton.engine.kernels.cpu.frames import LAYER, Chunk, convolve, float_at, frame_of
from baton.engine.kernels.cpu.matmul import padded
from baton.engine.kernels.cpu.primitives import address_of, advance, exp, pointer
from baton.engine.kernels.cpu.program import OPERATION
from baton.engine.kernels.cpu.target import LANES, inlined, kernel, routine
from baton.engine.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, page_tile
from baton.engine.kv.recurrent import FRAMES, FrameLayout

_TABLE_FLOATS = 4 * TILE_VECTORS
_ROWS_AHEAD = 16
"""A matrix is fetched this many rows before they are used."""


class _Work(NamedTuple):
    """A thread's scratch, in parts. Arrays have a row for each of the block's tokens."""

    table: Any
    queries: Any
    keys: Any
    keys_by_dim: Any
    key_dots: Any
    """[t, j] is key t . key j."""
    query_dots: Any
    decays: Any
    weights: Any
    values: Any
    updates: Any
    recalled: Any
    """Rows t and page_size + t are what the state so far gives for query t and key t."""


def scratch_floats(frame: FrameLayout) -> int:
    size, share = frame.page_size, frame.share
    return _TABLE_FLOATS + size * (3 * share.key_dim + 2 * size + 2 + 4 * padded(share.value_dim))


@inlined
def _divide(scratch: Any, layer: Any) -> _Work:
    size = layer.page_size
    table = pointer(address_of(scratch, 0), np.int64)
    values = advance(scratch, _TABLE_FLOATS)
    updates = advance(values, size * layer.padded_dim)
    recalled = advance(updates, size * layer.padded_dim)
    queries = advance(recalled, 2 * size * layer.padded_dim)
    keys = advance(queries, size * layer.key_dim)
    by_dim = advance(keys, size * layer.key_dim)
    key_dots = advance(by_dim, size * layer.key_dim)
    query_dots = advance(key_dots, size * size)
    decays = advance(query_dots, size * size)
    weights = advance(decays, size)
    return _Work(
        table,
        queries,
        keys,
        by_dim,
        key_dots,
        query_dots,
        decays,
        weights,
        values,
        updates,
        recalled,
    )


@kernel
def _multiply(
    table: Any,
    rows: int,
    left: Any,
    left_stride: int,
    right: Any,
    right_stride: int,
    depth: int,
    out: Any,
    columns: int,
    accumulate: bool,
) -> None:
    """Set out[rows, columns] to left[rows, depth] @ right, or add that to it."""
    step = 4 * right_stride
    for column in range(0, columns, TILE_COLUMNS):
        for source in range(TILE_VECTORS):
            table[2 * source] = address_of(right, column + source * LANES)
            table[2 * source + 1] = table[2 * source] + _ROWS_AHEAD * step
        for top in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - top)
            own = advance(left, top * left_stride)
            sums = advance(out, top * columns + column)
            page_tile(
                height,
                own,
                left_stride,
                table,
                step,
                step,
                depth,
                sums,
                columns,
                LANES,
                accumulate,
                right,
            )


@kernel
def _prepare_keys(op: Any, layer: Any, chunk: Chunk, work: _Work) -> None:
    """Make the chunk's queries and the block's keys, and their dot products."""
    size, dim, heads = layer.page_size, layer.key_dim, layer.key_heads
    own = chunk.head % heads
    for is_key in range(2):
        channel = (is_key * layer.page_heads * heads + chunk.head) * dim
        offset = (is_key * heads + own) * dim
        kept = (layer.tail_keys + offset, layer.input_keys + offset, 2 * heads * dim)
        convolve(op, layer, chunk, channel, dim, kept, work.keys if is_key else work.queries, dim)
    for token in range(chunk.end):
        key = advance(work.keys, token * dim)
        record = float_at(chunk.frame, layer.keys + (own * size + token) * dim)
        if token < chunk.first:
            rowwise.copy(record, key, dim)
            continue
        query = advance(work.queries, token * dim)
        if layer.betas:
            eps = np.float32(UNIT_LENGTH_EPS)
            rowwise.multiply(np.float32(1) / np.sqrt(rowwise.dot(key, key, dim) + eps), key, dim)
            squares = (rowwise.dot(query, query, dim) + eps) * np.float32(dim)
            rowwise.multiply(np.float32(1) / np.sqrt(squares), query, dim)
        rowwise.copy(key, record, dim)
        for earlier in range(token + 1):
            other = advance(work.keys, earlier * dim)
            work.query_dots[token * size + earlier] = rowwise.dot(query, other, dim)
            if layer.betas:
                work.key_dots[token * size + earlier] = rowwise.dot(key, other, dim)
    for token in range(size if chunk.end == size else 0):
        for i in range(dim):
            work.keys_by_dim[i * size + token] = work.keys[token * dim + i]


@kernel
def _recall(layer: Any, chunk: Chunk, matrix_at: int, work: _Work) -> None:
    """Multiply the chunk's queries, and under the delta rule its keys, by the snapshot's matrix."""
    dim, width = layer.key_dim, layer.padded_dim
    done = 0
    while done < dim:  # The matrix goes on from page to page.
        at = matrix_at + done * layer.value_dim
        depth = min(dim - done, (layer.page_floats - at % layer.page_floats) // layer.value_dim)
        for is_key in range(2 if layer.betas else 1):
            left = advance(work.keys if is_key else work.queries, chunk.first * dim + done)
            out = advance(work.recalled, (is_key * layer.page_size + chunk.first) * width)
            rows = chunk.end - chunk.first
            _multiply(
                work.table,
                rows,
                left,
                dim,
                float_at(chunk.frame, at),
                layer.value_dim,
                depth,
                out,
                width,
                done > 0,
            )
        done += depth


@kernel
def _add_updates(layer: Any, token: int, count: int, dots: Any, out: Any, work: _Work) -> None:
    """Turn what the snapshot gave in `out` into `seen`, over the block's first `count` updates."""
    width = layer.padded_dim
    decay = work.decays[token]
    rowwise.multiply(exp(decay), out, layer.value_dim)
    for earlier in range(count):
        work.weights[earlier] = (
            exp(decay - work.decays[earlier]) * dots[token * layer.page_size + earlier]
        )
    _multiply(work.table, 1, work.weights, 0, work.updates, width, count, out, width, True)


@kernel
def _fold(layer: Any, chunk: Chunk, matrix_at: int, work: _Work) -> None:
    """Write the next block's matrix, which is this block's with all of its updates."""
    size, dim, width = layer.page_size, layer.value_dim, layer.padded_dim
    decay = work.decays[size - 1]
    for token in range(size):
        rowwise.multiply(exp(decay - work.decays[token]), advance(work.updates, token * width), dim)
    kept = exp(decay)
    for top in range(0, layer.key_dim, TILE_ROWS):
        rows = min(TILE_ROWS, layer.key_dim - top)
        keys = advance(work.keys_by_dim, top * size)
        _multiply(
            work.table, rows, keys, size, work.updates, width, size, work.recalled, width, False
        )
        for row in range(rows):
            before = float_at(chunk.frame, matrix_at + (top + row) * dim)
            after = float_at(chunk.following, matrix_at + (top + row) * dim)
            added = advance(work.recalled, row * width)
            for i in range(dim):
                after[i] = kept * before[i] + added[i]


@inlined
def _number(address: int, index: int) -> Any:
    return pointer(address, np.float32)[index]


@kernel
def _advance_value_head(op: Any, layer: Any, chunk: Chunk, head: int, work: _Work) -> None:
    size, dim, width = layer.page_size, layer.value_dim, layer.padded_dim
    heads = layer.key_heads * layer.ratio
    own = head % heads
    channel = 2 * layer.page_heads * layer.key_heads * layer.key_dim + head * dim
    kept = (layer.tail_values + own * dim, layer.input_values + own * dim, heads * dim)
    convolve(op, layer, chunk, channel, dim, kept, work.values, width)
    matrix_at = layer.matrices + own * layer.key_dim * dim
    _recall(layer, chunk, matrix_at, work)
    for token in range(chunk.end):
        update = advance(work.updates, token * width)
        update_record = float_at(chunk.frame, layer.updates + (own * size + token) * dim)
        decay_record = float_at(chunk.frame, layer.decays + own * size + token)
        if token < chunk.first:
            rowwise.copy(update_record, update, dim)
            work.decays[token] = decay_record[0]
            continue
        row = chunk.row + token - chunk.first
        step = _number(layer.steps, row * layer.steps_stride + head) + _number(
            layer.step_bias, head
        )
        step = max(step, np.float32(0)) + np.float32(math.log1p(exp(-abs(step))))
        so_far = work.decays[token - 1] if token else np.float32(0)
        work.decays[token] = decay_record[0] = so_far - _number(layer.rate, head) * step

        value = advance(work.values, token * width)
        rowwise.copy(value, update, dim)
        share = step
        if layer.betas:
            seen = advance(work.recalled, (size + token) * width)
            _add_updates(layer, token, token, work.key_dots, seen, work)
            rowwise.add_scaled(np.float32(-1), seen, update, dim)
            share = rowwise.sigmoid(_number(layer.betas, row * layer.betas_stride + head))
        rowwise.multiply(share, update, dim)
        rowwise.copy(update, update_record, dim)

        output = advance(work.recalled, token * width)
        _add_updates(layer, token, token + 1, work.query_dots, output, work)
        if layer.skip:
            rowwise.add_scaled(_number(layer.skip, head), value, output, dim)
        rowwise.copy(
            output, advance(pointer(op.out, np.float32), row * op.out_stride + head * dim), dim
        )
    if chunk.end == size:
        _fold(layer, chunk, matrix_at, work)


@cache
def recurring() -> int:
    """Compile the operation, which `program.py` calls as a `ROUTINE_ON_SPANS`.

    A key head of one span is one task, so no two threads touch the same state.
    """

    def run(
        op: Any,
        layer: Any,
        spans: int,
        starts: Any,
        positions: Any,
        frames: Any,
        pool: int,
        part: int,
        parts: int,
        scratch: Any,
    ) -> None:
        work = _divide(scratch, layer)
        size = layer.page_size
        heads = layer.page_heads * layer.key_heads
        for task in range(part, spans * heads, parts):
            span, head = task // heads, task % heads
            own = advance(frames, span * FRAMES * layer.frame_pages)
            row: Any = np.int64(starts[span])
            while row < starts[span + 1]:
                block, first = positions[row] // size, positions[row] % size
                end = min(size, first + starts[span + 1] - row)
                frame = frame_of(layer, pool, own, block, head)
                chunk = Chunk(
                    frame, frame_of(layer, pool, own, block + 1, head), first, end, row, head
                )
                _prepare_keys(op, layer, chunk, work)
                for value_head in range(head * layer.ratio, (head + 1) * layer.ratio):
                    _advance_value_head(op, layer, chunk, value_head, work)
                row += end - first

    ints, count, floats = types.CPointer(types.int32), types.int64, types.CPointer(types.float32)
    records = numba.from_dtype(OPERATION), numba.from_dtype(LAYER)
    arguments = (*records, count, ints, ints, ints, count, count, count, floats)
    return routine("recur", run, *arguments)
