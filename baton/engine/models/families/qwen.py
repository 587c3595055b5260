"""Qwen2, Qwen3, and the text models inside Qwen3-VL.

Qwen2 is a Llama with biases on its queries, keys and values. Qwen3 norms its heads, and may have
experts. For text, Qwen3-VL's three-part RoPE is the plain one.
"""

from dataclasses import replace

from baton.engine.loading.config import ModelConfig
from baton.engine.loading.config.keys import Keys, size
from baton.engine.models.experts import feed_forward, read_experts
from baton.engine.models.family import GEMMA_KEYS, WINDOW_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, Mlp, PreNormLayer
from baton.engine.models.loader import Loader

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_WINDOWS = {"sliding_window": 4096, "max_window_layers": 28}
_WITH_EXPERTS = {"hidden_size": 2048, "num_hidden_layers": 24, "decoder_sparse_step": 1}
_WITH_IMAGES = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_IGNORED = ("mlp_bias", *GEMMA_KEYS)


def with_experts(config: ModelConfig, raw: Keys) -> ModelConfig:
    step = size(raw, "decoder_sparse_step")
    dense = raw.get("mlp_only_layers", [])
    candidates = [layer for layer in range(config.layers) if layer not in dense]
    layers = [layer for layer in candidates if (layer + 1) % step == 0]
    return replace(config, experts=read_experts(raw, "num_experts", layers))


def _build_qwen2(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        attention = Attention(load, index, unbiased_out=True)
        return PreNormLayer(load, index, attention, Mlp(load, f"model.layers.{index}.mlp"))

    return Decoder(load, layer)


def _build_qwen3(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        attention = Attention(load, index, normed_heads=True)
        return PreNormLayer(load, index, attention, feed_forward(load, index))

    return Decoder(load, layer)


FAMILIES = (
    Family(
        "qwen2",
        ("qwen2",),
        ("Qwen2ForCausalLM",),
        _build_qwen2,
        defaults=_DEFAULTS | _WINDOWS,
        window_switch="use_sliding_window",
        ignored=_IGNORED,
        refine=lambda config, raw: replace(config, attention_bias=True),
    ),
    Family(
        "qwen3",
        ("qwen3",),
        ("Qwen3ForCausalLM",),
        _build_qwen3,
        defaults=_DEFAULTS | _WINDOWS | {"head_dim": 128},
        window_switch="use_sliding_window",
        ignored=_IGNORED,
    ),
    Family(
        "qwen3_moe",
        ("qwen3_moe",),
        ("Qwen3MoeForCausalLM",),
        _build_qwen3,
        defaults=_DEFAULTS
        | _WINDOWS
        | _WITH_EXPERTS
        | {
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "moe_intermediate_size": 768,
            "num_experts_per_tok": 8,
            "num_experts": 128,
        },
        window_switch="use_sliding_window",
        ignored=("layer_types", "max_window_layers", *_IGNORED),
        refine=with_experts,
    ),
    Family(
        "qwen3_vl",
        ("qwen3_vl_text",),
        ("Qwen3VLForConditionalGeneration",),
        _build_qwen3,
        defaults=_DEFAULTS | _WITH_IMAGES | {"head_dim": 128},
        ignored=WINDOW_KEYS + _IGNORED,
    ),
    Family(
        "qwen3_vl_moe",
        ("qwen3_vl_moe_text",),
        ("Qwen3VLMoeForConditionalGeneration",),
        _build_qwen3,
        defaults=_DEFAULTS
        | _WITH_IMAGES
        | _WITH_EXPERTS
        | {
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "moe_intermediate_size": 1408,
            "num_experts_per_tok": 4,
            "num_experts": 60,
            "norm_topk_prob": True,
        },
        ignored=WINDOW_KEYS + _IGNORED,
        required={"hidden_act": "silu", "norm_topk_prob": True},
        refine=with_experts,
    ),
)
