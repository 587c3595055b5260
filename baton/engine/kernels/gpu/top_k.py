"""An indexer's top-k indices.

Every position that a row sees is scored, and the highest are kept without a sort.
"""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import widened
from baton.engine.kernels.gpu.launch_configs import padded_dims
from baton.engine.kernels.gpu.paging import product
from baton.engine.kernels.gpu.plan import SCORED_ROWS, SPLIT_STEP, Plan

_SCORES_AT_ONCE = 4096


def top_k_indices(
    queries: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    indexer: int,
    top_k: int,
    plan: Plan[torch.Tensor],
    grades: torch.Tensor,
) -> torch.Tensor:
    """Return [rows, top_k] positions. A row with a shorter context fills only its first columns.

    `keys` is a view as [page, indexer, token, dim]. `grades` is scratch.
    """
    rows, heads = weights.shape
    _, _, page_size, dim = keys.shape
    indices = grades.new_empty((rows, top_k))
    for group, first in enumerate(range(0, rows, SCORED_ROWS)):
        _grade[(plan.scorings.shape[1],)](
            queries,
            weights,
            keys,
            plan.scorings,
            plan.pages,
            grades,
            indexer,
            group,
            GROUP=SCORED_ROWS,
            GRADES_ROW=grades.stride(0),
            WEIGHTS_ROW=weights.stride(0),
            HEADS=heads,
            PADDED_HEADS=padded_dims(heads),
            KEYS=32 if keys.dtype == torch.float32 else SPLIT_STEP,
            PAGE_STRIDE=keys.stride(0),
            PAGE_SIZE=page_size,
            DIM=dim,
            DIMS=padded_dims(dim),
            num_warps=4,
            num_stages=2,
        )
        _keep_highest[(min(SCORED_ROWS, rows - first),)](
            grades,
            plan.choosers,
            indices,
            first,
            GRADES_ROW=grades.stride(0),
            TOP_K=top_k,
            BLOCK=_SCORES_AT_ONCE,
            num_warps=16,
            maxnreg=128,  # Left to itself, ptxas stops at 64 registers on sm_90, and spills.
        )
    return indices


@triton.jit(do_not_specialize=["indexer", "group"])
def _grade(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    scorings: tl.tensor,
    pages: tl.tensor,
    grades: tl.tensor,
    indexer: tl.int32,
    group: tl.int32,
    GROUP: tl.constexpr,
    GRADES_ROW: tl.constexpr,
    WEIGHTS_ROW: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Score positions, and store the scores as grades.

    A grade is a score's bits, changed so that as unsigned integers they order as the scores do. A
    block of keys stays while the rows go by, since keys may have to come from the host.
    """
    fields = scorings + 5 * (group * tl.num_programs(0) + tl.program_id(0))
    first_row = tl.load(fields).to(tl.int64)
    end = tl.load(fields + 3)
    heads = tl.arange(0, PADDED_HEADS)
    dims = tl.arange(0, DIMS)[None, :]
    own_pages = pages + tl.load(fields + 4)
    rows = tl.load(fields + 1)
    for start in range(tl.load(fields + 2), end, KEYS):
        positions = start + tl.arange(0, KEYS)
        written = positions < end
        page = tl.load(own_pages + positions // PAGE_SIZE, mask=written, other=0).to(tl.int64)
        places = keys + page * PAGE_STRIDE + (indexer * PAGE_SIZE + positions % PAGE_SIZE) * DIM
        block = tl.load(places[:, None] + dims, mask=written[:, None] & (dims < DIM), other=0.0)
        block = widened(block, queries.dtype.element_ty)
        for within in range(rows):
            row = first_row + within
            own = queries + (row * HEADS + heads[:, None]) * DIM + dims
            query = tl.load(own, mask=(heads[:, None] < HEADS) & (dims < DIM), other=0.0)
            weight = tl.load(weights + row * WEIGHTS_ROW + heads, mask=heads < HEADS, other=0.0).to(
                tl.float32
            )
            scores = tl.sum(
                tl.maximum(product(block, tl.trans(query), None), 0.0) * weight[None, :], 1
            )
            # -0 has other bits than 0, but must tie with it.
            bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
            tl.store(
                grades + row % GROUP * GRADES_ROW + positions,
                bits ^ ((bits >> 31) | -(2**31)),
                mask=written,
            )


@triton.jit
def _lowest_kept(
    grades: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the TOP_K-th highest grade, and how many that equal it are kept.

    This is a radix select: each pass over the grades settles a byte.
    """
    floor = tl.full([], 0, tl.uint32)
    wanted = tl.full([], TOP_K, tl.int32)
    for settled in range(4):
        shift = tl.cast(24 - 8 * settled, tl.uint32)
        counts = tl.zeros([256], tl.int32)
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            grade = tl.load(grades + positions, mask=positions < length, other=0).to(
                tl.uint32, bitcast=True
            )
            byte = (grade ^ floor) >> shift  # This is above 255 if a settled byte differs.
            counts += tl.histogram(
                (byte & 255).to(tl.int32), 256, mask=(positions < length) & (byte < 256)
            )
        too_low = tl.sum(counts, 0) - tl.cumsum(counts, 0) >= wanted
        found = tl.sum(too_low.to(tl.int32), 0)
        wanted -= tl.sum(tl.where(tl.arange(0, 256) > found, counts, 0), 0)
        floor |= found.to(tl.uint32) << shift
    return floor, wanted


@triton.jit(do_not_specialize=["first_row"])
def _keep_highest(
    grades: tl.tensor,
    choosers: tl.tensor,
    indices: tl.tensor,
    first_row: tl.int32,
    GRADES_ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    length = tl.load(choosers + 6 * (first_row + index))
    grades += index * GRADES_ROW
    indices += (first_row + index) * TOP_K
    if length <= TOP_K:
        for start in range(0, length, BLOCK):
            every = start + tl.arange(0, BLOCK)
            tl.store(indices + every, every, mask=every < length)
    else:
        floor, ties = _lowest_kept(grades, length, TOP_K, BLOCK)
        kept = tl.full([], 0, tl.int32)
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            grade = tl.load(grades + positions, mask=positions < length, other=0).to(
                tl.uint32, bitcast=True
            )
            tied = ((grade == floor) & (positions < length)).to(tl.int32)
            keep = tl.where(grade > floor, 1, tl.where(tl.cumsum(tied, 0) <= ties, tied, 0))
            tl.store(indices + kept + tl.cumsum(keep, 0) - 1, positions, mask=keep > 0)
            kept += tl.sum(keep, 0)
            ties -= tl.sum(tied, 0)
