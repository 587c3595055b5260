"""Kernels that work on one row of activations at a time. LLVM vectorizes these loops by itself."""

from typing import Any

import numpy as np

from engine.kernels.cpu.primitives import exp, plus
from engine.kernels.cpu.target import kernel


@kernel
def copy(x: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] = x[i]


@kernel
def add(x: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] += x[i]


@kernel
def rms_norm(x: Any, weight: Any, eps: Any, out: Any, width: int) -> None:
    squares = np.float32(0)
    for i in range(width):
        squares = plus(squares, x[i] * x[i])
    scale = np.float32(1) / np.sqrt(squares / np.float32(width) + eps)
    for i in range(width):
        out[i] = x[i] * scale * weight[i]


@kernel
def silu_gate(x: Any, out: Any, width: int) -> None:
    for i in range(width):
        gate = x[i]
        decay = exp(np.float32(80) if gate < np.float32(-80) else -gate)
        out[i] = gate / (np.float32(1) + decay) * x[width + i]


@kernel
def rotate(head: Any, rope: Any, half: int) -> None:
    for i in range(half):
        first, second, cosine, sine = head[i], head[half + i], rope[i], rope[half + i]
        head[i] = first * cosine - second * sine
        head[half + i] = second * cosine + first * sine
