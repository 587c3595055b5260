"""A checkpoint's config.json. What Baton cannot run exactly is refused by name."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from protocol.errors import StartupError

_ROPE_KINDS = ("default", "linear", "llama3")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    low_turns: float = 0.0
    high_turns: float = 0.0
    original_context: int = 0

    def __str__(self) -> str:
        scaling = "" if self.kind == "default" else f" x{self.factor}"
        blend = f" ({self.low_turns}, {self.high_turns}, {self.original_context})" if self.kind == "llama3" else ""
        return f"{self.kind} theta={self.theta}{scaling}{blend}"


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
    family: str = "llama"
    window: int = 0
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None
    """For the window layers, if they have one of their own."""
    score_divisor: float | None = None
    """Attention scores are divided by its square root, if not by that of `head_dim`."""

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * self.head_dim * (self.heads + self.kv_heads) + 3 * self.intermediate)
        return self.layers * layer + self.vocab_size * self.hidden * (1 if self.tied_embeddings else 2)

    @property
    def architecture(self) -> str:
        """Everything but `rope` that decides what the same weights compute."""
        sizes = (self.layers, self.hidden, self.intermediate, self.heads, self.kv_heads, self.head_dim, self.vocab_size)
        words = [self.family, "x".join(map(str, sizes)), f"eps={self.norm_eps}"]
        if self.window_layers:
            full = ",".join(str(layer) for layer in range(self.layers) if layer not in self.window_layers)
            words.append(f"window={self.window} full-layers=[{full}]")
        if self.window_rope:
            words.append(f"window-rope=[{self.window_rope}]")
        if self.score_divisor:
            words.append(f"score-divisor={self.score_divisor}")
        return " ".join(words)

    def rope_of(self, layer: int) -> Rope:
        return self.window_rope if self.window_rope and layer in self.window_layers else self.rope


@dataclass(frozen=True)
class _Family:
    """How transformers reads one family's config.json."""

    name: str
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    defaults: dict[str, Any] = field(default_factory=dict)
    """For keys that are absent. A null is not: it turns a window off."""
    ignored: tuple[str, ...] = ()
    """Keys that mean something only in other families."""
    activation: tuple[str, str] = ("hidden_act", "silu")


