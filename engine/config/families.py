"""How transformers reads each family's config.json: its names, its defaults, and the keys that are its own."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from engine.config.keys import Keys, flag, positive, size
from engine.config.model import Experts, Latent, ModelConfig
from engine.config.rope import score_gain


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    defaults: Keys = field(default_factory=dict)
    """For keys that are absent. A null is not: it turns a window off."""
    ignored: tuple[str, ...] = ()
    """Keys that mean something only in other families."""
    required: Keys = field(default_factory=lambda: {"hidden_act": "silu"})
    """Keys that have this value or are absent."""
    refine: Callable[[ModelConfig, Keys], ModelConfig] = lambda config, raw: config
    """Adds what the family's own keys say."""
    window_switch: str | None = None
    """A key without which `sliding_window` means nothing."""


def _gemma3(config: ModelConfig, raw: Keys) -> ModelConfig:
    return replace(config, score_divisor=size(raw, "query_pre_attn_scalar"))


def _qwen2(config: ModelConfig, raw: Keys) -> ModelConfig:
    return replace(config, attention_bias=True)


def _qwen3_moe(config: ModelConfig, raw: Keys) -> ModelConfig:
    step, dense = size(raw, "decoder_sparse_step"), raw.get("mlp_only_layers", [])
    layers = tuple(layer for layer in range(config.layers) if layer not in dense and not (layer + 1) % step)
    return replace(config, experts=_experts(raw, "num_experts", layers))


def _deepseek_v3(config: ModelConfig, raw: Keys) -> ModelConfig:
    latent = Latent(
        rank=size(raw, "kv_lora_rank"),
        query_rank=size(raw, "q_lora_rank") if "q_lora_rank" in raw else 0,
        plain_dim=size(raw, "qk_nope_head_dim"),
        rotary_dim=size(raw, "qk_rope_head_dim"),
        value_dim=size(raw, "v_head_dim"),
        interleaved=flag(raw, "rope_interleave"),
    )
    if (latent.rank + latent.rotary_dim) % 4:  # a page's checksum takes 8 bytes at a time
        raise ValueError("kv_lora_rank + qk_rope_head_dim must be a multiple of 4")
    layers = tuple(range(size(raw, "first_k_dense_replace", least=0), config.layers))
    if experts := _experts(raw, "n_routed_experts", layers):
        groups, open_groups = size(raw, "n_group"), size(raw, "topk_group")
        members, rest = divmod(experts.count, groups)
        if rest or members < 2 or open_groups > groups or experts.chosen > open_groups * members:
            raise ValueError("n_group must make even groups of 2 or more, and topk_group of them must hold the choice")
        scale, shared = positive(raw, "routed_scaling_factor"), size(raw, "n_shared_experts", 0, least=0)
        experts = replace(experts, sigmoid=True, scale=scale, groups=groups, open_groups=open_groups, shared=shared)
    return replace(
        config,
        kv_heads=1,
        head_dim=latent.rank + latent.rotary_dim,
        score_divisor=(latent.plain_dim + latent.rotary_dim) / score_gain(raw, config.rope) ** 2,
        latent=latent,
        experts=experts,
    )


def _experts(raw: Keys, count_key: str, layers: tuple[int, ...]) -> Experts | None:
    count = size(raw, "num_local_experts" if "num_local_experts" in raw else count_key, least=0)
    if not count or not layers:
        return None
    if (chosen := size(raw, "num_experts_per_tok")) > count:
        raise ValueError(f"num_experts_per_tok must be at most {count_key}")
    return Experts(count, chosen, size(raw, "moe_intermediate_size"), layers, flag(raw, "norm_topk_prob"))


_GEMMA_KEYS = ("sliding_window_pattern", "rope_local_base_freq", "query_pre_attn_scalar")
_QWEN = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = (
    Family("llama", ("llama",), ("LlamaForCausalLM",), ignored=("sliding_window", "layer_types", *_GEMMA_KEYS)),
    Family(
        "mistral",
        ("mistral", "ministral"),
        ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"),
        defaults={
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
        ignored=("attention_bias", "mlp_bias", *_GEMMA_KEYS),
    ),
    Family(
        "gemma3",
        ("gemma3_text",),
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        ignored=("mlp_bias",),
        required={"hidden_activation": "gelu_pytorch_tanh"},
        refine=_gemma3,
    ),
    Family(
        "qwen2",
        ("qwen2",),
        ("Qwen2ForCausalLM",),
        defaults=_QWEN,
        ignored=("mlp_bias", *_GEMMA_KEYS),
        refine=_qwen2,
        window_switch="use_sliding_window",
    ),
    Family(
        "qwen3",
        ("qwen3",),
        ("Qwen3ForCausalLM",),
        defaults=_QWEN | {"head_dim": 128},
        ignored=("mlp_bias", *_GEMMA_KEYS),
        window_switch="use_sliding_window",
    ),
    Family(
        "qwen3_moe",
        ("qwen3_moe",),
        ("Qwen3MoeForCausalLM",),
        defaults=_QWEN
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "decoder_sparse_step": 1,
            "moe_intermediate_size": 768,
            "num_experts_per_tok": 8,
            "num_experts": 128,
        },
        ignored=("mlp_bias", "layer_types", "max_window_layers", *_GEMMA_KEYS),
        refine=_qwen3_moe,
        window_switch="use_sliding_window",
    ),
    Family(
        "deepseek_v3",
        ("deepseek_v3",),
        ("DeepseekV3ForCausalLM",),
        defaults={
            "vocab_size": 129280,
            "hidden_size": 7168,
            "intermediate_size": 18432,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "max_position_embeddings": 4096,
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "rope_interleave": True,
            "first_k_dense_replace": 3,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
        },
        ignored=("mlp_bias", "sliding_window", "layer_types", "head_dim", "num_key_value_heads", *_GEMMA_KEYS),
        # transformers ignores the last three, but the code that DeepSeek publishes does not.
        required={"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        refine=_deepseek_v3,
    ),
)
