"""Nemotron-H and Nemotron 3 Nano.

Each layer has a single part: Mamba-2, attention with no RoPE, experts, or a dense network. The last
two square a ReLU, and have no gate. In `Kernels.recur`'s terms, Mamba's C is the query, B the key
and x the value.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from baton.engine.kernels import Rows
from baton.engine.loading.config import Matrices, ModelConfig, Recurrence, Rope
from baton.engine.loading.config.keys import Keys, flag, size
from baton.engine.loading.config.rope import FULL, LINEAR
from baton.engine.models.experts import (
    Mixture,
    RoutedExperts,
    read_grouped_experts,
    router_weights,
)
from baton.engine.models.family import GEMMA_KEYS, Family
from baton.engine.models.layers import AnyAttention, Attention, Decoder, FeedForward, Layer, Mlp
from baton.engine.models.loader import Loader
from baton.engine.models.recurrent import RecurrentMixer, shares_of
from baton.engine.quantization.packed import Blocks, join_rows

_LAYER_TYPES = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp", "mamba": LINEAR, "attention": FULL}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_PROJECTIONS = ("up_proj", "down_proj")


class _Own(NamedTuple):
    shared_expert: int
    conv_bias: bool
    mamba_bias: bool


def _translate(raw: Keys) -> Keys:
    raw = raw | {new: raw[old] for old, new in _OLDER_KEYS.items() if old in raw}
    given = raw.get("layers_block_type") or raw.get("layer_types") or raw["hybrid_override_pattern"]
    # JSON has no infinity, so transformers may write it as an object.
    limits = raw.get("time_step_limit", [0, math.inf])
    limits = [float(each["__float__"] if isinstance(each, dict) else each) for each in limits]
    return raw | {
        "layer_types": [_LAYER_TYPES.get(kind, kind) for kind in given],
        "num_hidden_layers": len(given),
        "rms_norm_eps": raw["layer_norm_epsilon"],
        "time_step_limit": limits,
    }


def _refine(config: ModelConfig, raw: Keys) -> ModelConfig:
    recurrence = Recurrence(
        key_heads=size(raw, "n_groups"),
        value_heads=size(raw, "mamba_num_heads"),
        key_dim=size(raw, "ssm_state_size"),
        value_dim=size(raw, "mamba_head_dim"),
        conv_width=size(raw, "conv_kernel"),
    )
    if recurrence.value_heads % recurrence.key_heads:
        raise ValueError("n_groups must divide mamba_num_heads")
    kinds = dict(enumerate(raw["layer_types"]))
    with_experts = [layer for layer in kinds if kinds[layer] == "moe"]
    shared = size(raw, "moe_shared_expert_intermediate_size")
    return replace(
        config,
        rope=Rope("none", 0.0),
        recurrence=recurrence,
        stateless_layers=tuple(layer for layer in kinds if kinds[layer] in ("moe", "mlp")),
        experts=read_grouped_experts(raw, with_experts),
        own=_Own(shared, flag(raw, "use_conv_bias"), flag(raw, "use_bias")),
    )


def _module(layer: int) -> str:
    return f"backbone.layers.{layer}.mixer"


def _count_matrices(config: ModelConfig, layer: int, tp_size: int) -> Matrices:
    module, sizes = _module(layer), config.recurrence
    if sizes and layer in config.recurrent_layers:
        values = sizes.value_heads * sizes.value_dim
        rows = (values + sizes.channels + sizes.value_heads) // shares_of(config, tp_size)
        return {
            f"{module}.in_proj": rows * config.hidden,
            f"{module}.out_proj": values * config.hidden // tp_size,
        }
    if config.has_experts(layer):
        routed = config.expert_matrices(
            f"{module}.gate", f"{module}.experts", tp_size, _PROJECTIONS
        )
        shared = f"{module}.shared_experts"
        return routed | config.mlp_matrices(shared, config.own.shared_expert, tp_size, _PROJECTIONS)
    if layer in config.stateless_layers:
        return config.mlp_matrices(module, config.intermediate, tp_size, _PROJECTIONS)
    return config.attention_matrices(layer, tp_size, module)


class _Mamba(RecurrentMixer):
    def __init__(self, load: Loader, layer: int) -> None:
        config, module = load.config, _module(layer)
        super().__init__(load, layer, module, config.own.mamba_bias)
        channels = (self.values, self.keys, self.keys)
        self.load_recurrence(load, channels, (2, 1, 0), config.own.conv_bias, skip=True)
        norm = load.numbers(f"{module}.norm.weight", self.values)
        self.load_norm(norm, self.values.size // self.sizes.key_heads, gate_first=True)

        def rows(kind: str, *inputs: int) -> Blocks:
            sections = (self.values, *channels, self.heads)
            gate, x, b, c, steps = load.sections(f"{module}.in_proj.{kind}", sections, *inputs)
            return join_rows(c, b, x, gate, steps)

        bias = torch.cat(list(rows("bias"))) if config.own.mamba_bias else None
        self._widths = sum(map(load.own, channels)), load.own(self.values), load.own(self.heads)
        weight = rows("weight", config.hidden)
        self._projections = load.kernels.matrix(sum(self._widths), config.hidden, weight, bias)

    def store_kv(self, x: Rows) -> Rows:
        k = self.kernels
        qkv, gate, steps = k.split(k.linear(x, self._projections), *self._widths)
        return k.recur(qkv, steps, None, self.layer, self.weights), gate


class _Normed:
    def __init__(self, load: Loader, layer: int) -> None:
        self._kernels = load.kernels
        self._norm = load.norm(f"backbone.layers.{layer}.norm"), load.config.norm_eps

    def normed(self, hidden: Rows) -> Rows:
        return self._kernels.rms_norm(hidden, *self._norm)


class _MixerLayer(_Normed):
    def __init__(self, load: Loader, layer: int, mixer: AnyAttention) -> None:
        super().__init__(load, layer)
        self._mixer = mixer

    def store_kv(self, hidden: Rows) -> Rows:
        return self._mixer.store_kv(self.normed(hidden))

    def finish(self, hidden: Rows, stored: Rows) -> None:
        self._mixer.out.add_to(hidden, self._mixer.attend(stored))


class _FeedForwardLayer(_Normed):
    def __init__(self, load: Loader, layer: int, network: FeedForward) -> None:
        super().__init__(load, layer)
        self._network = network

    def store_kv(self, hidden: Rows) -> None:
        """It keeps nothing."""

    def finish(self, hidden: Rows, stored: None) -> None:
        self._network.add_to(hidden, self.normed(hidden))


def _mixture(load: Loader, module: str) -> Mixture:
    router = router_weights(load, f"{module}.gate", f"{module}.gate.e_score_correction_bias")
    routed = RoutedExperts(load, f"{module}.experts", router, "relu2", _PROJECTIONS)
    width = load.config.own.shared_expert
    return Mixture(
        load, routed, Mlp(load, f"{module}.shared_experts", "relu2", width, _PROJECTIONS)
    )


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> Layer:
        config, module = load.config, _module(index)
        if index in config.recurrent_layers:
            return _MixerLayer(load, index, _Mamba(load, index))
        if config.has_experts(index):
            return _FeedForwardLayer(load, index, _mixture(load, module))
        if index in config.stateless_layers:
            return _FeedForwardLayer(load, index, Mlp(load, module, "relu2", names=_PROJECTIONS))
        return _MixerLayer(load, index, Attention(load, index, module=module))

    return Decoder(load, layer, embedding="backbone.embeddings", final_norm="backbone.norm_f")


FAMILIES = (
    Family(
        "nemotron_h",
        ("nemotron_h",),
        ("NemotronHForCausalLM",),
        _build,
        defaults={
            "vocab_size": 131072,
            "hidden_size": 4096,
            "intermediate_size": 21504,
            "hybrid_override_pattern": "ME*-",
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 4096,
            "layer_norm_epsilon": 1e-5,
            "ssm_state_size": 128,
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "n_groups": 8,
            "conv_kernel": 4,
            "use_conv_bias": True,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 7688,
            "moe_shared_expert_intermediate_size": 7688,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        ignored=("sliding_window", "partial_rotary_factor", "rope_scaling", *GEMMA_KEYS),
        translate=_translate,
        required={
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "attention_bias": False,
            "n_shared_experts": 1,
            "time_step_limit": [0, math.inf],
            "moe_latent_size": None,
        },
        layer_types=(FULL, LINEAR, "moe", "mlp"),
        refine=_refine,
        count_matrices=_count_matrices,
    ),
)
