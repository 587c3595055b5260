"""Qwen3-Next, and Qwen3.5 and later.

Most layers have the gated delta rule in place of attention. The others gate attention's result, and
turn a part of each head. With experts, every token also goes through a shared one, which has a gate
too. The layers for multi-token prediction are never read.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from baton.engine.kernels import Matrix, Rows
from baton.engine.loading.config import Matrices, ModelConfig, Recurrence
from baton.engine.loading.config.keys import Keys, size
from baton.engine.loading.config.rope import FULL, LINEAR
from baton.engine.models.experts import Mixture, RoutedExperts, router_weights
from baton.engine.models.families import qwen
from baton.engine.models.family import GEMMA_KEYS, Family
from baton.engine.models.layers import Attention, Decoder, FeedForward, Mlp, PreNormLayer
from baton.engine.models.loader import Loader, ShardedDimension
from baton.engine.models.recurrent import RecurrentMixer, shares_of
from baton.engine.quantization.packed import Blocks, join_rows, reorder_rows


class _Own(NamedTuple):
    shared_expert: int
    """The shared expert has this intermediate size."""


def _translate(raw: Keys) -> Keys:
    period = size(raw, "full_attention_interval", 4)
    layers = range(size(raw, "num_hidden_layers"))
    return {"layer_types": [LINEAR if (layer + 1) % period else FULL for layer in layers]} | raw


def _refine(config: ModelConfig, raw: Keys) -> ModelConfig:
    recurrence = Recurrence(
        key_heads=size(raw, "linear_num_key_heads"),
        value_heads=size(raw, "linear_num_value_heads"),
        key_dim=size(raw, "linear_key_head_dim"),
        value_dim=size(raw, "linear_value_head_dim"),
        conv_width=size(raw, "linear_conv_kernel_dim"),
    )
    if recurrence.value_heads % recurrence.key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    return replace(config, recurrence=recurrence)


def _refine_with_experts(config: ModelConfig, raw: Keys) -> ModelConfig:
    config = qwen.with_experts(_refine(config, raw), raw)
    return replace(config, own=_Own(size(raw, "shared_expert_intermediate_size")))


def _count_matrices(config: ModelConfig, layer: int, tp_size: int) -> Matrices:
    module = f"model.layers.{layer}"
    sizes = config.recurrence
    if sizes and layer in config.recurrent_layers:
        values = sizes.value_heads * sizes.value_dim
        rows = {"qkv": sizes.channels, "z": values, "b": sizes.value_heads, "a": sizes.value_heads}
        if config.family == "qwen3_next":
            rows = {"qkvz": sizes.channels + values, "ba": 2 * sizes.value_heads}
        a_row = config.hidden / shares_of(config, tp_size)
        counts = {
            f"{module}.linear_attn.in_proj_{name}": round(rows[name] * a_row) for name in rows
        }
        counts[f"{module}.linear_attn.out_proj"] = values * config.hidden // tp_size
    else:
        counts = config.attention_matrices(layer, tp_size)
        counts[f"{module}.self_attn.q_proj"] *= 2
    if not config.has_experts(layer):
        return counts | config.mlp_matrices(f"{module}.mlp", config.intermediate, tp_size)
    counts |= config.expert_matrices(f"{module}.mlp.gate", f"{module}.mlp.experts", tp_size)
    counts |= config.mlp_matrices(f"{module}.mlp.shared_expert", config.own.shared_expert, tp_size)
    return counts | {f"{module}.mlp.shared_expert_gate": config.hidden}


class _GatedAttention(Attention):
    """q_proj has each head's query and then its gate. Here, all gates come before all queries."""

    def __init__(self, load: Loader, layer: int) -> None:
        super().__init__(load, layer, normed_heads=True)

    def load_projections(self, load: Loader) -> Matrix:
        queries = load.own(self.queries)
        self._widths = queries, queries + 2 * load.own(self.keys)
        with_gates = self.queries._replace(each=2 * self.queries.each)
        order = torch.arange(2 * queries).view(-1, 2, self.queries.each).transpose(0, 1).flip(0)

        def rows(kind: str, *inputs: int) -> Blocks:
            both = load.rows(self.module, kind, *inputs, q_proj=with_gates)
            kv = load.rows(self.module, kind, *inputs, k_proj=self.keys, v_proj=self.keys)
            return join_rows(reorder_rows(both, order.flatten()), kv)

        hidden = load.config.hidden
        bias = torch.cat(list(rows("bias"))) if load.config.attention_bias else None
        return load.kernels.matrix(sum(self._widths), hidden, rows("weight", hidden), bias)

    def store_kv(self, x: Rows) -> Rows:
        gate, qkv = self.kernels.split(self.kernels.linear(x, self.projections), *self._widths)
        self.store_projected(qkv)
        return gate, qkv

    def attend(self, stored: Rows) -> Rows:
        gate, qkv = stored
        return self.kernels.attend(qkv, self.layer, gate=gate)


