"""Taking one rank's part of a checkpoint into a back end.

No matrix is ever whole in memory on its way there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from baton.engine.kernels import Kernels, KvScales, Matrix, Rows, Vector
from baton.engine.loading.config import ModelConfig, Rope
from baton.engine.loading.weights import Part, Weights
from baton.engine.models.rope import rope_table
from baton.engine.quantization.packed import Blocks, join_rows
from baton.protocol.errors import StartupError


class ShardedDimension(NamedTuple):
    """A matrix's dimension that is sharded over the ranks in whole pieces, such as heads."""

    pieces: int
    each: int = 1
    """One piece is this long."""

    @property
    def size(self) -> int:
        return self.pieces * self.each


class RowParallelLinear:
    """A projection whose inputs are sharded. An all-reduce gives every rank the whole result."""

    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        self._kernels = kernels
        self.matrix = matrix

    def __call__(self, x: Rows) -> Rows:
        result = self._kernels.linear(x, self.matrix)
        self._kernels.sum_ranks(result)
        return result

    def add_to(self, residual: Rows, x: Rows) -> None:
        if self._kernels.ranks.shard.tp_size == 1:
            self._kernels.add_linear(residual, x, self.matrix)
        else:
            self._kernels.add(residual, self(x))


class Loader:
    """Gives a family's layers this rank's shard of each weight, and owns the shared RoPE tables."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        context: int,
        norm_offset: int = 0,
    ) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.shard = kernels.ranks.shard
        self._norm_offset = norm_offset
        self._context = context
        self._ropes: dict[tuple[Rope, int], Vector] = {}

    def matrix(self, module: str, inputs: int, biased: bool, **outputs: ShardedDimension) -> Matrix:
        """Load projections of one input as a single column-parallel matrix, for a single product.

        Each keyword names a projection in `module`. This rank gets its shard of each one's outputs.
        """
        bias = torch.cat(list(self.rows(module, "bias", **outputs))) if biased else None
        height = sum(map(self.own, outputs.values()))
        weight = self.rows(module, "weight", inputs, **outputs)
        return self.kernels.matrix(height, inputs, weight, bias)

    def row_parallel(
        self, module: str, inputs: ShardedDimension, biased: bool
    ) -> RowParallelLinear:
        """Load a row-parallel projection back to the hidden size."""
        bias = self.weights.get(f"{module}.bias", self.config.hidden) if biased else None
        # Every rank reads the bias, for the digest. Only rank 0 adds it, since results are summed.
        own_bias = None if self.shard.rank else bias
        weight = self.columns(module, inputs)
        matrix = self.kernels.matrix(self.config.hidden, self.own(inputs), weight, own_bias)
        return RowParallelLinear(self.kernels, matrix)

    def vocabulary(self, module: str) -> Matrix:
        """Load this rank's rows of an embedding or an output head.

        The last rank's are padded with zeros, since gathering logits needs equal parts.
        """
        tokens = self.config.vocab_size
        hidden = self.config.hidden
        own = self.own_tokens
        part = Part(0, range(min(own.start, tokens), min(own.stop, tokens)))
        rows = self.weights.blocks(f"{module}.weight", tokens, hidden, part=part)
        return self.kernels.table(len(own), hidden, rows)

    def stores_another_head(self, embedding: str) -> bool:
        """Whether the checkpoint has an output head that is not a copy of the embedding.

        Each rank compares only its own rows, so this is a collective.
        """
        names = ("lm_head.weight", f"{embedding}.weight")
        same = not self.weights.differs(*names, self.own_tokens)
        return not self.kernels.ranks.least(int(same))

    def rows(self, module: str, kind: str, *inputs: int, **outputs: ShardedDimension) -> Blocks:
        """Return this rank's rows of each projection. `kind` is "weight" or "bias"."""
        parts = []
        for name, dimension in outputs.items():
            part = self._part(0, dimension)
            tensor = f"{module}.{name}.{kind}"
            parts.append(self.weights.blocks(tensor, dimension.size, *inputs, part=part))
        return join_rows(*parts)

    def sections(
        self, name: str, outputs: Sequence[ShardedDimension], *inputs: int
    ) -> list[Blocks]:
        """Return this rank's rows of each of a tensor's consecutive sections."""
        height = sum(dimension.size for dimension in outputs)
        sections = []
        first = 0
        for dimension in outputs:
            own = self.indices(dimension)
            part = Part(0, range(first + own.start, first + own.stop))
            sections.append(self.weights.blocks(name, height, *inputs, part=part))
            first += dimension.size
        return sections

    def numbers(self, name: str, dimension: ShardedDimension) -> torch.Tensor:
        """Return this rank's part of a tensor of one dimension."""
        return self.weights.get(name, dimension.size, part=self._part(0, dimension)).float()

    def columns(self, module: str, inputs: ShardedDimension) -> Blocks:
        """Return this rank's columns of a row-parallel projection, in blocks of rows."""
        if inputs.pieces < self.shard.tp_size:  # Two ranks would add the same piece.
            raise StartupError(
                f"{module} has too few inputs for {self.shard.tp_size} ranks; use fewer"
            )
        part = self._part(1, inputs)
        return self.weights.blocks(f"{module}.weight", self.config.hidden, inputs.size, part=part)

    def own(self, dimension: ShardedDimension) -> int:
        """Return the length of this rank's shard of `dimension`."""
        return len(self.indices(dimension))

    def indices(self, dimension: ShardedDimension) -> range:
        """Return this rank's shard of `dimension`."""
        pieces = self.shard.part(dimension.pieces)
        return range(pieces.start * dimension.each, pieces.stop * dimension.each)

    @property
    def own_tokens(self) -> range:
        """This rank's part of the vocabulary, once that is padded to a multiple of `tp_size`."""
        tokens_per_rank = -(-self.config.vocab_size // self.shard.tp_size)
        return self.shard.part(tokens_per_rank * self.shard.tp_size)

    def norm(self, module: str, width: int | None = None) -> Vector:
        return self.kernels.vector(self.norm_weight(module, width or self.config.hidden))

    def norm_weight(self, module: str, width: int) -> torch.Tensor:
        return self.weights.get(f"{module}.weight", width).float() + self._norm_offset

    def scale_kv(self, layer: int, module: str) -> None:
        """Tell the back end by what a layer's keys and values are divided before they become FP8."""
        scales = []
        for kind in "kv":
            names = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", "kv_scale")
            scale = self.weights.number(*(f"{module}.{name}" for name in names))
            if scale is not None and not 0 < scale < math.inf:
                raise StartupError(f"{module}'s {kind}_scale is {scale}; download the model again")
            scales.append(scale or 1.0)
        self.kernels.scale_kv(layer, KvScales(*scales))

    def rope(self, layer: int) -> Vector | None:
        rope, dim = key = self.config.rope_of(layer), self.config.rotary_dim_of(layer)
        if dim and key not in self._ropes:
            self._ropes[key] = self.kernels.vector(rope_table(rope, dim, self._context))
        return self._ropes.get(key)

    def _part(self, axis: int, dimension: ShardedDimension) -> Part:
        return Part(axis, self.indices(dimension))
