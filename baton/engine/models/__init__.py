"""Models. Each is written against `Kernels` and knows nothing of serving.

families/   one file for each family: its config.json, and its layers
reading     the keys of config.json that families share
loader      one rank's part of each weight
layers, experts, latent, indexer, recurrent     the parts that families are built from
"""

from baton.engine.kernels import Kernels
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.quantizing import QuantizingWeights
from baton.engine.loading.weights import Weights
from baton.engine.models.families import every_family
from baton.engine.models.layers import Decoder
from baton.engine.models.loader import Loader
from baton.engine.models.reading import read_config

__all__ = ["load_model", "read_config"]


def load_model(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    """Load one rank's part of a model.

    Keep the result for as long as it runs, since the CPU kernels refer to its weights by address.
    """
    if config.quantization and config.quantization.at_load:
        weights = QuantizingWeights(weights, config, kernels.device)
    (family,) = (family for family in every_family() if family.name == config.family)
    return family.build(Loader(config, weights, kernels, context, family.norm_offset))
