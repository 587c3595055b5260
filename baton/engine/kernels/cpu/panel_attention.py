"""Paged attention on a bfloat16 unit.

The unit wants neighbouring depths side by side, which pages do not have. So keys and values are
copied into panels a block at a time, and each block serves many rows of queries, whose softmax is
kept running from block to block. Blocks start at fixed positions, so a token's result does not
depend on what it was batched with.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.kernels.cpu.amx import SHAPE_FLOATS
from baton.engine.kernels.cpu.attention import Geometry, Spans, keys_at, locate, sink_of
from baton.engine.kernels.cpu.panel_product import product_keeping_left as product
from baton.engine.kernels.cpu.panel_product import with_panels
from baton.engine.kernels.cpu.panels import NOTHING_AHEAD, SIDE, clear_depth, interleave
from baton.engine.kernels.cpu.primitives import address_of, advance, exp, pointer
from baton.engine.kernels.cpu.target import HAS_MATRIX_UNIT, LANES, inlined, kernel
from baton.engine.kernels.cpu.vectors import (
    exp2,
    greater,
    greatest,
    multiply_add,
    read,
    splat,
    total,
    write,
    write_bfloat16,
)

_BLOCK_KEYS = 256 if HAS_MATRIX_UNIT else 128
"""These are the fastest block sizes, as measured on each kind of unit."""
_QUERY_ROWS = 12 * SIDE
"""This many rows of queries share one copy of a block."""
RUN = 16
"""This many tokens are copied together, and so must lie in one page."""
_SCORES_STRIDE = _BLOCK_KEYS + LANES
_WEIGHTS_STRIDE = _BLOCK_KEYS + SIDE
_UNSEEN = np.float32(-np.inf)
_NO_LEVEL = np.float32(-1e30)
_MOST_WEIGHT = np.float32(2**20)
"""A row's level is raised only when a block's weights sum to more than this, which spares most
blocks the search for their highest score.
"""


class _Work(NamedTuple):
    """A thread's scratch, in parts. `mixed` and `totals` are the online softmax's running sums."""

    runs: Any
    """For each run of the block, this says where its keys and its values are."""
    queries: Any
    keys: Any
    values: Any
    weights: Any
    scores: Any
    mixed: Any
    totals: Any
    levels: Any
    """A level stands in for the online softmax's row maximum: a weight is 2**(score - level).

    It is a whole number, so raising it rescales exactly.
    """
    ends: Any
    """Each row sees the positions before its end."""


def scratch_floats(geometry: Geometry) -> int:
    halves = (
        (_QUERY_ROWS + 2 * _BLOCK_KEYS) * geometry.head_dim
        + 8 * _BLOCK_KEYS // RUN
        + SIDE * _WEIGHTS_STRIDE
    )
    return (
        SHAPE_FLOATS + halves // 2 + SIDE * _SCORES_STRIDE + _QUERY_ROWS * (geometry.head_dim + 3)
    )


@inlined
def _divide(scratch: Any, dim: int) -> _Work:
    runs = pointer(address_of(scratch, SHAPE_FLOATS), np.int64)
    queries = pointer(address_of(runs, 2 * _BLOCK_KEYS // RUN), np.uint16)
    keys = advance(queries, _QUERY_ROWS * dim)
    values = advance(keys, _BLOCK_KEYS * dim)
    weights = advance(values, _BLOCK_KEYS * dim)
    scores = pointer(address_of(weights, SIDE * _WEIGHTS_STRIDE), np.float32)
    mixed = advance(scores, SIDE * _SCORES_STRIDE)
    totals = advance(mixed, _QUERY_ROWS * dim)
    levels = advance(totals, _QUERY_ROWS)
    ends = pointer(address_of(levels, _QUERY_ROWS), np.int32)
    return _Work(runs, queries, keys, values, weights, scores, mixed, totals, levels, ends)


@inlined
def _copy_block(
    work: _Work, kv: Any, pages: Any, origin: int, begin: int, end: int, geometry: Geometry
) -> None:
    """Make panels of the block at `origin`.

    It reads all of its pages in turn, which is faster than one by one.
    """
    size = geometry.page_size
    dim = geometry.head_dim
    low = max(0, begin - origin) // SIDE * SIDE
    high = min(_BLOCK_KEYS, (end - origin + SIDE - 1) // SIDE * SIDE)
    first_run, last_run = low // RUN, high // RUN
    for run in range(first_run, last_run):
        position = origin + run * RUN
        page = keys_at(
            geometry, pages[min(max(position, begin), end - 1) // size * geometry.tables], 0, 0
        )
        work.runs[2 * run], work.runs[2 * run + 1] = (
            page + position % size,
            page + (size + position % size) * dim,
        )
    for pair in range(0, dim, 2):
        for run in range(first_run, last_run):
            keys = advance(kv, work.runs[2 * run] + pair * size)
            panel = advance(work.keys, (run >> 1) * SIDE * dim)
            interleave(keys, advance(keys, size), advance(panel, (pair + (run & 1)) * SIDE))
    for token in range(0, RUN, 2):
        for column in range(0, dim, SIDE):
            for run in range(first_run, last_run):
                values = advance(kv, work.runs[2 * run + 1] + token * dim + column)
                panel = advance(work.values, column * _BLOCK_KEYS + (run * RUN + token) * SIDE)
                interleave(values, advance(values, dim), panel)
                interleave(advance(values, RUN), advance(values, dim + RUN), advance(panel, SIDE))
    # What no row sees may be NaN, which a weight of 0 would not cancel.
    for first, last in ((low, begin - origin), (end - origin, high)):
        for token in range(first, last):
            for column in range(0, dim, SIDE):
                clear_depth(advance(work.values, column * _BLOCK_KEYS), token)


@inlined
def _weigh(scores: Any, weights: Any, low: int, high: int, scale: Any, level: Any) -> Any:
    sums = splat(np.float32(0))
    factor = splat(scale)
    shift = splat(-level)
    for key in range(low, high, SIDE):
        first = exp2(multiply_add(read(scores, key), factor, shift))
        second = exp2(multiply_add(read(scores, key + LANES), factor, shift))
        write_bfloat16(weights, key, first, second)
        sums = sums + (first + second)
    return total(sums)


@inlined
def _softmax_row(
    work: _Work, row: int, low: int, high: int, begin: int, end: int, scale: Any, dim: int
) -> None:
    """Turn a row's scores in low:high into weights, which are zero outside of begin:end."""
    scores = advance(work.scores, row % SIDE * _SCORES_STRIDE)
    weights = advance(work.weights, row % SIDE * _WEIGHTS_STRIDE)
    for key in range(low, min(begin, high)):
        scores[key] = _UNSEEN
    for key in range(max(end, low), high):
        scores[key] = _UNSEEN
    level = work.levels[row]
    added = (
        np.float32(np.inf)
        if level == _NO_LEVEL
        else _weigh(scores, weights, low, high, scale, level)
    )
    if added > _MOST_WEIGHT:
        best = splat(_UNSEEN)
        for key in range(low, high, SIDE):
            best = greater(best, greater(read(scores, key), read(scores, key + LANES)))
        work.levels[row] = max(level, np.ceil(greatest(best) * scale))
        fading = exp2(splat(level - work.levels[row]))
        work.totals[row] *= greatest(fading)
        for at in range(row * dim, (row + 1) * dim, LANES):
            write(work.mixed, at, read(work.mixed, at) * fading)
        added = _weigh(scores, weights, low, high, scale, work.levels[row])
    work.totals[row] += added


