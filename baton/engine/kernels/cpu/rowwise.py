"""Kernels that work on one row of activations at a time. LLVM vectorizes these loops by itself."""

from typing import Any

import numpy as np

from baton.engine.kernels import GELU_CUBIC, GELU_LINEAR
from baton.engine.kernels.cpu.primitives import exp, plus
from baton.engine.kernels.cpu.target import inlined, kernel


@kernel
def copy(x: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] = x[i]


@kernel
def clear(out: Any, width: int) -> None:
    for i in range(width):
        out[i] = 0


@kernel
def add(x: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] += x[i]


@kernel
def add_scaled(factor: Any, x: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] += factor * x[i]


@kernel
def multiply(factor: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] *= factor


@kernel
def dot(x: Any, y: Any, width: int) -> Any:
    total = np.float32(0)
    for i in range(width):
        total = plus(total, x[i] * y[i])
    return total


@inlined
def sigmoid(x: Any) -> Any:
    return np.float32(1) / (np.float32(1) + exp(np.float32(80) if x < np.float32(-80) else -x))


@kernel
def times_silu(gates: Any, out: Any, width: int) -> None:
    for i in range(width):
        out[i] *= gates[i] * sigmoid(gates[i])


@kernel
def rms_norm(x: Any, weight: Any, eps: Any, out: Any, width: int, accumulate: bool) -> None:
    squares = np.float32(0)
    for i in range(width):
        squares = plus(squares, x[i] * x[i])
    scale = np.float32(1) / np.sqrt(squares / np.float32(width) + eps)
    for i in range(width):
        normed = x[i] * scale * weight[i]
        out[i] = out[i] + normed if accumulate else normed


@kernel
def center(x: Any, out: Any, width: int) -> None:
    total = np.float32(0)
    for i in range(width):
        total = plus(total, x[i])
    for i in range(width):
        out[i] = x[i] - total / np.float32(width)


@kernel
def gate(x: Any, out: Any, width: int, gelu: bool) -> None:
    """Both activations are g * sigmoid(something), since 1 + tanh(u) = 2 * sigmoid(2 * u)."""
    for i in range(width):
        g = x[i]
        logit = g * (np.float32(GELU_LINEAR) + np.float32(GELU_CUBIC) * g * g) if gelu else g
        decay = exp(np.float32(80) if logit < np.float32(-80) else -logit)
        out[i] = g / (np.float32(1) + decay) * x[width + i]


@kernel
def rotate(head: Any, rope: Any, half: int) -> None:
    for i in range(half):
        first = head[i]
        second = head[half + i]
        cosine = rope[i]
        sine = rope[half + i]
        head[i] = first * cosine - second * sine
        head[half + i] = second * cosine + first * sine
