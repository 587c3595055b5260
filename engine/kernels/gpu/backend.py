"""The `Kernels` interface on a GPU. Rows are tensors of the model's dtype, and matrix products are torch's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels import Activation, Draws, Forward, StepLimits
from engine.kernels.gpu import rowwise
from engine.kernels.gpu.checksum import checksums
from engine.kernels.gpu.decode_attention import decode_attention
from engine.kernels.gpu.draw import draw
from engine.kernels.gpu.graphs import StepRunner, on_device
from engine.kernels.gpu.kv_write import write_kv
from engine.kernels.gpu.paging import query_heads
from engine.kernels.gpu.plan import Plan, Planner
from engine.kernels.gpu.prefill_attention import prefill_attention, tile_rows
from engine.layout import PageLayout
from engine.ranks import ALONE, Ranks


class _Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


class GpuKernels:
    def __init__(self, device: torch.device, layout: PageLayout, limits: StepLimits, ranks: Ranks = ALONE) -> None:
        if layout.keys_transposed:
            raise ValueError("the GPU kernels need keys stored by token")
        torch.set_float32_matmul_precision("highest")  # some containers make TF32 the default
        self.device = device
        self.ranks = ranks
        self.row_dtype = layout.dtype
        self.planner = Planner(device, layout, limits, tile_rows(layout.head_dim, layout.dtype))
        self._layout = layout
        self._limits = limits

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> _Matrix:
        dtype = self._layout.dtype
        return _Matrix(self._own(weight, dtype), None if bias is None else self._own(bias, dtype))

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return self._own(weight, torch.float32)

    def embed(self, table: _Matrix, scale: float, first_token: int = 0) -> torch.Tensor:
        if self.ranks.shard.width == 1:
            rows = table.weight.index_select(0, self._plan.tokens)
        else:
            wanted = self._plan.tokens - first_token
            nearest = wanted.clamp(0, len(table.weight) - 1)
            rows = table.weight.index_select(0, nearest).masked_fill_((wanted != nearest)[:, None], 0)
        return rows if scale == 1 else rows.mul_(float(torch.tensor(scale, dtype=rows.dtype, device="cpu")))

    def add(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        residual.add_(x)

    def sum_ranks(self, x: torch.Tensor) -> None:
        self.ranks.sum(x)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        out = torch.empty_like(x)
        rowwise.rms_norm(x, weight, eps, out, x.shape[1], add=False)
        return out

    def add_rms_norm(self, residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
        rowwise.rms_norm(x, weight, eps, residual, x.shape[1], add=True)

    def norm_heads(self, qkv: torch.Tensor, weights: torch.Tensor, eps: float) -> None:
        rowwise.rms_norm(qkv, weights, eps, qkv, self._layout.head_dim, add=False)

    def linear(self, x: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        return torch.nn.functional.linear(x, matrix.weight, matrix.bias)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: _Matrix) -> None:
        residual.addmm_(x, matrix.weight.T)
        if matrix.bias is not None:
            residual.add_(matrix.bias)

    def gate(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        return rowwise.gate(gate_up, activation)

    def store_kv(self, qkv: torch.Tensor, layer: int, rope: torch.Tensor) -> None:
        write_kv(qkv, self._pool, self._layout.place(layer), self._plan, rope)

    def attend(self, qkv: torch.Tensor, layer: int) -> torch.Tensor:
        out = qkv.new_empty((len(qkv), query_heads(qkv, self._pool) * self._layout.head_dim))
        if len(self._plan.tiles):
            prefill_attention(qkv, self._pool, self._layout.place(layer), self._plan, out)
        if len(self._plan.decodes):
            decode_attention(qkv, self._pool, self._layout.place(layer), self._plan, out)
        return out

    def logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._plan.logit_rows)

    def allocate_pool(self, pages: int) -> torch.Tensor:
        torch.cuda.empty_cache()  # what loading the weights left behind is part of the pool's budget
        return torch.empty((pages, *self._layout.shape), dtype=self._layout.dtype, device=self.device)

    def bind(self, pool: torch.Tensor, plan: Plan[torch.Tensor]) -> None:
        """Choose what the calls from `embed` to `logit_rows` work on."""
        self._pool, self._plan = pool, plan

    def compile(self, forward: Forward, pool: torch.Tensor) -> StepRunner:
        def launch(plan: Plan[torch.Tensor], with_logits: bool) -> torch.Tensor | None:
            self.bind(pool, plan)
            return forward(with_logits)

        with on_device(self.device):
            runner = StepRunner(self.device, self._limits, self.planner, launch)
        # The kernels that are no part of a model.
        greedy = Draws(*(np.zeros(1, kind) for kind in ("f4", "i4", "f4", "f4", "u8")))
        self.draw(torch.zeros(1, runner.vocabulary, device=self.device), greedy)
        self.checksums(pool, [0])
        return runner

    def draw(self, logits: torch.Tensor, draws: Draws) -> list[int]:
        with on_device(self.device):
            return draw(logits, draws)

    def checksums(self, pool: torch.Tensor, pages: Sequence[int]) -> NDArray[np.uint64]:
        with on_device(self.device):
            return checksums(pool, pages)

    def _own(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return weight.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
