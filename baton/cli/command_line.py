"""Splitting a command line into its flags, as vLLM would. `options.py` then gives them meaning."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from baton.cli.commands import COMMANDS, BenchCommand, Command
from baton.cli.parser import UsageError, build_parser
from baton.cli.spellings.rules import MODEL_NAMES
from baton.cli.spellings.translate import Given, flags_of, not_taken

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(=.*)?", re.DOTALL)
"""A flag's name, then any keys within its JSON, then any value."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TAKE_SEVERAL = ("--api-key", "--served-model-name")
_HOLD_SECRETS = ("--api-key", "--cluster-secret", "--hf-token", "--admin-api-key")
_NO_MODEL = (
    "the last word after {} is neither a folder nor a name such as org/name, "
    "and is not shown; put MODEL first"
)


def split(arguments: Sequence[str]) -> tuple[type[Command], list[Given], list[str]]:
    """Return the command, its flags in order, and what is wrong with any other words."""
    if not arguments or arguments[0] not in COMMANDS:
        # argparse would repeat a later word in its error, and that may be a key.
        build_parser().parse_args([word.partition("=")[0] for word in arguments[:1]] or ["--help"])
    kind = COMMANDS[arguments[0]]
    if list(arguments[:2]) == ["bench", "serve"] and "--model" in arguments:
        arguments = ["bench", *arguments[2:]]  # This was `vllm bench serve`.
    words = _usual_spelling(arguments)
    for name, *rest in filter(None, map(str.split, words)):
        if rest and name.replace("_", "-") in _HOLD_SECRETS:
            raise UsageError(f"{name} and its value must be two words, or be joined by =")
    found, unknown = build_parser(kind).parse_known_args(words)
    givens: list[Given] = found.givens
    problems = [
        not_taken(kind, word.partition("=")[0]) for word in unknown if _is_flag(word, words)
    ]
    if unknown and not problems:
        problems.append(_stray_word(kind, unknown[0], words))
    return kind, givens, problems


def settle_model(kind: type[Command], givens: list[Given], in_file: list[Given]) -> list[str]:
    """Keep a key from being taken for the model, and the model for a key. Return any doubts.

    In `--api-key KEY org/name`, the last word is the model, unless there is another.
    """
    if "MODEL" not in flags_of(kind) or kind is BenchCommand:
        return []
    for before, given in pairwise(givens):
        follows_secret = before.name in _HOLD_SECRETS and given.name == "MODEL"
        if follows_secret and not _may_be_a_model(given.value):
            givens.remove(given)
            return [_NO_MODEL.format(before.name)]
    if any(given.name in MODEL_NAMES for given in (*in_file, *givens)):
        return []
    for place, given in enumerate(givens):
        if given.name not in _TAKE_SEVERAL or len(given.words) < 2:
            continue
        *words, last = given.words
        if _may_be_a_model(last):
            givens[place : place + 1] = [given._replace(words=words), Given("MODEL", [last])]
            break
        if "/" in last:
            return [_NO_MODEL.format(given.name)]
    return []


def _usual_spelling(arguments: Sequence[str]) -> list[str]:
    """Turn underscores into hyphens, and `--flag.key value` into `--flag '{"key": value}'`."""
    words = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for word in remaining:
        parts = _FLAG.fullmatch(word)
        if parts is None:
            words.append(word)
            continue
        name, keys, value = parts[1].replace("_", "-"), parts[2], parts[3] or ""
        if keys:
            insert(objects, [name, *keys.split(".")[1:]], value[1:] or next(remaining, ""))
        else:
            words.append(name + value)
    return words + [f"{name}={json.dumps(value)}" for name, value in objects.items()]


def insert(tree: dict[str, Any], keys: list[str], text: str) -> None:
    """Put a value, which is JSON or else text, at a dotted flag's place in `tree`."""
    for key in keys[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    tree[keys[-1]] = text
    with suppress(ValueError):
        tree[keys[-1]] = json.loads(text)


def _is_flag(word: str, words: list[str]) -> bool:
    """Whether an unknown word can be named as a flag. After a secret's flag, it may be a secret."""
    return word.startswith("--") or (word.startswith("-") and not _follows_secret(word, words))


def _follows_secret(word: str, words: list[str]) -> bool:
    flags = [each for each in words if each.startswith("-") or each == word]
    return any(
        after == word and before.partition("=")[0] in _HOLD_SECRETS
        for before, after in pairwise(flags)
    )


def _stray_word(kind: type[Command], word: str, words: list[str]) -> str:
    if any(each.partition("=")[0] in _HOLD_SECRETS for each in words):
        return f"`baton {kind.name}` got a word that belongs to no flag; it may be a secret, so it is not shown"
    return not_taken(kind, word)


def _may_be_a_model(word: str) -> bool:
    return os.path.isdir(os.path.expanduser(word)) or bool(_HUB_NAME.fullmatch(word))
