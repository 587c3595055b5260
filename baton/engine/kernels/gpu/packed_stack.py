"""Quantized matrices in a GPU's memory. Each row's codes lie together, two to a byte at 4 bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton.engine.quantization.packed import (
    Codes,
    Form,
    InputMap,
    PackedWeight,
    stacked_input_maps,
    widen,
)


@dataclass(frozen=True)
class PackedStack:
    """Owns one matrix, or each expert's. Every tensor's first dimension counts the matrices."""

    form: Form
    inputs: int
    stored: Codes
    input_map: InputMap | None

    @classmethod
    def load(
        cls, weights: Sequence[PackedWeight], outputs: int, device: torch.device
    ) -> "PackedStack":
        form, depth = weights[0].form, weights[0].depth
        groups = depth // form.group if form.group else 0

        def zeros(*width: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
            return torch.zeros((len(weights), outputs, *width), dtype=dtype, device=device)

        stored = Codes(
            codes=zeros(depth * form.bits // 8),
            factors=zeros(dtype=torch.float32),
            scales=zeros(groups, dtype=form.scales) if groups else None,
            zeros=zeros(groups) if form.zero_points else None,
        )
        for number, weight in enumerate(weights):
            row = 0
            for block in weight.blocks:
                codes = block.codes.to(device)
                if form.bits == 4:
                    codes = codes[:, 0::2] | codes[:, 1::2] << 4
                for target, source in zip(stored, block._replace(codes=codes), strict=True):
                    if target is not None and source is not None:
                        target[number, row : row + len(codes)].copy_(source)
                row += len(codes)
        maps = stacked_input_maps(weights)
        own_maps = InputMap(maps.order.to(device), maps.gains.to(device)) if maps else None
        return cls(form, weights[0].inputs, stored, own_maps)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The matrices, their outputs and their packed columns."""
        count, outputs, row_bytes = self.stored.codes.shape
        return count, outputs, row_bytes * 8 // self.form.bits

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        """Return these rows of the first matrix, as float32."""
        block = self.stored.rows(0).rows(numbers)
        if self.form.bits == 4:
            codes = torch.stack([block.codes & 15, block.codes >> 4], 2).flatten(1)
            block = block._replace(codes=codes)
        return widen(self.form, block)[:, : self.inputs].contiguous()
