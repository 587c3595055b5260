"""RoPE on its own, and the write of latents to their pages."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.kv_write import rotate_pairs
from engine.kernels.gpu.plan import Plan


def rotate(x: torch.Tensor, rope: torch.Tensor, plan: Plan[torch.Tensor]) -> None:
    heads, half = x.shape[1] // rope.shape[1], rope.shape[1] // 2
    _rotate[(len(x),)](
        x,
        plan.positions,
        rope,
        ROW=x.stride(0),
        HEADS=heads,
        HALF=half,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_HALF=triton.next_power_of_2(half),
    )


def write_latent(
    latent: torch.Tensor, rotary: torch.Tensor, pool: torch.Tensor, layer: int, plan: Plan[torch.Tensor]
) -> None:
    _, _, layers, _, page_size, dim = pool.shape
    _write_latent[(len(latent),)](
        latent,
        rotary,
        pool,
        plan.slots,
        layer,
        LATENT_ROW=latent.stride(0),
        ROTARY_ROW=rotary.stride(0),
        LAYERS=layers,
        PAGE_SIZE=page_size,
        RANK=latent.shape[1],
        DIM=dim,
        BLOCK=triton.next_power_of_2(dim),
    )


@triton.jit
def _rotate(
    x: tl.tensor,
    positions: tl.tensor,
    rope: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    angles = rope + tl.load(positions + row).to(tl.int64) * (2 * HALF) + pairs
    cos, sin = tl.load(angles, mask=pairs < HALF, other=0.0), tl.load(angles + HALF, mask=pairs < HALF, other=0.0)
    places = x + row * ROW + heads * (2 * HALF) + pairs
    rotate_pairs(places, places, (heads < HEADS) & (pairs < HALF), cos, sin, HALF)


@triton.jit(do_not_specialize=["layer"])
def _write_latent(
    latent: tl.tensor,
    rotary: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    layer: tl.int32,
    LATENT_ROW: tl.constexpr,
    ROTARY_ROW: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    first = tl.load(latent + row * LATENT_ROW + dims, mask=dims < RANK)
    second = tl.load(rotary + row * ROTARY_ROW + dims - RANK, mask=(dims >= RANK) & (dims < DIM))
    target = pool + ((slot // PAGE_SIZE * LAYERS + layer) * PAGE_SIZE + slot % PAGE_SIZE) * DIM
    tl.store(target + dims, tl.where(dims < RANK, first, second), mask=(dims < DIM) & (slot >= 0))
