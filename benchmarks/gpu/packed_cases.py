"""As cases.py, for quantized weights."""

import torch
from torch.nn.functional import linear, silu

from baton.engine.kernels import RouterWeights, StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.launch_configs import multiplies_fp8
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts
from benchmarks.gpu.cases import TOLERANCES, row_error
from benchmarks.gpu.deepseek_cases import mixture
from benchmarks.packed_weights import FORMS, random_weight

_FP8_ROWS_TOLERANCE = 0.08
"""Rows that are rounded to FP8 have three bits of mantissa."""


class PackedCase:
    """Products with random weights of one of `FORMS`, against the weights that they stand for."""

    def __init__(self, device: torch.device, kind: str, dtype: torch.dtype) -> None:
        self._kind, self._dtype, self._device = kind, dtype, device
        self.kernels = GpuKernels(device, PageLayout(1, 1, 16, 16, dtype, False), StepLimits(1, 1, 16))
        rounds_rows = multiplies_fp8(self.kernels.launch_table.card, FORMS[kind], dtype)
        self.limit = _FP8_ROWS_TOLERANCE if rounds_rows else 2 * TOLERANCES[dtype]

    def rows(self, count: int, width: int) -> torch.Tensor:
        return torch.randn(count, width, generator=torch.Generator().manual_seed(1)).to(self._device, self._dtype)

    def matrix(self, outputs: int, inputs: int) -> object:
        return self.kernels.matrix(outputs, inputs, random_weight(self._kind, outputs, inputs))

    def linear_error(self, rows: int, outputs: int, inputs: int) -> float:
        x = self.rows(rows, inputs)
        expected = linear(x.double(), self._wide(outputs, inputs, 0))
        return row_error(self.kernels.linear(x, self.matrix(outputs, inputs)), expected)

    def experts_error(self, rows: int, hidden: int, inner: int) -> float:
        experts, x, kernels = Experts(3, 2, inner, (0,), True), self.rows(rows, hidden), self.kernels
        router = kernels.router(experts, RouterWeights(self.rows(experts.count, hidden) * hidden**-0.5))
        stacks = [
            kernels.stack(*shape, [random_weight(self._kind, *shape, seed) for seed in range(experts.count)])
            for shape in ((2 * inner, hidden), (hidden, inner))
        ]

        def expert(index: int, x: torch.Tensor) -> torch.Tensor:
            gate, up = linear(x, self._wide(2 * inner, hidden, index)).chunk(2, 1)
            return linear(silu(gate) * up, self._wide(hidden, inner, index))

        expected = mixture(experts, x.double(), router.weight, None, expert)
        return row_error(kernels.mix_experts(x, router, *stacks), expected)

    def _wide(self, outputs: int, inputs: int, seed: int) -> torch.Tensor:
        return torch.cat(list(random_weight(self._kind, outputs, inputs, seed))).to(self._device, torch.float64)
