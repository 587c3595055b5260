"""Mixtral: a Mistral with experts, whose three matrices are called w1, w3 and w2."""

from dataclasses import replace

from baton.engine.loading.config import Matrices, ModelConfig
from baton.engine.loading.config.keys import Keys
from baton.engine.models.experts import Mixture, RoutedExperts, read_experts, router_weights
from baton.engine.models.families.llama import MISTRAL_DEFAULTS
from baton.engine.models.family import GEMMA_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, PreNormLayer
from baton.engine.models.loader import Loader

_PROJECTIONS = ("w1", "w3", "w2")


def with_experts(config: ModelConfig, raw: Keys) -> ModelConfig:
    keys = raw | {"moe_intermediate_size": config.intermediate, "norm_topk_prob": True}
    experts = read_experts(keys, "num_local_experts", range(config.layers), least=1)
    return replace(config, experts=experts)


def count_matrices(config: ModelConfig, layer: int, tp_size: int) -> Matrices:
    module = f"model.layers.{layer}.block_sparse_moe"
    experts = config.expert_matrices(f"{module}.gate", f"{module}.experts", tp_size, _PROJECTIONS)
    return config.attention_matrices(layer, tp_size) | experts


def mixture(load: Loader, layer: int, selection_bias: str | None = None) -> Mixture:
    module = f"model.layers.{layer}.block_sparse_moe"
    router = router_weights(load, f"{module}.gate", selection_bias and f"{module}.{selection_bias}")
    return Mixture(load, RoutedExperts(load, f"{module}.experts", router, names=_PROJECTIONS))


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        return PreNormLayer(load, index, Attention(load, index), mixture(load, index))

    return Decoder(load, layer)


FAMILIES = (
    Family(
        "mixtral",
        ("mixtral",),
        ("MixtralForCausalLM",),
        _build,
        defaults=MISTRAL_DEFAULTS
        | {
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        ignored=("attention_bias", "mlp_bias", "layer_types", *GEMMA_KEYS),
        refine=with_experts,
        count_matrices=count_matrices,
    ),
)
