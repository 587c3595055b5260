"""A quantized matrix on a CPU: its memory, and the operations that a product with it takes."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from baton.engine.kernels.cpu import matmul, program
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.cpu.packed import integers, operations
from baton.engine.kernels.cpu.packed.layout import Layout
from baton.engine.kernels.cpu.packed.unpacking import unpacking_routine
from baton.engine.kernels.cpu.recorder import CpuRows, Recorder
from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT, HAS_BYTE_PRODUCTS, HAS_MATRIX_UNIT
from baton.engine.kernels.cpu.tile import PANEL_COLUMNS
from baton.engine.quantization.packed import Form, PackedWeight, stacked_input_maps


def _way_for(form: Form, dtype: torch.dtype) -> str:
    """Choose what the rows are made into for their product."""
    if dtype == torch.float32:
        return "float32"
    has_unit = dtype == torch.bfloat16 and HAS_BFLOAT16_DOT
    # AMX multiplies bfloat16 several times as fast as the vector units multiply bytes.
    if form.is_integer and HAS_BYTE_PRODUCTS and not (has_unit and HAS_MATRIX_UNIT):
        return "int8"
    return "bfloat16" if has_unit else "float32"


class PackedMatrix:
    """Owns one matrix, or a stack of experts' matrices, in one packed form."""

    def __init__(
        self, weights: Sequence[PackedWeight], outputs: int, dtype: torch.dtype, arena: Arena
    ) -> None:
        first = weights[0]
        self._inputs = first.inputs
        self._depth = first.depth
        self._layout = Layout.of(first.form, first.depth)
        self._way = _way_for(first.form, dtype)
        self._input_map = None
        if maps := stacked_input_maps(weights):
            self._input_map = maps._replace(order=maps.order.int())
        panels = matmul.padded(outputs) // PANEL_COLUMNS
        shape = torch.Size((len(weights), panels, self._layout.panel_bytes(first.depth)))
        self._memory = arena.take(shape.numel(), torch.uint8).view(shape)
        for weight, own in zip(weights, self._memory, strict=True):
            self._layout.write(weight.blocks, own)

    def record_embedding(self, recorder: Recorder, fields: Mapping[str, float]) -> CpuRows:
        out = recorder.rows(self._depth)
        out.width = self._inputs
        inner = unpacking_routine(self._layout, to_bfloat16=False)
        own = self._fields(operations.embedding(), inner)
        return recorder.record(program.ROUTINE, out, out, **own, **fields)

    def record_product(
        self, recorder: Recorder, x: CpuRows, out: CpuRows, fields: Mapping[str, int]
    ) -> None:
        left = self._record_left(recorder, x, fields.get("starts", 0))
        stride = left.buffer.stride(0)
        if self._way == "int8":
            inner = integers.tile_routine(self._layout)
            stride *= 4  # These rows are read as bytes.
        else:
            inner = unpacking_routine(self._layout, to_bfloat16=self._way == "bfloat16")
        pieces, panels, _ = self._memory.shape
        recorder.record(
            program.ROUTINE,
            left,
            out,
            x_stride=stride,
            pieces=pieces,
            columns=panels * PANEL_COLUMNS,
            matrix_step=self._memory.stride(0),
            **self._fields(operations.product(self._way), inner),
            **fields,
        )

    def _fields(self, routine: int, inner_routine: int) -> dict[str, int]:
        return {
            "routine": routine,
            "inner_routine": inner_routine,
            "weights": self._memory.data_ptr(),
            "panel_bytes": self._memory.shape[2],
            "width": self._depth,
        }

    def _record_left(self, recorder: Recorder, x: CpuRows, starts: int) -> CpuRows:
        """Give the rows the packed columns' order and number, and the product's kind of element."""
        new_rows = partial(recorder.rows, self._depth, x.logit_rows_only, x.copies)
        record = partial(recorder.record, width=self._depth)
        fits = self._input_map is None and self._depth == self._inputs
        if not fits or (x.narrow and self._way != "bfloat16"):
            fields = {"routine": operations.gathering(x.narrow), "columns": self._inputs}
            if self._input_map is not None:
                order, gains = self._input_map
                fields |= {"places": order.data_ptr(), "shares": gains.data_ptr(), "starts": starts}
            x = record(program.ROUTINE, x, new_rows(), **fields)
        if self._way == "int8":
            inner = integers.rounding_routine(integers.block_length(self._layout))
            outer = operations.rounding()
            return record(program.ROUTINE, x, new_rows(), routine=outer, inner_routine=inner)
        if self._way == "bfloat16" and not x.narrow:
            return record(program.TO_BFLOAT16, x, new_rows())
        return x
