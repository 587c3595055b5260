"""Reading each library's `quantization_config`. What Baton cannot compute is refused by name."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from baton.engine.loading.config.keys import Keys, blaming, read_json, read_optional, size
from baton.engine.loading.config.schemes import (
    PROJECTIONS,
    Quantization,
    Rule,
    Scheme,
    Values,
    at_load,
)
from baton.protocol.errors import StartupError

SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Some checkpoints name their quantization only in such a file, beside config.json."""

_VALUES: dict[tuple[str, int], Values] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 4): "fp4",
    ("float", 8): "fp8",
}
_NVFP4 = Scheme("fp4", 16, scale_bits=8)
_MXFP4 = Scheme("fp4", 32, scale_bits=8)
_MXFP8 = Scheme("fp8", 32, scale_bits=8)
_MODELOPT = {
    "FP8": Scheme("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8"),
    "FP8_PB_WO": Scheme("fp8", 128, 128, scale_bits=32),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W4A8_NVFP4_FP8": _NVFP4,
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4,
    "W8A16": Scheme("int8"),
    "W8A8_SQ_PER_CHANNEL": Scheme("int8"),
    "W4A16_AWQ": Scheme("int4", 128, scale_bits=32),
    "W4A8_AWQ": Scheme("int4", 128, scale_bits=32),
}
_COMPRESSED_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


def read_quantization(raw: Keys, folder: Path, asked_for: str | None) -> Quantization | None:
    """`raw` has config.json's keys, and `asked_for` is the value of `--quantization`."""
    stored = _stored(raw, folder)
    if stored is None:
        return at_load(asked_for) if asked_for else None
    if asked_for and any(scheme.values != asked_for for scheme in stored.schemes):
        raise StartupError(
            f"--quantization {asked_for} is for a 16-bit checkpoint, and this one is {stored}; leave the flag out"
        )
    return stored


def stored_quantization(folder: Path) -> Quantization | None:
    """Return the quantization of a checkpoint, or of the text model inside it."""
    raw = read_json(folder / "config.json")
    with blaming(folder / "config.json"):
        return _stored(raw, folder) or _stored(raw.get("text_config") or {}, folder)


def _stored(raw: Keys, folder: Path) -> Quantization | None:
    given = raw.get("quantization_config") or raw.get("compression_config")
    for name, method in SIDE_FILES.items():
        if not given and (beside := read_optional(folder / name)):
            given = {"quant_method": method} | beside.get("quantization", beside)
    if not given:
        return None
    keys = {key: value for key, value in given.items() if value is not None}
    method = str(keys.get("quant_method", "modelopt" if "quant_algo" in keys else "unnamed"))
    method = "modelopt" if method.startswith("modelopt") else method.lower()
    if method not in _READERS:
        _refuse(method)
    return _READERS[method](keys)


def _fp8(keys: Keys) -> Quantization:
    _require(keys, "fp8", fmt=("e4m3", "float8_e4m3fn"), expert_dtype=("fp8",))
    _require(keys, "fp8", activation_scheme=("dynamic", "static"))
    scheme = Scheme("fp8")
    if block := keys.get("weight_block_size"):
        scheme = _in_blocks("fp8", block, "weight_block_size")
    wide = _names(keys, "modules_to_not_convert") + _names(keys, "ignored_layers")
    return Quantization("fp8", (Rule(PROJECTIONS, scheme),), wide)


def _mxfp4(keys: Keys) -> Quantization:
    return Quantization(
        "mxfp4", (Rule(("experts",), _MXFP4),), _names(keys, "modules_to_not_convert")
    )


def _awq(keys: Keys) -> Quantization:
    _require(keys, "awq", version=("gemm",), format=("gemm",), bits=(4,), w_bit=(4,))
    group = _group(keys, "q_group_size" if "q_group_size" in keys else "group_size", 128)
    rule = Rule(PROJECTIONS, Scheme("int4", group, zero_points=True))
    return Quantization("awq", (rule,), _names(keys, "modules_to_not_convert"))


def _gptq(keys: Keys) -> Quantization:
    formats = ("gptq", "gptq_v2")
    _require(keys, "gptq", checkpoint_format=formats, format=formats, pack_dtype=("int32",))
    _require(keys, "gptq", is_marlin_format=(False,), adapter=({},), rotation=("",))

    def scheme(keys: Keys) -> Scheme:
        values = _values("gptq", "int", size(keys, "bits"))
        group, zero_points = _group(keys, "group_size", 128), not keys.get("sym", True)
        reordered = bool(keys.get("desc_act")) and not keys.get("static_groups")
        return Scheme(values, group, zero_points=zero_points, reordered=reordered)

    # GPTQModel's `dynamic` maps "+:" and a pattern to other settings, and "-:" and one to none.
    rules = []
    wide: list[str] = []
    for pattern, changes in keys.get("dynamic", {}).items():
        modules = _checked(("re:" + pattern.removeprefix("+:").removeprefix("-:"),))
        if pattern.startswith("-:"):
            wide += modules
        else:
            rules.append(Rule(modules, scheme(keys | changes)))
    rules.append(Rule(PROJECTIONS + ("lm_head",) * bool(keys.get("lm_head")), scheme(keys)))
    is_v2 = "gptq_v2" in (keys.get("checkpoint_format"), keys.get("format"))
    return Quantization("gptq", tuple(rules), tuple(wide), zero_offset=0 if is_v2 else 1)


