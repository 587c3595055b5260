"""RoPE on its own, and the write of latents and index keys to their pages."""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import store_in_page
from baton.engine.kernels.gpu.kv_write import rotate_pairs
from baton.engine.kernels.gpu.plan import Plan


def rotate(x: torch.Tensor, rope: torch.Tensor, heads: int, plan: Plan[torch.Tensor]) -> None:
    half = rope.shape[1] // 2
    _rotate[(len(x),)](
        x,
        plan.positions,
        rope,
        ROW=x.stride(0),
        HEADS=heads,
        HEAD_DIM=x.shape[1] // heads,
        HALF=half,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_HALF=triton.next_power_of_2(half),
    )


def write_key(
    key: torch.Tensor,
    rest: torch.Tensor | None,
    pages: torch.Tensor,
    layer: int,
    plan: Plan[torch.Tensor],
) -> None:
    """Write each row's key into `pages`, a view as [page, layer, token, dim].

    If `key` is narrower than `dim`, `rest` follows it.
    """
    _, _, page_size, dim = pages.shape
    _write_key[(len(key),)](
        key,
        rest,
        pages,
        plan.slots,
        layer,
        KEY_ROW=key.stride(0),
        REST_ROW=0 if rest is None else rest.stride(0),
        PAGE_STRIDE=pages.stride(0),
        PAGE_SIZE=page_size,
        WIDTH=key.shape[1],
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
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    angles = rope + tl.load(positions + row).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, mask=pairs < HALF, other=0.0)
    sin = tl.load(angles + HALF, mask=pairs < HALF, other=0.0)
    places = x + row * ROW + heads * HEAD_DIM + pairs
    rotate_pairs(places, places, (heads < HEADS) & (pairs < HALF), cos, sin, HALF)


@triton.jit(do_not_specialize=["layer"])
def _write_key(
    key: tl.tensor,
    rest: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    layer: tl.int32,
    KEY_ROW: tl.constexpr,
    REST_ROW: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    whole = tl.load(key + row * KEY_ROW + dims, mask=dims < WIDTH)
    if rest is not None:
        second = tl.load(rest + row * REST_ROW + dims - WIDTH, mask=(dims >= WIDTH) & (dims < DIM))
        whole = tl.where(dims < WIDTH, whole, second)
    target = pages + slot // PAGE_SIZE * PAGE_STRIDE + (layer * PAGE_SIZE + slot % PAGE_SIZE) * DIM
    store_in_page(target + dims, whole, (dims < DIM) & (slot >= 0))
