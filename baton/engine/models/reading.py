"""From config.json to a `ModelConfig`, by the keys that families share.

What Baton cannot run exactly is refused by name.
"""

from dataclasses import replace
from pathlib import Path

from baton.engine.loading.config.keys import Keys, flag, read_json, size
from baton.engine.loading.config.model import ModelConfig
from baton.engine.loading.config.quantization import read_quantization
from baton.engine.loading.config.rope import FULL, LINEAR, SLIDING, read_ropes
from baton.engine.models.families import every_family
from baton.engine.models.family import Family
from baton.protocol.errors import StartupError

_UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "dual_chunk_attention_config",
    "per_layer_config",
)


def read_config(path: Path, quantization: str | None = None) -> ModelConfig:
    """`quantization` is the value of `--quantization`."""
    try:
        family, raw = _text_model(read_json(path))
        _refuse_unsupported(family, raw)
        heads = size(raw, "num_attention_heads")
        rope, window_rope = read_ropes(raw, partial="partial_rotary_factor" in family.supports)
        config = ModelConfig(
            vocab_size=size(raw, "vocab_size"),
            hidden=size(raw, "hidden_size"),
            intermediate=size(raw, "intermediate_size"),
            layers=size(raw, "num_hidden_layers"),
            heads=heads,
            kv_heads=size(raw, "num_key_value_heads", heads),
            head_dim=size(raw, "head_dim", max(1, size(raw, "hidden_size") // heads)),
            context=max(size(raw, "max_position_embeddings", 2048), rope.reach),
            rope=rope,
            norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
            tied_embeddings=flag(raw, "tie_word_embeddings"),
            attention_bias=flag(raw, "attention_bias"),
            mlp_bias=flag(raw, "mlp_bias"),
            dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "float32"),
            family=family.name,
            window_rope=window_rope,
            quantization=read_quantization(raw, path.parent, quantization),
            count_matrices=family.count_matrices,
        )
        config = family.refine(_with_layer_types(config, family, raw), raw)
        _check_sizes(config)
    except KeyError as error:
        raise StartupError(
            f"{path} lacks {error}; restore it or download the model again"
        ) from None
    except (TypeError, ValueError, AttributeError) as error:
        raise StartupError(
            f"{path} is not a valid config ({error}); restore it or download the model again"
        ) from None
    return config


def _text_model(raw: Keys) -> tuple[Family, Keys]:
    """Return the family, and its text model's keys with defaults filled in and nulls left out."""
    name = (raw.get("architectures") or [raw["model_type"]])[0]
    family = _family_named(name)
    if name.endswith("ForConditionalGeneration"):
        whole_model = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
        text = dict(raw["text_config"].items())
        text.pop("tie_word_embeddings", None)
        raw = text | {key: raw[key] for key in whole_model if raw.get(key) is not None}
        kind = raw.get("model_type", family.model_types[0])
        if kind not in family.model_types:
            raise StartupError(
                f"text model {kind} is not supported; choose a {name} with {family.model_types[0]}"
            )
    given = {key: value for key, value in (family.defaults | raw).items() if value is not None}
    if family.window_switch and not flag(given, family.window_switch):
        given.pop("sliding_window", None)
    own = {key: value for key, value in given.items() if key not in family.ignored}
    return family, family.translate(own)


def _family_named(name: str) -> Family:
    for family in every_family():
        if name in family.architectures + family.model_types:
            return family
    known = ", ".join(
        architecture for family in every_family() for architecture in family.architectures
    )
    raise StartupError(f"architecture {name} is not supported; choose one of {known}")


def _refuse_unsupported(family: Family, raw: Keys) -> None:
    for key, value in family.required.items():
        if raw.get(key, value) != value:
            raise StartupError(
                f"{key} {raw[key]} is not supported; choose a {family.name} that has "
                f"{'none' if value is None else value}"
            )
    for key in _UNSUPPORTED:
        if raw.get(key, False) is not False and key not in family.supports:
            raise StartupError(
                f"{key} is not supported; choose a model whose config.json does not set it"
            )


def _check_sizes(config: ModelConfig) -> None:
    layers = range(config.layers)
    if config.heads % config.kv_heads or any(config.rotary_dim_of(layer) % 2 for layer in layers):
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        )
    if len(config.recurrent_layers + config.stateless_layers) == config.layers:
        raise StartupError(f"a model with no attention is not supported; choose one with {FULL}")
    if config.recurrence and config.recurrence.key_heads % config.kv_heads:
        raise StartupError(
            f"{config.recurrence.key_heads} recurrent key heads with num_key_value_heads "
            f"{config.kv_heads} are not supported; choose a model in which that divides them"
        )


def _with_layer_types(config: ModelConfig, family: Family, raw: Keys) -> ModelConfig:
    kinds = raw.get("layer_types")
    if kinds is None:
        windowed = _window_layers(family, raw, config.layers)
        kinds = [SLIDING if layer in windowed else FULL for layer in range(config.layers)]
    if unknown := [kind for kind in kinds if kind not in family.layer_types]:
        known = " or ".join(family.layer_types)
        raise StartupError(f"layer type {unknown[0]} is not supported; choose a model with {known}")
    if len(kinds) != config.layers:
        raise ValueError("layer_types must have num_hidden_layers entries")

    def layers_of(wanted: str) -> tuple[int, ...]:
        return tuple(layer for layer, kind in enumerate(kinds) if kind == wanted)

    return replace(
        config,
        window=size(raw, "sliding_window") if SLIDING in kinds else 0,
        window_layers=layers_of(SLIDING),
        recurrent_layers=layers_of(LINEAR),
    )


def _window_layers(family: Family, raw: Keys, layers: int) -> tuple[int, ...]:
    """Find the window layers of a config that does not list each layer's type."""
    if "sliding_window_pattern" in raw:
        pattern = size(raw, "sliding_window_pattern")
        return tuple(layer for layer in range(layers) if (layer + 1) % pattern)
    first = 0
    if "max_window_layers" in family.defaults:
        first = size(raw, "max_window_layers", 0, least=0)
    return tuple(range(first, layers)) if "sliding_window" in raw else ()
