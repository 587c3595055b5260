"""A whole forward pass as a table of operations, run in one compiled call.

The model's Python runs once, to record the table; a step then costs no Python and never takes the
GIL. Each operation is cut into equal parts, which threads claim one at a time, so a thread may join
late or leave early.
"""

from typing import Any

import numpy as np

from baton.engine.kernels.cpu import (
    attention,
    matmul,
    panel_attention,
    panel_matmul,
    routing,
    rowwise,
)
from baton.engine.kernels.cpu.attention import Geometry, Spans
from baton.engine.kernels.cpu.primitives import (
    address_of,
    advance,
    atomic_claim,
    atomic_increment,
    atomic_load,
    call_routine,
    pointer,
    yield_core,
)
from baton.engine.kernels.cpu.sparse import Sparse, find, store_index_key, top_k_indices
from baton.engine.kernels.cpu.target import entry_point, inlined, kernel

(
    EMBED,
    RMS_NORM,
    TO_BFLOAT16,
    MATMUL,
    ADD_BIAS,
    GATE,
    STORE_KV,
    ATTEND,
    ATTEND_IN_PANELS,
    LOGIT_ROWS,
    ADD,
    COPY,
    ROTATE,
    STORE_LATENT,
    SELECT_EXPERTS,
    SORT_BY_EXPERT,
    TO_EXPERTS,
    FROM_EXPERTS,
    CENTER,
    STORE_INDEX_KEY,
    TOP_K_INDICES,
    FIND_LATENTS,
    ATTEND_SPARSE,
    ROUTINE,
    ROUTINE_ON_SPANS,
) = range(25)

OPERATION = np.dtype(
    [
        ("code", np.int64),
        ("logit_rows_only", np.int64),
        ("copies", np.int64),
        ("x", np.int64),
        ("x_stride", np.int64),
        ("out", np.int64),
        ("out_stride", np.int64),
        ("weights", np.int64),
        ("packing", np.int64),
        ("width", np.int64),
        ("pieces", np.int64),
        ("first", np.int64),
        ("table", np.int64),
        ("layer", np.int64),
        ("window", np.int64),
        ("head_dim", np.int64),
        ("slots", np.int64),
        ("heads", np.int64),
        ("accumulate", np.int64),
        ("gate", np.int64),
        ("columns", np.int64),
        ("x_step", np.int64),
        ("out_step", np.int64),
        ("shares", np.int64),
        ("places", np.int64),
        ("starts", np.int64),
        ("groups", np.int64),
        ("open_groups", np.int64),
        ("normalized", np.int64),
        ("matrix_step", np.int64),
        ("routine", np.int64),
        ("inner_routine", np.int64),
        ("panel_bytes", np.int64),
        ("eps", np.float64),
        ("scale", np.float64),
        ("value_scale", np.float64),
    ]
)
"""This is one row of the table. What a field means depends on the operation's `code`.

- `x`, `out` and `weights` are addresses.
- `width` is a row's length, a product's depth, or the number of query heads.
- A norm works on `pieces` runs of that width. RoPE works on `pieces` runs that are `x_step` apart,
  and a copy puts such runs `out_step` apart.
- An embedding has `pieces` rows, from the token `first` on.
- A product has `pieces` matrices of `columns` padded outputs, `matrix_step` elements apart. With a
  `gate`, each matrix has as many outputs again, which the activation of the first ones multiplies.
  Only a bfloat16 unit does that.
- `routine` is the address of code that does the whole operation. `routines.py`, `recurrence.py`
  and `packed/operations.py` have those, and say what their fields mean.
- The fields from `table` to `heads` are a `Place` in the page layout. Keys are multiplied by
  `scale` as they are stored or scored, and values by `value_scale`. As they are stored, RoPE turns
  `columns` of their dimensions. Attention has any sinks at `weights`.
- Inside a mixture of experts, a token has `copies` rows. The operations that send it there and
  back give its number of experts as `pieces`. `routing.py` describes the tables at `shares`,
  `places` and `starts`, and `Experts` describes `groups`, `open_groups` and `normalized`.
"""

COUNTERS = 16
_CLAIMED, _FINISHED = 0, 8  # These two counters lie a cache line apart.
_SPINS_BEFORE_YIELD = 2000


