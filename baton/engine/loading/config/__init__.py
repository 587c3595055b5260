"""A checkpoint's config.json. What Baton cannot run exactly is refused by name."""

from baton.engine.loading.config.keys import read_json
from baton.engine.loading.config.model import Experts, Indexer, Latent, ModelConfig
from baton.engine.loading.config.reading import read_config
from baton.engine.loading.config.rope import Rope
from baton.engine.loading.config.schemes import BITS, Quantization, Scheme, Values

__all__ = [
    "BITS",
    "Experts",
    "Indexer",
    "Latent",
    "ModelConfig",
    "Quantization",
    "Rope",
    "Scheme",
    "Values",
    "read_config",
    "read_json",
]
