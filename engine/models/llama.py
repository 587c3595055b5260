"""The Llama family."""

from dataclasses import dataclass

import torch

from engine.config import ModelConfig
from engine.kernels import Kernels, Matrix, Rows, Vector
from engine.models.rope import rope_table
from engine.weights import Weights


@dataclass(frozen=True)
class _Layer:
    attention_norm: Vector
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> None:
        self._config = config
        self._kernels = kernels
        self._rope = kernels.vector(rope_table(config.rope, config.head_dim, context))
        self._embedding = kernels.matrix(weights.get("model.embed_tokens.weight", config.vocab_size, config.hidden))
        self._layers = [self._load_layer(weights, f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = kernels.vector(weights.get("model.norm.weight", config.hidden))
        self._head = self._embedding
        if not config.tied_embeddings:
            self._head = kernels.matrix(weights.get("lm_head.weight", config.vocab_size, config.hidden))

    def forward(self, with_logits: bool) -> Rows | None:
        k, eps = self._kernels, self._config.norm_eps
        hidden = k.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = k.linear(k.rms_norm(hidden, layer.attention_norm, eps), layer.qkv)
            k.store_kv(qkv, index, self._rope)
            if layer is self._layers[-1] and not with_logits:
                return None
            k.add_linear(hidden, k.attend(qkv, index), layer.attention_out)
            gate_up = k.linear(k.rms_norm(hidden, layer.mlp_norm, eps), layer.gate_up)
            k.add_linear(hidden, k.silu_gate(gate_up), layer.down)
        return k.linear(k.rms_norm(k.logit_rows(hidden), self._final_norm, eps), self._head)

    def _load_layer(self, weights: Weights, prefix: str) -> _Layer:
        config, kernels = self._config, self._kernels
        hidden, inner = config.hidden, config.intermediate
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def joined(module: str, inputs: int, biased: bool, **outputs: int) -> Matrix:
            """Projections of one input, side by side, so that they are one product."""
            sizes = {f"{prefix}.{module}.{name}": size for name, size in outputs.items()}
            weight = torch.cat([weights.get(f"{name}.weight", size, inputs) for name, size in sizes.items()])
            bias = torch.cat([weights.get(f"{name}.bias", size) for name, size in sizes.items()]) if biased else None
            return kernels.matrix(weight, bias)

        return _Layer(
            attention_norm=kernels.vector(weights.get(f"{prefix}.input_layernorm.weight", hidden)),
            qkv=joined("self_attn", hidden, config.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=joined("self_attn", queries, config.attention_bias, o_proj=hidden),
            mlp_norm=kernels.vector(weights.get(f"{prefix}.post_attention_layernorm.weight", hidden)),
            gate_up=joined("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
            down=joined("mlp", inner, config.mlp_bias, down_proj=hidden),
        )
