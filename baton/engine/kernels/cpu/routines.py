"""Operations that only some models have. Each function here compiles one, and returns its address.

So a model waits for no kernel that it does not run. `program.OPERATION` has the fields. Where an
operation reads a second array of rows, that is at `shares`, and `x_step` is its stride.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from baton.engine.kernels import SWIGLU_LIMIT, SWIGLU_SLOPE
from baton.engine.kernels.cpu import rowwise
from baton.engine.kernels.cpu.primitives import advance, load, pointer, store
from baton.engine.kernels.cpu.program import OPERATION
from baton.engine.kernels.cpu.rowwise import sigmoid
from baton.engine.kernels.cpu.target import inlined, routine

_ONE = np.float32(1)


def operation(name: str, function: Callable[..., None]) -> int:
    """Compile a function of what `program.py` passes to a `ROUTINE`."""
    tokens, scratch, count = types.CPointer(types.int32), types.CPointer(types.float32), types.int64
    return routine(
        name, function, numba.from_dtype(OPERATION), tokens, count, count, count, scratch
    )


def _row_by_row(function: Callable[..., None], element: Any = np.float32) -> int:
    """Compile an operation that calls `function(op, row, x, out)` for each row."""
    on_row = inlined(function)

    def run(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            x = advance(pointer(op.x, element), row * op.x_stride)
            on_row(op, row, x, advance(pointer(op.out, element), row * op.out_stride))

    return operation(f"{function.__name__}_{element.__name__}", run)


@inlined
def _second(op: Any, row: int) -> Any:
    return advance(pointer(op.shares, np.float32), row * op.x_step)


@cache
def scaling() -> int:
    def scale(op: Any, row: int, x: Any, out: Any) -> None:
        rowwise.multiply(np.float32(op.scale), out, op.width)

    return _row_by_row(scale)


@cache
def soft_capping() -> int:
    def soft_cap(op: Any, row: int, x: Any, out: Any) -> None:
        cap = np.float32(op.scale)
        for i in range(op.width):
            # tanh(u) = 2 * sigmoid(2 * u) - 1, which vectorizes.
            half = sigmoid(np.float32(2) * out[i] / cap)
            out[i] = cap * (half + half - _ONE)

    return _row_by_row(soft_cap)


@cache
def gating(narrow: bool) -> int:
    """Multiply rows by the sigmoid of the second ones, which have `columns` columns."""

    def gate(op: Any, row: int, x: Any, out: Any) -> None:
        logits = _second(op, row)
        if op.columns == 1:
            factor = sigmoid(logits[0])
            for i in range(op.width):
                store(out, i, load(out, i) * factor)
        else:
            for i in range(op.width):
                store(out, i, load(out, i) * sigmoid(logits[i]))

    return _row_by_row(gate, np.uint16 if narrow else np.float32)


@cache
def activating(activation: str) -> int:
    def clamped_swiglu(op: Any, row: int, x: Any, out: Any) -> None:
        limit = np.float32(SWIGLU_LIMIT)
        for i in range(op.width):
            gate = min(x[i], limit)
            up = max(min(x[op.width + i], limit), -limit)
            out[i] = gate * sigmoid(np.float32(SWIGLU_SLOPE) * gate) * (up + _ONE)

    def relu2(op: Any, row: int, x: Any, out: Any) -> None:
        for i in range(op.width):
            out[i] = np.float32(0) if x[i] < 0 else x[i] * x[i]

    return _row_by_row({"clamped_swiglu": clamped_swiglu, "relu2": relu2}[activation])


@cache
def gated_norming() -> int:
    """Norm `pieces` runs of `width`. The second rows gate them after that, or with `gate` before."""

    def gated_norm(op: Any, row: int, x: Any, out: Any) -> None:
        gates = _second(op, row)
        weight = pointer(op.weights, np.float32)
        for at in range(0, op.pieces * op.width, op.width):
            own = advance(out, at)
            rowwise.copy(advance(x, at), own, op.width)
            if op.gate:
                rowwise.times_silu(advance(gates, at), own, op.width)
            rowwise.rms_norm(own, advance(weight, at), np.float32(op.eps), own, op.width, False)
            if not op.gate:
                rowwise.times_silu(advance(gates, at), own, op.width)

    return _row_by_row(gated_norm)


@cache
def squaring() -> int:
    """Write `scale` times the sum of a row's squares to the result's first column."""

    def sum_squares(op: Any, row: int, x: Any, out: Any) -> None:
        out[0] = rowwise.dot(x, x, op.width) * np.float32(op.scale)

    return _row_by_row(sum_squares)


@cache
def norming_by_squares() -> int:
    """RMS-norm the result's rows in place, given their mean squares in `x`."""

    def norm_by_squares(op: Any, row: int, x: Any, out: Any) -> None:
        weight = pointer(op.weights, np.float32)
        factor = _ONE / np.sqrt(x[0] + np.float32(op.eps))
        for i in range(op.width):
            out[i] = out[i] * factor * weight[i]

    return _row_by_row(norm_by_squares)


@cache
def weighing_experts() -> int:
    """Multiply each routing weight by its expert's gain. `places` must still name the experts."""

    def weigh_experts(op: Any, row: int, x: Any, out: Any) -> None:
        shares = pointer(op.shares, np.float32)
        for entry in range(row * op.pieces, (row + 1) * op.pieces):
            shares[entry] *= pointer(op.weights, np.float32)[pointer(op.places, np.int64)[entry]]

    return _row_by_row(weigh_experts)


@cache
def biasing_experts() -> int:
    """Add its expert's bias to each row. The rows are in the order of the experts at `starts`."""

    def run(op: Any, tokens: Any, rows: int, part: int, parts: int, scratch: Any) -> None:
        expert = 0
        for row in range(rows * part // parts, rows * (part + 1) // parts):
            while pointer(op.starts, np.int64)[expert + 1] <= row:
                expert += 1
            bias = advance(pointer(op.weights, np.float32), expert * op.width)
            rowwise.add(bias, advance(pointer(op.out, np.float32), row * op.out_stride), op.width)

    return operation("bias_experts", run)
