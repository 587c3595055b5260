"""What a checkpoint's config.json says, whichever family it is of. `models/reading.py` reads it."""

from baton.engine.loading.config.keys import read_json
from baton.engine.loading.config.model import (
    GATED,
    CountMatrices,
    Experts,
    Indexer,
    Latent,
    Matrices,
    ModelConfig,
)
from baton.engine.loading.config.rope import Rope
from baton.engine.loading.config.schemes import BITS, Quantization, Scheme, Values
from baton.engine.loading.config.state import IndexKeys, Kv, Latents, Recurrence, State

__all__ = [
    "BITS",
    "GATED",
    "CountMatrices",
    "Experts",
    "IndexKeys",
    "Indexer",
    "Kv",
    "Latent",
    "Latents",
    "Matrices",
    "ModelConfig",
    "Quantization",
    "Recurrence",
    "Rope",
    "Scheme",
    "State",
    "Values",
    "read_json",
]
