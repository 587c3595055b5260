"""The `Kernels` interface on a GPU.

Rows are tensors of the model's dtype, and products with wide matrices are torch's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.kernels import (
    Activation,
    Forward,
    KvScales,
    RecurrentParameters,
    RouterWeights,
    StepLimits,
)
from baton.engine.kernels.gpu import rowwise
from baton.engine.kernels.gpu.attention import choose_attention
from baton.engine.kernels.gpu.checksum import checksums
from baton.engine.kernels.gpu.experts import BiasedStack, Router, Stack, mix_experts
from baton.engine.kernels.gpu.finding import find_in_pool, find_on_device
from baton.engine.kernels.gpu.graphs import on_device
from baton.engine.kernels.gpu.kv_write import write_kv
from baton.engine.kernels.gpu.latent_attention import LatentQueries
from baton.engine.kernels.gpu.latent_write import rotate, write_key
from baton.engine.kernels.gpu.launch_table import LaunchTable, card_of, read_table
from baton.engine.kernels.gpu.packed_product import packed_linear
from baton.engine.kernels.gpu.packed_stack import PackedStack
from baton.engine.kernels.gpu.plan import Plan, Planner, position_table_shape
from baton.engine.kernels.gpu.recurrence import recur
from baton.engine.kernels.gpu.sampler import GpuSampler
from baton.engine.kernels.gpu.steps import ForwardRunner
from baton.engine.kernels.gpu.top_k import top_k_indices
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts
from baton.engine.quantization.packed import Blocks, PackedWeight, all_packed_alike
from baton.engine.ranks import ALONE, Ranks
from baton.engine.runner.batch import Batch


class _Matrix(NamedTuple):
    weight: torch.Tensor | PackedStack
    bias: torch.Tensor | None


class GpuKernels:
    """The GPU back end. It owns the planner, and knows the pool and the plan of the current step.

    The forward pass's methods launch their kernels at once, on whatever `bind` was last given.
    """

    def __init__(
        self,
        device: torch.device,
        layout: PageLayout,
        limits: StepLimits,
        ranks: Ranks = ALONE,
        launch_table: LaunchTable | None = None,
    ) -> None:
        if layout.keys_transposed:
            raise ValueError("the GPU kernels need keys stored by token")
        torch.set_float32_matmul_precision("highest")  # Some containers make TF32 the default.
        self.device = device
        self.ranks = ranks
        self.row_dtype = layout.dtype
        self.launch_table = launch_table or read_table(card_of(device))
        self._attention = choose_attention(layout, self.launch_table)
        self.planner = Planner(device, layout, limits, self._attention.tiling)
        self._layout = layout
        self._limits = limits
        self._kv_scales: dict[int, KvScales] = {}
        """Only the layers whose scales are not 1 are here."""
        if layout.indexers:
            shape = position_table_shape(limits)
            self._by_position = torch.empty(shape, dtype=torch.int32, device=device)

    def matrix(
        self, outputs: int, inputs: int, weight: Blocks, bias: torch.Tensor | None = None
    ) -> _Matrix:
        own_bias = None if bias is None else self._own(bias, self._layout.dtype)
        stack = self._matrices(outputs, inputs, [weight])
        return _Matrix(stack if isinstance(stack, PackedStack) else stack[0], own_bias)

    def table(self, tokens: int, width: int, weight: Blocks) -> _Matrix:
        if isinstance(weight, PackedWeight) and weight.input_map is None:
            return self.matrix(tokens, width, weight)
        table = torch.zeros((tokens, width), dtype=self._layout.dtype, device=self.device)
        _fill(table, weight)
        return _Matrix(table, None)

    def stack(
        self,
        outputs: int,
        inputs: int,
        weights: Sequence[Blocks],
        biases: torch.Tensor | None = None,
    ) -> Stack:
        stack = self._matrices(outputs, inputs, weights)
        return stack if biases is None else BiasedStack(stack, self.vector(biases))

    def scale_kv(self, layer: int, scales: KvScales) -> None:
        if self._layout.fp8 and scales != KvScales():
            self._kv_scales[layer] = scales

    def router(self, experts: Experts, weights: RouterWeights) -> Router:
        return Router(experts, self.vector(weights.weight), *map(self._optional, weights[1:]))

    def recurrent_weights(self, parameters: RecurrentParameters) -> RecurrentParameters:
        conv, bias, rate, step_bias, skip = parameters
        conv, rate, step_bias = map(self.vector, (conv.T, rate, step_bias))
        return RecurrentParameters(
            conv, self._optional(bias), rate, step_bias, self._optional(skip)
        )

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return self._own(weight, torch.float32)

    def embed(self, table: _Matrix, scale: float, first_token: int = 0) -> torch.Tensor:
        if self.ranks.shard.tp_size == 1:
            rows = self._rows_of(table, self._plan.tokens)
        else:
            wanted = self._plan.tokens - first_token
            nearest = wanted.clamp(0, table.weight.shape[-2] - 1)
            rows = self._rows_of(table, nearest)
            # A token that is in another rank's part of the table gets zeros.
            rows.masked_fill_((wanted != nearest)[:, None], 0)
        if scale != 1:
            rows.mul_(float(torch.tensor(scale, dtype=rows.dtype, device="cpu")))
        return rows

    def add(self, residual: torch.Tensor, x: torch.Tensor) -> None:
        residual.add_(x)

    def scale(self, x: torch.Tensor, factor: float) -> None:
        x.mul_(factor)

    def soft_cap(self, x: torch.Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def gate(self, x: torch.Tensor, logits: torch.Tensor) -> None:
        rowwise.multiply_by_sigmoid(x, logits)

    def sum_ranks(self, x: torch.Tensor) -> None:
        self.ranks.sum(x)

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        out = x.new_empty(x.shape)
        rowwise.rms_norm(x, weight, eps, out, x.shape[1], add=False)
        return out

    def layer_norm(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
    ) -> torch.Tensor:
        return rowwise.layer_norm(x, weight, bias, eps)

    def add_rms_norm(
        self, residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> None:
        rowwise.rms_norm(x, weight, eps, residual, x.shape[1], add=True)

    def norm_heads(self, qkv: torch.Tensor, weights: torch.Tensor, eps: float, layer: int) -> None:
        rowwise.rms_norm(qkv, weights, eps, qkv, self._layout.place(layer).head_dim, add=False)

    def norm_over_ranks(
        self, parts: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], eps: float
    ) -> None:
        squares = torch.stack([x.float().square().mean(1) for x in parts], 1)
        self.ranks.sum(squares)
        factors = (squares / self.ranks.shard.tp_size + eps).rsqrt_()
        for x, weight, factor in zip(parts, weights, factors.chunk(len(parts), 1), strict=True):
            x.copy_(x * factor * weight)

    def gated_norm(
        self,
        x: torch.Tensor,
        gate: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        group: int,
        gate_first: bool,
    ) -> torch.Tensor:
        return rowwise.gated_norm(x, gate, weight, eps, group, gate_first)

    def linear(self, x: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        if not isinstance(matrix.weight, PackedStack):
            return torch.nn.functional.linear(x, matrix.weight, matrix.bias)
        out = packed_linear(x, matrix.weight, self.launch_table)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def add_linear(self, residual: torch.Tensor, x: torch.Tensor, matrix: _Matrix) -> None:
        if isinstance(matrix.weight, PackedStack):
            residual.add_(packed_linear(x, matrix.weight, self.launch_table))
        else:
            residual.addmm_(x, matrix.weight.T)
        if matrix.bias is not None:
            residual.add_(matrix.bias)

    def mix_experts(
        self,
        x: torch.Tensor,
        router: Router,
        gate_up: Stack,
        down: Stack,
        activation: Activation = "silu",
        routed_by: torch.Tensor | None = None,
    ) -> torch.Tensor:
        routed_by = x if routed_by is None else routed_by
        return mix_experts(x, router, gate_up, down, self.launch_table, activation, routed_by)

    def split(self, x: torch.Tensor, *widths: int) -> Sequence[torch.Tensor]:
        return x.split_with_sizes(widths, 1)

    def gated_linear(
        self, x: torch.Tensor, matrix: _Matrix, activation: Activation
    ) -> torch.Tensor:
        return rowwise.gate(self.linear(x, matrix), activation)

    def store_kv(self, qkv: torch.Tensor, layer: int, rope: torch.Tensor | None) -> None:
        place = self._layout.place(layer)
        if scales := self._kv_scales.get(layer):
            # The queries make up for the keys' scale, so the attention kernels need not know it.
            width = self._layout.kv_heads * place.heads * place.head_dim
            queries, keys, values = self.split(qkv, qkv.shape[1] - 2 * width, width, width)
            queries.mul_(scales.key)
            keys.div_(scales.key)
            values.div_(scales.value)
        pool = self._layout.of_table(place.table).view(self._pool)
        write_kv(qkv, pool, place, self._plan, rope)

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        sinks: torch.Tensor | None = None,
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = self._attention.attend(qkv, self._pool, layer, self._plan, sinks)
        if gate is not None:
            self.gate(out, gate)
        scales = self._kv_scales.get(layer)
        return out.mul_(scales.value) if scales else out

    def recur(
        self,
        qkv: torch.Tensor,
        steps: torch.Tensor,
        betas: torch.Tensor | None,
        layer: int,
        weights: RecurrentParameters,
    ) -> torch.Tensor:
        return recur(qkv, steps, betas, weights, self._pool, self._layout, layer, self._plan)

    def rotate(self, x: torch.Tensor, rope: torch.Tensor, heads: int) -> None:
        rotate(x, rope, heads, self._plan)

    def store_latent(self, latent: torch.Tensor, rotary: torch.Tensor, layer: int) -> None:
        if scales := self._kv_scales.get(layer):
            latent, rotary = latent / scales.key, rotary / scales.key
        write_key(latent, rotary, self._pool[:, 0, :, 0], layer, self._plan)

    def store_index_key(self, key: torch.Tensor, indexer: int) -> None:
        write_key(key, None, self._layout.index_keys(self._pool), indexer, self._plan)
        if self._buffers and self._buffers.sizes.index_keys_on_device:
            write_key(key, None, self._buffers.index_keys, indexer, self._plan)

    def top_k_indices(
        self, queries: torch.Tensor, weights: torch.Tensor, indexer: int
    ) -> torch.Tensor:
        keys = self._buffers.index_keys if self._buffers else self._layout.index_keys(self._pool)
        top_k = self._layout.top_k
        return top_k_indices(queries, weights, keys, indexer, top_k, self._plan, self._by_position)

    def attend_latent(
        self,
        plain: torch.Tensor,
        rotary: torch.Tensor,
        key_up: torch.Tensor,
        value_up: torch.Tensor,
        layer: int,
        scale: float,
        indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        scales = self._kv_scales.get(layer)
        if scales:
            plain, rotary = plain * scales.key, rotary * scales.key
        queries = LatentQueries(plain, rotary, key_up, value_up, scale)
        out = self._attend_to_latents(queries, layer, indices)
        return out.mul_(scales.key) if scales else out

    def _attend_to_latents(
        self, queries: LatentQueries, layer: int, indices: torch.Tensor | None
    ) -> torch.Tensor:
        pool = self._pool
        plan = self._plan
        buffers = self._buffers
        if indices is None:
            return self._attention.attend_latent(queries, pool, layer, plan)
        if buffers:
            latents = buffers.latents
            found = find_on_device(indices, pool, buffers, layer, plan, self._by_position)
        else:
            latents = pool
            found = find_in_pool(indices, pool, layer, plan)
        return self._attention.attend_sparse(queries, latents, found, plan)

    def logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self._plan.logit_rows)

    def allocate_pool(self, pages: int) -> torch.Tensor:
        # What loading the weights left in torch's cache is part of the pool's budget.
        torch.cuda.empty_cache()
        shape = (pages, *self._layout.shape)
        return torch.empty(shape, dtype=self._layout.stored_dtype, device=self.device)

    def bind(
        self, pool: torch.Tensor, plan: Plan[torch.Tensor], buffers: DeviceBuffers | None = None
    ) -> None:
        """Set what the calls from `embed` to `logit_rows` work on."""
        self._pool = pool
        self._plan = plan
        self._buffers = buffers

    def compile(
        self, forward: Forward, pool: torch.Tensor, buffers: DeviceBuffers | None = None
    ) -> ForwardRunner:
        def launch(plan: Plan[torch.Tensor], with_logits: bool) -> torch.Tensor | None:
            self.bind(pool, plan, buffers)
            return forward(with_logits)

        with on_device(self.device):
            self._runner = ForwardRunner(
                self.device, self._limits, self.planner, self.ranks, launch
            )
        if buffers is None:
            self.checksums(pool, [0])
        return self._runner

    def open_sampler(self, vocab_size: int) -> GpuSampler:
        logits = self._runner.logits[:, :vocab_size]
        return GpuSampler(logits, self._runner.sampled, self._limits.sequences)

    def warm_up(self) -> None:
        self._runner.run_largest_steps()

    def replays_graph(self, batch: Batch) -> bool:
        return self._runner.graph_for(batch) is not None

    def checksums(self, pool: torch.Tensor, pages: Sequence[int]) -> NDArray[np.uint64]:
        if pool.device.type != self.device.type:
            # The import is here because benchmarks/gpu_check.py runs without Numba.
            from baton.engine.kernels.cpu.checksum import host_checksums

            return host_checksums(pool, pages)
        with on_device(self.device):
            return checksums(pool, pages)

    def _matrices(
        self, outputs: int, inputs: int, weights: Sequence[Blocks]
    ) -> torch.Tensor | PackedStack:
        if packed := all_packed_alike(weights):
            return PackedStack.load(packed, outputs, self.device)
        shape = (len(weights), outputs, inputs)
        stack = torch.empty(shape, dtype=self._layout.dtype, device=self.device)
        for matrix, blocks in zip(stack, weights, strict=True):
            _fill(matrix, blocks)
        return stack

    def _optional(self, weight: torch.Tensor | None) -> torch.Tensor | None:
        return None if weight is None else self.vector(weight)

    def _rows_of(self, table: _Matrix, tokens: torch.Tensor) -> torch.Tensor:
        if isinstance(table.weight, PackedStack):
            return table.weight.rows(tokens).to(self._layout.dtype)
        return table.weight.index_select(0, tokens)

    def _own(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return weight.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _fill(matrix: torch.Tensor, blocks: Blocks) -> None:
    for block in blocks:
        matrix[: len(block)].copy_(block)
        matrix = matrix[len(block) :]
