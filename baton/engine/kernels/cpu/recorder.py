"""Writing a forward pass down as program.py's table, and lending it buffers for its activations."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.kernels import Forward, StepLimits
from baton.engine.kernels.cpu import matmul, program
from baton.engine.kernels.cpu.memory import Arena

_SKEW = 32
"""This is added to a row's length, or a tile's rows would crowd into a few of the cache's sets."""


@dataclass(eq=False)
class CpuRows:
    """The CPU's `Rows`.

    It holds a buffer, which is lent again once nothing refers to this object.
    """

    buffer: torch.Tensor
    width: int
    logit_rows_only: bool
    copies: int = 1
    """A token has this many rows: one, or inside a mixture, one for each of its experts."""
    whole: "CpuRows | None" = None
    """A view refers to the rows that it was cut from, so that their buffer is not lent again."""
    narrow: bool = False
    """The buffer holds bfloat16, so only a matrix product can read it."""


class Segment(NamedTuple):
    """Operations that run in one compiled call, and the buffer to all-reduce after them, if any."""

    program: NDArray[Any]
    summed: torch.Tensor | None


class Recorder:
    """Owns the operations recorded so far, and the activation buffers that are free for reuse."""

    def __init__(self, arena: Arena, limits: StepLimits) -> None:
        self._arena = arena
        self._limits = limits
        self._recorded: list[tuple[float, ...]] = []
        self._segments: list[Segment] = []
        self._spare: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def rows(self, width: int, logit_rows_only: bool = False, copies: int = 1) -> CpuRows:
        height = self._limits.logit_rows if logit_rows_only else self._limits.tokens * copies
        shape = (height, matmul.padded(width) + _SKEW)
        spare = self._spare[shape]
        if not spare:
            spare.append(self._arena.take(shape[0] * shape[1], torch.float32).view(shape))
        buffer = spare.pop()
        rows = CpuRows(buffer, width, logit_rows_only, copies)
        # Operations run in the order recorded, so a buffer is free for later ones once the model
        # lets go of it.
        weakref.finalize(rows, spare.append, buffer)
        return rows

    def record(self, code: int, x: CpuRows, out: CpuRows, **fields: float) -> CpuRows:
        usual = {
            "code": code,
            "logit_rows_only": out.logit_rows_only,
            "copies": min(x.copies, out.copies),
            "x": x.buffer.data_ptr(),
            "x_stride": x.buffer.stride(0),
            "out": out.buffer.data_ptr(),
            "out_stride": out.buffer.stride(0),
        }
        fields = usual | fields
        self._recorded.append(tuple(fields.get(name, 0) for name in program.OPERATION.names or ()))
        return out

    def end_segment(self, summed: torch.Tensor | None) -> None:
        self._segments.append(Segment(np.array(self._recorded, program.OPERATION), summed))
        self._recorded = []

    def trace(self, forward: Forward, with_logits: bool) -> tuple[list[Segment], Any]:
        self._recorded = []
        self._segments = []
        result = forward(with_logits)
        self.end_segment(None)
        return self._segments, result
