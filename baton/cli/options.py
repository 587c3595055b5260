"""From the command line, BATON_* variables and a config file to a command's settings, and back."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from baton.cli.command_line import settle_model, split
from baton.cli.commands import BenchCommand, Command
from baton.cli.parser import CONFIG_VARIABLE, UsageError
from baton.cli.spellings.meaning import THE_DEFAULT
from baton.cli.spellings.translate import Given, Text, translate
from baton.settings import Flag, flags_in

_LONGEST_QUOTE = 200


def parse(arguments: Sequence[str], notify: Callable[[str], object] = lambda _: None) -> Command:
    """Return the chosen command with its settings, or raise an error that names every cure.

    `notify` hears of each flag that is ignored. Those such as --hf-token go into the environment.
    """
    kind, givens, problems = split(arguments)
    in_file = _read_file(kind, givens, problems)
    on_line = [given for given in givens if given.name != "--config"]
    problems += settle_model(kind, on_line, in_file)
    translation = translate(kind, in_file, on_line)
    problems += translation.refusals
    values = _read_flags(kind, translation.texts, problems)
    if problems:
        raise UsageError(*dict.fromkeys(problems))
    command = _build(kind, values)
    try:
        command.check()
    except ValueError as error:
        raise UsageError(str(error)) from None
    for name, given in translation.variables.items():
        if not (given.is_from_file and name in os.environ):
            os.environ[name] = given.text
    for notice in translation.notices.values():
        notify(notice)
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


def _read_file(kind: type[Command], givens: Sequence[Given], problems: list[str]) -> list[Given]:
    paths = [given.value for given in givens if given.name == "--config"]
    if len(paths) > 1:
        raise UsageError("--config may be given only once")
    if not (paths or os.environ.get(CONFIG_VARIABLE)):
        return []

    from baton.cli.config_file import read_config_file  # Few starts need YAML.

    return read_config_file(kind, paths[0] if paths else os.environ[CONFIG_VARIABLE], problems)


def _build(kind: type[Command], values: Mapping[Flag, Any]) -> Command:
    """Put each value in the field that declared its flag."""
    parts = {}
    for name, part in kind.parts().items():
        flags = [flag for flag in flags_in(part) if flag.file_for is None]
        parts[name] = part(**{flag.key: values.get(flag, flag.default) for flag in flags})
    if kind is BenchCommand:
        unflagged = _read_flags(kind, {}, [])
        changed = {flag: value for flag, value in values.items() if value != unflagged[flag]}
        return BenchCommand(**parts, changed=changed)
    return kind(**parts)


def _read_flags(
    kind: type[Command], texts: Mapping[Flag, Text], problems: list[str]
) -> dict[Flag, Any]:
    """Return the value of every flag that the command takes, and add what is wrong to `problems`."""
    values = {}
    for flag in kind.flags():
        values[flag] = flag.default_for(kind.name)
        given = _winner(flag, texts.get(flag))
        if given and given.text != THE_DEFAULT:
            try:
                values[flag] = _parse_text(flag, given.text, given.source)
            except UsageError as error:
                problems += error.problems
    for flag in list(values):
        if flag.file_for is None:
            continue
        secret = flag.file_for
        in_its_file = values.pop(flag)
        if in_its_file and values[secret]:
            problems.append(
                f"give either a {secret.name.replace('-', ' ')} or its file, not both; see also {secret.variable}"
            )
        values[secret] = in_its_file or values[secret]
    return values


def _winner(flag: Flag, given: Text | None) -> Text | None:
    """The order is the command line, Baton's variable, the file, and vLLM's variable."""
    if given and not given.is_from_file:
        return given
    variable = os.environ.get(flag.variable)
    # An empty variable counts as unset. But an empty key or secret is more likely a mistake than a
    # wish for none, so it goes on to be refused.
    if variable or (variable == "" and flag.secret):
        return Text(variable, flag.variable)
    if not given and flag.other_variable and os.environ.get(flag.other_variable):
        return Text(os.environ[flag.other_variable], flag.other_variable)
    return given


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
