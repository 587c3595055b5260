"""A checkpoint's config.json. What Baton cannot run exactly is refused by name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protocol.errors import StartupError

_ARCHITECTURES = ("LlamaForCausalLM",)
_ROPE_KINDS = ("default", "llama3")


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    low_turns: float = 0.0
    high_turns: float = 0.0
    original_context: int = 0

    def __str__(self) -> str:
        scaling = f" x{self.factor} ({self.low_turns}, {self.high_turns}, {self.original_context})"
        return f"{self.kind} theta={self.theta}" + ("" if self.kind == "default" else scaling)


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    rope: Rope
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str = "float32"

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * self.head_dim * (self.heads + self.kv_heads) + 3 * self.intermediate)
        return self.layers * layer + self.vocab_size * self.hidden * (1 if self.tied_embeddings else 2)

    @property
    def architecture(self) -> str:
        """Everything but RoPE that decides what the same weights compute."""
        sizes = (self.layers, self.hidden, self.intermediate, self.heads, self.kv_heads, self.head_dim, self.vocab_size)
        return f"llama {'x'.join(map(str, sizes))} eps={self.norm_eps}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({error}); restore it or download the model again") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; restore it or download the model again")
    return content


def read_config(path: Path) -> ModelConfig:
    raw = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        _refuse_unsupported(raw)
        heads = _size(raw, "num_attention_heads")
        config = ModelConfig(
            vocab_size=_size(raw, "vocab_size"),
            hidden=_size(raw, "hidden_size"),
            intermediate=_size(raw, "intermediate_size"),
            layers=_size(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=_size(raw, "num_key_value_heads", heads),
            head_dim=_size(raw, "head_dim", _size(raw, "hidden_size") // heads),
            context=_size(raw, "max_position_embeddings", 2048),
            rope=_read_rope(raw),
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            tied_embeddings=_flag(raw, "tie_word_embeddings"),
            attention_bias=_flag(raw, "attention_bias"),
            mlp_bias=_flag(raw, "mlp_bias"),
            dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
        )
        if config.heads % config.kv_heads or config.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}; restore it or download the model again") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"{path} is not a valid config ({error}); restore it or download the model again") from None
    return config


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = raw[key] if default is None else raw.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1:
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return int(value)


def _flag(raw: dict[str, Any], key: str) -> bool:
    if raw.get(key, False) not in (True, False):
        raise ValueError(f"{key} must be true or false, not {raw[key]!r}")
    return bool(raw.get(key))


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    named = raw.get("architectures") or [{"llama": _ARCHITECTURES[0]}.get(kind := raw["model_type"], kind)]
    if named[0] not in _ARCHITECTURES:
        raise StartupError(f"architecture {named[0]} is not supported; choose a {' or '.join(_ARCHITECTURES)} model")
    if "quantization_config" in raw:
        method = raw["quantization_config"].get("quant_method", "unnamed")
        raise StartupError(f"quantization {method} is not supported; choose a 16-bit or 32-bit checkpoint")
    if raw.get("hidden_act", "silu") != "silu":
        raise StartupError(f"activation {raw['hidden_act']} is not supported; choose a model that uses silu")


def _read_rope(raw: dict[str, Any]) -> Rope:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = given.get("rope_type") or given.get("type") or "default"
    if given.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1 or raw.get("rope_interleaved"):
        kind = "partial or interleaved"
    if kind not in _ROPE_KINDS:
        raise StartupError(f"RoPE type {kind} is not supported; choose a model with {' or '.join(_ROPE_KINDS)} RoPE")
    theta = float(given.get("rope_theta") or raw.get("rope_theta", 10000))
    if kind == "default":
        return Rope(kind, theta)
    factor, low, high = (float(given[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return Rope(kind, theta, factor, low, high, _size(given, "original_max_position_embeddings"))
