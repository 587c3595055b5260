"""Causal attention for long spans, with a program for each tile and query head."""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.launch_configs import LaunchConfig
from baton.engine.kernels.gpu.paging import (
    LOG2_E,
    NO_SCORE,
    attend_to_keys,
    locate,
    normalized,
    pool_constants,
    query_heads,
)
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kv.layout import Place


def prefill_attention(
    qkv: torch.Tensor,
    pool: torch.Tensor,
    place: Place,
    plan: Plan[torch.Tensor],
    out: torch.Tensor,
    tile_rows: int,
    config: LaunchConfig,
    sinks: torch.Tensor | None = None,
) -> None:
    """Fill the rows of `out` that `plan.tiles` covers. Several programs may share a tall tile."""
    heads = query_heads(qkv, pool, place)
    parts = triton.cdiv(tile_rows, config.rows)
    # Heads vary fastest, so those that share a KV head run together and find it in the cache.
    _prefill_attention[(heads, len(plan.tiles), parts)](
        qkv,
        pool,
        plan.tiles,
        plan.pages,
        sinks,
        out,
        place.table,
        place.layer,
        HEADS=heads,
        WINDOW=place.window,
        PARTS=parts,
        ROWS=config.rows,
        KEYS=config.step,
        **pool_constants(qkv, pool, place, plan),
        **config.options,
    )


@triton.jit(do_not_specialize=["table", "layer"])
def _prefill_attention(
    qkv: tl.tensor,
    pool: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    table: tl.int32,
    layer: tl.int32,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ROW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_HEADS: tl.constexpr,
    TABLES: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    tile = tiles + 5 * tl.program_id(1)
    first_row = tl.load(tile)
    count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    end = tl.load(tile + 3)
    if PARTS > 1:
        skipped = tl.program_id(2) * ROWS
        first_row += skipped
        count = tl.minimum(count - skipped, ROWS)
        # A part that has no rows, or only padding, gets no keys.
        sees_keys = (count > 0) & (end > 0)
        first_position = tl.where(sees_keys, first_position + skipped, 0)
        end = tl.where(sees_keys, first_position + count, 0)
    kv_head = head // (HEADS // KV_HEADS)
    own_table, piece = locate(kv_head, table, layer, KV_HEADS // PAGE_HEADS, LAYERS)
    pages += tl.load(tile + 4) * TABLES + own_table
    within = tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)
    rows = (first_row + within).to(tl.int64)[:, None]
    present = (within[:, None] < count) & (dims[None, :] < HEAD_DIM)
    queries = tl.load(
        qkv + rows * ROW + head * HEAD_DIM + dims[None, :],
        mask=present,
        other=0.0,
    )

    LAYER_STRIDE: tl.constexpr = 2 * PAGE_SIZE * HEAD_DIM
    head_keys = pool + piece * LAYER_STRIDE
    row_max = tl.full([ROWS], NO_SCORE, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        # A sink is a first key whose value is zero.
        row_max = row_sum + tl.load(sinks + head) * LOG2_E
        row_sum += 1.0
    acc = tl.zeros([ROWS, DIMS], tl.float32)
    # The keys fall into three ranges: those that leave the window within the tile, whole blocks
    # that every row sees, which need no mask, and the rest up to the tile's end.
    begin = 0
    shared = 0
    diagonal = first_position // KEYS * KEYS
    if WINDOW:
        begin = tl.maximum(first_position + 1 - WINDOW, 0)
        diagonal = begin + (first_position - begin) // KEYS * KEYS
        shared = tl.minimum(begin + (ROWS + KEYS - 1) // KEYS * KEYS, diagonal)
    bounds = (begin, shared, diagonal, end)
    for part in tl.static_range(0 if WINDOW else 1, 3):
        row_max, row_sum, acc = attend_to_keys(
            queries,
            first_position + tl.minimum(within, count - 1),
            row_max,
            row_sum,
            acc,
            head_keys,
            pages,
            bounds[part],
            bounds[part + 1],
            TABLES,
            PAGE_HEADS * LAYERS * LAYER_STRIDE,
            PAGE_SIZE,
            HEAD_DIM,
            DIMS,
            KEYS,
            part != 1,
            WINDOW,
        )
    mean, _ = normalized(row_max, row_sum, acc)
    tl.store(out + (rows * HEADS + head) * HEAD_DIM + dims[None, :], mean, mask=present)
