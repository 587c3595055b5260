"""The parts that families share, each loaded under the names that transformers gives it."""

from collections.abc import Callable
from typing import Protocol

import torch

from baton.engine.kernels import Activation, Rows
from baton.engine.models.loader import Loader, RowParallelLinear, ShardedDimension


class Attention:
    """Owns one layer's weights for grouped-query attention with RoPE, for this rank's heads.

    The layer applies `out` itself, since families differ in how its result joins the residual.
    """

    def __init__(
        self, load: Loader, layer: int, normed_heads: bool = False, unbiased_out: bool = False
    ) -> None:
        config = load.config
        module = f"model.layers.{layer}.self_attn"
        queries = ShardedDimension(config.heads, config.head_dim)
        keys = ShardedDimension(config.kv_heads, config.head_dim)
        self._kernels = load.kernels
        self._layer = layer
        self._eps = config.norm_eps
        self._rope = load.rope(layer)
        load.scale_kv(layer)
        biased = config.attention_bias
        self._qkv = load.matrix(
            module, config.hidden, biased, q_proj=queries, k_proj=keys, v_proj=keys
        )
        self.out = load.row_parallel(f"{module}.o_proj", queries, biased and not unbiased_out)
        self._head_norms = None
        if normed_heads:
            query = load.norm_weight(f"{module}.q_norm", config.head_dim)
            key = load.norm_weight(f"{module}.k_norm", config.head_dim)
            # The kernels always divide scores by sqrt(head_dim). Any other scale is folded into
            # this weight, which works because RoPE is linear.
            query = query * (config.head_dim / (config.score_divisor or config.head_dim)) ** 0.5
            heads = len(load.shard.part(config.heads))
            kv_heads = len(load.shard.part(config.kv_heads))
            weights = torch.cat([query.repeat(heads), key.repeat(kv_heads)])
            self._head_norms = load.kernels.vector(weights)

    def store_kv(self, x: Rows) -> Rows:
        """Write the KV of `x`, and return what `attend` takes."""
        qkv = self._kernels.linear(x, self._qkv)
        if self._head_norms is not None:
            self._kernels.norm_heads(qkv, self._head_norms, self._eps)
        self._kernels.store_kv(qkv, self._layer, self._rope)
        return qkv

    def attend(self, qkv: Rows) -> Rows:
        return self._kernels.attend(qkv, self._layer)


class Mlp:
    """Owns this rank's slice of a gated feed-forward network.

    `gated` and `down` are apart, since families differ in how the result joins the residual.
    """

    def __init__(
        self, load: Loader, layer: int, activation: Activation, name: str = "mlp", width: int = 0
    ) -> None:
        config = load.config
        module = f"model.layers.{layer}.{name}"
        inner = ShardedDimension(width or load.config.intermediate)
        self._kernels = load.kernels
        self._activation = activation
        self._gate_up = load.matrix(
            module, config.hidden, config.mlp_bias, gate_proj=inner, up_proj=inner
        )
        self.down = load.row_parallel(f"{module}.down_proj", inner, config.mlp_bias)

    def gated(self, x: Rows) -> Rows:
        return self._kernels.gated_linear(x, self._gate_up, self._activation)

    def add_to(self, residual: Rows, x: Rows) -> None:
        self.down.add_to(residual, self.gated(x))


class FeedForward(Protocol):
    def add_to(self, residual: Rows, x: Rows) -> None: ...


class AnyAttention(Protocol):
    """What a layer needs of its attention, whether that is grouped-query or latent."""

    out: RowParallelLinear

    def store_kv(self, x: Rows) -> Rows: ...

    def attend(self, stored: Rows, /) -> Rows: ...


class Layer(Protocol):
    """One layer, in two halves.

    A step that wants no logits needs only the first half of the last layer.
    """

    def store_kv(self, hidden: Rows) -> Rows: ...

    def finish(self, hidden: Rows, qkv: Rows) -> None:
        """Add the layer's results to `hidden`, given what `store_kv` returned."""


class PreNormLayer:
    """The usual `Layer`.

    Attention and then a feed-forward network each read a norm of the residual, and add their result
    to it.
    """

    def __init__(
        self, load: Loader, layer: int, attention: AnyAttention, feed_forward: FeedForward
    ) -> None:
        self._kernels = load.kernels
        self._eps = load.config.norm_eps
        self._attention = attention
        self._feed_forward = feed_forward
        self._attention_norm = load.norm(f"model.layers.{layer}.input_layernorm")
        self._feed_forward_norm = load.norm(f"model.layers.{layer}.post_attention_layernorm")

    def store_kv(self, hidden: Rows) -> Rows:
        normed = self._kernels.rms_norm(hidden, self._attention_norm, self._eps)
        return self._attention.store_kv(normed)

    def finish(self, hidden: Rows, qkv: Rows) -> None:
        self._attention.out.add_to(hidden, self._attention.attend(qkv))
        normed = self._kernels.rms_norm(hidden, self._feed_forward_norm, self._eps)
        self._feed_forward.add_to(hidden, normed)


class Decoder:
    """One rank's part of a model, which owns the embedding, layers, final norm and output head."""

    def __init__(
        self, load: Loader, layer: Callable[[Loader, int], Layer], embedding_scale: float = 1.0
    ) -> None:
        config = load.config
        kernels = load.kernels
        self._kernels = kernels
        self._eps = config.norm_eps
        self._embedding_scale = embedding_scale
        self._embedding = load.vocabulary("model.embed_tokens")
        self._first_token = load.own_tokens.start
        self._layers = [layer(load, index) for index in range(config.layers)]
        self._final_norm = load.norm("model.norm")
        self._head = self._embedding
        # Like transformers, believe a stored head over a config that calls it tied.
        if not config.tied_embeddings or load.stores_another_head():
            self._head = load.vocabulary("lm_head")

    def forward(self, with_logits: bool) -> Rows | None:
        """Return the logits of this rank's part of the vocabulary, or only write the KV."""
        k = self._kernels
        hidden = k.embed(self._embedding, self._embedding_scale, self._first_token)
        k.sum_ranks(hidden)
        for layer in self._layers:
            qkv = layer.store_kv(hidden)
            if layer is self._layers[-1] and not with_logits:
                return None
            layer.finish(hidden, qkv)
        return k.linear(k.rms_norm(k.logit_rows(hidden), self._final_norm, self._eps), self._head)
