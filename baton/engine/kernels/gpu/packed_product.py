"""Products with quantized weights, for dense matrices and experts alike.

A program unpacks a block of weights in its registers, and multiplies it in the rows' dtype. FP8
weights go to the tensor cores as they are, on a card that takes them. The rows are then rounded to
FP8 too, with a scale for every 128 numbers.
"""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.expert_tiles import Routes, find_tile, pairs_of_tile
from baton.engine.kernels.gpu.fp8 import from_fp4, from_fp8, to_fp8, widened
from baton.engine.kernels.gpu.launch_configs import FP8_BLOCK, multiplies_fp8, packed_problem
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kernels.gpu.packed_stack import PackedStack
from baton.engine.kernels.gpu.paging import product

_MOST_SMALL_ROWS = 64


def packed_linear(x: torch.Tensor, stack: PackedStack, table: LaunchTable) -> torch.Tensor:
    if stack.input_map:
        order, gains = stack.input_map
        x = (x.index_select(1, order[0]) * gains[0]).to(x.dtype)
    return _multiply(x, stack, table, len(x) > _MOST_SMALL_ROWS)


def packed_by_expert(
    x: torch.Tensor,
    stack: PackedStack,
    table: LaunchTable,
    large: bool,
    routes: Routes,
    topk_weights: torch.Tensor | None,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    """Return a row for each pair. `x` has one for each token, or for each pair too."""
    if stack.input_map:
        order, gains = (each.index_select(0, routes.topk_ids.flatten()) for each in stack.input_map)
        by_pair = x.repeat_interleave(len(order) // len(x), 0)
        x = (by_pair.gather(1, order) * gains).to(x.dtype)
    return _multiply(x, stack, table, large, routes, topk_weights, biases)


def _multiply(
    x: torch.Tensor,
    stack: PackedStack,
    table: LaunchTable,
    large: bool,
    routes: Routes | None = None,
    topk_weights: torch.Tensor | None = None,
    biases: torch.Tensor | None = None,
) -> torch.Tensor:
    experts, outputs, depth = stack.shape
    form = stack.form
    out = x.new_empty((len(routes.pairs) if routes else len(x), outputs))
    problem = packed_problem(table.card, form, stack.shape, x.dtype, large)
    x_scales = None
    if multiplies_fp8(table.card, form, x.dtype):
        x, x_scales = _rounded_to_fp8(x)
    with table.launching(problem) as config:
        step = config.step if x_scales is None else FP8_BLOCK
        tiles = routes.most_tiles(config.rows) if routes else triton.cdiv(len(x), config.rows)
        _multiply_packed[(triton.cdiv(outputs, config.columns), tiles)](
            x,
            x_scales,
            *stack.stored,
            biases,
            routes.pairs if routes else None,
            routes.starts if routes else None,
            topk_weights,
            out,
            len(x),
            X_ROW=x.stride(0),
            INPUTS=x.shape[1],
            OUTPUTS=outputs,
            DEPTH=depth,
            VALUES=form.values,
            BITS=form.bits,
            GROUP=form.group,
            EXPERTS=experts,
            PADDED_EXPERTS=triton.next_power_of_2(experts),
            PAIRS_A_ROW=len(out) // len(x),
            ROWS=config.rows,
            COLUMNS=config.columns,
            STEP=step,
            GROUPS_A_STEP=max(1, step // (form.group or step)),
            **config.options,
        )
    return out


def _rounded_to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = x.shape
    blocks = triton.cdiv(width, FP8_BLOCK)
    codes = x.new_empty((rows, blocks * FP8_BLOCK), dtype=torch.uint8)
    scales = x.new_empty((rows, blocks), dtype=torch.float32)
    _round_to_fp8[(rows, triton.cdiv(blocks, 8))](
        x, codes, scales, X_ROW=x.stride(0), WIDTH=width, BLOCKS=blocks, BLOCK=FP8_BLOCK
    )
    return codes, scales


@triton.jit
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    X_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * 8 + tl.arange(0, 8)
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    numbers = tl.load(x + row * X_ROW + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    # The second term is 0, unless it carries a NaN on to the result.
    scale = tl.maximum(tl.max(tl.abs(numbers), 1), 1e-20) / 448.0 + tl.sum(numbers * 0.0, 1)
    rounded = to_fp8(numbers / scale[:, None])
    tl.store(codes + row * (BLOCKS * BLOCK) + columns, rounded, mask=columns < BLOCKS * BLOCK)
    tl.store(scales + row * BLOCKS + blocks, scale, mask=blocks < BLOCKS)


@triton.jit
def _scale(stored: tl.tensor) -> tl.tensor:
    """Return scales as float32. Signed bytes stand for `E8M0`."""
    if stored.dtype == tl.int8:
        stored = ((stored.to(tl.int32) & 0xFF) << 23).to(tl.float32, bitcast=True)
    return widened(stored, tl.float32).to(tl.float32)


@triton.jit
def _unpacked(
    stored: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    present: tl.tensor,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GROUPS_A_STEP: tl.constexpr,
) -> tl.tensor:
    """Return [COLUMNS, STEP] weights without their factors. `groups` indexes scales and zeros."""
    if BITS == 4:
        stored = tl.interleave(stored & 15, stored >> 4)
    if VALUES == "fp8":
        weights = from_fp8(stored).to(tl.float32)
    elif VALUES == "fp4":
        weights = from_fp4(stored).to(tl.float32)
    else:
        weights = stored.to(tl.float32)
        if zeros is None:
            weights -= 1 << (BITS - 1)
    if scales is not None:
        by_group = tl.reshape(weights, (COLUMNS, GROUPS_A_STEP, STEP // GROUPS_A_STEP))
        if zeros is not None:
            by_group -= tl.load(zeros + groups, mask=present, other=0).to(tl.float32)[:, :, None]
        scale = _scale(tl.load(scales + groups, mask=present, other=0.0))
        weights = tl.reshape(by_group * scale[:, :, None], (COLUMNS, STEP))
    return weights


@triton.jit(do_not_specialize=["rows"])
def _multiply_packed(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    biases: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    X_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    GROUPS_A_STEP: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = DEPTH * BITS // 8
    GROUP_SIZE: tl.constexpr = GROUP if GROUP else DEPTH
    tile = tl.program_id(1)
    if pairs is None:
        expert = tl.zeros([], tl.int64)
    else:
        expert, tile = find_tile(starts, tile, EXPERTS, PADDED_EXPERTS, ROWS)
    if expert < EXPERTS:
        if pairs is None:
            own = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
            present = own < rows
        else:
            own, present = pairs_of_tile(pairs, starts, expert, tile, ROWS)
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        in_matrix = columns < OUTPUTS
        weight_rows = expert * OUTPUTS + columns
        depths = tl.arange(0, STEP)[None, :]
        octets = tl.arange(0, STEP * BITS // 8)[None, :]
        left_rows = own // PAIRS_A_ROW
        left = x + left_rows[:, None] * X_ROW + depths
        right = codes + weight_rows[:, None] * ROW_BYTES + octets
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for turn in range((DEPTH + STEP - 1) // STEP):
            first = turn * STEP
            first_byte = turn * (STEP * BITS // 8)
            inputs = tl.load(
                left + first, mask=present[:, None] & (first + depths < INPUTS), other=0.0
            )
            in_row = in_matrix[:, None] & (first_byte + octets < ROW_BYTES)
            stored = tl.load(right + first_byte, mask=in_row, other=0)
            if x_scales is None:
                groups = first // GROUP_SIZE + tl.arange(0, GROUPS_A_STEP)[None, :]
                has_scale = in_matrix[:, None] & (groups < DEPTH // GROUP_SIZE)
                groups += weight_rows[:, None] * (DEPTH // GROUP_SIZE)
                weights = _unpacked(
                    stored,
                    scales,
                    zeros,
                    groups,
                    has_scale,
                    VALUES,
                    BITS,
                    COLUMNS,
                    STEP,
                    GROUPS_A_STEP,
                )
                sums = product(inputs, tl.trans(weights.to(inputs.dtype)), sums)
            else:
                left_fp8 = inputs.to(tl.float8e4nv, bitcast=True)
                block = tl.dot(left_fp8, tl.trans(stored.to(tl.float8e4nv, bitcast=True)))
                block *= tl.load(
                    x_scales + left_rows * (X_ROW // STEP) + turn, mask=present, other=0.0
                )[:, None]
                if scales is not None:
                    scale = tl.load(
                        scales + weight_rows * (DEPTH // STEP) + turn, mask=in_matrix, other=0.0
                    )
                    block *= _scale(scale)[None, :]
                sums += block
        sums *= tl.load(factors + weight_rows, mask=in_matrix, other=0.0)[None, :]
        if biases is not None:
            sums += tl.load(biases + weight_rows, mask=in_matrix, other=0.0)[None, :]
        if topk_weights is not None:
            sums *= tl.load(topk_weights + own)[:, None]
        written = present[:, None] & in_matrix[None, :]
        tl.store(out + own[:, None] * OUTPUTS + columns[None, :], sums, mask=written)
