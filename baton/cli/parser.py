"""The argparse parser, with its `--help`. It only collects text, which `options.py` then checks."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from baton import __version__
from baton.cli.commands import COMMANDS, Command
from baton.cli.spellings.translate import Given, spellings_of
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
    "and MODEL is BATON_MODEL. A flag wins over its variable, and that over --config. "
    "Repeatable flags also take commas. The flags of vLLM and SGLang are understood too: see docs/flags.md."
)
CONFIG_VARIABLE = "BATON_CONFIG"
_WORDS_TAKEN: dict[str, int | str | None] = {"nothing": 0, "a value": None, "several values": "+"}


class UsageError(StartupError):
    """The command line is wrong in one way or several. The process exits with status 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class _Collect(argparse.Action):
    """Lists each flag in `givens`, under the name that it was given by."""

    def __call__(
        self, parser: object, found: argparse.Namespace, words: Any, name: str | None = None
    ) -> None:
        listed: Sequence[str] = [words] if isinstance(words, str) else words
        if name or any(listed):
            found.givens = [*found.givens, Given(name or "MODEL", listed)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser(chosen: type[Command] | None = None) -> argparse.ArgumentParser:
    """Only the `chosen` command gets its flags, since there are hundreds."""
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
        if command is chosen:
            _add_flags(subparser, command)
    return parser


def _usage(command: type[Command]) -> str:
    positionals = [f"[{flag.metavar}]" for flag in command.flags() if flag.positional_help]
    return " ".join(["baton", command.name, *positionals, "[flags]"])


def _add_flags(parser: argparse.ArgumentParser, command: type[Command]) -> None:
    parser.set_defaults(givens=[])
    config_help = "take flags from this YAML file, as in vLLM"
    parser.add_argument("--config", action=_Collect, metavar="FILE", help=config_help)
    groups = {group: parser.add_argument_group(group.value) for group in Group}
    others = dict(spellings_of(command))
    for flag in command.flags():
        if flag.positional_help:
            parser.add_argument(
                flag.key,
                action=_Collect,
                nargs="?",
                metavar=flag.metavar,
                help=flag.positional_help,
                default=argparse.SUPPRESS,
            )
        if not flag.positional_only:
            is_switch = flag.parse is values.boolean
            groups[flag.group].add_argument(
                *(f"--{no}{flag.name}" for no in ("", "no-") if is_switch or not no),
                action=_Collect,
                nargs=0 if is_switch else "+" if flag.spaced else None,
                metavar=flag.metavar or None,
                help=_help(flag, command.name),
            )
            others.pop(f"--{flag.name}", None)
    for name, takes, _ in others.values():
        parser.add_argument(
            name, action=_Collect, nargs=_WORDS_TAKEN[takes], help=argparse.SUPPRESS
        )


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
