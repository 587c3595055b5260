"""Kernels that work on each row by itself, in float32 whatever the rows' dtype."""

import torch
import triton
import triton.language as tl

_GATE_BLOCK = 1024


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = torch.empty_like(x)
    block = triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](x, weight, out, EPS=eps, WIDTH=x.shape[1], BLOCK=block, num_warps=8 if block > 2048 else 4)
    return out


def silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty((len(gate_up), width))
    _silu_gate[(len(out), triton.cdiv(width, _GATE_BLOCK))](gate_up, out, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    places, present = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, mask=present, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + EPS)
    tl.store(out + places, row * scale * tl.load(weight + columns, mask=present, other=0.0), mask=present)


@triton.jit
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, present = gate_up + row * (2 * WIDTH) + columns, columns < WIDTH
    gate = tl.load(gates, mask=present, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=present, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, mask=present)
