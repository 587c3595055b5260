"""Splitting a command line into its flags, as vLLM would. `options.py` then gives them meaning."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from baton.cli.commands import COMMANDS, Command
from baton.cli.parser import build_parser
from baton.cli.spellings.translate import Given, flags_of, not_taken

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(=.*)?", re.DOTALL)
"""A flag's name, then any keys within its JSON, then any value."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TAKE_SEVERAL = ("--api-key", "--served-model-name")
_HOLD_SECRETS = ("--api-key", "--cluster-secret", "--hf-token", "--admin-api-key")


def split(arguments: Sequence[str]) -> tuple[type[Command], list[Given], list[str]]:
    """Return the command, its flags in order, and what is wrong with any other words."""
    if not arguments or arguments[0] not in COMMANDS:
        # argparse would repeat a later word in its error, and that may be a key.
        build_parser().parse_args([word.partition("=")[0] for word in arguments[:1]] or ["--help"])
    kind = COMMANDS[arguments[0]]
    words = _usual_spelling(arguments)
    found, unknown = build_parser(kind).parse_known_args(words)
    givens: list[Given] = found.givens
    problems = [
        not_taken(kind, word.partition("=")[0]) for word in unknown if _is_flag(word, words)
    ]
    if unknown and not problems:
        problems.append(_stray_word(kind, unknown[0], words))
    if "MODEL" in flags_of(kind):
        problems += _take_back_model(givens)
    return kind, givens, problems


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
            _insert(objects, [name, *keys.split(".")[1:]], value[1:] or next(remaining, ""))
        else:
            words.append(name + value)
    return words + [f"{name}={json.dumps(value)}" for name, value in objects.items()]


def _insert(tree: dict[str, Any], keys: list[str], text: str) -> None:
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


def _take_back_model(givens: list[Given]) -> list[str]:
    """In `--api-key KEY org/name`, the last word is the model, unless there is another."""
    if any(given.name in ("MODEL", "--model", "--model-path") for given in givens):
        return []
    for place, given in enumerate(givens):
        if given.name not in _TAKE_SEVERAL or len(given.words) < 2:
            continue
        *words, last = given.words
        if os.path.isdir(os.path.expanduser(last)) or _HUB_NAME.fullmatch(last):
            givens[place : place + 1] = [given._replace(words=words), Given("MODEL", [last])]
            return []
        if last.startswith(("/", "./", "../", "~")):
            return [
                f"the last word after {given.name} is no folder; if it is no model, put MODEL first"
            ]
    return []
