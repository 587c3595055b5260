"""What Baton must know of a family of models: how to read its config.json, and how to build it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.engine.loading.config import CountMatrices, ModelConfig
from baton.engine.loading.config.keys import Keys
from baton.engine.loading.config.rope import FULL, SLIDING
from baton.engine.models.layers import Decoder
from baton.engine.models.loader import Loader

GEMMA_KEYS = ("sliding_window_pattern", "rope_local_base_freq", "query_pre_attn_scalar")
"""Only Gemma 3 gives these a meaning."""
WINDOW_KEYS = ("sliding_window", "layer_types")


@dataclass(frozen=True)
class Family:
    """One family. Its keys mean what transformers takes them to mean, and so do its defaults.

    The fields from `defaults` to `refine` apply to config.json in their order here.
    """

    name: str
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    build: Callable[[Loader], Decoder]
    defaults: Keys = field(default_factory=dict)
    """These fill in absent keys. A null does not count as absent, since it turns a window off."""
    window_switch: str | None = None
    """Unless this key is true, `sliding_window` means nothing."""
    ignored: tuple[str, ...] = GEMMA_KEYS
    """These keys mean something only in other families."""
    translate: Callable[[Keys], Keys] = lambda raw: raw
    """This gives the family's own spellings the names that `reading.py` knows."""
    required: Keys = field(default_factory=lambda: {"hidden_act": "silu"})
    """Each of these keys must have the given value, or be absent."""
    supports: tuple[str, ...] = ()
    """These keys are refused in other families."""
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    refine: Callable[[ModelConfig, Keys], ModelConfig] = lambda config, raw: config
    """This adds what the family's own keys say."""
    norm_offset: int = 0
    """This is 1 if its checkpoints store each norm's weight minus one."""
    count_matrices: CountMatrices | None = None
    """Memory is planned by this, if the family's matrices are not the usual ones."""
