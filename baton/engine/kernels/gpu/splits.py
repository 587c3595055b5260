"""Split-KV attention: reading a split, storing its partial results, and merging a row's results.

A split is a range of keys and a bundle, which is a few consecutive rows of one short span. The rows
of a program's products are pairs of a row and a query head, so all of them share one read of KV:

    product row     0   1   2   3   4   5   6   7   8 ...
    bundle's row    0   0   0   0   1   1   1   1   2 ...
    query head      0   1   2   3   0   1   2   3   0 ...
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.paging import LOG2_E, NO_SCORE, normalized

_SPLITS_MERGED_AT_ONCE = 16


class Partials(NamedTuple):
    """What each split found for each of its rows."""

    means: torch.Tensor
    """These are [results, heads, dims] weighted means of the values."""
    log_totals: torch.Tensor
    """These are [results, heads] softmax sums, as log2."""


def empty_partials(
    decodes: torch.Tensor, splits: torch.Tensor, bundle_rows: int, heads: int, dims: int
) -> Partials:
    # Each row has one result, and each spare split adds one for every row of its bundle.
    results = len(decodes) + bundle_rows * (len(splits) - len(decodes))
    means = splits.new_empty((results, heads, dims), dtype=torch.float32)
    return Partials(means, means.new_empty((results, heads)))


def merge_splits(
    partials: Partials, decodes: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
) -> None:
    """Average each row's results into `out`, weighted by their softmax sums."""
    _, heads, dims = partials.means.shape
    _merge_splits[(heads, len(decodes))](
        *partials,
        decodes,
        sinks,
        out,
        HEADS=heads,
        HEAD_DIM=out.shape[1] // heads,
        DIMS=dims,
        SPLITS=_SPLITS_MERGED_AT_ONCE,
    )


@triton.jit
def keys_of_split(splits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the first key, the end key and the index into `pages` of this program's split."""
    fields = splits + 8 * tl.program_id(1)
    return tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)


@triton.jit
def rows_of_split(
    splits: tl.tensor, within: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Look up the rows that are `within` the bundle of this program's split.

    Return whether each exists, its number in the batch, its position and the place of its result.
    """
    fields = splits + 8 * tl.program_id(1)
    present = within < tl.load(fields + 1)
    rows = (tl.load(fields) + within).to(tl.int64)
    positions = tl.load(fields + 2) + within
    results = tl.load(fields + 6) + within * tl.load(fields + 7)
    return present, rows, positions, results


@triton.jit
def store_partials(
    means: tl.tensor,
    log_totals: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
) -> None:
    """Store an online softmax's state, with each row at its place in [results * heads]."""
    DIMS: tl.constexpr = acc.shape[1]
    mean, log_total = normalized(row_max, row_sum, acc)
    offsets = places.to(tl.int64)[:, None] * DIMS + tl.arange(0, DIMS)[None, :]
    tl.store(means + offsets, mean, mask=present[:, None])
    tl.store(log_totals + places, log_total, mask=present)


@triton.jit
def _merge_splits(
    means: tl.tensor,
    log_totals: tl.tensor,
    decodes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    fields = decodes + 3 * tl.program_id(1)
    row = tl.load(fields).to(tl.int64)
    first = tl.load(fields + 1).to(tl.int64)
    count = tl.load(fields + 2)
    dims = tl.arange(0, DIMS)
    row_max = tl.full([], NO_SCORE, tl.float32)
    row_sum = tl.full([], 0, tl.float32)
    if sinks is not None:
        # A sink is a first split with one key, whose value is zero.
        row_max = tl.load(sinks + head) * LOG2_E
        row_sum += 1.0
    acc = tl.zeros([DIMS], tl.float32)
    for start in range(0, count, SPLITS):
        within = start + tl.arange(0, SPLITS)
        results = (first + within) * HEADS + head
        present = within < count
        log_total = tl.load(log_totals + results, mask=present, other=float("-inf"))
        mean = tl.load(
            means + results[:, None] * DIMS + dims[None, :], mask=present[:, None], other=0.0
        )
        new_max = tl.maximum(row_max, tl.max(log_total, 0))
        shares = tl.exp2(log_total - new_max)
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(shares, 0)
        acc = acc * rescale + tl.sum(mean * shares[:, None], 0)
        row_max = new_max
    # A padding row has no splits, and gets zeros.
    tl.store(
        out + (row * HEADS + head) * HEAD_DIM + dims,
        acc / tl.where(count > 0, row_sum, 1.0),
        mask=dims < HEAD_DIM,
    )
