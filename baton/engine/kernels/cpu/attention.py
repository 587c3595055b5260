"""Paged attention, straight on the pages, for prefill and decode alike.

Keys are stored [dim][token], so both products are plain tiles: queries times keys with tokens
across the vector, then weights times values with dimensions across it. A tile's rows are the query
heads that share a KV head, over neighbouring tokens, so each key is read once for all of them.

Under a window, a tile counts tokens from the start of the first page that it sees, and reads no
earlier page.

Latents are kept once, by token, which suits the second product. The first is then made of dot
products.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.kernels.cpu.dots import KEYS_AT_ONCE, dot_tile
from baton.engine.kernels.cpu.primitives import (
    address_of,
    advance,
    exp,
    larger,
    plus,
    pointer,
    store,
)
from baton.engine.kernels.cpu.rowwise import rotate
from baton.engine.kernels.cpu.target import LANES, inlined, kernel
from baton.engine.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, TILE_VECTORS, page_tile

_TABLE_FLOATS = 4 * TILE_VECTORS
_ROW_SLACK = 2 * TILE_COLUMNS + 16
"""Tiles write whole vectors past the end of a row.

The odd 16 keeps rows from sharing cache sets.
"""


class Geometry(NamedTuple):
    """The pool's shape and the longest context, in a form that Numba can take."""

    kv_heads: int
    layers: int
    page_size: int
    head_dim: int
    context: int
    tables: int
    latent: int


class Spans(NamedTuple):
    """A `Batch`'s tables as pointers. `length` is the number of spans."""

    length: int
    row_starts: Any
    positions: Any
    page_starts: Any
    pages: Any


def scratch_floats(geometry: Geometry) -> int:
    return _TABLE_FLOATS + TILE_ROWS * (
        1 + 2 * geometry.head_dim + geometry.context + 3 * _ROW_SLACK
    )


@kernel
def keys_at(geometry: Geometry, page: int, head: int, layer: int) -> int:
    """Return where one layer's keys start in the pool.

    Its values follow them, unless the keys are latents.
    """
    rows = geometry.page_size if geometry.latent else 2 * geometry.page_size
    return ((page * geometry.kv_heads + head) * geometry.layers + layer) * rows * geometry.head_dim


@kernel
def latent_at(geometry: Geometry, slot: int, layer: int) -> int:
    return (
        keys_at(geometry, slot // geometry.page_size, 0, layer)
        + slot % geometry.page_size * geometry.head_dim
    )


@inlined
def of_layer(op: Any, geometry: Geometry) -> Geometry:
    """View the pool's pages as cut into the slots of an operation's layer."""
    heads, _, size, _, context, tables, latent = geometry
    return Geometry(heads, op.slots, size, op.head_dim, context, tables, latent)


@inlined
def locate(op: Any, geometry: Geometry, head: int) -> tuple[int, int]:
    """Return the page table of one of a layer's KV heads, and where its keys start in page 0."""
    slot = op.layer + head % op.heads
    return op.table + slot // geometry.layers, keys_at(
        geometry, 0, head // op.heads, slot % geometry.layers
    )


