"""Routed experts.

Which rows go where is known only on the card, so every shape here follows from the batch's size.

A pair is one row and one of its top-k experts. Pairs are sorted by expert and cut into tiles of one
expert each. A small batch gets low tiles, as its time goes to reading the weights. A large one gets
tall tiles, which share each read among many rows. So steps of one row and of the most rows together
compile every kernel here.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engine.kernels import Activation
from baton.engine.kernels.gpu import rowwise
from baton.engine.kernels.gpu.expert_tiles import Routes, find_tile, pairs_of_tile
from baton.engine.kernels.gpu.launch_configs import expert_problem
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kernels.gpu.packed_product import packed_by_expert
from baton.engine.kernels.gpu.packed_stack import PackedStack
from baton.engine.kernels.gpu.paging import product
from baton.engine.kernels.gpu.rowwise import activated
from baton.engine.loading.config import Experts

_FEW_PAIRS = 16
"""A batch is small if it has at most this many pairs for each expert, on average."""
_SORTED_AT_ONCE = 2048


class BiasedStack(NamedTuple):
    weights: torch.Tensor | PackedStack
    biases: torch.Tensor


Stack = torch.Tensor | PackedStack | BiasedStack


class Router(NamedTuple):
    """`RouterWeights` on the card, after the sizes."""

    experts: Experts
    weight: torch.Tensor
    bias: torch.Tensor | None
    logit_bias: torch.Tensor | None = None
    gains: torch.Tensor | None = None


def route(x: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's top-k experts and their routing weights."""
    experts = router.experts
    logits = torch.nn.functional.linear(x.float(), router.weight, router.logit_bias)
    topk_ids = x.new_empty((len(x), experts.chosen), dtype=torch.int32)
    topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
    members = experts.count // experts.groups
    _route[(len(x),)](
        logits,
        router.bias,
        router.gains,
        topk_ids,
        topk_weights,
        GROUPS=experts.groups,
        MEMBERS=members,
        OPEN_GROUPS=experts.open_groups,
        TOP_K=experts.chosen,
        SIGMOID=experts.sigmoid,
        NORMALIZED=experts.normalized,
        SCALE=experts.scale,
        PADDED_GROUPS=triton.next_power_of_2(experts.groups),
        PADDED_MEMBERS=triton.next_power_of_2(members),
        PADDED_TOP_K=triton.next_power_of_2(experts.chosen),
        num_warps=1,
    )
    return topk_ids, topk_weights


def most_small_rows(experts: Experts) -> int:
    """Return the rows of the largest batch that still gets the small tiles."""
    return _FEW_PAIRS * experts.count // experts.chosen


def mix_experts(
    x: torch.Tensor,
    router: Router,
    gate_up: Stack,
    down: Stack,
    table: LaunchTable,
    activation: Activation,
    routed_by: torch.Tensor,
) -> torch.Tensor:
    topk_ids, topk_weights = route(routed_by, router)
    routes = _sort_by_expert(topk_ids, router.experts.count)
    large = len(x) > most_small_rows(router.experts)
    gated = _multiply(x, gate_up, table, large, routes, activation=activation)
    by_pair = _multiply(gated, down, table, large, routes, topk_weights)
    return by_pair.view(*topk_ids.shape, -1).sum(1)


def _sort_by_expert(topk_ids: torch.Tensor, experts: int) -> Routes:
    rows, top_k = topk_ids.shape
    pairs = topk_ids.new_empty(rows * top_k)
    starts = topk_ids.new_empty(experts + 1)
    _sort_pairs[(experts + 1,)](topk_ids, pairs, starts, rows, TOP_K=top_k, BLOCK=_SORTED_AT_ONCE)
    return Routes(topk_ids, pairs, starts)


def _multiply(
    x: torch.Tensor,
    stack: Stack,
    table: LaunchTable,
    large: bool,
    routes: Routes,
    topk_weights: torch.Tensor | None = None,
    activation: Activation | None = None,
) -> torch.Tensor:
    """Multiply each pair's row by its expert's matrix, and return the rows in unsorted order.

    With an `activation`, `x` has a row for each token, and the product goes through that. With
    `topk_weights`, `x` has a row for each pair, and the product is weighted.
    """
    stack, biases = stack if isinstance(stack, BiasedStack) else (stack, None)
    if isinstance(stack, PackedStack):
        out = packed_by_expert(x, stack, table, large, routes, topk_weights, biases)
        return rowwise.gate(out, activation) if activation else out
    gated = activation not in (None, "relu2")
    experts, outputs, inputs = stack.shape
    if gated:
        outputs //= 2
    out = x.new_empty((len(routes.pairs), outputs))
    with table.launching(expert_problem(table.card, stack, gated, large)) as config:
        # Programs that run together share a tile's rows, or an expert's weights, through the cache.
        _multiply_by_expert[(triton.cdiv(outputs, config.columns), routes.most_tiles(config.rows))](
            x,
            stack,
            biases,
            routes.pairs,
            routes.starts,
            topk_weights,
            out,
            GATED=gated,
            ACTIVATION=activation,
            EXPERTS=experts,
            PADDED_EXPERTS=triton.next_power_of_2(experts),
            OUTPUTS=outputs,
            INPUTS=inputs,
            PAIRS_A_ROW=len(out) // len(x),
            ROWS=config.rows,
            COLUMNS=config.columns,
            DEPTH=config.step,
            **config.options,
        )
    return out


