"""Model families. Each is written against `Kernels` and knows nothing of serving."""

from baton.engine.kernels import Kernels
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.quantizing import QuantizingWeights
from baton.engine.loading.weights import Weights
from baton.engine.models.deepseek import deepseek
from baton.engine.models.gemma3 import gemma3
from baton.engine.models.layers import Decoder
from baton.engine.models.llama import llama
from baton.engine.models.qwen import qwen2, qwen3

_FAMILIES = {
    "llama": llama,
    "mistral": llama,
    "gemma3": gemma3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "deepseek_v3": deepseek,
    "deepseek_v32": deepseek,
    "glm_moe_dsa": deepseek,
}


def load_model(config: ModelConfig, weights: Weights, kernels: Kernels, context: int) -> Decoder:
    """Load one rank's part of a model.

    Keep the result for as long as it runs, since the CPU kernels refer to its weights by address.
    """
    if config.quantization and config.quantization.at_load:
        weights = QuantizingWeights(weights, config, kernels.device)
    return _FAMILIES[config.family](config, weights, kernels, context)
