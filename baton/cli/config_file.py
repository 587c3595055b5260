"""Reading `--config FILE`: vLLM's YAML, with one key for each flag."""

import json
import re

import yaml

from baton.cli.commands import COMMANDS, Command
from baton.cli.parser import UsageError
from baton.cli.spellings.translate import Given, flags_of, not_taken, spellings_of
from baton.settings import values

_MOST_BYTES = 256 << 10
_QUOTED_WORD = re.compile(r" '[^']{3,}'")
"""YAML's errors quote what they stumbled on, which may be part of a key."""


def read_config_file(kind: type[Command], path: str) -> tuple[list[Given], list[str]]:
    """Return the file's flags, and what is wrong with any of its keys."""
    givens, problems = [], []
    lines: dict[str, int] = {}
    for key, value in _entries(path):
        line = key.start_mark.line + 1
        name = "--" + str(key.value).lstrip("-").replace("_", "-")
        try:
            if name in lines:
                raise ValueError(f"{name[2:]} is set on line {lines[name]} already")
            lines[name] = line
            givens += _given(kind, name, value, f"{path}, line {line}")
        except ValueError as error:
            problems.append(f"{path}, line {line}: {error}")
    return givens, problems


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """Nodes keep their lines, and their text as it was typed: a key such as 0123 stays that."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"--config {path} is over {_MOST_BYTES >> 10} KiB")
        for token in yaml.scan(content):
            if isinstance(token, yaml.AliasToken):
                line = token.start_mark.line + 1 if token.start_mark else 1
                raise UsageError(
                    f"{path}, line {line}: write this value out, or quote it; * is an alias"
                )
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = _QUOTED_WORD.sub("", str(error.problem))
        raise UsageError(f"{path}, line {line}: this is not valid YAML ({problem})") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"--config {path} is not YAML in UTF-8 or UTF-16") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UsageError(f"--config {path} must have lines such as `max-model-len: 8192`")
    return root.value if root else []


def _given(kind: type[Command], name: str, node: yaml.Node, place: str) -> list[Given]:
    spelling = spellings_of(kind).get(name)
    flags = (flags_of(each).get(name) for each in (kind, *COMMANDS.values()))
    flag = next(filter(None, flags), None)
    if spelling is None and flag is None:
        raise ValueError(not_taken(kind, name))
    words = _words(node)
    if not words:
        raise ValueError(f"{name[2:]} has no value")
    is_switch = spelling.takes == "nothing" if spelling else flag and flag.parse is values.boolean
    if not is_switch:
        return [Given(name, words, place)]
    try:
        if values.boolean(",".join(words)):
            return [Given(name, [], place)]
    except ValueError as error:
        raise ValueError(f"{name[2:]} {error}") from None
    # As in vLLM, false turns a switch off, and does nothing to one that has no opposite.
    return [] if spelling or name.startswith("--no-") else [Given(f"--no-{name[2:]}", [], place)]


def _words(node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [word for item in node.value for word in _words(item)]
    if isinstance(node, yaml.MappingNode):
        try:
            return [json.dumps(yaml.SafeLoader("").construct_document(node))]
        except (yaml.YAMLError, TypeError):
            raise ValueError("the value must be one that JSON can hold") from None
    return [] if node.tag.endswith(":null") else [node.value]
