"""Gemma 4's text model, dense or with experts beside the dense network.

Its full layers have fewer and larger KV heads than its window layers, and may use the keys'
projection for the values too. Values are normed, scores are not scaled, and logits are capped.
The small variants, whose layers share KV and have embeddings of their own, are refused.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from baton.engine.kernels import Matrix, Rows
from baton.engine.loading.config import Matrices, ModelConfig
from baton.engine.loading.config.keys import Keys, flag, positive, size
from baton.engine.loading.config.rope import FULL, SLIDING
from baton.engine.models.experts import RoutedExperts, read_experts, router_weights
from baton.engine.models.families.gemma3 import GEMMA_DEFAULTS, GemmaLayer, gemma_decoder
from baton.engine.models.family import Family
from baton.engine.models.layers import Attention, Decoder
from baton.engine.models.loader import Loader
from baton.engine.quantization.packed import Blocks, join_rows
from baton.protocol.errors import StartupError

_HEAD_KEYS = ("num_key_value_heads", "head_dim")


class _Own(NamedTuple):
    keys_are_values: bool
    logit_cap: float


def _translate(raw: Keys) -> Keys:
    layers = range(size(raw, "num_hidden_layers"))
    kinds = raw.get("layer_types") or [SLIDING if (layer + 1) % 6 else FULL for layer in layers]
    # transformers makes the last layer a full one, whatever the config says.
    return raw | {"layer_types": [*kinds[:-1], FULL]}


def _heads_of_full_layers(raw: Keys) -> Keys:
    """Read the published keys, or else `per_layer_config`, as which transformers saves them."""
    usual = {key: raw[key] for key in _HEAD_KEYS}
    if "per_layer_config" not in raw:
        if flag(raw, "attention_k_eq_v") and "num_global_key_value_heads" in raw:
            usual["num_key_value_heads"] = size(raw, "num_global_key_value_heads")
        return usual | {"head_dim": size(raw, "global_head_dim")}
    changes = {int(layer): own for layer, own in raw["per_layer_config"].items()}
    layers = [usual | changes.get(layer, {}) for layer in range(len(raw["layer_types"]))]
    full: Keys = layers[-1]
    expected = [full if kind == FULL else usual for kind in raw["layer_types"]]
    if layers != expected or full.keys() != usual.keys():
        raise StartupError(
            "this per_layer_config is not supported; choose a model in which it gives all full "
            f"layers the same {' and '.join(_HEAD_KEYS)}, and nothing else"
        )
    return full


def _refine(config: ModelConfig, raw: Keys) -> ModelConfig:
    full = _heads_of_full_layers(raw)
    kv_heads, head_dim = (size(full, key) for key in _HEAD_KEYS)
    if config.kv_heads % kv_heads or config.heads % config.kv_heads:
        raise ValueError("each number of KV heads must divide the next larger number of heads")
    experts = None
    if flag(raw, "enable_moe_block"):
        keys = raw | {"num_experts_per_tok": size(raw, "top_k_experts"), "norm_topk_prob": True}
        experts = read_experts(keys, "num_experts", range(config.layers), least=1)
    cap = positive(raw, "final_logit_softcapping") if "final_logit_softcapping" in raw else 0
    return replace(
        config,
        kv_heads=kv_heads,
        head_dim=head_dim,
        window_kv=(config.kv_heads, config.head_dim),
        score_divisor=1,
        experts=experts,
        own=_Own(flag(raw, "attention_k_eq_v"), cap),
    )


def _count_matrices(config: ModelConfig, layer: int, tp_size: int) -> Matrices:
    module = f"model.layers.{layer}"
    counts = config.attention_matrices(layer, tp_size)
    counts |= config.mlp_matrices(f"{module}.mlp", config.intermediate, tp_size)
    if config.experts:
        counts |= config.expert_matrices(f"{module}.router.proj", f"{module}.experts", tp_size)
    return counts


class _Attention(Attention):
    def load_projections(self, load: Loader) -> Matrix:
        config = load.config
        if self.layer in config.window_layers or not config.own.keys_are_values:
            return super().load_projections(load)

        def rows(kind: str, *inputs: int) -> Blocks:
            # The keys' rows come twice, since keys and values are normed differently.
            first = load.rows(self.module, kind, *inputs, q_proj=self.queries, k_proj=self.keys)
            return join_rows(first, load.rows(self.module, kind, *inputs, k_proj=self.keys))

        bias = torch.cat(list(rows("bias"))) if config.attention_bias else None
        height = load.own(self.queries) + 2 * load.own(self.keys)
        return load.kernels.matrix(height, config.hidden, rows("weight", config.hidden), bias)

    def head_norms(self, load: Loader) -> torch.Tensor:
        queries_keys = super().head_norms(load)
        return torch.cat([queries_keys, queries_keys.new_ones(load.own(self.keys))])


class _Layer(GemmaLayer):
    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer, _Attention(load, layer, normed_heads=True))
        self._scale = float(load.weights.get(f"model.layers.{layer}.layer_scalar", 1))

    def finish(self, hidden: Rows, stored: Rows) -> None:
        super().finish(hidden, stored)
        self.kernels.scale(hidden, self._scale)


class _LayerWithExperts(_Layer):
    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        module, hidden = f"model.layers.{layer}", load.config.hidden
        router = router_weights(load, f"{module}.router.proj")
        gains = load.weights.get(f"{module}.router.per_expert_scale", len(router.weight))
        self._experts = RoutedExperts(
            load, f"{module}.experts", router._replace(gains=gains), "gelu_tanh"
        )
        scale = load.weights.get(f"{module}.router.scale", hidden).float()
        self._before_router = load.kernels.vector(scale * hidden**-0.5)
        self._before_experts = load.norm(f"{module}.pre_feedforward_layernorm_2")
        self._after_dense = load.norm(f"{module}.post_feedforward_layernorm_1")
        self._after_experts = load.norm(f"{module}.post_feedforward_layernorm_2")

    def feed_forward(self, hidden: Rows) -> Rows:
        k, eps = self.kernels, self.eps
        result = k.rms_norm(super().feed_forward(hidden), self._after_dense, eps)
        routed_by = k.rms_norm(hidden, self._before_router, eps)
        mixed = self._experts(k.rms_norm(hidden, self._before_experts, eps), routed_by)
        k.sum_ranks(mixed)
        k.add_rms_norm(result, mixed, self._after_experts, eps)
        return result


def _build(load: Loader) -> Decoder:
    layer = _LayerWithExperts if load.config.experts else _Layer
    return gemma_decoder(load, lambda index: layer(load, index), load.config.own.logit_cap)


FAMILIES = (
    Family(
        "gemma4",
        ("gemma4_text",),
        ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
        _build,
        defaults=GEMMA_DEFAULTS
        | {
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "global_head_dim": 512,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        },
        ignored=("mlp_bias", "sliding_window_pattern"),
        translate=_translate,
        required={
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            # Only an image's tokens then see each other.
            "use_bidirectional_attention": "vision",
        },
        supports=("final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"),
        refine=_refine,
        count_matrices=_count_matrices,
    ),
)
