"""From flags in anyone's spelling to the text of Baton's own, with every notice and refusal."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

from baton.cli.commands import COMMANDS, BenchCommand, Command, StatusCommand
from baton.cli.spellings import table
from baton.cli.spellings.meaning import THE_VALUE, Line, Meaning, Spelling, same_as, spellings
from baton.settings import Flag, values

_LONGEST_NAME = 60
_OF_A_WORKER = {"--nnodes", "--node-rank"}
"""A worker has these itself, and the table's rows are for the commands that do not."""
_SERVE, _BENCH = spellings(table.SERVE), spellings(table.BENCH)


class Given(NamedTuple):
    """One flag as the user gave it, on the command line or in a file."""

    name: str
    """It has its dashes in front, or else is "MODEL"."""
    words: Sequence[str]
    place: str = ""
    """Its file and line, if it is from a file."""

    @property
    def value(self) -> str:
        return ",".join(self.words)

    @property
    def label(self) -> str:
        return f"{self.place}: {self.name[2:]}" if self.place else self.name


class Text(NamedTuple):
    text: str
    source: str
    """What an error about the text should blame."""
    is_from_file: bool = False


@dataclass
class Translation:
    texts: dict[Flag, Text] = field(default_factory=dict)
    variables: dict[str, Text] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)


def spellings_of(kind: type[Command]) -> dict[str, Spelling]:
    if kind is StatusCommand:
        return {}
    own = {f"--{flag.name}" for flag in kind.flags() if kind.name in flag.commands}
    if kind is BenchCommand:
        return {name: each for name, each in _SERVE.items() if name not in own} | _BENCH
    return {name: each for name, each in _SERVE.items() if name not in own & _OF_A_WORKER}


def flags_of(kind: type[Command]) -> dict[str, Flag]:
    """Return a command's own flags by their names, with the `--no-` forms and "MODEL"."""
    flags = {f"--{flag.name}": flag for flag in kind.flags() if not flag.positional_only}
    flags |= {f"--no-{flag.name}": flag for flag in kind.flags() if flag.parse is values.boolean}
    for flag in kind.flags():
        if flag.positional_help:
            flags["MODEL"] = flag
    return flags


def translate(kind: type[Command], in_file: list[Given], on_line: list[Given]) -> Translation:
    """No notice or refusal repeats a value, since any may be a secret."""
    given_again = {_identity(kind, given) for given in on_line}
    in_file = [given for given in in_file if _identity(kind, given) not in given_again]
    line: dict[str, str] = {}
    for given in (*in_file, *_variables(kind), *on_line):
        line.pop(given.name, None)
        line[given.name] = given.value

    result = Translation()
    meanings = [(given, _meaning(kind, given, line)) for given in (*in_file, *on_line)]
    for given, meaning in sorted(meanings, key=lambda pair: pair[1].rank):
        if meaning.refusal:
            result.refusals.append(f"{given.label}: {meaning.refusal}")
        elif meaning.notice:
            result.notices[given.name] = f"{given.label}: {meaning.notice}"
        is_from_file = bool(given.place) and meaning.rank <= 0
        for name, value in meaning.flags.items():
            text = Text(given.value if value == THE_VALUE else value, given.label, is_from_file)
            _set(kind, name, text, given, result)
    return result


def not_taken(kind: type[Command], name: str) -> str:
    """Say that a command has no such flag, and what to do about it."""
    takers = [each.name for each in COMMANDS.values() if name in flags_of(each)]
    shown = [each for each, flag in flags_of(kind).items() if flag.is_shown_in(kind.name)]
    if takers:
        cure = f"it is a flag of `baton {takers[-1]}`"
    elif near := get_close_matches(name[:_LONGEST_NAME], [*shown, *spellings_of(kind)], 1):
        cure = f"did you mean {near[0]}?"
    else:
        cure = f"see `baton {kind.name} --help`"
    return f"`baton {kind.name}` does not take {name[:_LONGEST_NAME]}; {cure}"


def _identity(kind: type[Command], given: Given) -> object:
    """This is equal for the spellings of one flag, and for a switch and its opposite."""
    name = given.name.replace("--no-", "--", 1)
    spelling = spellings_of(kind).get(name)
    return id(spelling.rule) if spelling else name


def _variables(kind: type[Command]) -> list[Given]:
    texts = ((name, os.environ.get(flag.variable)) for name, flag in flags_of(kind).items())
    return [Given(name, [text]) for name, text in texts if text]


def _meaning(kind: type[Command], given: Given, line: Line) -> Meaning:
    if spelling := spellings_of(kind).get(given.name):
        return spelling.meaning(given.value, line)
    if given.name.startswith("--no-"):
        return same_as(f"--{given.name.removeprefix('--no-')}", "false")
    return same_as(given.name, THE_VALUE if given.words else "true")


def _set(kind: type[Command], name: str, text: Text, given: Given, result: Translation) -> None:
    flag = flags_of(kind).get(name)
    if name != "MODEL" and not name.startswith("--"):
        result.variables[name] = text
    elif flag is not None:
        earlier = result.texts.get(flag)
        if earlier is None or earlier.is_from_file > text.is_from_file:
            result.texts[flag] = text
        elif earlier.is_from_file == text.is_from_file:
            result.texts[flag] = _joined(flag, earlier, text)
    elif not given.place:  # One file can serve every role, so each skips the others' keys.
        result.refusals.append(not_taken(kind, given.name))


def _joined(flag: Flag, earlier: Text, later: Text) -> Text:
    """The value of a flag that is given twice, or that two others have set."""
    if flag.repeats:
        return later._replace(text=f"{earlier.text},{later.text}")
    if flag.key == "extra_body" and earlier.source != later.source:
        with suppress(ValueError, TypeError):
            return later._replace(
                text=json.dumps(json.loads(earlier.text) | json.loads(later.text))
            )
        return later._replace(text="")  # This is then refused as no JSON object.
    return later
