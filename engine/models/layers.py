"""The parts that families share, each loaded under the names that transformers gives it."""

from collections.abc import Callable
from typing import Protocol

import torch

from engine.config import ModelConfig, Rope
from engine.kernels import Activation, Kernels, Matrix, Rows, Vector
from engine.models.rope import rope_table
from engine.weights import Weights


class Loader:
    """Takes a checkpoint's tensors into a back end."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self._context = context
        self._ropes: dict[Rope, Vector] = {}

    def matrix(self, module: str, inputs: int, biased: bool, **outputs: int) -> Matrix:
        """Projections of one input, side by side, so that they are one product."""
        sizes = {f"{module}.{name}": size for name, size in outputs.items()}
        weight = torch.cat([self.weights.get(f"{name}.weight", size, inputs) for name, size in sizes.items()])
        bias = torch.cat([self.weights.get(f"{name}.bias", size) for name, size in sizes.items()]) if biased else None
        return self.kernels.matrix(weight, bias)

    def norm(self, module: str) -> Vector:
        return self.kernels.vector(self.norm_weight(module, self.config.hidden))

    def norm_weight(self, module: str, width: int) -> torch.Tensor:
        return self.weights.get(f"{module}.weight", width).float()

    def rope(self, layer: int) -> Vector:
        rope = self.config.rope_of(layer)
        if rope not in self._ropes:
            self._ropes[rope] = self.kernels.vector(rope_table(rope, self.config.head_dim, self._context))
        return self._ropes[rope]


class Attention:
    """Grouped-query attention with RoPE. How a result joins the residual, through `out`, is the family's choice."""

    def __init__(self, load: Loader, layer: int, normed_heads: bool = False) -> None:
        config, module = load.config, f"model.layers.{layer}.self_attn"
        queries, keys, biased = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.attention_bias
        self._kernels, self._layer, self._eps = load.kernels, layer, config.norm_eps
        self._rope = load.rope(layer)
        self._qkv = load.matrix(module, config.hidden, biased, q_proj=queries, k_proj=keys, v_proj=keys)
        self.out = load.matrix(module, queries, biased, o_proj=config.hidden)
        self._head_norms = None
        if normed_heads:
            query, key = (load.norm_weight(f"{module}.{name}", config.head_dim) for name in ("q_norm", "k_norm"))
            # The kernels divide scores by sqrt(head_dim). RoPE is linear, so another scale can go into this weight.
            query = query * (config.head_dim / (config.score_divisor or config.head_dim)) ** 0.5
            self._head_norms = load.kernels.vector(torch.cat([query.repeat(config.heads), key.repeat(config.kv_heads)]))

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
    """A gated feed-forward network, up to its last projection, `down`."""

    def __init__(self, load: Loader, layer: int, activation: Activation) -> None:
        config, module, inner = load.config, f"model.layers.{layer}.mlp", load.config.intermediate
        self._kernels, self._activation = load.kernels, activation
        self._gate_up = load.matrix(module, config.hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = load.matrix(module, inner, config.mlp_bias, down_proj=config.hidden)

    def gated(self, x: Rows) -> Rows:
        return self._kernels.gate(self._kernels.linear(x, self._gate_up), self._activation)


class Layer(Protocol):
    """One layer in two halves, since a step that wants no logits needs only the first half of the last layer."""

    def store_kv(self, hidden: Rows) -> Rows: ...

    def finish(self, hidden: Rows, qkv: Rows) -> None:
        """Add the layer's results to `hidden`, given what `store_kv` returned."""


class Decoder:
    """An embedding, a stack of layers, a norm and an output head."""

    def __init__(self, load: Loader, layer: Callable[[Loader, int], Layer], embedding_scale: float = 1.0) -> None:
        config, kernels, shape = load.config, load.kernels, (load.config.vocab_size, load.config.hidden)
        self._kernels, self._eps, self._embedding_scale = kernels, config.norm_eps, embedding_scale
        self._embedding = kernels.matrix(load.weights.get("model.embed_tokens.weight", *shape))
        self._layers = [layer(load, index) for index in range(config.layers)]
        self._final_norm = load.norm("model.norm")
        self._head = self._embedding
        # Like transformers, believe a stored head over a config that calls it tied.
        if not config.tied_embeddings or load.weights.differs("lm_head.weight", "model.embed_tokens.weight"):
            self._head = kernels.matrix(load.weights.get("lm_head.weight", *shape))

    def forward(self, with_logits: bool) -> Rows | None:
        k = self._kernels
        hidden = k.embed(self._embedding, self._embedding_scale)
        for layer in self._layers:
            qkv = layer.store_kv(hidden)
            if layer is self._layers[-1] and not with_logits:
                return None
            layer.finish(hidden, qkv)
        return k.linear(k.rms_norm(k.logit_rows(hidden), self._final_norm, self._eps), self._head)
