"""The half of the CPU back end that loads weights, and the forms in which it keeps them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from baton.engine.kernels import KvScales, RecurrentParameters, RouterWeights, ShareMemory
from baton.engine.kernels.cpu import matmul
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.cpu.packed.matrix import PackedMatrix
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts
from baton.engine.quantization.packed import Blocks, PackedWeight, all_packed_alike


@dataclass(frozen=True)
class CpuMatrix:
    """A matrix, or a stack of them."""

    weights: torch.Tensor | PackedMatrix
    """A tensor's size is [matrices, padded outputs, inputs], in the order of `matmul.py`."""
    bias: torch.Tensor | None
    outputs: int
    inputs: int


class CpuRouter(NamedTuple):
    experts: Experts
    matrix: CpuMatrix
    selection_bias: torch.Tensor | None
    gains: torch.Tensor | None


def address(tensor: torch.Tensor | None) -> int:
    """Return where a kernel finds a tensor. It takes 0 for one that is absent."""
    return 0 if tensor is None else tensor.data_ptr()


class CpuWeights:
    """The methods of `Kernels` from `matrix` to `vector`. It owns the memory of what they load."""

    def __init__(self, layout: PageLayout, share_memory: ShareMemory | None) -> None:
        self._layout = layout
        self._arena = Arena()
        self._matrices = Arena(share_memory)
        self._kv_scales: defaultdict[int, KvScales] = defaultdict(KvScales)

    def matrix(
        self, outputs: int, inputs: int, weight: Blocks, bias: torch.Tensor | None = None
    ) -> CpuMatrix:
        return self.stack(outputs, inputs, [weight], bias)

    def table(self, tokens: int, width: int, weight: Blocks) -> CpuMatrix:
        if isinstance(weight, PackedWeight) and weight.input_map:
            weight = iter(weight)  # `embed` needs the columns in order, so these are widened.
        return self.matrix(tokens, width, weight)

    def stack(
        self,
        outputs: int,
        inputs: int,
        weights: Sequence[Blocks],
        biases: torch.Tensor | None = None,
    ) -> CpuMatrix:
        dtype = self._layout.dtype
        if packed := all_packed_alike(weights):
            matrix = PackedMatrix(packed, outputs, dtype, self._matrices)
            return CpuMatrix(matrix, self._optional(biases), outputs, inputs)
        shape = torch.Size((len(weights), matmul.padded(outputs), inputs))
        wide = self._matrices.take(shape.numel(), dtype).view(shape)
        for blocks, own in zip(weights, wide, strict=True):
            matmul.pack(blocks, own)
        return CpuMatrix(wide, self._optional(biases), outputs, inputs)

    def router(self, experts: Experts, weights: RouterWeights) -> CpuRouter:
        inputs = weights.weight.shape[1]
        matrix = self.matrix(experts.count, inputs, [weights.weight], weights.logit_bias)
        return CpuRouter(
            experts, matrix, self._optional(weights.selection_bias), self._optional(weights.gains)
        )

    def recurrent_weights(self, parameters: RecurrentParameters) -> RecurrentParameters:
        conv, bias, rate, step_bias, skip = parameters
        bias = torch.zeros(len(conv)) if bias is None else bias
        conv, bias, rate, step_bias = map(self.vector, (conv.T, bias, rate, step_bias))
        return RecurrentParameters(conv, bias, rate, step_bias, self._optional(skip))

    def scale_kv(self, layer: int, scales: KvScales) -> None:
        if self._layout.fp8:
            self._kv_scales[layer] = scales

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arena.take(weight.numel(), torch.float32).view(weight.shape).copy_(weight)

    def _optional(self, weight: torch.Tensor | None) -> torch.Tensor | None:
        return None if weight is None else self.vector(weight)
