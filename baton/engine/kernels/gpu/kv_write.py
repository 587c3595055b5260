"""RoPE and the write of KV to its pages, in one pass over a row."""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import store_in_page
from baton.engine.kernels.gpu.paging import locate, pool_constants, query_heads
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kv.layout import Place


def write_kv(
    qkv: torch.Tensor,
    pool: torch.Tensor,
    place: Place,
    plan: Plan[torch.Tensor],
    rope: torch.Tensor | None,
) -> None:
    heads = query_heads(qkv, pool, place)
    _write_kv[(len(qkv),)](
        qkv,
        pool,
        plan.positions,
        plan.slots,
        rope,
        place.table,
        place.layer,
        HALF=0 if rope is None else rope.shape[1] // 2,
        HEADS=heads,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_KV_HEADS=triton.next_power_of_2(pool.shape[1] * place.heads),
        **pool_constants(qkv, pool, place, plan),
    )


@triton.jit
def rotate_pairs(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    first = tl.load(source, mask=present, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=present, other=0.0).to(tl.float32)
    # The target may be the source, and the compiler decides which threads read what.
    tl.debug_barrier()
    store_in_page(target, first * cos - second * sin, present)
    store_in_page(target + HALF, second * cos + first * sin, present)


@triton.jit(do_not_specialize=["table", "layer"])
def _write_kv(
    qkv: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    table: tl.int32,
    layer: tl.int32,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    ROW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_HEADS: tl.constexpr,
    TABLES: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    qkv += row * ROW
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    tables, pieces = locate(kv_heads, table, layer, KV_HEADS // PAGE_HEADS, LAYERS)
    own_slots = slots + row * TABLES + tables + tl.zeros_like(kv_heads)
    slot = tl.load(own_slots, mask=kv_heads < KV_HEADS, other=-1).to(tl.int64)
    source = qkv + (HEADS + kv_heads) * HEAD_DIM
    piece = slot // PAGE_SIZE * (PAGE_HEADS * LAYERS) + pieces
    target = pool + (piece * (2 * PAGE_SIZE) + slot % PAGE_SIZE) * HEAD_DIM

    if HALF:
        pairs = tl.arange(0, DIMS // 2)[None, :]
        angles = rope + tl.load(positions + row).to(tl.int64) * (2 * HALF) + pairs
        cos = tl.load(angles, mask=pairs < HALF, other=0.0)
        sin = tl.load(angles + HALF, mask=pairs < HALF, other=0.0)
        heads = tl.arange(0, PADDED_HEADS)[:, None]
        queries = qkv + heads * HEAD_DIM + pairs
        rotate_pairs(queries, queries, (heads < HEADS) & (pairs < HALF), cos, sin, HALF)
        rotate_pairs(source + pairs, target + pairs, (slot >= 0) & (pairs < HALF), cos, sin, HALF)

    dims = tl.arange(0, DIMS)[None, :]
    written = (slot >= 0) & (dims < HEAD_DIM)
    if 2 * HALF < HEAD_DIM:
        unturned = written & (dims >= 2 * HALF)
        store_in_page(target + dims, tl.load(source + dims, mask=unturned), unturned)
    values = tl.load(source + KV_HEADS * HEAD_DIM + dims, mask=written)
    store_in_page(target + PAGE_SIZE * HEAD_DIM + dims, values, written)
