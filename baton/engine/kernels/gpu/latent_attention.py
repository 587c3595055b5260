"""Latent attention in its absorbed form, for short spans and for sparse attention.

No key or value is made. A query is taken through its head's K, attends to the latents themselves,
and what comes back is taken through V. A block of latents is read once, as keys and as values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import widened
from baton.engine.kernels.gpu.launch_configs import LaunchConfig, padded_dims
from baton.engine.kernels.gpu.paging import LOG2_E, NO_SCORE, online_softmax, product
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kernels.gpu.splits import (
    empty_partials,
    keys_of_split,
    merge_splits,
    rows_of_split,
    store_partials,
)


class LatentQueries(NamedTuple):
    """A step's queries, and the layer's matrices that make keys and values of latents."""

    plain: torch.Tensor
    rotary: torch.Tensor
    key_up: torch.Tensor
    """Its shape is [heads, rank, plain dim]."""
    value_up: torch.Tensor
    """Its shape is [heads, value dim, rank]."""
    scale: float


def absorbed_attention(
    queries: LatentQueries,
    pages: torch.Tensor,
    layer: int,
    plan: Plan[torch.Tensor],
    bundle_rows: int,
    config: LaunchConfig,
    rows: torch.Tensor | None,
) -> torch.Tensor:
    """Return the results of the rows that `plan.decodes` names.

    `pages` is a view as [page, layer, token, dim]. `rows` lists those rows, unless they are all.
    """
    heads, rank, _ = queries.key_up.shape
    _, _, page_size, dim = pages.shape
    if rows is None:
        absorbed = _linear_heads(queries.plain, queries.key_up)
    else:
        absorbed = queries.plain.new_empty((len(queries.plain), heads * rank))
        absorbed[rows] = _linear_heads(queries.plain[rows], queries.key_up)
    partials = empty_partials(plan.decodes, plan.splits, bundle_rows, heads, padded_dims(rank))
    _attend_to_latents[(triton.cdiv(bundle_rows * heads, config.rows), len(plan.splits))](
        absorbed,
        queries.rotary,
        pages,
        plan.splits,
        plan.pages,
        *partials,
        layer,
        ROWS=config.rows,
        KEYS=config.step,
        HEADS=heads,
        ROTARY_ROW=queries.rotary.stride(0),
        SCALE=queries.scale,
        PAGE_STRIDE=pages.stride(0),
        PAGE_SIZE=page_size,
        RANK=rank,
        DIMS=padded_dims(rank),
        ROTARY=dim - rank,
        ROTARY_DIMS=padded_dims(dim - rank),
        **config.options,
    )
    mixed = torch.empty_like(absorbed)
    merge_splits(partials, plan.decodes, mixed)
    return _linear_heads(mixed if rows is None else mixed[rows], queries.value_up)


def _linear_heads(x: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
    """Cut each row into one head for each matrix, and multiply each head by its own matrix."""
    by_head = torch.bmm(x.view(len(x), len(stack), -1).transpose(0, 1), stack.mT)
    return by_head.transpose(0, 1).flatten(1).contiguous()


@triton.jit(do_not_specialize=["layer"])
def _attend_to_latents(
    absorbed: tl.tensor,
    rotary: tl.tensor,
    pool: tl.tensor,
    splits: tl.tensor,
    pages: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    layer: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    ROTARY_ROW: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
) -> None:
    """Attend to one split's latents, for ROWS of the pairs of its bundle's rows and the heads."""
    begin, end, page_start = keys_of_split(splits)
    if begin < end:
        pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        heads = pairs % HEADS
        present, rows, own_positions, results = rows_of_split(splits, pairs // HEADS)
        last_visible = tl.minimum(own_positions, end - 1)
        dims = tl.arange(0, DIMS)[None, :]
        turned = tl.arange(0, ROTARY_DIMS)[None, :]
        queries = tl.load(
            absorbed + (rows * HEADS + heads)[:, None] * RANK + dims,
            mask=present[:, None] & (dims < RANK),
            other=0.0,
        )
        rotary_queries = tl.load(
            rotary + (rows * ROTARY_ROW + heads * ROTARY)[:, None] + turned,
            mask=present[:, None] & (turned < ROTARY),
            other=0.0,
        )
        in_page_0 = pool + layer * (PAGE_SIZE * (RANK + ROTARY))
        row_max = tl.full([ROWS], NO_SCORE, tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, DIMS], tl.float32)
        for start in range(begin, end, KEYS):
            positions = start + tl.arange(0, KEYS)
            # Beyond `end` the pool may hold NaN, which a weight of 0 would not cancel.
            written = positions < end
            page = tl.load(pages + page_start + positions // PAGE_SIZE, mask=written, other=0)
            offsets = page.to(tl.int64) * PAGE_STRIDE + positions % PAGE_SIZE * (RANK + ROTARY)
            places = in_page_0 + offsets[:, None]
            latents = tl.load(places + dims, mask=written[:, None] & (dims < RANK), other=0.0)
            rotary_keys = tl.load(
                places + RANK + turned, mask=written[:, None] & (turned < ROTARY), other=0.0
            )
            latents = widened(latents, queries.dtype)
            rotary_keys = widened(rotary_keys, queries.dtype)
            scores = product(rotary_queries, tl.trans(rotary_keys), None)
            scores = product(queries, tl.trans(latents), scores) * (LOG2_E * SCALE)
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, float("-inf"))
            row_max, row_sum, acc = online_softmax(scores, latents, row_max, row_sum, acc)
        store_partials(means, log_totals, results * HEADS + heads, present, row_max, row_sum, acc)