class _DeltaRule(RecurrentMixer):
    def __init__(self, load: Loader, layer: int) -> None:
        module = f"model.layers.{layer}.linear_attn"
        super().__init__(load, layer, module)
        self.load_recurrence(load, (self.keys, self.keys, self.values))
        # This norm's weight is stored as it is, and serves every head.
        norm = load.weights.get(f"{module}.norm.weight", self.sizes.value_dim)
        self.load_norm(norm.repeat(load.own(self.heads)), self.sizes.value_dim, gate_first=False)
        read = self._read_by_head if load.config.family == "qwen3_next" else self._read_by_kind
        large, small = read(load)
        self._widths = 2 * load.own(self.keys) + load.own(self.values), load.own(self.values)
        self._heads = load.own(self.heads)
        # Checkpoints often quantize only the first of these, so they stay two matrices.
        self._qkv_gate = load.kernels.matrix(sum(self._widths), load.config.hidden, large)
        self._betas_steps = load.kernels.matrix(2 * self._heads, load.config.hidden, small)

    def store_kv(self, x: Rows) -> Rows:
        k = self.kernels
        qkv, gate = k.split(k.linear(x, self._qkv_gate), *self._widths)
        betas, steps = k.split(k.linear(x, self._betas_steps), self._heads, self._heads)
        return k.recur(qkv, steps, betas, self.layer, self.weights), gate

    def _read_by_kind(self, load: Loader) -> tuple[Blocks, Blocks]:
        module, hidden = self.module, load.config.hidden
        sections = (self.keys, self.keys, self.values)
        qkv = load.sections(f"{module}.in_proj_qkv.weight", sections, hidden)
        gate = load.rows(module, "weight", hidden, in_proj_z=self.values)
        small = load.rows(module, "weight", hidden, in_proj_b=self.heads, in_proj_a=self.heads)
        return join_rows(*qkv, gate), small

    def _read_by_head(self, load: Loader) -> tuple[Blocks, Blocks]:
        """Qwen3-Next has all rows of one key head together. Here they are sorted by their kind."""
        sizes = self.sizes
        ratio = sizes.value_heads // sizes.key_heads

        def by_kind(name: str, *widths: int) -> Blocks:
            shares = self.keys.pieces
            outputs = ShardedDimension(shares, sizes.key_heads // shares * sum(widths))
            heads = torch.arange(load.own(outputs)).view(-1, sum(widths))
            order = torch.cat([kind.flatten() for kind in heads.split_with_sizes(widths, 1)])
            rows = load.rows(self.module, "weight", load.config.hidden, **{name: outputs})
            return reorder_rows(rows, order)

        values = ratio * sizes.value_dim
        large = by_kind("in_proj_qkvz", sizes.key_dim, sizes.key_dim, values, values)
        return large, by_kind("in_proj_ba", ratio, ratio)


def _feed_forward(load: Loader, layer: int) -> FeedForward:
    config = load.config
    module = f"model.layers.{layer}.mlp"
    if not config.has_experts(layer):
        return Mlp(load, module)
    routed = RoutedExperts(load, f"{module}.experts", router_weights(load, f"{module}.gate"))
    shared = Mlp(load, f"{module}.shared_expert", width=config.own.shared_expert)
    gate = load.weights.get(f"{module}.shared_expert_gate.weight", 1, config.hidden)
    return Mixture(load, routed, shared, load.kernels.matrix(1, config.hidden, [gate]))


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> PreNormLayer:
        mixer = _DeltaRule if index in load.config.recurrent_layers else _GatedAttention
        return PreNormLayer(load, index, mixer(load, index), _feed_forward(load, index))

    return Decoder(load, layer)


_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_WITH_EXPERTS = _DEFAULTS | {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
# transformers ignores the last two, but other servers' code for these models does not.
_REQUIRED = {"hidden_act": "silu", "attn_output_gate": True, "output_gate_type": "swish"}
_DENSE = Family(
    "qwen3_5",
    ("qwen3_5_text",),
    ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
    _build,
    defaults=_DEFAULTS
    | {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    ignored=("mlp_bias", "sliding_window", *GEMMA_KEYS),
    translate=_translate,
    required=_REQUIRED,
    supports=("partial_rotary_factor",),
    layer_types=(FULL, LINEAR),
    refine=_refine,
    norm_offset=1,
    count_matrices=_count_matrices,
)
FAMILIES = (
    _DENSE,
    replace(
        _DENSE,
        name="qwen3_5_moe",
        model_types=("qwen3_5_moe_text",),
        architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
        defaults=_WITH_EXPERTS
        | {
            "intermediate_size": 512,  # No layer is dense, so its configs leave this out.
            "num_hidden_layers": 40,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
        required=_REQUIRED
        | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        refine=_refine_with_experts,
    ),
    replace(
        _DENSE,
        name="qwen3_next",
        model_types=("qwen3_next",),
        architectures=("Qwen3NextForCausalLM",),
        defaults=_WITH_EXPERTS
        | {
            "vocab_size": 151936,
            "intermediate_size": 5632,
            "num_hidden_layers": 48,
            "num_experts": 512,
            "num_experts_per_tok": 10,
        },
        refine=_refine_with_experts,
    ),
)
