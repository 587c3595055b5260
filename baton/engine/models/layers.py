"""The parts that families share, each loaded under the names that transformers gives it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from baton.engine.kernels import Activation, Matrix, Rows
from baton.engine.loading.config import GATED
from baton.engine.models.loader import Loader, RowParallelLinear, ShardedDimension


class Attention:
    """Owns one layer's weights for grouped-query attention with RoPE, for this rank's heads.

    The layer applies `out` itself, since families differ in how its result joins the residual. A
    family whose attention differs overrides the method for that step.
    """

    def __init__(
        self,
        load: Loader,
        layer: int,
        normed_heads: bool = False,
        unbiased_out: bool = False,
        module: str | None = None,
    ) -> None:
        config = load.config
        kv = config.kv_of(layer)
        self.kernels = load.kernels
        self.layer = layer
        self.module = module or f"model.layers.{layer}.self_attn"
        self.queries = ShardedDimension(config.heads, kv.dim)
        self.keys = ShardedDimension(kv.heads, kv.dim)
        self.eps = config.norm_eps
        self._rope = load.rope(layer)
        load.scale_kv(layer, self.module)
        self.projections = self.load_projections(load)
        biased_out = config.attention_bias and not unbiased_out
        self.out = load.row_parallel(f"{self.module}.o_proj", self.queries, biased_out)
        self._head_norms = load.kernels.vector(self.head_norms(load)) if normed_heads else None

    def load_projections(self, load: Loader) -> Matrix:
        """Load the one matrix that gives the queries, the keys and the values."""
        outputs = {"q_proj": self.queries, "k_proj": self.keys, "v_proj": self.keys}
        return load.matrix(self.module, load.config.hidden, load.config.attention_bias, **outputs)

    def head_norms(self, load: Loader) -> torch.Tensor:
        """Return the weights for `Kernels.norm_heads`."""
        dim = self.queries.each
        query = load.norm_weight(f"{self.module}.q_norm", dim)
        key = load.norm_weight(f"{self.module}.k_norm", dim)
        # The kernels always divide scores by sqrt(head_dim). Any other scale is folded into this
        # weight, which works because RoPE is linear.
        query = query * (dim / (load.config.score_divisor or dim)) ** 0.5
        heads, kv_heads = load.own(self.queries) // dim, load.own(self.keys) // dim
        return torch.cat([query.repeat(heads), key.repeat(kv_heads)])

    def store_kv(self, x: Rows) -> Rows:
        """Write the KV of `x`, and return what `attend` takes."""
        qkv = self.kernels.linear(x, self.projections)
        self.store_projected(qkv)
        return qkv

    def store_projected(self, qkv: Rows) -> None:
        self.norm(qkv)
        self.kernels.store_kv(qkv, self.layer, self._rope)

    def norm(self, qkv: Rows) -> None:
        if self._head_norms is not None:
            self.kernels.norm_heads(qkv, self._head_norms, self.eps, self.layer)

    def attend(self, qkv: Rows, /) -> Rows:
        return self.kernels.attend(qkv, self.layer)


class Mlp:
    """Owns this rank's slice of a feed-forward network.

    `gated` and `down` are apart, since families differ in how the result joins the residual.
    """

    def __init__(
        self,
        load: Loader,
        module: str,
        activation: Activation = "silu",
        width: int = 0,
        names: Sequence[str] = GATED,
    ) -> None:
        """`names` are those of its matrices. The last leads back to the hidden size."""
        config = load.config
        inner = ShardedDimension(width or config.intermediate)
        *firsts, last = names
        self._kernels = load.kernels
        self._activation = activation
        outputs = dict.fromkeys(firsts, inner)
        self._gate_up = load.matrix(module, config.hidden, config.mlp_bias, **outputs)
        self.down = load.row_parallel(f"{module}.{last}", inner, config.mlp_bias)

    def gated(self, x: Rows) -> Rows:
        return self._kernels.gated_linear(x, self._gate_up, self._activation)

    def add_to(self, residual: Rows, x: Rows) -> None:
        self.down.add_to(residual, self.gated(x))


class FeedForward(Protocol):
    def add_to(self, residual: Rows, x: Rows) -> None: ...


class AnyAttention(Protocol):
    """What a layer needs of its attention, whether that is grouped-query, latent or recurrent."""

    out: RowParallelLinear

    def store_kv(self, x: Rows) -> Rows: ...

    def attend(self, stored: Rows, /) -> Rows: ...


class Layer(Protocol):
    """One layer, in two halves.

    A step that wants no logits needs only the first half of the last layer.
    """

    def store_kv(self, hidden: Rows) -> Rows: ...

    def finish(self, hidden: Rows, stored: Rows) -> None:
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

    def finish(self, hidden: Rows, stored: Rows) -> None:
        self._attention.out.add_to(hidden, self._attention.attend(stored))
        normed = self._kernels.rms_norm(hidden, self._feed_forward_norm, self._eps)
        self._feed_forward.add_to(hidden, normed)


class Decoder:
    """One rank's part of a model, which owns the embedding, layers, final norm and output head."""

    def __init__(
        self,
        load: Loader,
        layer: Callable[[int], Layer],
        embedding_scale: float = 1.0,
        logit_cap: float = 0,
        embedding: str = "model.embed_tokens",
        final_norm: str = "model.norm",
    ) -> None:
        """`layer` loads the layer of a given number. The last two arguments name modules."""
        config = load.config
        self._kernels = load.kernels
        self._eps = config.norm_eps
        self._embedding_scale = embedding_scale
        self._logit_cap = logit_cap
        self._embedding = load.vocabulary(embedding)
        self._first_token = load.own_tokens.start
        self._layers = [layer(index) for index in range(config.layers)]
        self._final_norm = load.norm(final_norm)
        self._head = self._embedding
        # Like transformers, believe a stored head over a config that calls it tied.
        if not config.tied_embeddings or load.stores_another_head(embedding):
            self._head = load.vocabulary("lm_head")

    def forward(self, with_logits: bool) -> Rows | None:
        """Return the logits of this rank's part of the vocabulary, or only write the KV."""
        k = self._kernels
        hidden = k.embed(self._embedding, self._embedding_scale, self._first_token)
        k.sum_ranks(hidden)
        for layer in self._layers:
            stored = layer.store_kv(hidden)
            if layer is self._layers[-1] and not with_logits:
                return None
            layer.finish(hidden, stored)
        logits = k.linear(k.rms_norm(k.logit_rows(hidden), self._final_norm, self._eps), self._head)
        if self._logit_cap:
            k.soft_cap(logits, self._logit_cap)
        return logits
