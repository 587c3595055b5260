"""The parts that families share, each loaded under the names that transformers gives it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from engine.config import ModelConfig, Rope
from engine.kernels import Activation, Kernels, Matrix, Rows, Vector
from engine.models.rope import rope_table
from engine.weights import Part, Weights


class Spread(NamedTuple):
    """A side of a matrix that is spread over the ranks in whole pieces, such as heads."""

    pieces: int
    each: int = 1

    @property
    def size(self) -> int:
        return self.pieces * self.each


class Joint:
    """A projection of inputs that are spread over the ranks. Every rank gets the whole result."""

    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        self._kernels, self._matrix = kernels, matrix

    def __call__(self, x: Rows) -> Rows:
        result = self._kernels.linear(x, self._matrix)
        self._kernels.sum_ranks(result)
        return result

    def add_to(self, residual: Rows, x: Rows) -> None:
        if self._kernels.ranks.shard.width == 1:
            self._kernels.add_linear(residual, x, self._matrix)
        else:
            self._kernels.add(residual, self(x))


class Loader:
    """Takes this rank's part of a checkpoint's tensors into a back end."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.shard = kernels.ranks.shard
        self._context = context
        self._ropes: dict[Rope, Vector] = {}

    def matrix(self, module: str, inputs: int, biased: bool, **outputs: Spread) -> Matrix:
        """Projections of one input, side by side, so that they are one product. Each rank has some of the outputs."""

        def joined(kind: str, *rest: int) -> torch.Tensor:
            parts = ((f"{module}.{name}.{kind}", side.size, self.part(0, side)) for name, side in outputs.items())
            return torch.cat([self.weights.get(name, size, *rest, part=part) for name, size, part in parts])

        return self.kernels.matrix(joined("weight", inputs), joined("bias") if biased else None)

    def joint(self, module: str, inputs: Spread, biased: bool) -> Joint:
        """A projection back to the model's width."""
        weight = self.weights.get(f"{module}.weight", self.config.hidden, inputs.size, part=self.part(1, inputs))
        bias = self.weights.get(f"{module}.bias", self.config.hidden) if biased else None
        return Joint(self.kernels, self.kernels.matrix(weight, None if self.shard.rank else bias))

    def vocabulary(self, module: str) -> Matrix:
        """This rank's rows of an embedding or a head. The last rank's are padded, since logits are gathered."""
        tokens, own = self.config.vocab_size, self.own_tokens
        part = Part(0, range(min(own.start, tokens), min(own.stop, tokens)))
        weight = self.weights.get(f"{module}.weight", tokens, self.config.hidden, part=part)
        if lacking := len(own) - len(weight):
            weight = torch.nn.functional.pad(weight, (0, 0, 0, lacking))
        return self.kernels.matrix(weight)

    @property
    def own_tokens(self) -> range:
        return self.shard.part(-(-self.config.vocab_size // self.shard.width) * self.shard.width)

    def part(self, axis: int, side: Spread) -> Part:
        pieces = self.shard.part(side.pieces)
        return Part(axis, range(pieces.start * side.each, pieces.stop * side.each))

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
        queries, keys = Spread(config.heads, config.head_dim), Spread(config.kv_heads, config.head_dim)
        self._kernels, self._layer, self._eps = load.kernels, layer, config.norm_eps
        self._rope = load.rope(layer)
        self._qkv = load.matrix(module, config.hidden, config.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self.out = load.joint(f"{module}.o_proj", queries, config.attention_bias)
        self._head_norms = None
        if normed_heads:
            query, key = (load.norm_weight(f"{module}.{name}", config.head_dim) for name in ("q_norm", "k_norm"))
            # The kernels divide scores by sqrt(head_dim). RoPE is linear, so another scale can go into this weight.
            query = query * (config.head_dim / (config.score_divisor or config.head_dim)) ** 0.5
            heads, kv_heads = (len(load.shard.part(count)) for count in (config.heads, config.kv_heads))
            self._head_norms = load.kernels.vector(torch.cat([query.repeat(heads), key.repeat(kv_heads)]))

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
        config, module, inner = load.config, f"model.layers.{layer}.mlp", Spread(load.config.intermediate)
        self._kernels, self._activation = load.kernels, activation
        self._gate_up = load.matrix(module, config.hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = load.joint(f"{module}.down_proj", inner, config.mlp_bias)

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
        config, kernels = load.config, load.kernels
        self._kernels, self._eps, self._embedding_scale = kernels, config.norm_eps, embedding_scale
        self._embedding, self._first_token = load.vocabulary("model.embed_tokens"), load.own_tokens.start
        self._layers = [layer(load, index) for index in range(config.layers)]
        self._final_norm = load.norm("model.norm")
        self._head = self._embedding
        # Like transformers, believe a stored head over a config that calls it tied.
        if not config.tied_embeddings or load.weights.differs("lm_head.weight", "model.embed_tokens.weight"):
            self._head = load.vocabulary("lm_head")

    def forward(self, with_logits: bool) -> Rows | None:
        """The logits are those of this rank's tokens."""
        k = self._kernels
        hidden = k.embed(self._embedding, self._embedding_scale, self._first_token)
        k.sum_ranks(hidden)
        for layer in self._layers:
            qkv = layer.store_kv(hidden)
            if layer is self._layers[-1] and not with_logits:
                return None
            layer.finish(hidden, qkv)
        return k.linear(k.rms_norm(k.logit_rows(hidden), self._final_norm, self._eps), self._head)
