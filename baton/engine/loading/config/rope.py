"""The kinds of RoPE.

Both the old spelling (`rope_scaling`, `rope_theta`) and the new (`rope_parameters`) are read.
"""

import math
from dataclasses import dataclass, replace

from baton.engine.loading.config.keys import Keys, positive, size
from baton.protocol.errors import StartupError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class Rope:
    """One kind of RoPE and its parameters, from which `models/rope.py` computes a table."""

    kind: str
    theta: float
    factor: float = 1.0
    low_turns: float = 0.0
    high_turns: float = 0.0
    """Waves that turn more often than this within the original context stay as they are.

    Those below `low_turns` are stretched by `factor`.
    """
    original_context: int = 0
    amplitude: float = 1.0
    """The cosines and sines are multiplied by this."""
    whole_dims: bool = True
    """If set, YaRN's blend begins and ends at whole dimensions."""
    share: float = 1.0
    """This share of a head's dimensions turn.

    They are the first ones, and have all frequencies among them. But the "proportional" kind has a
    whole head's pairs and frequencies, of which the slow ones stand still.
    """

    def dimensions(self, head_dim: int) -> int:
        """How many of a head's first dimensions the table covers. The kind "none" has no table."""
        if self.kind == "none":
            return 0
        return head_dim if self.kind == "proportional" else int(head_dim * self.share)

    def __str__(self) -> str:
        words = [f"{self.kind} theta={self.theta}"]
        if self.kind != "default":
            words.append(f"x{self.factor}")
        if self.original_context:
            words.append(f"({self.low_turns}, {self.high_turns}, {self.original_context})")
        if self.kind == "yarn":
            words.append(f"amplitude={self.amplitude:.9g} truncate={self.whole_dims}")
        if self.share != 1:
            words.append(f"share={self.share}")
        return " ".join(words)

    @property
    def reach(self) -> int:
        """The number of positions that YaRN is set up for.

        Qwen's long-context configs give their length nowhere else.
        """
        return int(self.original_context * self.factor) if self.kind == "yarn" else 0


def read_ropes(raw: Keys, partial: bool) -> tuple[Rope, Rope | None]:
    """Return the model's RoPE, and that of its window layers if they have their own.

    Unless `partial`, the family turns whole heads.
    """
    parameters = raw.get("rope_parameters", {})
    scaling = raw.get("rope_scaling", {})
    theta = raw.get("rope_theta", 1e4)
    by_layer_type = parameters.keys() & {FULL, SLIDING}
    if parameters and bool(by_layer_type) != ("rope_local_base_freq" in raw):
        must = "must not" if by_layer_type else "must"
        raise ValueError(f"rope_parameters {must} be given for each layer type")
    if "rope_local_base_freq" not in raw:
        return _read_rope(raw, scaling or parameters, theta, partial), None
    full = parameters.get(FULL) or {}
    sliding = parameters.get(SLIDING) or {}
    rope = _read_rope(raw, full | scaling, theta, partial)
    window_rope = _read_rope(raw, sliding, raw["rope_local_base_freq"], partial)
    return rope, window_rope


def score_gain(raw: Keys, rope: Rope) -> float:
    """Return the factor that `mscale_all_dim` puts on latent attention's scores.

    It applies to their unrotated part too.
    """
    given = raw.get("rope_scaling") or raw.get("rope_parameters", {})
    return _yarn_gain(rope.factor, given.get("mscale_all_dim") or 0) ** 2


def _read_rope(raw: Keys, given: Keys, default_theta: float, partial: bool) -> Rope:
    kind = given.get("rope_type") or given.get("type") or "default"
    share = positive(raw | given, "partial_rotary_factor", 1)
    if share > 1:
        raise ValueError("partial_rotary_factor must be at most 1")
    if (share != 1 and not partial and kind != "proportional") or raw.get("rope_interleaved"):
        kind = "partial or interleaved"
    return replace(_read_kind(raw, given, kind, default_theta), share=share)


def _read_kind(raw: Keys, given: Keys, kind: str, default_theta: float) -> Rope:
    if kind not in _KINDS:
        raise StartupError(
            f"RoPE type {kind} is not supported; choose a model with {' or '.join(_KINDS)} RoPE"
        )
    theta = positive(given, "rope_theta", default_theta)
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, positive(given, "factor"))
    if kind == "proportional":
        return Rope(kind, theta, positive(given, "factor", 1))
    context = size(raw, "max_position_embeddings", 2048)
    # As in transformers, this key at the top level outranks the one among RoPE's parameters.
    original = size(given | raw, "original_max_position_embeddings", context)
    if kind == "llama3":
        factor = positive(given, "factor")
        low = positive(given, "low_freq_factor")
        high = positive(given, "high_freq_factor")
        return Rope(kind, theta, factor, low, high, original)
    factor = context / original if given["factor"] is None else positive(given, "factor")
    amplitude = _yarn_gain(factor, 1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = _yarn_gain(factor, given["mscale"]) / _yarn_gain(
            factor, given["mscale_all_dim"]
        )
    turns = positive(given, "beta_slow", 1), positive(given, "beta_fast", 32)
    amplitude = positive(given, "attention_factor", amplitude)
    return Rope(kind, theta, factor, *turns, original, amplitude, bool(given.get("truncate", True)))


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
