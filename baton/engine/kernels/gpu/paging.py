"""Finding KV in the pool, and the online softmax that the attention kernels share."""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import widened
from baton.engine.kernels.gpu.launch_configs import padded_dims
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kv.layout import Place

# The interpreter multiplies bfloat16's bit patterns as if they were integers.
_WIDEN_PRODUCTS = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)
"""A row's maximum starts here. It is finite, so that a row that sees no key does not become NaN."""


def pool_constants(
    qkv: torch.Tensor, pool: torch.Tensor, place: Place, plan: Plan[torch.Tensor]
) -> dict[str, int]:
    """`pool` is viewed as cut into the slots of the layer at `place`."""
    _, page_heads, layers, _, page_size, head_dim = pool.shape
    return {
        "ROW": qkv.stride(0),
        "KV_HEADS": page_heads * place.heads,
        "PAGE_HEADS": page_heads,
        "TABLES": plan.slots.shape[1],
        "LAYERS": layers,
        "PAGE_SIZE": page_size,
        "HEAD_DIM": head_dim,
        "DIMS": padded_dims(head_dim),
    }


def query_heads(qkv: torch.Tensor, pool: torch.Tensor, place: Place) -> int:
    return qkv.shape[1] // place.head_dim - 2 * pool.shape[1] * place.heads


@triton.jit
def locate(
    kv_head: tl.tensor,
    table: tl.tensor,
    layer: tl.tensor,
    SLOTS_A_LAYER: tl.constexpr,
    LAYERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a KV head's page table, and its slot among all of a page's, as `Place` says."""
    if SLOTS_A_LAYER > 1:
        slot = layer + kv_head % SLOTS_A_LAYER
        table, layer = table + slot // LAYERS, slot % LAYERS
    return table, kv_head // SLOTS_A_LAYER * LAYERS + layer


@triton.jit
def product(a: tl.tensor, b: tl.tensor, added: tl.tensor) -> tl.tensor:
    if _WIDEN_PRODUCTS:
        a, b = a.to(tl.float32), b.to(tl.float32)
    # "ieee" keeps float32 out of TF32. 16-bit operands use the tensor cores all the same.
    return tl.dot(a, b, added, input_precision="ieee")


@triton.jit
def online_softmax(
    scores: tl.tensor, values: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one block of scores and values into the online softmax, as in FlashAttention."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return (
        new_max,
        row_sum * rescale + tl.sum(weights, 1),
        product(weights.to(values.dtype), values, acc * rescale[:, None]),
    )


@triton.jit
def normalized(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """End an online softmax: return each row's mean of the values, and log2 of its total weight.

    A row that saw no key gets zeros and NO_SCORE.
    """
    total = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / total[:, None], row_max + tl.log2(total)


@triton.jit
def attend_to_keys(
    queries: tl.tensor,
    last_visible: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    head_keys: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    TABLES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold positions `begin:end` into each query's online softmax, whose scores are in base 2.

    `head_keys` points at one head's and layer's keys in page 0, and `pages` at the sequence's first
    page in that layer's table. Without MASKED, every query sees the whole range, which is whole
    blocks. With it, a query sees the WINDOW keys up to `last_visible`, or all of those if WINDOW is
    0.
    """
    dims = tl.arange(0, DIMS)
    for start in range(begin, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        present = dims[None, :] < HEAD_DIM
        if MASKED:
            # Beyond `end` the pool may hold NaN, which a weight of 0 would not cancel.
            present = present & (positions[:, None] < end)
            page = tl.load(pages + positions // PAGE_SIZE * TABLES, mask=positions < end, other=0)
        else:
            page = tl.load(pages + positions // PAGE_SIZE * TABLES)
        offsets = page.to(tl.int64) * PAGE_STRIDE + positions % PAGE_SIZE * HEAD_DIM
        places = head_keys + offsets[:, None] + dims[None, :]
        keys = widened(tl.load(places, mask=present, other=0.0), queries.dtype)
        values = tl.load(places + PAGE_SIZE * HEAD_DIM, mask=present, other=0.0)
        values = widened(values, queries.dtype)

        scores = product(queries, tl.trans(keys), None) * (LOG2_E * HEAD_DIM**-0.5)
        if MASKED:
            seen = positions[None, :] <= tl.minimum(last_visible, end - 1)[:, None]
            if WINDOW:
                seen = seen & (positions[None, :] > last_visible[:, None] - WINDOW)
            scores = tl.where(seen, scores, float("-inf"))
        row_max, row_sum, acc = online_softmax(scores, values, row_max, row_sum, acc)
    return row_max, row_sum, acc
