"""From the command line and BATON_* variables to a command's typed settings, and back."""

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from baton.cli.commands import COMMANDS, BenchCommand, Command
from baton.cli.parser import UsageError, build_parser
from baton.settings import Flag, flags_in

_LONGEST_QUOTE = 200


def parse(arguments: Sequence[str]) -> Command:
    """Return the chosen command with its settings, or raise an error that names the cure."""
    given, unknown = build_parser().parse_known_args(arguments or ["--help"])
    kind = COMMANDS[given.command]
    if unknown:
        raise _unknown_flag(kind, unknown[0])
    command = _build(kind, _read_flags(kind, vars(given)))
    try:
        command.check()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return command


def as_variables(settings: Command, child: str) -> dict[str, str]:
    """Return the variables that hand `settings` on to the command named `child`.

    A child gets its settings by its environment, because `ps` would show a secret in a flag.
    """
    variables = {}
    for flag, value in settings.flag_values().items():
        if child in flag.commands and value not in (None, ()):
            variables[flag.variable] = ",".join(map(str, value)) if flag.repeats else str(value)
    return variables


def _unknown_flag(kind: type[Command], argument: str) -> UsageError:
    name = argument.partition("=")[0]
    known = [f"--{flag.name}" for flag in kind.flags() if flag.is_shown_in(kind.name)]
    near = difflib.get_close_matches(name, known, 1)
    cure = f"did you mean {near[0]}?" if near else f"see `baton {kind.name} --help`"
    return UsageError(f"`baton {kind.name}` does not take {name}; {cure}")


def _build(kind: type[Command], values: Mapping[Flag, Any]) -> Command:
    """Put each value in the field that declared its flag."""
    parts = {}
    for name, part in kind.parts().items():
        flags = [flag for flag in flags_in(part) if flag.file_for is None]
        parts[name] = part(**{flag.key: values.get(flag, flag.default) for flag in flags})
    if kind is BenchCommand:
        unflagged = _read_flags(kind, {})
        changed = {flag: value for flag, value in values.items() if value != unflagged[flag]}
        return BenchCommand(**parts, changed=changed)
    return kind(**parts)


def _read_flags(kind: type[Command], given: Mapping[str, Any]) -> dict[Flag, Any]:
    """Return the value of every flag that the command takes. `given` is what argparse collected."""
    values = {flag: _read_flag(flag, given.get(flag.key), kind.name) for flag in kind.flags()}
    for flag in list(values):
        if flag.file_for is None:
            continue
        secret = flag.file_for
        from_file = values.pop(flag)
        if from_file and values[secret]:
            raise UsageError(
                f"give either a {secret.name.replace('-', ' ')} or its file, not both; see also {secret.variable}"
            )
        values[secret] = from_file or values[secret]
    return values


def _read_flag(flag: Flag, given: object, command: str) -> Any:
    """Read one flag's value from the command line, or else its variable, or else its default."""
    if flag.positional_only and not given:
        given = None
    if given is not None:
        text = ",".join(given) if isinstance(given, list) else str(given)
        return _parse_text(flag, text, source=f"--{flag.name}")
    variable = os.environ.get(flag.variable)
    # An empty variable counts as unset. But an empty key or secret is more likely a mistake than a
    # wish for none, so it goes on to be refused.
    if variable or (variable == "" and flag.secret):
        return _parse_text(flag, variable, source=flag.variable)
    if flag.other_variable and os.environ.get(flag.other_variable):
        return _parse_text(flag, os.environ[flag.other_variable], source=flag.other_variable)
    return flag.default_for(command)


def _parse_text(flag: Flag, text: str, source: str) -> Any:
    if flag.json_list and text.startswith("["):
        text = text.strip("[]").replace('"', "")
    try:
        if flag.repeats:
            return tuple(flag.parse(part.strip()) for part in text.split(","))
        return flag.parse(text)
    except ValueError as error:
        quote = "" if flag.secret else f", not {text[:_LONGEST_QUOTE]!r}"
        raise UsageError(f"{source} {error}{quote}") from None
