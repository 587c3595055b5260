"""The flags whose meaning depends on what is in their value, or on other flags."""

import json
import os
from collections.abc import Callable
from typing import Any

from baton.cli.spellings.meaning import (
    THE_DEFAULT,
    Line,
    Meaning,
    ignored,
    last_given,
    refused,
    same_as,
)

MODEL_NAMES = ("MODEL", "--model", "--model-path")
_TP_NAMES = ("--tensor-parallel-size", "-tp", "--tp", "--tp-size")
_DRAFT_NAMES = ("--speculative-draft-model-path", "--speculative-draft-model")
_NO_SUCH_DRAFTS = ignored(
    "Baton has no such drafts, which change only the speed; it has --speculative ngram and draft"
)


def data_parallel(copies: str, line: Line) -> Meaning:
    """`--flex N`. With `--enable-expert-parallel` there is one copy, so N multiplies
    `--tensor-parallel-size`. With `--enable-dp-attention` it is ignored, as it adds no cards."""
    tp_size = last_given(line, *_TP_NAMES) or "1"
    if not (copies.isdecimal() and tp_size.isdecimal()):
        return refused("it and the tensor-parallel size must be whole numbers")
    if int(copies) == 1 or "--enable-dp-attention" in line:
        return ignored("it adds no copy of the model")
    if "--enable-expert-parallel" in line or "-ep" in line:
        ranks = str(int(copies) * int(tp_size))
        notice = f"the one copy of the model is split by --tensor-parallel-size {ranks}"
        return Meaning({"--tensor-parallel-size": ranks}, notice, rank=1)
    return same_as("--flex")


def speculative_config(text: str, line: Line) -> Meaning:
    """The methods `ngram` and `draft_model` become `--speculative` and its flags. Others, such as
    `mtp` and `eagle3`, are ignored, since they change only the speed. So is a `model` with no
    `method`, which may be of either kind."""
    config = _json_object(text)
    if config is None:
        return refused("it must be a JSON object")
    method, model = str(config.get("method")).lower(), config.get("model")
    if "ngram" in (method, model) or method == "ngram_gpu":
        flags = {"--speculative": "ngram"}
    elif method == "draft_model" and model:
        flags = {"--speculative": "draft", "--speculative-model": str(model)}
    else:
        return _NO_SUCH_DRAFTS
    if tokens := config.get("num_speculative_tokens"):
        flags["--speculative-tokens"] = str(tokens)
    return Meaning(flags)


def structured_outputs(text: str, line: Line) -> Meaning:
    """Ignored if it only chooses a `backend`, since grammars always use llguidance. Otherwise
    refused: use a request's `response_format`, and `--reasoning-parser`."""
    if (_json_object(text) or {}).keys() == {"backend"}:
        return ignored("grammars always use llguidance")
    return refused("use a request's response_format, and --reasoning-parser")


def speculative_algorithm(name: str, line: Line) -> Meaning:
    """`NGRAM` is `--speculative ngram`, and `STANDALONE` is `--speculative draft` with the draft
    model's path. Others, such as `EAGLE`, are ignored, since they change only the speed."""
    model = last_given(line, *_DRAFT_NAMES)
    if name.upper() == "NGRAM":
        return same_as("--speculative", "ngram")
    if name.upper() == "STANDALONE" and model:
        return Meaning({"--speculative": "draft", "--speculative-model": model})
    return _NO_SUCH_DRAFTS


def tokenizer(name: str, line: Line) -> Meaning:
    """Ignored if it is MODEL. Otherwise refused: put that tokenizer's files in a copy of the
    model's folder."""
    if name == last_given(line, *MODEL_NAMES):
        return ignored("it is the model's own")
    return refused("put that tokenizer's files in a copy of the model's folder")


def priority_scheduling(_: str, line: Line) -> Meaning:
    """Ignored with `--schedule-low-priority-values-first`. Otherwise refused, since Baton serves
    the lowest `priority` first."""
    if "--schedule-low-priority-values-first" in line:
        return ignored("a request's priority always counts")
    return refused(
        "Baton serves the lowest priority first; have clients negate theirs, "
        "and add --schedule-low-priority-values-first"
    )


def dataset_name(name: str, line: Line) -> Meaning:
    """`random` is the default, and `timed_trace` is any `--dataset-path`, in Mooncake's format.
    Others are refused: use `--turns`, `--phases` or `--random-prefix-len`."""
    if name == "timed_trace":
        return ignored("--dataset-path is always a trace in Mooncake's format")
    if name != "random":
        return refused("use random, perhaps with --turns or --phases, or a trace by --dataset-path")
    notice = "without a rate or --max-concurrency, Baton keeps 8 requests open, and vLLM all"
    is_paced = "--request-rate" in line or "--max-concurrency" in line
    return Meaning({"--dataset-path": THE_DEFAULT}, "" if is_paced else notice, rank=1)


def result_dir(folder: str, line: Line) -> Meaning:
    """The folder of `--result-filename`. It must exist."""
    path = os.path.join(folder, line.get("--result-filename", "baton-bench.json"))
    return Meaning({"--result-filename": path}, rank=1)


def in_body(field: str) -> Callable[[str, Line], Meaning]:
    """Make the rule for a flag of `vllm bench serve` that sets one field of each request."""

    def rule(text: str, line: Line) -> Meaning:
        try:
            return same_as("--extra-body", json.dumps({field: json.loads(text)}))
        except ValueError:
            return refused("it must be a number or JSON")

    rule.__doc__ = f"Adds `{field}` to `--extra-body`."
    return rule


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
