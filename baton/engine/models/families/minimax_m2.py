"""MiniMax M2: a Mixtral with sigmoid routing, partial RoPE, and a norm over all heads at once."""

from dataclasses import replace

from baton.engine.kernels import Rows
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.config.keys import Keys, size
from baton.engine.models.families import mixtral
from baton.engine.models.family import GEMMA_KEYS, WINDOW_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, PreNormLayer
from baton.engine.models.loader import Loader


def _translate(raw: Keys) -> Keys:
    # In MiniMax's own code, a 0 in this list stands for a layer of linear attention.
    raw = raw | {"attn_type_list": min(raw.get("attn_type_list") or [1])}
    if "rotary_dim" not in raw:
        return raw
    return {"partial_rotary_factor": size(raw, "rotary_dim") / size(raw, "head_dim")} | raw


def _refine(config: ModelConfig, raw: Keys) -> ModelConfig:
    experts = mixtral.with_experts(config, raw).experts
    return replace(config, experts=experts and replace(experts, sigmoid=True))


class _Attention(Attention):
    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        self._widths = load.own(self.queries), load.own(self.keys), load.own(self.keys)
        norms = {"q_norm": self.queries, "k_norm": self.keys}
        self._norms = [
            load.kernels.vector(load.numbers(f"{self.module}.{name}.weight", dimension))
            for name, dimension in norms.items()
        ]

    def norm(self, qkv: Rows) -> None:
        queries, keys, _ = self.kernels.split(qkv, *self._widths)
        self.kernels.norm_over_ranks((queries, keys), self._norms, self.eps)


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        mixture = mixtral.mixture(load, index, selection_bias="e_score_correction_bias")
        return PreNormLayer(load, index, _Attention(load, index), mixture)

    return Decoder(load, layer)


FAMILIES = (
    Family(
        "minimax_m2",
        ("minimax_m2",),
        ("MiniMaxM2ForCausalLM",),
        _build,
        defaults={
            "torch_dtype": "bfloat16",  # Its published configs name no dtype.
            "vocab_size": 200064,
            "hidden_size": 3072,
            "intermediate_size": 1536,
            "num_hidden_layers": 62,
            "num_attention_heads": 48,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 196608,
            "rope_theta": 5e6,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
        },
        ignored=("attention_bias", "mlp_bias", *WINDOW_KEYS, *GEMMA_KEYS),
        translate=_translate,
        # transformers ignores all but the first, but the code that MiniMax publishes does not.
        required={
            "hidden_act": "silu",
            "attn_type_list": 1,
            "use_qk_norm": True,
            "qk_norm_type": "per_layer",
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
            "shared_intermediate_size": 0,
        },
        supports=("partial_rotary_factor",),
        refine=_refine,
        count_matrices=mixtral.count_matrices,
    ),
)
