"""Gemma 3's text model, which norms what goes into each half of a layer and also what comes out."""

from collections.abc import Callable
from dataclasses import replace

import torch

from baton.engine.kernels import Rows
from baton.engine.loading.config.keys import size
from baton.engine.models.family import Family
from baton.engine.models.layers import Attention, Decoder, Layer, Mlp
from baton.engine.models.loader import Loader
from baton.protocol.errors import StartupError


class GemmaLayer:
    def __init__(self, load: Loader, layer: int, attention: Attention) -> None:
        module = f"model.layers.{layer}"
        self.kernels = load.kernels
        self.eps = load.config.norm_eps
        self._attention = attention
        self._mlp = Mlp(load, f"{module}.mlp", "gelu_tanh")
        self._before_attention = load.norm(f"{module}.input_layernorm")
        self._after_attention = load.norm(f"{module}.post_attention_layernorm")
        self._before_mlp = load.norm(f"{module}.pre_feedforward_layernorm")
        self._after_mlp = load.norm(f"{module}.post_feedforward_layernorm")

    def store_kv(self, hidden: Rows) -> Rows:
        normed = self.kernels.rms_norm(hidden, self._before_attention, self.eps)
        return self._attention.store_kv(normed)

    def finish(self, hidden: Rows, stored: Rows) -> None:
        k = self.kernels
        attended = self._attention.out(self._attention.attend(stored))
        k.add_rms_norm(hidden, attended, self._after_attention, self.eps)
        k.add_rms_norm(hidden, self.feed_forward(hidden), self._after_mlp, self.eps)

    def feed_forward(self, hidden: Rows) -> Rows:
        normed = self.kernels.rms_norm(hidden, self._before_mlp, self.eps)
        return self._mlp.down(self._mlp.gated(normed))


def gemma_decoder(load: Loader, layer: Callable[[int], Layer], logit_cap: float = 0) -> Decoder:
    if load.kernels.row_dtype == torch.float16:
        raise StartupError(
            f"Gemma's activations overflow float16 on {load.kernels.device}; use --dtype bfloat16"
        )
    return Decoder(load, layer, embedding_scale=load.config.hidden**0.5, logit_cap=logit_cap)


def _build(load: Loader) -> Decoder:
    def layer(index: int) -> GemmaLayer:
        return GemmaLayer(load, index, Attention(load, index, normed_heads=True))

    return gemma_decoder(load, layer)


GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
FAMILIES = (
    Family(
        "gemma3",
        ("gemma3_text",),
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        _build,
        defaults=GEMMA_DEFAULTS
        | {
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        },
        ignored=("mlp_bias",),
        required={"hidden_activation": "gelu_pytorch_tanh"},
        refine=lambda config, raw: replace(
            config, score_divisor=size(raw, "query_pre_attn_scalar")
        ),
        norm_offset=1,
    ),
)