@triton.jit
def _first_best(values: tl.tensor, indices: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the lowest index that has the highest value. `values` must have no NaN."""
    return tl.min(
        tl.where(values == tl.max(values, AXIS, keep_dims=True), indices, 1 << 30),
        AXIS,
        keep_dims=True,
    )


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    OPEN_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    NEVER: tl.constexpr = float("-inf")
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, PADDED_GROUPS)[:, None]
    members = tl.arange(0, PADDED_MEMBERS)[None, :]
    present = (groups < GROUPS) & (members < MEMBERS)
    experts = tl.where(present, groups * MEMBERS + members, GROUPS * MEMBERS)
    scores = tl.load(logits + row * (GROUPS * MEMBERS) + experts, mask=present, other=NEVER)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
        ranking = scores + tl.load(bias + experts, mask=present, other=0.0)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
        ranking = scores
    # A padding row may be NaN, and must still select experts that exist.
    ranking = tl.where(present & (ranking == ranking), ranking, NEVER)
    if OPEN_GROUPS < GROUPS:
        others = tl.where(members == _first_best(ranking, members, 1), NEVER, ranking)
        closed = tl.max(ranking, 1, keep_dims=True) + tl.max(others, 1, keep_dims=True)
        # Striking out a group marks it as open. The experts of all other groups are then ruled out.
        for _ in range(OPEN_GROUPS):
            closed = tl.where(groups == _first_best(closed, groups, 0), NEVER, closed)
        ranking = tl.where(closed == NEVER, ranking, NEVER)
    turns = tl.arange(0, PADDED_TOP_K)
    own = tl.zeros([PADDED_TOP_K], tl.float32)
    scales = tl.full([PADDED_TOP_K], SCALE, tl.float32)
    for turn in range(TOP_K):
        best = tl.min(tl.where(ranking == tl.max(ranking), experts, GROUPS * MEMBERS))
        tl.store(topk_ids + row * TOP_K + turn, best)
        own = tl.where(turns == turn, tl.sum(tl.where(experts == best, scores, 0.0)), own)
        if gains is not None:
            scales = tl.where(turns == turn, tl.load(gains + best) * SCALE, scales)
        ranking = tl.where(experts == best, NEVER, ranking)
    if NORMALIZED:
        own /= tl.sum(own) + 1e-20
    tl.store(topk_weights + row * TOP_K + turns, own * scales, mask=turns < TOP_K)


@triton.jit(do_not_specialize=["rows"])
def _sort_pairs(
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    rows: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Place one expert's pairs, in order, after those of all lower experts."""
    expert = tl.program_id(0)
    count = rows * TOP_K
    lower = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        ids = tl.load(topk_ids + numbers, mask=numbers < count, other=expert)
        lower += (ids < expert).to(tl.int32)
    place = tl.sum(lower, 0)
    tl.store(starts + expert, place)
    for first in range(0, count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        ids = tl.load(topk_ids + numbers, mask=numbers < count, other=-1)
        own = (ids == expert).to(tl.int32)
        tl.store(pairs + place + tl.cumsum(own, 0) - 1, numbers, mask=own > 0)
        place += tl.sum(own, 0)


@triton.jit
def _multiply_by_expert(
    x: tl.tensor,
    stack: tl.tensor,
    biases: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, tile = find_tile(starts, tl.program_id(1), EXPERTS, PADDED_EXPERTS, ROWS)
    if expert < EXPERTS:
        own, present = pairs_of_tile(pairs, starts, expert, tile, ROWS)
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        depths = tl.arange(0, DEPTH)
        left = x + (own // PAIRS_A_ROW)[:, None] * INPUTS + depths[None, :]
        matrix = stack + expert * ((2 if GATED else 1) * OUTPUTS * INPUTS)
        right = matrix + columns[None, :] * INPUTS + depths[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        ups = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            within = first + depths < INPUTS
            rows = tl.load(left + first, mask=present[:, None] & within[None, :], other=0.0)
            in_matrix = within[:, None] & (columns < OUTPUTS)[None, :]
            sums = product(rows, tl.load(right + first, mask=in_matrix, other=0.0), sums)
            if GATED:
                second_half = tl.load(right + OUTPUTS * INPUTS + first, mask=in_matrix, other=0.0)
                ups = product(rows, second_half, ups)
        if biases is not None:
            own_biases = biases + expert * ((2 if GATED else 1) * OUTPUTS) + columns
            sums += tl.load(own_biases, mask=columns < OUTPUTS, other=0.0)[None, :]
            if GATED:
                ups += tl.load(own_biases + OUTPUTS, mask=columns < OUTPUTS, other=0.0)[None, :]
        if topk_weights is None:
            sums = activated(sums, ups, ACTIVATION)
        else:
            sums *= tl.load(topk_weights + own)[:, None]
        written = present[:, None] & (columns < OUTPUTS)[None, :]
        tl.store(out + own[:, None] * OUTPUTS + columns[None, :], sums, mask=written)
