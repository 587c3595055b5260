"""Kernels that work on each row by itself, in float32 whatever the rows' dtype."""

import torch
import triton
import triton.language as tl

from baton.engine.kernels import GELU_CUBIC, GELU_LINEAR, SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_GATE_BLOCK = 1024
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SWIGLU_SLOPE = tl.constexpr(SWIGLU_SLOPE)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor, width: int, add: bool
) -> None:
    """Norm each row's first `len(weight)` numbers, `width` at a time, into `out` or onto it.

    `out` may be `x`.
    """
    block = triton.next_power_of_2(width)
    _rms_norm[(len(x), len(weight) // width)](
        x,
        weight,
        out,
        EPS=eps,
        ROW=x.stride(0),
        OUT_ROW=out.stride(0),
        WIDTH=width,
        BLOCK=block,
        ADD=add,
        num_warps=8 if block > 2048 else 4,
    )


def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[1]
    _layer_norm[(len(x),)](
        x,
        weight,
        bias,
        out,
        EPS=eps,
        ROW=x.stride(0),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=1,
    )
    return out


def gated_norm(
    x: torch.Tensor,
    gates: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    width: int,
    gate_first: bool,
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _gated_norm[(len(x), len(weight) // width)](
        x,
        gates,
        weight,
        out,
        EPS=eps,
        ROW=x.stride(0),
        GATES_ROW=gates.stride(0),
        OUT_ROW=out.stride(0),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        GATE_FIRST=gate_first,
        num_warps=1 if width <= 256 else 4,
    )
    return out


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    halves = 1 if activation == "relu2" else 2
    width = gate_up.shape[1] // halves
    out = gate_up.new_empty((len(gate_up), width))
    grid = (len(out), triton.cdiv(width, _GATE_BLOCK))
    _gate[grid](gate_up, out, WIDTH=width, HALVES=halves, BLOCK=_GATE_BLOCK, ACTIVATION=activation)
    return out


def multiply_by_sigmoid(x: torch.Tensor, logits: torch.Tensor) -> None:
    _multiply_by_sigmoid[(len(x), triton.cdiv(x.shape[1], _GATE_BLOCK))](
        x,
        logits,
        ROW=x.stride(0),
        LOGITS_ROW=logits.stride(0),
        LOGITS_STEP=int(logits.shape[1] > 1),
        WIDTH=x.shape[1],
        BLOCK=_GATE_BLOCK,
    )


@triton.jit
def _times_sigmoid(x: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-tl.maximum(logit, -80.0)))


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Compute an `Activation`."""
    if ACTIVATION == "relu2":
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "clamped_swiglu":
        # These comparisons let a NaN through, where a minimum would hide it.
        gate = tl.where(gate > _SWIGLU_LIMIT, _SWIGLU_LIMIT, gate)
        up = tl.where(
            up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up)
        )
        result = _times_sigmoid(gate, gate * _SWIGLU_SLOPE) * (up + 1)
    elif ACTIVATION == "gelu_tanh":
        result = _times_sigmoid(gate, gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate)) * up
    else:
        result = _times_sigmoid(gate, gate) * up
    return result


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    ROW: tl.constexpr,
    OUT_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    present = tl.arange(0, BLOCK) < WIDTH
    index = tl.program_id(0).to(tl.int64)
    places = index * OUT_ROW + columns
    row = tl.load(x + index * ROW + columns, mask=present, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + EPS)
    normed = row * scale * tl.load(weight + columns, mask=present, other=0.0)
    if ADD:
        normed += tl.load(out + places, mask=present, other=0.0).to(tl.float32)
    if ADD or WIDTH < ROW:
        # The store may be in place, and several threads may have to read each number first.
        tl.debug_barrier()
    tl.store(out + places, normed, mask=present)


@triton.jit
def _layer_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    present = columns < WIDTH
    row = tl.load(x + index * ROW + columns, mask=present, other=0.0).to(tl.float32)
    centered = tl.where(present, row - tl.sum(row, 0) / WIDTH, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered, 0) / WIDTH + EPS)
    normed = normed * tl.load(weight + columns, mask=present) + tl.load(
        bias + columns, mask=present
    )
    tl.store(out + index * WIDTH + columns, normed, mask=present)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    ROW: tl.constexpr,
    GATES_ROW: tl.constexpr,
    OUT_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    present = tl.arange(0, BLOCK) < WIDTH
    row = tl.load(x + index * ROW + columns, mask=present, other=0.0).to(tl.float32)
    gate = tl.load(gates + index * GATES_ROW + columns, mask=present, other=0.0).to(tl.float32)
    gated = activated(gate, row, "silu")
    normed_by = gated if GATE_FIRST else row
    scale = tl.rsqrt(tl.sum(normed_by * normed_by, 0) / WIDTH + EPS)
    normed = gated * scale * tl.load(weight + columns, mask=present, other=0.0)
    tl.store(out + index * OUT_ROW + columns, normed, mask=present)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = gate_up + row * (HALVES * WIDTH) + columns
    present = columns < WIDTH
    gate = tl.load(gates, mask=present, other=0.0).to(tl.float32)
    up = tl.load(gates + (HALVES - 1) * WIDTH, mask=present, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activated(gate, up, ACTIVATION), mask=present)


@triton.jit
def _multiply_by_sigmoid(
    x: tl.tensor,
    logits: tl.tensor,
    ROW: tl.constexpr,
    LOGITS_ROW: tl.constexpr,
    LOGITS_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = columns < WIDTH
    numbers = tl.load(x + row * ROW + columns, mask=present, other=0.0).to(tl.float32)
    logit = tl.load(logits + row * LOGITS_ROW + columns * LOGITS_STEP, mask=present, other=0.0)
    tl.store(x + row * ROW + columns, _times_sigmoid(numbers, logit.to(tl.float32)), mask=present)
