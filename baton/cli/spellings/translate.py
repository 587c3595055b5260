"""From flags in anyone's spelling to the text of Baton's own, with every notice and refusal."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple

from baton.cli.commands import COMMANDS, BenchCommand, Command, StatusCommand
from baton.cli.spellings import table
from baton.cli.spellings.meaning import THE_VALUE, Line, Meaning, Spelling, same_as, spellings
from baton.settings import Flag, values

_LONGEST_NAME = 60
_SERVE, _BENCH = spellings(table.SERVE), spellings(table.BENCH)


class Given(NamedTuple):
    """One flag as the user gave it, on the command line or in a file."""

    name: str
    """It has its dashes in front, or else is "MODEL"."""
    words: Sequence[str]
    place: str = ""
    """Its file and line, if it is from a file."""

    @property
    def label(self) -> str:
        return f"{self.place}: {self.name[2:]}" if self.place else self.name


class Text(NamedTuple):
    text: str
    source: str
    """What an error about the text should blame."""


@dataclass
class Translation:
    texts: dict[Flag, Text] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)


def spellings_of(kind: type[Command]) -> dict[str, Spelling]:
    if kind is StatusCommand:
        return {}
    if kind is not BenchCommand:
        return _SERVE
    own = {f"--{flag.name}" for flag in kind.flags() if kind.name in flag.commands}
    return {name: each for name, each in _SERVE.items() if name not in own} | _BENCH


def flags_of(kind: type[Command]) -> dict[str, Flag]:
    """Return a command's own flags by their names, with the `--no-` forms and "MODEL"."""
    flags = {f"--{flag.name}": flag for flag in kind.flags() if not flag.positional_only}
    flags |= {f"--no-{flag.name}": flag for flag in kind.flags() if flag.parse is values.boolean}
    for flag in kind.flags():
        if flag.positional_help:
            flags["MODEL"] = flag
    return flags


def translate(kind: type[Command], givens: Sequence[Given]) -> Translation:
    """No notice or refusal repeats a value, since any may be a secret."""
    result = Translation()
    line = {given.name: ",".join(given.words) for given in givens}
    meanings = [(given, _meaning(kind, given, line)) for given in givens]
    # What was worked out from several flags, and so has a notice, overrides those flags.
    for given, meaning in sorted(meanings, key=lambda pair: bool(pair[1].notice)):
        if meaning.refusal:
            result.refusals.append(f"{given.label}: {meaning.refusal}")
        elif meaning.notice:
            result.notices[given.name] = f"{given.label}: {meaning.notice}"
        for name, value in meaning.flags.items():
            _set(kind, name, ",".join(given.words) if value == THE_VALUE else value, given, result)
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


def _meaning(kind: type[Command], given: Given, line: Line) -> Meaning:
    if spelling := spellings_of(kind).get(given.name):
        return spelling.meaning(",".join(given.words), line)
    if given.name.startswith("--no-"):
        return same_as(f"--{given.name.removeprefix('--no-')}", "false")
    return same_as(given.name, THE_VALUE if given.words else "true")


def _set(kind: type[Command], name: str, text: str, given: Given, result: Translation) -> None:
    flag = flags_of(kind).get(name)
    if name != "MODEL" and not name.startswith("--"):
        result.variables[name] = text
    elif flag is not None:
        earlier = result.texts.get(flag)
        result.texts[flag] = Text(
            _joined(flag, earlier.text, text) if earlier else text, given.label
        )
    elif not given.place:  # One file can serve every role, so each skips the others' keys.
        result.refusals.append(not_taken(kind, given.name))


def _joined(flag: Flag, earlier: str, later: str) -> str:
    """The value of a flag that is given twice."""
    if flag.repeats:
        return f"{earlier},{later}"
    if flag.key == "extra_body":
        try:
            return json.dumps(json.loads(earlier) | json.loads(later))
        except (ValueError, TypeError):
            return ""  # This is then refused as no JSON object.
    return later
