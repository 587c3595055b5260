"""DeepSeek V3, V3.2 and GLM-5. Kimi K2, and the text model inside K2.5, are DeepSeek V3s.

All have latent attention (MLA), which is sparse in V3.2 and GLM-5, and experts after the first few
layers. Their layer for multi-token prediction is never read.
"""

from collections.abc import Sequence
from dataclasses import replace

from baton.engine.loading.config import Indexer, Latent, ModelConfig
from baton.engine.loading.config.keys import Keys, flag, size
from baton.engine.loading.config.rope import score_gain
from baton.engine.models.experts import feed_forward, read_grouped_experts
from baton.engine.models.family import GEMMA_KEYS, Family
from baton.engine.models.indexer import Indexers
from baton.engine.models.latent import LatentAttention
from baton.engine.models.layers import Decoder, PreNormLayer
from baton.engine.models.loader import Loader


def _build(load: Loader) -> Decoder:
    indexers = Indexers(load)

    def layer(index: int) -> PreNormLayer:
        attention = LatentAttention(load, index, indexers)
        return PreNormLayer(load, index, attention, feed_forward(load, index))

    return Decoder(load, layer)


def _deepseek_v3(config: ModelConfig, raw: Keys) -> ModelConfig:
    latent = Latent(
        rank=size(raw, "kv_lora_rank"),
        query_rank=size(raw, "q_lora_rank") if "q_lora_rank" in raw else 0,
        plain_dim=size(raw, "qk_nope_head_dim"),
        rotary_dim=size(raw, "qk_rope_head_dim"),
        value_dim=size(raw, "v_head_dim"),
        interleaved=flag(raw, "rope_interleave"),
    )
    if (latent.rank + latent.rotary_dim) % 4:  # A page's checksum takes 8 bytes at a time.
        raise ValueError("kv_lora_rank + qk_rope_head_dim must be a multiple of 4")
    layers = tuple(range(size(raw, "first_k_dense_replace", least=0), config.layers))
    if "mlp_layer_types" in raw:
        layers = _layers_marked(
            config, raw["mlp_layer_types"], "mlp_layer_types", "sparse", "dense"
        )
    if experts := read_grouped_experts(raw, layers):
        experts = replace(experts, shared=size(raw, "n_shared_experts", 0, least=0))
    return replace(
        config,
        kv_heads=1,
        head_dim=latent.rank + latent.rotary_dim,
        score_divisor=(latent.plain_dim + latent.rotary_dim) / score_gain(raw, config.rope) ** 2,
        latent=latent,
        experts=experts,
    )


def _deepseek_v32(config: ModelConfig, raw: Keys) -> ModelConfig:
    return _with_indexer(config, raw, tuple(range(config.layers)), interleaved=False)


def _glm_moe_dsa(config: ModelConfig, raw: Keys) -> ModelConfig:
    period = size(raw, "index_topk_freq", 1, least=0) or 1
    offset = size(raw, "index_skip_topk_offset", 2, least=0)
    # The first `offset` layers have an indexer, and after them one layer in `period`.
    layers = tuple(i for i in range(config.layers) if max(i - offset + 1, 0) % period == 0)
    for key in ("indexer_types", "index_topk_pattern"):
        if key in raw:
            # A string has a letter for each layer, and a list has a word.
            full, shared = ("F", "S") if isinstance(raw[key], str) else ("full", "shared")
            layers = _layers_marked(config, raw[key], key, full, shared)
            break
    return _with_indexer(config, raw, layers, interleaved=True)


def _with_indexer(
    config: ModelConfig, raw: Keys, layers: tuple[int, ...], interleaved: bool
) -> ModelConfig:
    # This key is required here, since the indexer's queries are made from the compressed ones.
    size(raw, "q_lora_rank")
    config = _deepseek_v3(config, raw)
    indexer = Indexer(
        heads=size(raw, "index_n_heads"),
        dim=size(raw, "index_head_dim"),
        top_k=size(raw, "index_topk"),
        interleaved=interleaved,
        layers=layers,
    )
    if indexer.dim < config.rotary_dim_of(0) or 0 not in layers:
        raise ValueError(
            "index_head_dim must be at least qk_rope_head_dim, and the first layer needs an indexer"
        )
    return replace(config, indexer=indexer)


def _layers_marked(
    config: ModelConfig, marks: Sequence[str], key: str, wanted: str, other: str
) -> tuple[int, ...]:
    if len(marks) < config.layers or not set(marks) <= {wanted, other}:
        raise ValueError(f"{key} must have {wanted} or {other} for each layer")
    return tuple(layer for layer in range(config.layers) if marks[layer] == wanted)


_DEEPSEEK = {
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
}
_DEEPSEEK_V32 = _DEEPSEEK | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_NOT_DEEPSEEKS = (
    "mlp_bias",
    "sliding_window",
    "layer_types",
    "head_dim",
    "num_key_value_heads",
    *GEMMA_KEYS,
)
# transformers ignores the last three, but the code that DeepSeek publishes does not.
_DEEPSEEK_RULES = {
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
FAMILIES = (
    Family(
        "deepseek_v3",
        ("deepseek_v3", "kimi_k2"),
        (
            "DeepseekV3ForCausalLM",
            "KimiK25ForConditionalGeneration",
            "Kimi_K25ForConditionalGeneration",
        ),
        _build,
        defaults=_DEEPSEEK,
        ignored=("mlp_layer_types", *_NOT_DEEPSEEKS),
        required=_DEEPSEEK_RULES,
        refine=_deepseek_v3,
    ),
    Family(
        "deepseek_v32",
        ("deepseek_v32",),
        ("DeepseekV32ForCausalLM",),
        _build,
        defaults=_DEEPSEEK_V32,
        ignored=_NOT_DEEPSEEKS,
        required=_DEEPSEEK_RULES | {"rope_interleave": True, "indexer_rope_interleave": False},
        refine=_deepseek_v32,
    ),
    Family(
        "glm_moe_dsa",
        ("glm_moe_dsa",),
        ("GlmMoeDsaForCausalLM",),
        _build,
        defaults=_DEEPSEEK_V32
        | {
            "vocab_size": 154880,
            "hidden_size": 6144,
            "intermediate_size": 12288,
            "num_hidden_layers": 78,
            "num_attention_heads": 64,
            "max_position_embeddings": 202752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 2048,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "n_group": 1,
            "topk_group": 1,
            "index_n_heads": 32,
        },
        ignored=_NOT_DEEPSEEKS,
        required=_DEEPSEEK_RULES | {"rope_interleave": True, "indexer_rope_interleave": True},
        refine=_glm_moe_dsa,
    ),
)
