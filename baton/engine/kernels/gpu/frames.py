"""Finding a recurrent state's vectors in the pool. `kv/recurrent.py` has their order."""

import torch
import triton
import triton.language as tl

from baton.engine.kv.layout import PageLayout


def as_floats(pool: torch.Tensor) -> torch.Tensor:
    return pool.view(-1).view(torch.float32)


def frame_constants(layout: PageLayout) -> dict[str, int]:
    assert layout.frame
    return {
        "PAGE_SIZE": layout.page_size,
        "FRAME_PAGES": layout.frame.pages,
        "PAGE_FLOATS": layout.frame.page_floats,
        "HEAD_FLOATS": layout.page_bytes // layout.kv_heads // 4,
        "PAGE_STRIDE": layout.page_bytes // 4,
    }


@triton.jit
def span_of(spans: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the row that a span's position 0 would have, its first position, and its end."""
    start = tl.load(spans + 3 * span + 2)
    origin = (tl.load(spans + 3 * span) - start).to(tl.int64)
    return origin, start, start + tl.load(spans + 3 * span + 1)


@triton.jit
def frame_of(
    frames: tl.tensor, span: tl.tensor, block: tl.tensor, FRAME_PAGES: tl.constexpr
) -> tl.tensor:
    """Point at the list of pages that a span has for a block."""
    return frames + (2 * span + block % 2) * FRAME_PAGES


@triton.jit
def vectors_at(
    share: tl.tensor,
    frame: tl.tensor,
    numbers: tl.tensor,
    present: tl.tensor,
    DIM: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Point at these vectors of a frame, counted as if it held only vectors of their size.

    `share` points at their head of page 0.
    """
    A_PAGE: tl.constexpr = PAGE_FLOATS // DIM
    page = tl.load(frame + numbers // A_PAGE, mask=present, other=0)
    return share + page.to(tl.int64) * PAGE_STRIDE + numbers % A_PAGE * DIM
