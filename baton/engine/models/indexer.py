"""DeepSeek Sparse Attention's indexers.

Every rank has all of their heads, so all ranks get the same top-k indices without communicating.

DeepSeek's own code turns queries and keys by a Hadamard matrix and rounds them to FP8. Like
transformers, this does neither. Constant factors of the scores are left out too, since they do not
change the top-k.
"""

import torch

from baton.engine.kernels import Rows, TopKIndices
from baton.engine.loading.config import Indexer
from baton.engine.models.loader import Loader
from baton.engine.models.rope import paired_by_halves
from baton.engine.quantization.packed import Blocks, join_rows, reorder_rows

_EPS = 1e-6


class Indexers:
    """Owns a model's indexers, and the latest top-k indices.

    A layer with no indexer of its own reuses the indices of the layer before it, so layers must ask
    in order. In a model with no indexers, the indices are None, which means dense attention.
    """

    def __init__(self, load: Loader) -> None:
        sizes = load.config.indexer
        self._indexers: dict[int, _LayerIndexer] = {}
        if sizes:
            self._indexers = {layer: _LayerIndexer(load, layer, sizes) for layer in sizes.layers}
        self._head_weights: Rows = None
        self._indices: TopKIndices = None

    def store_keys(self, layer: int, x: Rows) -> None:
        if indexer := self._indexers.get(layer):
            self._head_weights = indexer.store_key(x)

    def top_k_indices(self, layer: int, compressed_queries: Rows) -> TopKIndices:
        if indexer := self._indexers.get(layer):
            self._indices = indexer.top_k_indices(compressed_queries, self._head_weights)
        return self._indices


class _LayerIndexer:
    """Owns the weights of one layer's indexer."""

    def __init__(self, load: Loader, layer: int, sizes: Indexer) -> None:
        config = load.config
        module = f"model.layers.{layer}.self_attn.indexer"
        k = load.kernels
        assert config.latent
        self._kernels = k
        self._rope = load.rope(layer)
        self._sizes = sizes
        self._number = sizes.layers.index(layer)

        def heads(name: str, count: int, *inputs: int) -> Blocks:
            whole = load.weights.blocks(f"{module}.{name}", count * sizes.dim, *inputs)
            if not sizes.interleaved:
                return whole
            rows = torch.arange(count * sizes.dim).chunk(count)
            order = torch.cat(
                [paired_by_halves(head, config.rotary_dim_of(layer)) for head in rows]
            )
            return reorder_rows(whole, order)

        rank = config.latent.query_rank
        self._queries = k.matrix(
            sizes.heads * sizes.dim, rank, heads("wq_b.weight", sizes.heads, rank)
        )
        head_weights = load.weights.get(f"{module}.weights_proj.weight", sizes.heads, config.hidden)
        both = join_rows(heads("wk.weight", 1, config.hidden), [head_weights])
        self._key_and_weights = k.matrix(sizes.dim + sizes.heads, config.hidden, both)
        self._norm_weight = k.vector(*heads("k_norm.weight", 1))
        self._norm_bias = k.vector(*heads("k_norm.bias", 1))

    def store_key(self, x: Rows) -> Rows:
        """Write the index keys of `x`. Return the heads' weights, which the same product gives."""
        k = self._kernels
        key, head_weights = k.split(
            k.linear(x, self._key_and_weights), self._sizes.dim, self._sizes.heads
        )
        key = k.layer_norm(key, self._norm_weight, self._norm_bias, _EPS)
        k.rotate(key, self._rope, 1)
        k.store_index_key(key, self._number)
        return head_weights

    def top_k_indices(self, compressed_queries: Rows, head_weights: Rows) -> TopKIndices:
        queries = self._kernels.linear(compressed_queries, self._queries)
        self._kernels.rotate(queries, self._rope, self._sizes.heads)
        return self._kernels.top_k_indices(queries, head_weights, self._number)
