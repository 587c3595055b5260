"""Llama, and Mistral, which adds only a window: that is the page layout's business."""

from engine.config import ModelConfig
from engine.kernels import Kernels, Rows
from engine.models.layers import Attention, Decoder, Loader, Mlp
from engine.weights import Weights


def llama(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    return Decoder(Loader(config, weights, kernels, context), LlamaLayer)


class LlamaLayer:
    def __init__(self, load: Loader, layer: int) -> None:
        self._kernels, self._eps = load.kernels, load.config.norm_eps
        self._attention_norm = load.norm(f"model.layers.{layer}.input_layernorm")
        self._attention = Attention(load, layer)
        self._mlp_norm = load.norm(f"model.layers.{layer}.post_attention_layernorm")
        self._mlp = Mlp(load, layer, "silu")

    def store_kv(self, hidden: Rows) -> Rows:
        return self._attention.store_kv(self._kernels.rms_norm(hidden, self._attention_norm, self._eps))

    def finish(self, hidden: Rows, qkv: Rows) -> None:
        self._attention.out.add_to(hidden, self._attention.attend(qkv))
        self._mlp.down.add_to(hidden, self._mlp.gated(self._kernels.rms_norm(hidden, self._mlp_norm, self._eps)))