@kernel
def _attend_rows(
    op: Any, rows: int, kv: Any, pages: Any, geometry: Geometry, work: _Work, scratch: Any
) -> None:
    """Fill `mixed` and `totals` for `rows` queries.

    `kv` points at their head's and layer's keys in page 0.
    """
    dim = geometry.head_dim
    reach = op.window or geometry.context
    scale = np.float32(op.scale / np.log(2))
    begin, end = max(0, work.ends[0] - reach), work.ends[rows - 1]
    for origin in range(begin // _BLOCK_KEYS * _BLOCK_KEYS, end, _BLOCK_KEYS):
        _copy_block(work, kv, pages, origin, begin, end, geometry)
        for first in range(0, rows, SIDE):
            height = min(SIDE, rows - first)
            low = max(0, work.ends[first] - reach - origin) // SIDE * SIDE
            high = min(
                _BLOCK_KEYS, (work.ends[first + height - 1] - origin + SIDE - 1) // SIDE * SIDE
            )
            if low >= high:
                continue
            queries = advance(work.queries, first * dim)
            weights = advance(work.weights, low)
            for key in range(low, high, SIDE):
                panel = advance(work.keys, key * dim)
                out = advance(work.scores, key)
                product(
                    scratch,
                    height,
                    queries,
                    dim,
                    panel,
                    dim,
                    out,
                    _SCORES_STRIDE,
                    False,
                    NOTHING_AHEAD,
                )
            for row in range(first, first + height):
                _softmax_row(
                    work,
                    row,
                    low,
                    high,
                    work.ends[row] - reach - origin,
                    work.ends[row] - origin,
                    scale,
                    dim,
                )
            for column in range(0, dim, SIDE):
                panel = advance(work.values, column * _BLOCK_KEYS + low * SIDE)
                out = advance(work.mixed, first * dim + column)
                product(
                    scratch,
                    height,
                    weights,
                    _WEIGHTS_STRIDE,
                    panel,
                    high - low,
                    out,
                    dim,
                    True,
                    NOTHING_AHEAD,
                )


@inlined
def _narrow(x: Any, factor: Any, out: Any, dim: int) -> None:
    for i in range(0, dim, SIDE):
        write_bfloat16(out, i, read(x, i) * splat(factor), read(x, i + LANES) * splat(factor))


@with_panels
@kernel
def attend(
    op: Any, batch: Spans, pool: Any, geometry: Geometry, part: int, parts: int, scratch: Any
) -> None:
    """Compute one of `parts` shares of a batch's attention.

    The result is written as bfloat16, for the product that follows.
    """
    dim = geometry.head_dim
    kv_heads = geometry.kv_heads * op.heads
    group = op.width // kv_heads
    work = _divide(scratch, geometry.head_dim)
    x = pointer(op.x, np.float32)
    out = pointer(op.out, np.uint16)
    dealt = 0
    for sequence in range(batch.length):
        top = batch.row_starts[sequence]
        height = (batch.row_starts[sequence + 1] - top) * group
        for head in range(kv_heads):
            table, first_key = locate(op, geometry, head)
            pages = advance(batch.pages, batch.page_starts[sequence] * geometry.tables + table)
            kv = advance(pool, first_key)
            for first in range(0, height, _QUERY_ROWS):
                dealt += 1
                if dealt % parts != part:
                    continue
                rows = min(_QUERY_ROWS, height - first)
                for row in range(rows):
                    token = top + (first + row) // group
                    column = (head * group + (first + row) % group) * dim
                    _narrow(
                        advance(x, token * op.x_stride + column),
                        1,
                        advance(work.queries, row * dim),
                        dim,
                    )
                    work.totals[row], work.levels[row], work.ends[row] = (
                        0,
                        _NO_LEVEL,
                        batch.positions[token] + 1,
                    )
                for at in range(rows * dim):
                    work.mixed[at] = 0
                _attend_rows(op, rows, kv, pages, geometry, work, scratch)
                for row in range(rows):
                    token = top + (first + row) // group
                    column = (head * group + (first + row) % group) * dim
                    result = advance(out, token * op.out_stride + column)
                    sink = sink_of(op, column // dim) - work.levels[row] * np.float32(np.log(2))
                    factor = op.value_scale / (work.totals[row] + exp(min(sink, np.float32(80))))
                    _narrow(advance(work.mixed, row * dim), factor, result, dim)