@kernel
def store_kv(op: Any, qkv: Any, rope: Any, slots: Any, pool: Any, geometry: Geometry) -> None:
    """Apply RoPE to one row's queries and keys in place, and write its KV to each table's slot."""
    heads = op.width
    kv_heads = geometry.kv_heads * op.heads
    size = geometry.page_size
    dim = geometry.head_dim
    for head in range(heads + kv_heads):
        rotate(advance(qkv, head * dim), rope, op.columns // 2)
    for head in range(kv_heads):
        key = advance(qkv, (heads + head) * dim)
        value = advance(qkv, (heads + kv_heads + head) * dim)
        table, first = locate(op, geometry, head)
        slot = slots[table]
        own = advance(pool, first + keys_at(geometry, slot // size, 0, 0))
        keys = advance(own, slot % size)
        values = advance(own, (size + slot % size) * dim)
        for i in range(dim):
            store(keys, i * size, key[i] * np.float32(op.scale))
        for i in range(dim):
            store(values, i, value[i] * np.float32(op.value_scale))


@kernel
def _score(
    queries: Any,
    rows: int,
    keys: Any,
    pages: Any,
    begin: int,
    length: int,
    scores: Any,
    table: Any,
    geometry: Geometry,
) -> None:
    """Compute scores[rows, begin:length] = queries @ keys.

    `keys` points at this head's and layer's keys in page 0.
    """
    size = geometry.page_size
    page_stride = keys_at(geometry, 1, 0, 0)
    run = min(size, LANES)
    step = address_of(keys, size) - address_of(keys, 0)
    last = (length - 1) // run * run
    # A page's size is a power of two, and a division here would cost as much as the tile.
    shift = 0
    while 1 << shift < size:
        shift += 1
    if geometry.latent:
        for start in range(begin, length, KEYS_AT_ONCE):
            for key in range(KEYS_AT_ONCE):
                token = min(start + key, length - 1)
                page = pages[(token >> shift) * geometry.tables]
                table[key] = address_of(
                    keys, page * page_stride + (token & (size - 1)) * geometry.head_dim
                )
            dot_tile(
                queries,
                table,
                geometry.head_dim,
                advance(scores, start),
                geometry.context + _ROW_SLACK,
                keys,
            )
        return
    for start in range(begin // run * run, length, run * TILE_VECTORS):
        for source in range(TILE_VECTORS):
            for ahead in range(2):
                token = min(start + (source + ahead * TILE_VECTORS) * run, last)
                page = pages[(token >> shift) * geometry.tables]
                table[2 * source + ahead] = address_of(
                    keys, page * page_stride + (token & (size - 1))
                )
        out = advance(scores, start)
        stride = geometry.context + _ROW_SLACK
        page_tile(
            rows,
            queries,
            geometry.head_dim,
            table,
            step,
            step,
            geometry.head_dim,
            out,
            stride,
            run,
            False,
            keys,
        )


@kernel
def _softmax_row(scores: Any, visible: int, length: int, sink: Any) -> Any:
    """Turn one row's `visible` scores into weights, and the rest up to `length` into zeros.

    Return their sum, with the weight of the `sink`.
    """
    whole = (visible + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
    for i in range(visible, whole):
        scores[i] = np.float32(-1e30)
    best = sink
    total = np.float32(0)
    for i in range(whole):
        best = larger(best, scores[i])
    for i in range(whole):
        scores[i] = exp(scores[i] - best)
        total = plus(total, scores[i])
    for i in range(whole, length):
        scores[i] = 0
    return total + exp(sink - best)


@inlined
def sink_of(op: Any, head: int) -> Any:
    """Return a query head's sink, which is at `op.weights`, or a score that weighs nothing."""
    return pointer(op.weights, np.float32)[head] if op.weights else np.float32(-3e38)


@kernel
def _weigh_values(
    weights: Any,
    rows: int,
    values: Any,
    pages: Any,
    begin: int,
    length: int,
    out: Any,
    table: Any,
    geometry: Geometry,
) -> None:
    """Compute out[rows, head_dim] = weights @ values.

    Only the tokens from `begin`, which is in the first page, to `length` are read.
    """
    size = geometry.page_size
    dim = geometry.head_dim
    page_stride = keys_at(geometry, 1, 0, 0)
    step = address_of(values, dim) - address_of(values, 0)
    count = (length + size - 1) // size
    for index in range(count):
        skipped = 0 if index else begin
        here = pages[index * geometry.tables] * page_stride + skipped * dim
        soon = pages[min(index + 2, count - 1) * geometry.tables] * page_stride
        left = advance(weights, index * size + skipped)
        depth = min(size, length - index * size) - skipped
        for start in range(0, geometry.latent or dim, TILE_COLUMNS):
            for source in range(TILE_VECTORS):
                table[2 * source] = address_of(values, here + start + source * LANES)
                table[2 * source + 1] = address_of(values, soon + start + source * LANES)
            sums = advance(out, start)
            strides = (geometry.context + _ROW_SLACK, dim + _ROW_SLACK)
            page_tile(
                rows,
                left,
                strides[0],
                table,
                step,
                step,
                depth,
                sums,
                strides[1],
                LANES,
                index > 0,
                values,
            )


@kernel
def attend(
    op: Any,
    batch: Spans,
    pool: Any,
    geometry: Geometry,
    part: int,
    parts: int,
    scratch: Any,
) -> None:
    """Compute one of `parts` shares of a batch's attention.

    Tiles are dealt out in turn, since later ones cost more.
    """
    dim = geometry.head_dim
    qkv, qkv_stride = pointer(op.x, np.float32), op.x_stride
    out, out_stride = pointer(op.out, np.float32), op.out_stride
    kv_heads = geometry.kv_heads * op.heads
    group = op.width // kv_heads
    scale, value_scale = np.float32(op.scale), np.float32(op.value_scale)
    reach = op.window if op.window else geometry.context
    value_dim = geometry.latent or dim
    table = pointer(address_of(scratch, 0), np.int64)
    queries = advance(scratch, _TABLE_FLOATS)
    mixed = advance(queries, TILE_ROWS * dim)
    scores = advance(mixed, TILE_ROWS * (dim + _ROW_SLACK))
    totals = advance(scores, TILE_ROWS * (geometry.context + _ROW_SLACK))
    dealt = 0
    for sequence in range(batch.length):
        top = batch.row_starts[sequence]
        height = (batch.row_starts[sequence + 1] - top) * group
        for head in range(kv_heads):
            page_table, first_key = locate(op, geometry, head)
            all_pages = advance(batch.pages, page_table)
            keys = advance(pool, first_key)
            for first in range(0, height, TILE_ROWS):
                dealt += 1
                if dealt % parts != part:
                    continue
                rows = min(TILE_ROWS, height - first)
                earliest = max(0, batch.positions[top + first // group] + 1 - reach)
                block = earliest // geometry.page_size
                pages = advance(all_pages, (batch.page_starts[sequence] + block) * geometry.tables)
                origin = block * geometry.page_size
                begin = earliest - origin
                length = batch.positions[top + (first + rows - 1) // group] + 1 - origin
                for row in range(rows):
                    token = top + (first + row) // group
                    column = (head * group + (first + row) % group) * dim
                    for i in range(dim):
                        queries[row * dim + i] = qkv[token * qkv_stride + column + i] * scale
                _score(queries, rows, keys, pages, begin, length, scores, table, geometry)
                for row in range(rows):
                    own = advance(scores, row * (geometry.context + _ROW_SLACK))
                    end = batch.positions[top + (first + row) // group] + 1 - origin
                    start = max(begin, end - reach)
                    for i in range(begin, start):
                        own[i] = 0
                    sink = sink_of(op, head * group + (first + row) % group)
                    # Starting at the row's own first key makes its sum the same in any tile.
                    totals[row] = _softmax_row(
                        advance(own, start), end - start, length - start, sink
                    )
                values = advance(keys, 0 if geometry.latent else geometry.page_size * dim)
                _weigh_values(scores, rows, values, pages, begin, length, mixed, table, geometry)
                for row in range(rows):
                    token = top + (first + row) // group
                    column = (head * group + (first + row) % group) * value_dim
                    divisor = totals[row] / value_scale
                    for i in range(value_dim):
                        out[token * out_stride + column + i] = (
                            mixed[row * (dim + _ROW_SLACK) + i] / divisor
                        )
