"""Which of a model's matrices are quantized and how, whichever library has written them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, NamedTuple

Values = Literal["int4", "int8", "fp4", "fp8"]
BITS: dict[Values, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}

PROJECTIONS = (
    "*_proj",
    "*_proj_with_mqa",
    "in_proj_qkv*",
    "in_proj_z",
    "w1",
    "w2",
    "w3",
    "indexer.wq_b",
    "indexer.wk",
)
"""These are the matrices that a library quantizes unless it is told otherwise."""
VOCABULARY = ("embed_tokens", "embeddings", "lm_head")
_KEPT_WIDE = ("kv_b_proj", "indexer.wk", "indexer.weights_proj", "mlp.gate")
"""These few small matrices are widened as they load, whatever the checkpoint has."""


class Scheme(NamedTuple):
    """How a checkpoint stores one matrix."""

    values: Values
    columns: int = 0
    """This many inputs share a scale. With 0, a whole row does, or the whole matrix."""
    rows: int = 1
    """This many outputs share a scale."""
    zero_points: bool = False
    scale_bits: int = 16
    reordered: bool = False
    """If set, a group's inputs are not neighbours. GPTQ calls this activation order."""

    def bytes_per_weight(self, column_shards: int = 1) -> float:
        """This is in memory, where each row has scales of its own."""
        group, padding = min(self.columns, 128), 0.0
        if self.reordered and group and column_shards > 1:
            # Each rank has a part of every group, which is padded to whole groups of 16.
            group, padding = 16, 15 * column_shards / self.columns
        extra = (self.scale_bits + 8 * self.zero_points) / group if group else 0
        return (BITS[self.values] + extra) * (1 + padding) / 8

    def __str__(self) -> str:
        block = f"{self.rows}x{self.columns}" if self.rows > 1 else self.columns
        groups = f" in groups of {block}" if self.columns else ""
        return self.values + groups + " with zero points" * self.zero_points


class Rule(NamedTuple):
    modules: tuple[str, ...]
    scheme: Scheme


@dataclass(frozen=True)
class Quantization:
    """What config.json, or else `--quantization`, says of a model's matrices.

    For a checkpoint, the names here only serve to plan memory. Its tensors say which modules are
    really quantized, since libraries spell their lists of exceptions in many ways.
    """

    method: str
    rules: tuple[Rule, ...]
    """The first rule that names a module applies to it."""
    left_wide: tuple[str, ...] = ()
    zero_offset: int = 0
    """GPTQ's first format stores each zero point less this."""
    at_load: bool = False
    """If set, the weights come wide and Baton quantizes them."""
    spares_outliers: bool = False
    """If set, the few down projections with the largest outliers are kept twice as wide.

    Such weights mark the inputs that are thousands of times larger than the rest. In SmolLM2, three
    of these matrices would cause half of all the error.
    """

    def sparing(self, down_projections: Sequence[str]) -> "Quantization":
        """Keep the first eighth of these modules wider, which should have the largest outliers."""
        if not self.spares_outliers:
            return self
        spared = tuple(down_projections[: len(down_projections) // 8])
        if _INT4 in self.schemes:
            return replace(self, rules=(Rule(spared, _INT8), *self.rules))
        return replace(self, left_wide=spared)

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules))

    def scheme_of(self, module: str) -> Scheme | None:
        """Return how a module is kept in memory, or None if it is wide."""
        if is_named(module, _KEPT_WIDE + self.left_wide):
            return None
        return next((rule.scheme for rule in self.rules if is_named(module, rule.modules)), None)

    def __str__(self) -> str:
        return f"{' and '.join(map(str, self.schemes))} ({self.method})"


def is_named(module: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern names a module or one that it lies in.

    A pattern is "re:" and a regular expression, or some whole parts of a name, with `*` for any text.
    """
    dotted = f".{module}."
    for pattern in patterns:
        if pattern.startswith("re:"):
            if re.match(pattern[3:], module):
                return True
        elif "*" in pattern:
            if fnmatchcase(dotted, f"*.{pattern}.*"):
                return True
        elif f".{pattern}." in dotted:
            return True
    return False


_INT8 = Scheme("int8", 128)
_INT4 = Scheme("int4", 128, zero_points=True)
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
_AT_LOAD = {
    "int8": (Rule(PROJECTIONS, _INT8), Rule(VOCABULARY, _INT8._replace(columns=32))),
    "int4": (
        Rule(_ATTENTION_INPUTS, _INT4._replace(columns=32)),
        Rule(PROJECTIONS, _INT4),
        Rule(VOCABULARY, _INT8),
    ),
    "fp8": (Rule(PROJECTIONS, Scheme("fp8")),),
}
"""docs/performance.md has the measurements by which these were chosen."""


def at_load(values: str) -> Quantization:
    """Return what `--quantization` asks for."""
    rules = _AT_LOAD[values]
    return Quantization("--quantization", rules, at_load=True, spares_outliers=values != "fp8")
