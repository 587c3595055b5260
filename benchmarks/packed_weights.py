"""Random matrices in each packed form that checkpoints have, for checking the kernels of either back end."""

import torch

from baton.engine.quantization.grouping import pack_columns
from baton.engine.quantization.packed import E8M0, FP8, Codes, Form, PackedWeight

FORMS = {
    "fp8 by channel": Form("fp8"),
    "fp8 in blocks": Form("fp8", 128),
    "mxfp8": Form("fp8", 32, E8M0),
    "int8 by channel": Form("int8"),
    "int8 with zero points": Form("int8", 128, torch.float16, zero_points=True),
    "int4": Form("int4", 32, torch.bfloat16),
    "int4 with zero points": Form("int4", 128, torch.float16, zero_points=True),
    "int4 in activation order": Form("int4", 64, torch.float16, zero_points=True),
    "nvfp4": Form("fp4", 16, FP8),
    "mxfp4": Form("fp4", 32, E8M0),
}
_SPREADS = {"fp8": 100, "fp4": 3, "int8": 74, "int4": 5}
"""Random codes have about these standard deviations."""


def random_weight(kind: str, outputs: int, inputs: int, seed: int = 0) -> PackedWeight:
    """Every code occurs, and rows of normal numbers give results of about the same size."""
    form, generator = FORMS[kind], torch.Generator().manual_seed(seed)

    def codes(*shape: int) -> torch.Tensor:
        return torch.randint(2**form.bits, shape, generator=generator, dtype=torch.uint8)

    def near_one(*shape: int) -> torch.Tensor:
        return 0.5 + torch.rand(shape, generator=generator)

    block = Codes(codes(outputs, inputs), near_one(outputs) * inputs**-0.5 / _SPREADS[form.values])
    if form.values == "fp8":
        block.codes[block.codes & 0x7F == 0x7F] = 0  # These are NaN.
    groups = None
    if form.group:
        count = -(-inputs // form.group)
        scales = near_one(outputs, count)
        scales = scales.to(torch.float8_e4m3fn).view(FP8) if form.scales == FP8 else scales.to(form.scales)
        if form.scales == E8M0:
            scales = (126 + codes(outputs, count) % 3).view(E8M0)
        block = block._replace(scales=scales, zeros=codes(outputs, count) if form.zero_points else None)
    if "order" in kind:
        groups = torch.randperm(inputs, generator=generator) // form.group
    blocks = [block.rows(slice(5)), block.rows(slice(5, None))]
    return pack_columns(form, blocks, range(inputs), groups)