@kernel
def _run_on_row(
    op: Any, row: int, batch: Any, pool: Any, like: Any, geometry: Geometry, sparse: Sparse
) -> None:
    x = advance(pointer(op.x, np.float32), row * op.x_stride)
    out = advance(pointer(op.out, np.float32), row * op.out_stride)
    floats = pointer(op.weights, np.float32)
    if op.code == RMS_NORM:
        eps = np.float32(op.eps)
        accumulate = op.accumulate != 0
        for piece in range(op.pieces):
            at = piece * op.width
            rowwise.rms_norm(
                advance(x, at), advance(floats, at), eps, advance(out, at), op.width, accumulate
            )
    elif op.code == TO_BFLOAT16:
        matmul.narrow(x, advance(pointer(op.out, np.uint16), row * op.out_stride), op.width)
    elif op.code == GATE:
        rowwise.gate(x, out, op.width, op.gate == matmul.GELU)
    elif op.code == STORE_KV:
        rope = advance(floats, batch.positions[row] * op.columns)
        slots = advance(pointer(batch.slot_mapping.ctypes.data, np.int32), row * geometry.tables)
        attention.store_kv(op, x, rope, slots, pool, attention.of_layer(op, geometry))
    elif op.code == ADD_BIAS:
        rowwise.add(floats, out, op.width)
    elif op.code == ADD:
        rowwise.add(x, out, op.width)
    elif op.code == EMBED:
        token = batch.tokens[row] - op.first
        if 0 <= token < op.pieces:
            matmul.unpack_column(pointer(op.weights, like), op.packing, op.width, token, out)
            rowwise.multiply(np.float32(op.scale), out, op.width)
        else:
            rowwise.clear(out, op.width)
    elif op.code == LOGIT_ROWS:
        rowwise.copy(advance(x, (batch.logit_rows[row] - row) * op.x_stride), out, op.width)
    elif op.code == COPY:
        for piece in range(op.pieces):
            rowwise.copy(advance(x, piece * op.x_step), advance(out, piece * op.out_step), op.width)
    elif op.code == ROTATE:
        for piece in range(op.pieces):
            rope = advance(floats, batch.positions[row] * op.width)
            rowwise.rotate(advance(out, piece * op.x_step), rope, op.width // 2)
    elif op.code == STORE_LATENT:
        rowwise.multiply(np.float32(op.scale), x, op.width)
        matmul.narrow(
            x,
            advance(
                pool, attention.latent_at(geometry, batch.slot_mapping[row, op.table], op.layer)
            ),
            op.width,
        )
    elif op.code == CENTER:
        rowwise.center(x, out, op.width)
    elif op.code == STORE_INDEX_KEY:
        store_index_key(x, batch.slot_mapping[row, 0], op.layer, pool, geometry, sparse)
    else:
        shares = advance(pointer(op.shares, np.float32), row * op.pieces)
        places = advance(pointer(op.places, np.int64), row * op.pieces)
        if op.code == SELECT_EXPERTS:
            routing.select_experts(op, x, out, shares, places)
        elif op.code == TO_EXPERTS:
            for piece in range(op.pieces):
                rowwise.copy(x, advance(out, (places[piece] - row) * op.out_stride), op.width)
        elif op.code == FROM_EXPERTS:
            rowwise.clear(out, op.width)
            # The best expert comes first, so the sum does not depend on the batch.
            for piece in range(op.pieces):
                rowwise.add_scaled(
                    shares[piece], advance(x, (places[piece] - row) * op.x_stride), out, op.width
                )


@inlined
def _ints(address: int) -> Any:
    return pointer(address, np.int32)


@inlined
def _spans(batch: Any) -> Spans:
    starts = _ints(batch.row_starts.ctypes.data)
    positions = _ints(batch.positions.ctypes.data)
    page_starts = _ints(batch.page_starts.ctypes.data)
    pages = _ints(batch.pages.ctypes.data)
    return Spans(len(batch.row_starts) - 1, starts, positions, page_starts, pages)


@inlined
def _run_part(
    op: Any,
    part: int,
    parts: int,
    batch: Any,
    pool: Any,
    like: Any,
    geometry: Geometry,
    sparse: Sparse,
    scratch: Any,
) -> None:
    rows = len(batch.logit_rows) if op.logit_rows_only else len(batch.tokens) * op.copies
    x = pointer(op.x, np.float32)
    if op.code == MATMUL:
        weights = pointer(op.weights, like)
        if op.packing != matmul.PAIRED_DEPTHS:
            matmul.matmul(op, x, weights, rows, part, parts, scratch)
        else:
            panel_matmul.matmul(
                (op, pointer(op.x, like), weights, rows, part, parts, scratch), like
            )
    elif op.code == ROUTINE:
        call_routine(op.routine, (op, _ints(batch.tokens.ctypes.data), rows, part, parts, scratch))
    elif op.code == ROUTINE_ON_SPANS:
        count, starts, positions, _, _ = _spans(batch)
        frames, memory = _ints(batch.frames.ctypes.data), address_of(pool, 0)
        layer = pointer(op.places, np.uint8)
        arguments = (op, layer, count, starts, positions, frames, memory, part, parts, scratch)
        call_routine(op.routine, arguments)
    elif op.code == ATTEND_IN_PANELS:
        shape = attention.of_layer(op, geometry)
        panel_attention.attend((op, _spans(batch), pool, shape, part, parts, scratch), like)
    elif op.code == ATTEND or op.code == ATTEND_SPARSE:
        if op.code == ATTEND:
            spans, keys, shape = _spans(batch), pool, attention.of_layer(op, geometry)
        else:
            # Each row becomes a sequence of its own, whose one-token pages are its top-k latents.
            starts = _ints(sparse.each_row)
            positions = _ints(sparse.lasts)
            spans = Spans(rows, starts, positions, _ints(sparse.found_starts), _ints(sparse.found))
            keys = pointer(sparse.latents, pool)
            shape = Geometry(1, 1, 1, geometry.head_dim, geometry.context, 1, geometry.latent)
        attention.attend(op, spans, keys, shape, part, parts, scratch)
    elif op.code == TOP_K_INDICES:
        top_k_indices(op, batch, pool, geometry, sparse, part, parts, scratch)
    elif op.code == FIND_LATENTS:
        find(op, batch, pool, geometry, sparse, part, parts, scratch)
    elif op.code == SORT_BY_EXPERT:
        if part == 0:
            routing.sort(
                pointer(op.places, np.int64),
                rows * op.pieces,
                pointer(op.starts, np.int64),
                op.width,
            )
    else:
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            _run_on_row(op, row, batch, pool, like, geometry, sparse)


@kernel
def _core_is_wanted(board: Any, cores: int, thread: int) -> bool:
    """Whether so many workers are busy that `thread` is beyond this one's share of the cores."""
    busy = 0
    for place in range(len(board)):
        busy += atomic_load(pointer(board.ctypes.data, np.uint8), place)
    return (thread + 1) * busy > cores


@entry_point
def run_program(
    program: Any,
    batch: Any,
    pool: Any,
    like: Any,
    geometry: Geometry,
    sparse: Sparse,
    counters: Any,
    parts: int,
    board: Any,
    cores: int,
    thread: int,
    scratch: Any,
) -> None:
    """Work on `program` until it is done.

    All but thread 0 leave as soon as another worker wants their core. `like` is an empty array, with
    elements of the wide weights' type.
    """
    shared = pointer(counters.ctypes.data, np.int64)
    pages = pointer(pool.ctypes.data, pool)
    wide = pointer(0, like)
    floats = pointer(scratch.ctypes.data, np.float32)
    total = len(program) * parts
    spins = 0
    while thread == 0 or not _core_is_wanted(board, cores, thread):
        finished = atomic_load(shared, _FINISHED)
        task = atomic_load(shared, _CLAIMED)
        if finished == total:
            return
        earlier_operations_done = finished >= task - task % parts
        if task < total and earlier_operations_done and atomic_claim(shared, _CLAIMED, task):
            op = program[task // parts]
            _run_part(op, task % parts, parts, batch, pages, wide, geometry, sparse, floats)
            atomic_increment(shared, _FINISHED)
            spins = 0
        else:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                yield_core()
