"""The argparse parser, with its `--help`. It only collects text, which `options.py` then checks."""

import argparse
from typing import Any, NoReturn

from baton import __version__
from baton.cli.commands import COMMANDS, Command
from baton.protocol.errors import StartupError
from baton.settings import Flag, Group, values
from baton.worker.settings import DEFAULT_MODEL

_EXAMPLES = f"""examples:
  baton serve                              {DEFAULT_MODEL} on http://127.0.0.1:8000
  baton serve ./my-model --decode 2        a model's folder, with two decode workers
  baton serve --flex 2 --target-itl 100    two workers that take either role
  baton serve --prefill 0                  no disaggregation
  baton bench --compare --goodput itl:200  whether disaggregation helps here, and at what ratio
  baton prefill & baton decode & baton router      the same as `serve`, role by role, in any order
"""
_ABOUT_VARIABLES = (
    "Each flag is also an environment variable: --max-model-len is BATON_MAX_MODEL_LEN, "
    "and MODEL is BATON_MODEL. A flag wins over its variable. Repeatable flags also take commas."
)


class UsageError(StartupError):
    """The command line is wrong. The process exits with status 2."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="baton",
        description="A disaggregated LLM server with the OpenAI API.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in COMMANDS.values():
        subparser = subparsers.add_parser(
            command.name,
            help=command.summary,
            description=command.summary,
            usage=_usage(command),
            epilog=_ABOUT_VARIABLES,
            allow_abbrev=False,
        )
        _add_flags(subparser, command)
    return parser


def _usage(command: type[Command]) -> str:
    positionals = [f"[{flag.metavar}]" for flag in command.flags() if flag.positional_help]
    return " ".join(["baton", command.name, *positionals, "[flags]"])


def _add_flags(parser: argparse.ArgumentParser, command: type[Command]) -> None:
    groups = {group: parser.add_argument_group(group.value) for group in Group}
    for flag in command.flags():
        if flag.positional_help:
            parser.add_argument(
                flag.key,
                nargs="?",
                metavar=flag.metavar,
                help=flag.positional_help,
                default=argparse.SUPPRESS,  # Any default would overwrite the flag of the same name.
            )
        if not flag.positional_only:
            shown = _help(flag, command.name)
            groups[flag.group].add_argument(f"--{flag.name}", help=shown, **_how_given(flag))


def _how_given(flag: Flag) -> dict[str, Any]:
    if flag.parse is values.boolean:
        return {"action": argparse.BooleanOptionalAction, "default": None}
    if flag.spaced:
        return {"metavar": flag.metavar, "action": "extend", "nargs": "+"}
    if flag.repeats:
        return {"metavar": flag.metavar, "action": "append"}
    return {"metavar": flag.metavar}


def _help(flag: Flag, command: str) -> str | None:
    if not flag.is_shown_in(command):
        return argparse.SUPPRESS
    notes = ["repeatable"] if flag.repeats else []
    if default := _shown_default(flag.default_for(command)):
        notes.append(f"default: {default}")
    return f"{flag.help} ({'; '.join(notes)})" if notes else flag.help


def _shown_default(default: object) -> str:
    """Return the default as `--help` shows it, or nothing for one that goes without saying."""
    if default is None or default is False:
        return ""
    if default is True:
        return "on"
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return str(default)
