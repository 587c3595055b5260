"""Reading `--config FILE`: vLLM's YAML, with one key for each flag."""

import json
import re
from typing import Any

import yaml

from baton.cli.command_line import insert
from baton.cli.commands import COMMANDS, Command, ServeCommand
from baton.cli.parser import UsageError
from baton.cli.spellings.translate import Given, flags_of, not_taken, spellings_of
from baton.settings import values

_MOST_BYTES = 256 << 10
_QUOTED_WORD = re.compile(r" '[^']{3,}'")
"""YAML's errors quote what they stumbled on, which may be part of a key."""


def read_config_file(kind: type[Command], path: str, problems: list[str]) -> list[Given]:
    """Return the file's flags, and add what is wrong with any of its keys to `problems`."""
    givens = []
    lines: dict[str, int] = {}
    objects: dict[str, Any] = {}
    for key, value in _entries(path):
        line = key.start_mark.line + 1
        first, *within = str(key.value).split(".")
        name = "--" + first.lstrip("-").replace("_", "-")
        try:
            if name in lines and not (within and name in objects):
                raise ValueError(f"{name[2:]} is set on line {lines[name]} already")
            lines.setdefault(name, line)
            found = _given(kind, name, value, f"{path}, line {line}")
        except ValueError as error:
            problems.append(f"{path}, line {line}: {error}")
            continue
        if found and within:
            insert(objects, [name, *within], found.value)
        elif found:
            givens.append(found)
    for name, each in objects.items():
        givens.append(Given(name, [json.dumps(each)], f"{path}, line {lines[name]}"))
    return givens


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """Nodes keep their lines, and their text as it was typed: a key such as 0123 stays that."""
    text = _read_text(path)
    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.AliasToken):
                line = token.start_mark.line + 1 if token.start_mark else 1
                raise UsageError(
                    f"{path}, line {line}: write this value out, or quote it; * is an alias"
                )
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = _QUOTED_WORD.sub("", str(error.problem))
        problem += "; the file has a no-break space" * ("\xa0" in text)
        raise UsageError(f"{path}, line {line}: this is not valid YAML ({problem})") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: YAML allows no control character") from None
    except RecursionError:
        raise UsageError(f"--config {path} is YAML that is nested too deeply") from None
    if not roots or not all(isinstance(root, yaml.MappingNode) for root in roots):
        raise UsageError(f"--config {path} must have lines such as `max-model-len: 8192`")
    return [entry for root in roots for entry in root.value]


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"--config {path} is over {_MOST_BYTES >> 10} KiB")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8; save the file so") from None
    # PyYAML refuses a tab at a line's end, where nobody can see it.
    return "\n".join(line.rstrip() for line in text.splitlines()) + "\n"


def _given(kind: type[Command], name: str, node: yaml.Node, place: str) -> Given | None:
    spelling = spellings_of(kind).get(name)
    flags = (flags_of(each).get(name) for each in (kind, *COMMANDS.values()))
    flag = next(filter(None, flags), None)
    words = _words(node)
    if spelling is None and flag is None:
        if name in spellings_of(ServeCommand):
            return None  # `baton status` has no use for it.
        # A word that stands alone may be a secret that has slipped from its place.
        raise ValueError(not_taken(kind, name) if words else "this is no flag with a value")
    if not words:
        if flag and (flag.secret or flag.key.endswith("_file")):
            raise ValueError(f"{name[2:]} has no value")
        return None
    is_switch = spelling.takes == "nothing" if spelling else flag and flag.parse is values.boolean
    if not is_switch:
        return Given(name, words, place)
    try:
        if values.boolean(",".join(words)):
            return Given(name, [], place)
    except ValueError as error:
        raise ValueError(f"{name[2:]} {error}") from None
    # As in vLLM, false turns a switch off, and does nothing to one that has no opposite.
    return None if spelling or name.startswith("--no-") else Given(f"--no-{name[2:]}", [], place)


def _words(node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [word for item in node.value for word in _words(item)]
    if isinstance(node, yaml.MappingNode):
        try:
            return [json.dumps(yaml.SafeLoader("").construct_document(node))]
        except (yaml.YAMLError, TypeError):
            raise ValueError("the value must be one that JSON can hold") from None
    is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
    if is_plain and node.value and node.end_mark.line > node.start_mark.line:
        raise ValueError("the value runs on into the next line; check that one's indent and colon")
    return [] if node.tag.endswith(":null") else [node.value]
