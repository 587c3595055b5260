"""DeepSeek V3, V3.2 and GLM-5: latent attention, sparse in the last two, and experts after the first few layers.

Their multi-token layer is never read.
"""

from engine.config import ModelConfig
from engine.kernels import Kernels
from engine.models.experts import feed_forward
from engine.models.indexer import Chooser
from engine.models.latent import LatentAttention
from engine.models.layers import Decoder, PreNormLayer
from engine.models.loader import Loader
from engine.weights import Weights


def deepseek(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    load = Loader(config, weights, kernels, context)
    chooser = Chooser(load)

    def make_layer(load: Loader, layer: int) -> PreNormLayer:
        return PreNormLayer(load, layer, LatentAttention(load, layer, chooser), feed_forward(load, layer))

    return Decoder(load, make_layer)
