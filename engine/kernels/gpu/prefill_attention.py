"""Causal attention for spans of several tokens: one program for each tile of rows and each query head."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.paging import attend_to_keys, keys_per_block, pool_constants, query_heads
from engine.kernels.gpu.plan import Plan


def tile_rows(head_dim: int, dtype: torch.dtype) -> int:
    # float32 products run outside the tensor cores, with their operands in registers.
    return 32 if dtype == torch.float32 else 2 * keys_per_block(head_dim, dtype)


def prefill_attention(
    qkv: torch.Tensor, pool: torch.Tensor, layer: int, plan: Plan[torch.Tensor], out: torch.Tensor
) -> None:
    """Fill the rows of `out` that `plan.tiles` covers."""
    heads, head_dim = query_heads(qkv, pool), pool.shape[-1]
    rows = tile_rows(head_dim, pool.dtype)
    # Heads vary fastest, so those that share a KV head run together and find it in the cache.
    _prefill_attention[(heads, len(plan.tiles))](
        qkv,
        pool,
        plan.tiles,
        plan.pages,
        out,
        layer,
        HEADS=heads,
        ROWS=rows,
        KEYS=keys_per_block(head_dim, pool.dtype),
        **pool_constants(pool),
        num_warps=4 if rows == 64 else 8,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["layer"])
def _prefill_attention(
    qkv: tl.tensor,
    pool: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    layer: tl.int32,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    head, tile = tl.program_id(0), tiles + 4 * tl.program_id(1)
    count, first_position = tl.load(tile + 1), tl.load(tile + 2)
    pages += tl.load(tile + 3)
    within, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    rows = (tl.load(tile) + within).to(tl.int64)[:, None]
    present = (within[:, None] < count) & (dims[None, :] < HEAD_DIM)
    queries = tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dims[None, :], mask=present, other=0.0)

    LAYER_STRIDE: tl.constexpr = 2 * PAGE_SIZE * HEAD_DIM
    head_keys = pool + (head // (HEADS // KV_HEADS) * LAYERS + layer) * LAYER_STRIDE
    best = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    # Whole blocks of keys from before the tile need no mask. Those from there to its end do.
    diagonal = first_position // KEYS * KEYS
    for masked in tl.static_range(2):
        best, total, mixed = attend_to_keys(
            queries,
            first_position + within,
            best,
            total,
            mixed,
            head_keys,
            pages,
            diagonal if masked else 0,
            first_position + count if masked else diagonal,
            KV_HEADS * LAYERS * LAYER_STRIDE,
            PAGE_SIZE,
            HEAD_DIM,
            DIMS,
            KEYS,
            masked,
        )
    tl.store(out + (rows * HEADS + head) * HEAD_DIM + dims[None, :], mixed / total[:, None], mask=present)
