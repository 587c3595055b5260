"""Latent attention (MLA), whose pages hold a latent in place of each head's key and value.

A head's key is K @ latent and its value V @ latent. The back end decides whether to make them. All
ranks compute and keep the whole latent.
"""

import torch

from baton.engine.kernels import Matrix, Rows
from baton.engine.models.indexer import Indexers
from baton.engine.models.loader import Loader, ShardedDimension
from baton.engine.models.rope import paired_by_halves
from baton.engine.quantization.packed import Blocks, join_rows, reorder_rows

_EPS = 1e-6
"""The two inner norms use this and not `rms_norm_eps`, as in transformers and DeepSeek's code."""


class LatentAttention:
    """Owns one layer's projections for this rank's heads.

    A query head has a *plain* part (transformers' `qk_nope`), which meets the latent, and a rotary
    part, which meets the rotary key.
    """

    def __init__(self, load: Loader, layer: int, indexers: Indexers) -> None:
        config = load.config
        module = f"model.layers.{layer}.self_attn"
        k = load.kernels
        assert config.latent and config.score_divisor
        self._kernels = k
        self._layer = layer
        self._rope = load.rope(layer)
        load.scale_kv(layer, module)
        self._indexers = indexers
        self._sizes = sizes = config.latent
        self._heads = load.own(ShardedDimension(config.heads))
        self._scale = config.score_divisor**-0.5
        self._query_width = self._heads * (sizes.plain_dim + sizes.rotary_dim)

        self._down = self._first_projection(load, module)
        self._latent_norm = load.norm(f"{module}.kv_a_layernorm", sizes.rank)
        if sizes.query_rank:
            self._query_norm = load.norm(f"{module}.q_a_layernorm", sizes.query_rank)
            rows = self._query_rows(load, module, "q_b_proj", sizes.query_rank)
            self._query_up = k.matrix(self._query_width, sizes.query_rank, rows)

        # kv_b_proj has each head's K and then its V.
        both = ShardedDimension(config.heads, sizes.plain_dim + sizes.value_dim)
        up = torch.cat(list(load.rows(module, "weight", sizes.rank, kv_b_proj=both)))
        up = up.view(self._heads, both.each, -1)
        transposed_keys = [[head[: sizes.plain_dim].T] for head in up]
        self._key_up = k.stack(sizes.rank, sizes.plain_dim, transposed_keys)
        values = [[head[sizes.plain_dim :]] for head in up]
        self._value_up = k.stack(sizes.value_dim, sizes.rank, values)
        value_heads = ShardedDimension(config.heads, sizes.value_dim)
        self.out = load.row_parallel(f"{module}.o_proj", value_heads, config.attention_bias)

    def store_kv(self, x: Rows) -> Rows:
        """Write the latents of `x`, and return what `attend` takes."""
        k = self._kernels
        sizes = self._sizes
        widths = sizes.query_rank or self._query_width, sizes.rank, sizes.rotary_dim
        queries, latent, rotary = k.split(k.linear(x, self._down), *widths)
        k.rotate(rotary, self._rope, 1)
        k.store_latent(k.rms_norm(latent, self._latent_norm, _EPS), rotary, self._layer)
        self._indexers.store_keys(self._layer, x)
        return queries

    def attend(self, queries: Rows) -> Rows:
        k = self._kernels
        sizes = self._sizes
        indices = None
        if sizes.query_rank:
            compressed = k.rms_norm(queries, self._query_norm, _EPS)
            queries = k.linear(compressed, self._query_up)
            indices = self._indexers.top_k_indices(self._layer, compressed)
        plain, rotary = k.split(
            queries, self._heads * sizes.plain_dim, self._heads * sizes.rotary_dim
        )
        k.rotate(rotary, self._rope, self._heads)
        return k.attend_latent(
            plain, rotary, self._key_up, self._value_up, self._layer, self._scale, indices
        )

    def _first_projection(self, load: Loader, module: str) -> Matrix:
        """Load the projections of the layer's input as one matrix.

        Its outputs are the queries or their compressed form, the latent and the rotary key.
        """
        config = load.config
        sizes = self._sizes
        width = sizes.query_rank or self._query_width

        def rows(kind: str, *inputs: int) -> Blocks:
            if sizes.query_rank:
                queries = load.weights.blocks(f"{module}.q_a_proj.{kind}", width, *inputs)
            elif inputs:
                queries = self._query_rows(load, module, "q_proj", *inputs)
            else:
                queries = [torch.zeros(width)]  # q_proj never has a bias.
            name = f"{module}.kv_a_proj_with_mqa.{kind}"
            keys = load.weights.blocks(name, config.head_dim, *inputs)
            rotary = self._paired_by_halves(torch.arange(sizes.rank, config.head_dim))
            order = torch.cat([torch.arange(sizes.rank), rotary])
            return join_rows(queries, reorder_rows(keys, order))

        bias = torch.cat([part.cpu() for part in rows("bias")]) if config.attention_bias else None
        weight = rows("weight", config.hidden)
        return load.kernels.matrix(width + config.head_dim, config.hidden, weight, bias)

    def _query_rows(self, load: Loader, module: str, name: str, inputs: int) -> Blocks:
        """Return every head's plain part, then every head's rotary part."""
        plain = self._sizes.plain_dim
        outputs = ShardedDimension(load.config.heads, self._query_width // self._heads)
        heads = torch.arange(self._query_width).view(self._heads, outputs.each)
        rotary = [self._paired_by_halves(head[plain:]) for head in heads]
        order = torch.cat([heads[:, :plain].flatten(), *rotary])
        return reorder_rows(load.rows(module, "weight", inputs, **{name: outputs}), order)

    def _paired_by_halves(self, rotary: torch.Tensor) -> torch.Tensor:
        return paired_by_halves(rotary, len(rotary)) if self._sizes.interleaved else rotary
