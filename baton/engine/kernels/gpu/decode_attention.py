"""Attention for short spans.

Contexts are split, so that even one sequence fills the card, and then merged.
"""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.launch_configs import LaunchConfig, padded_dims
from baton.engine.kernels.gpu.paging import (
    NO_SCORE,
    attend_to_keys,
    locate,
    pool_constants,
    query_heads,
)
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kernels.gpu.splits import (
    empty_partials,
    keys_of_split,
    merge_splits,
    rows_of_split,
    store_partials,
)
from baton.engine.kv.layout import Place


def decode_attention(
    qkv: torch.Tensor,
    pool: torch.Tensor,
    place: Place,
    plan: Plan[torch.Tensor],
    out: torch.Tensor,
    bundle_rows: int,
    config: LaunchConfig,
    sinks: torch.Tensor | None = None,
) -> None:
    """Fill the rows of `out` that `plan.decodes` names."""
    heads = query_heads(qkv, pool, place)
    kv_heads = pool.shape[1] * place.heads
    dims = padded_dims(pool.shape[-1])
    if place.window:
        decodes, splits = plan.window_decodes, plan.window_splits
    else:
        decodes, splits = plan.decodes, plan.splits
    partials = empty_partials(decodes, splits, bundle_rows, heads, dims)
    _attend_to_split[(kv_heads, len(splits))](
        qkv,
        pool,
        splits,
        plan.pages,
        *partials,
        place.table,
        place.layer,
        GROUP=heads // kv_heads,
        WINDOW=place.window,
        ROWS=padded_dims(bundle_rows * heads // kv_heads),
        KEYS=config.step,
        **pool_constants(qkv, pool, place, plan),
        **config.options,
    )
    merge_splits(partials, decodes, out, sinks)


@triton.jit(do_not_specialize=["table", "layer"])
def _attend_to_split(
    qkv: tl.tensor,
    pool: tl.tensor,
    splits: tl.tensor,
    pages: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    table: tl.int32,
    layer: tl.int32,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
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
    """Attend to one split's keys, for its bundle's rows and the query heads of one KV head."""
    begin, end, page_start = keys_of_split(splits)
    if begin < end:
        kv_head = tl.program_id(0)
        pairs = tl.arange(0, ROWS)
        heads = kv_head * GROUP + pairs % GROUP
        present, rows, positions, results = rows_of_split(splits, pairs // GROUP)
        dims = tl.arange(0, DIMS)[None, :]
        places = qkv + (rows * ROW + heads * HEAD_DIM)[:, None] + dims
        own_table, piece = locate(kv_head, table, layer, KV_HEADS // PAGE_HEADS, LAYERS)
        row_max, row_sum, acc = attend_to_keys(
            tl.load(places, mask=present[:, None] & (dims < HEAD_DIM), other=0.0),
            positions,
            tl.full([ROWS], NO_SCORE, tl.float32),
            tl.zeros([ROWS], tl.float32),
            tl.zeros([ROWS, DIMS], tl.float32),
            pool + piece * (2 * PAGE_SIZE * HEAD_DIM),
            pages + page_start * TABLES + own_table,
            begin,
            end,
            TABLES,
            PAGE_HEADS * LAYERS * 2 * PAGE_SIZE * HEAD_DIM,
            PAGE_SIZE,
            HEAD_DIM,
            DIMS,
            KEYS,
            True,
            WINDOW,
        )
        results = results * (GROUP * KV_HEADS) + heads
        store_partials(means, log_totals, results, present, row_max, row_sum, acc)
