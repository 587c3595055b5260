"""How a packed matrix lies in memory, for those who write it and those who read it.

As with wide weights, the outputs are cut into panels, each of which is one forward stream:

    panel    factors │ group │ group │ ...
    group    scales │ zero points │ step │ step │ ...
    step     [column][byte]

A step has four bytes for each column of an integer form, which is what a dot product takes, and one
for a float. With 4 bits, the bytes' low halves are the first depths and their high halves the next.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba import types

from baton.engine.kernels.cpu.primitives import (
    BFLOAT16,
    F32,
    FLOAT16,
    FP8,
    I8,
    I32,
    I64,
    emit_widen,
)
from baton.engine.kernels.cpu.target import LANES
from baton.engine.kernels.cpu.tile import FLOATS, PANEL_COLUMNS, place
from baton.engine.quantization.packed import E8M0, Codes, Form

FACTORS_BYTES = 4 * PANEL_COLUMNS
WORDS = ir.VectorType(I32, LANES)
_SCALES = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.uint8: FP8,
}


@dataclass(frozen=True)
class Layout:
    form: Form
    group: int
    """A form that has no groups is cut into some all the same, which then have no scales."""

    @classmethod
    def of(cls, form: Form, depth: int) -> "Layout":
        return cls(form, form.group or math.gcd(depth, 128))

    @property
    def column_bytes(self) -> int:
        return 4 if self.form.is_integer else 1

    @property
    def step_depths(self) -> int:
        return self.column_bytes * 8 // self.form.bits

    @property
    def step_bytes(self) -> int:
        return self.column_bytes * PANEL_COLUMNS

    @property
    def zeros_at(self) -> int:
        return self.form.scales.itemsize * PANEL_COLUMNS if self.form.group else 0

    @property
    def steps_at(self) -> int:
        return self.zeros_at + PANEL_COLUMNS * self.form.zero_points

    @property
    def group_bytes(self) -> int:
        return self.steps_at + self.group // self.step_depths * self.step_bytes

    def panel_bytes(self, depth: int) -> int:
        return FACTORS_BYTES + depth // self.group * self.group_bytes

    def __str__(self) -> str:
        return f"{self.form}_{self.group}"

    def write(self, blocks: Iterable[Codes], panels: torch.Tensor) -> None:
        """Fill [panels, bytes] with a matrix's rows. Where none comes, the factors stay 0."""
        row = 0
        for block in blocks:
            while len(block.codes):
                panel, column = divmod(row, PANEL_COLUMNS)
                width = min(len(block.codes), PANEL_COLUMNS - column)
                count = len(block.codes) // PANEL_COLUMNS if width == PANEL_COLUMNS else 1
                taken = count * width
                target = panels[panel : panel + count]
                self._write_columns(block.rows(slice(taken)), target, slice(column, column + width))
                block = block.rows(slice(taken, None))
                row += taken

    def _write_columns(self, block: Codes, panels: torch.Tensor, columns: slice) -> None:
        def put(target: torch.Tensor, source: torch.Tensor) -> None:
            """`target` is [panel, ..., column], and `source` is [row, ...]."""
            by_row = target[..., columns].movedim(-1, 1)
            by_row.copy_(source.view(by_row.shape))

        put(panels[:, :FACTORS_BYTES].view(torch.float32), block.factors)
        groups = panels[:, FACTORS_BYTES:].view(len(panels), -1, self.group_bytes)
        if block.scales is not None:
            put(groups[..., : self.zeros_at].view(self.form.scales), block.scales)
        if block.zeros is not None:
            put(groups[..., self.zeros_at : self.steps_at], block.zeros)
        item = torch.int32 if self.form.is_integer else torch.uint8
        items = block.codes.clone(memory_format=torch.contiguous_format).view(item)
        if self.form.bits == 4:
            items = items[:, 0::2] | items[:, 1::2] << 4
        steps = groups[..., self.steps_at :].view(item)
        put(steps.view(*steps.shape[:2], -1, PANEL_COLUMNS), items)

    def emit_group(self, builder: Any, panel: Any, number: Any) -> Any:
        """Emit the address of one of a panel's groups."""
        before = builder.mul(number, I64(self.group_bytes))
        return builder.gep(panel, [builder.add(before, I64(FACTORS_BYTES))])

    def emit_scales(self, builder: Any, panel: Any, group: Any, vector: int) -> Any:
        """Emit a group's scales times their factors, for one of a panel's two vectors."""
        factors = read(builder, panel, 0, F32, vector)
        if not self.form.group:
            return factors
        if self.form.scales == E8M0:
            exponents = builder.zext(read(builder, group, 0, I8, vector), WORDS)
            return builder.fmul(builder.bitcast(builder.shl(exponents, WORDS(23)), FLOATS), factors)
        element = _SCALES[self.form.scales]
        stored = F32 if element == types.float32 else ir.IntType(element.bitwidth)
        scales = emit_widen(builder, read(builder, group, 0, stored, vector), element)
        return builder.fmul(scales, factors)

    def emit_zeros(self, builder: Any, group: Any, vector: int) -> Any:
        if not self.form.zero_points:
            return WORDS(self.form.middle)
        return builder.zext(read(builder, group, self.zeros_at, I8, vector), WORDS)


def read(builder: Any, base: Any, offset: int, element: Any, vector: int = 0) -> Any:
    """Emit the load of one of the vectors that start `offset` bytes after `base`."""
    start = builder.gep(base, [I64(offset)])
    return builder.load(place(builder, start, ir.VectorType(element, LANES), vector), align=1)
