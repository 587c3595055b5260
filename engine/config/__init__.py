"""A checkpoint's config.json. What Baton cannot run exactly is refused by name."""

from engine.config.keys import read_json
from engine.config.model import Experts, Indexer, Latent, ModelConfig
from engine.config.reading import read_config
from engine.config.rope import Rope

__all__ = ["Experts", "Indexer", "Latent", "ModelConfig", "Rope", "read_config", "read_json"]
