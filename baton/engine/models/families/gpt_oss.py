"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases."""

import torch

from baton.engine.kernels import SWIGLU_LIMIT, SWIGLU_SLOPE, Rows, Stack
from baton.engine.loading.config import Matrices, ModelConfig
from baton.engine.loading.config.keys import Keys, size
from baton.engine.loading.config.rope import FULL, SLIDING
from baton.engine.loading.weights import Part
from baton.engine.models.experts import Mixture, RoutedExperts, router_weights
from baton.engine.models.families import mixtral
from baton.engine.models.family import GEMMA_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, PreNormLayer
from baton.engine.models.loader import Loader, ShardedDimension
from baton.engine.quantization.packed import reorder_rows

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_MXFP4_GROUP = 32


def _translate(raw: Keys) -> Keys:
    layers = range(size(raw, "num_hidden_layers"))
    usual = {"layer_types": [FULL if layer % 2 else SLIDING for layer in layers]}
    return usual | ({} if "rope_scaling" in raw else {"rope_parameters": _YARN}) | raw


def _count_matrices(config: ModelConfig, layer: int, tp_size: int) -> Matrices:
    module = f"model.layers.{layer}.mlp"
    experts = config.expert_matrices(f"{module}.router", f"{module}.experts", tp_size)
    return config.attention_matrices(layer, tp_size) | experts


class _Attention(Attention):
    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer)
        heads = ShardedDimension(load.config.heads)
        self._sinks = load.kernels.vector(load.numbers(f"{self.module}.sinks", heads))

    def attend(self, qkv: Rows) -> Rows:
        return self.kernels.attend(qkv, self.layer, sinks=self._sinks)


class _Experts(RoutedExperts):
    """An expert's first matrix has its gate's rows and the others by turns."""

    def load_stacks(self, load: Loader, module: str) -> tuple[Stack, Stack]:
        hidden, count, size = load.config.hidden, self.sizes.count, self.sizes.intermediate
        # Ranks take whole groups of scales where they can, or each would have to pad its ends.
        whole_groups = size % _MXFP4_GROUP == 0 and size >= _MXFP4_GROUP * load.shard.tp_size
        each = _MXFP4_GROUP if whole_groups else 1
        inner = ShardedDimension(size // each, each)
        pairs = ShardedDimension(size // each, 2 * each)
        order = torch.arange(load.own(pairs)).view(-1, 2).T.flatten()
        names = [f"{module}.{index}" for index in range(count)]

        firsts = [load.rows(name, "weight", hidden, gate_up_proj=pairs) for name in names]
        own = Part(1, load.indices(pairs))
        biases = load.weights.get(f"{module}.gate_up_proj_bias", count, pairs.size, part=own)
        sorted_rows = [reorder_rows(rows, order) for rows in firsts]
        gate_up = load.kernels.stack(len(order), hidden, sorted_rows, biases[:, order])

        downs = [load.columns(f"{name}.down_proj", inner) for name in names]
        biases = load.weights.get(f"{module}.down_proj_bias", count, hidden)
        # Every rank reads these, for the digest. Only rank 0 adds them, since results are summed.
        down = load.kernels.stack(
            hidden, load.own(inner), downs, None if load.shard.rank else biases
        )
        return gate_up, down


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        module = f"model.layers.{index}.mlp"
        router = router_weights(load, f"{module}.router")
        bias = load.weights.get(f"{module}.router.bias", len(router.weight))
        experts = _Experts(
            load, f"{module}.experts", router._replace(logit_bias=bias), "clamped_swiglu"
        )
        return PreNormLayer(load, index, _Attention(load, index), Mixture(load, experts))

    return Decoder(load, layer)


FAMILIES = (
    Family(
        "gpt_oss",
        ("gpt_oss",),
        ("GptOssForCausalLM",),
        _build,
        defaults={
            "torch_dtype": "bfloat16",  # Its published configs name no dtype.
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "sliding_window": 128,
            "attention_bias": True,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        ignored=("mlp_bias", *GEMMA_KEYS),
        translate=_translate,
        required={"hidden_act": "silu", "swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_SLOPE},
        # Its softmax over the selected experts is the same as one over all, normalized again.
        refine=mixtral.with_experts,
        count_matrices=_count_matrices,
    ),
)
