"""Llama, and Mistral, which adds only a window: that is the page layout's business."""

from engine.config import ModelConfig
from engine.kernels import Kernels
from engine.models.layers import Attention, Decoder, Mlp, PreNormLayer
from engine.models.loader import Loader
from engine.weights import Weights


def llama(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    return Decoder(Loader(config, weights, kernels, context), _layer)


def _layer(load: Loader, layer: int) -> PreNormLayer:
    return PreNormLayer(load, layer, Attention(load, layer), Mlp(load, layer, "silu"))