_GEMMA_KEYS = ("sliding_window_pattern", "rope_local_base_freq", "query_pre_attn_scalar")
_FAMILIES = (
    _Family("llama", ("llama",), ("LlamaForCausalLM",), ignored=("sliding_window", "layer_types", *_GEMMA_KEYS)),
    _Family(
        "mistral",
        ("mistral", "ministral"),
        ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"),
        defaults={
            "vocab_size": 32000,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
        ignored=("attention_bias", "mlp_bias", *_GEMMA_KEYS),
    ),
    _Family(
        "gemma3",
        ("gemma3_text",),
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        ignored=("mlp_bias",),
        activation=("hidden_activation", "gelu_pytorch_tanh"),
    ),
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({error}); restore it or download the model again") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; restore it or download the model again")
    return content


def read_config(path: Path) -> ModelConfig:
    try:
        family, raw = _text_model(read_json(path))
        _refuse_unsupported(family, raw)
        heads = _size(raw, "num_attention_heads")
        rope, window_rope = _read_ropes(raw)
        config = ModelConfig(
            vocab_size=_size(raw, "vocab_size"),
            hidden=_size(raw, "hidden_size"),
            intermediate=_size(raw, "intermediate_size"),
            layers=_size(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=_size(raw, "num_key_value_heads", heads),
            head_dim=_size(raw, "head_dim", _size(raw, "hidden_size") // heads),
            context=_size(raw, "max_position_embeddings", 2048),
            rope=rope,
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            tied_embeddings=_flag(raw, "tie_word_embeddings"),
            attention_bias=_flag(raw, "attention_bias"),
            mlp_bias=_flag(raw, "mlp_bias"),
            dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
            family=family.name,
            window_rope=window_rope,
            score_divisor=_size(raw, "query_pre_attn_scalar") if "query_pre_attn_scalar" in family.defaults else None,
        )
        if config.heads % config.kv_heads or config.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if window_layers := _window_layers(raw, config.layers):
            config = replace(config, window=_size(raw, "sliding_window"), window_layers=window_layers)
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


def _text_model(raw: dict[str, Any]) -> tuple[_Family, dict[str, Any]]:
    """The family, and its text model's keys with the defaults filled in and the nulls left out."""
    name = (raw.get("architectures") or [raw["model_type"]])[0]
    family = next((family for family in _FAMILIES if name in family.architectures + family.model_types), None)
    if family is None:
        known = ", ".join(architecture for family in _FAMILIES for architecture in family.architectures)
        raise StartupError(f"architecture {name} is not supported; choose one of {known}")
    if name.endswith("ForConditionalGeneration"):
        whole_model = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
        text = {key: value for key, value in raw["text_config"].items() if key != "tie_word_embeddings"}
        raw = text | {key: raw[key] for key in whole_model if raw.get(key) is not None}
        if (kind := raw.get("model_type", family.model_types[0])) not in family.model_types:
            raise StartupError(f"text model {kind} is not supported; choose a {name} with {family.model_types[0]}")
    given = (family.defaults | raw).items()
    return family, {key: value for key, value in given if value is not None and key not in family.ignored}


def _refuse_unsupported(family: _Family, raw: dict[str, Any]) -> None:
    if "quantization_config" in raw:
        method = raw["quantization_config"].get("quant_method", "unnamed")
        raise StartupError(f"quantization {method} is not supported; choose a 16-bit or 32-bit checkpoint")
    key, activation = family.activation
    if raw.get(key, activation) != activation:
        raise StartupError(f"activation {raw[key]} is not supported; choose a {family.name} that uses {activation}")
    for key in _UNSUPPORTED:
        if raw.get(key, False) is not False:
            raise StartupError(f"{key} is not supported; choose a model whose config.json does not set it")


def _window_layers(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    if "layer_types" in raw:
        if unknown := [kind for kind in raw["layer_types"] if kind not in (_FULL, _SLIDING)]:
            raise StartupError(f"layer type {unknown[0]} is not supported; choose a model with {_FULL} or {_SLIDING}")
        if len(raw["layer_types"]) != layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return tuple(layer for layer, kind in enumerate(raw["layer_types"]) if kind == _SLIDING)
    if "sliding_window_pattern" in raw:
        return tuple(layer for layer in range(layers) if (layer + 1) % _size(raw, "sliding_window_pattern"))
    return tuple(range(layers)) if "sliding_window" in raw else ()


def _read_ropes(raw: dict[str, Any]) -> tuple[Rope, Rope | None]:
    """The model's RoPE, and that of its window layers if they have their own."""
    parameters, scaling, theta = raw.get("rope_parameters", {}), raw.get("rope_scaling", {}), raw.get("rope_theta", 1e4)
    by_layer_type = parameters.keys() & {_FULL, _SLIDING}
    if parameters and bool(by_layer_type) != ("rope_local_base_freq" in raw):
        raise ValueError(f"rope_parameters must {'not ' if by_layer_type else ''}be given for each layer type")
    if "rope_local_base_freq" not in raw:
        return _read_rope(raw, scaling or parameters, theta), None
    full, sliding = (parameters.get(kind) or {} for kind in (_FULL, _SLIDING))
    return _read_rope(raw, full | scaling, theta), _read_rope(raw, sliding, raw["rope_local_base_freq"])


def _read_rope(raw: dict[str, Any], given: dict[str, Any], default_theta: float) -> Rope:
    kind = given.get("rope_type") or given.get("type") or "default"
    if given.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)) != 1 or raw.get("rope_interleaved"):
        kind = "partial or interleaved"
    if kind not in _ROPE_KINDS:
        raise StartupError(f"RoPE type {kind} is not supported; choose a model with {' or '.join(_ROPE_KINDS)} RoPE")
    theta = float(given.get("rope_theta") or default_theta)
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, float(given["factor"]))
    factor, low, high = (float(given[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    return Rope(kind, theta, factor, low, high, _size(given, "original_max_position_embeddings"))
