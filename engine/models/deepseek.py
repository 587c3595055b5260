"""DeepSeek V3: latent attention, and experts after the first few layers. Its multi-token layer is never read."""

from engine.config import ModelConfig
from engine.kernels import Kernels
from engine.models.experts import feed_forward
from engine.models.latent import LatentAttention
from engine.models.layers import Decoder, PreNormLayer
from engine.models.loader import Loader
from engine.weights import Weights


def deepseek_v3(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    return Decoder(Loader(config, weights, kernels, context), _layer)


def _layer(load: Loader, layer: int) -> PreNormLayer:
    return PreNormLayer(load, layer, LatentAttention(load, layer), feed_forward(load, layer))