def _compressed_tensors(keys: Keys) -> Quantization | None:
    method = "compressed-tensors"
    _require(keys.get("sparsity_config") or {}, f"{method}' sparsity", format=("dense",))
    if keys.get("transform_config"):
        _refuse(f"{method} with a transform_config")
    rules = []
    for group in keys.get("config_groups", {}).values():
        if not group.get("weights"):
            continue  # Only activations or the KV are quantized.
        stored_as = {"format": group.get("format") or keys.get("format", "dense")}
        _require(stored_as, method, format=_COMPRESSED_FORMATS)
        targets = _names(group, "targets")
        modules = targets + (*PROJECTIONS, "lm_head") * ("Linear" in targets)
        modules += ("embed_tokens",) * ("Embedding" in targets)
        rules.append(Rule(modules, _compressed_scheme(group["weights"])))
    # A rule that names modules goes before one that names their class.
    rules.sort(key=lambda rule: "Linear" in rule.modules)
    return Quantization(method, tuple(rules), _names(keys, "ignore")) if rules else None


def _compressed_scheme(weights: Keys) -> Scheme:
    method = "compressed-tensors"
    keys = {key: value for key, value in weights.items() if value is not None}
    _require(keys, method, strategy=("tensor", "channel", "group", "tensor_group", "block"))
    values = _values(method, keys.get("type", "int"), size(keys, "num_bits", 8))
    zero_points = not keys.get("symmetric", True)
    if zero_points and values.startswith("fp"):
        _refuse(f"{method} with asymmetric {values}")
    if keys.get("strategy") == "block":
        scheme = _in_blocks(values, keys["block_structure"], "block_structure")
        return scheme._replace(zero_points=zero_points)
    reordered = keys.get("actorder") in (True, "group", "dynamic")
    group = _group(keys, "group_size", -1)
    scheme = Scheme(values, group, zero_points=zero_points, reordered=reordered)
    return next((each for each in (_NVFP4, _MXFP4, _MXFP8) if scheme[:2] == each[:2]), scheme)


def _modelopt(keys: Keys) -> Quantization | None:
    def scheme(keys: Keys) -> Scheme:
        algorithm = str(keys["quant_algo"]).upper()
        if algorithm not in _MODELOPT:
            _refuse(f"modelopt with quant_algo {algorithm}")
        usual = _MODELOPT[algorithm]
        group = size(keys, "group_size", 0, least=0) if usual.columns else 0
        if not group:
            return usual
        return usual._replace(columns=group, rows=group if usual.rows > 1 else 1)

    if "quant_algo" not in keys:
        return None  # Only the KV is quantized.
    if keys["quant_algo"] == "MIXED_PRECISION":
        layers = keys["quantized_layers"].items()
        rules = tuple(Rule((_in_text_model(name),), scheme(own)) for name, own in layers)
    else:
        # In config.json, the group's size is spelled as compressed-tensors has it.
        groups = [group["weights"] for group in keys.get("config_groups", {}).values()]
        group_size = {"group_size": groups[0].get("group_size") or 0} if groups else {}
        rules = (Rule((*PROJECTIONS, "lm_head"), scheme(group_size | keys)),)
    return Quantization("modelopt", rules, _names(keys, "exclude_modules") + _names(keys, "ignore"))


_READERS: dict[str, Callable[[Keys], Quantization | None]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
}


def _values(method: str, kind: str, bits: int) -> Values:
    if (kind, bits) not in _VALUES:
        _refuse(f"{method} with {bits}-bit {kind} weights")
    return _VALUES[kind, bits]


def _in_blocks(values: Values, block: list[int], key: str) -> Scheme:
    rows, columns = (size({key: length}, key) for length in block)
    return Scheme(values, columns, rows, scale_bits=32)


def _group(keys: Keys, key: str, default: int) -> int:
    """Read a group's size, for which -1 means a whole row."""
    return max(0, size(keys, key, default, least=-1))


def _names(keys: Keys, key: str) -> tuple[str, ...]:
    return _checked(tuple(map(_in_text_model, keys.get(key) or ())))


def _checked(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression: {error}") from None
    return patterns


def _in_text_model(name: str) -> str:
    return name.replace("language_model.", "")


def _require(keys: Keys, method: str, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        value = keys.get(key, values[0])
        if (value.lower() if isinstance(value, str) else value) not in values:
            _refuse(f"{method} with {key} {value}")


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"quantization {what} is not supported; choose a 16-bit checkpoint, or one of 4 or 8 bits in "
        "FP8, MXFP4, compressed-tensors, AWQ, GPTQ or ModelOpt's format"
    )
