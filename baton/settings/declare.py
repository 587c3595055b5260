"""Declaring dataclass fields as flags, and reading those declarations back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Required, TypedDict, TypeVar, Unpack, cast

from baton.settings import values
from baton.settings.groups import Group
from baton.settings.values import Parser

T = TypeVar("T")
Default = TypeVar("Default")

_METADATA_KEY = "flag"


@dataclass(frozen=True, eq=False, kw_only=True)
class Flag:
    """Everything that the command line knows about one field of a settings class."""

    key: str = ""
    """The field's name, which `flags_in` fills in."""
    default: Any
    parse: Parser[Any]
    metavar: str = ""
    help: str | None
    """None hides the flag from `--help`."""
    group: Group
    commands: tuple[str, ...]
    default_in: Mapping[str, Any] = field(default_factory=dict)
    """The commands in which the flag has another default, with that default."""
    secret: bool = False
    """Whether the value must stay out of error messages and saved results."""
    file_help: str | None = None
    """If set, the secret can also be read from a file, by a flag `--NAME-file` with this help."""
    file_for: "Flag | None" = None
    """On such a `--NAME-file` flag, the flag whose value the file holds."""
    positional_help: str | None = None
    """If set, the value can be given as a positional argument, which has this help."""
    positional_only: bool = False
    repeats: bool = False
    """Whether the field is a tuple, given by repeating the flag or with commas."""
    spaced: bool = False
    """Whether several values may also follow the flag, with spaces between."""
    json_list: bool = False
    """Whether several values may also be given as a JSON list, as vLLM takes them."""
    other_variable: str | None = None
    """vLLM's variable for the same setting, which is read if the flag's own is not set."""

    @property
    def name(self) -> str:
        return self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"BATON_{self.key.upper()}"

    def default_for(self, command: str) -> Any:
        return self.default_in.get(command, self.default)

    def is_shown_in(self, command: str) -> bool:
        return self.help is not None and command in self.commands


class _Details(TypedDict, total=False):
    """The keywords that a declaration hands on to `Flag`, which explains them."""

    help: Required[str | None]
    group: Required[Group]
    commands: Required[tuple[str, ...]]
    metavar: str
    default_in: Mapping[str, Any]
    secret: bool
    file_help: str
    positional_help: str
    spaced: bool
    json_list: bool
    other_variable: str


def flag(*, default: Default, parse: Parser[T], **details: Unpack[_Details]) -> T | Default:
    """Declare a field as `--NAME VALUE`."""
    return cast(T, _field(Flag(default=default, parse=parse, **details)))


def repeated(
    *, default: tuple[T, ...] = (), parse: Parser[T], **details: Unpack[_Details]
) -> tuple[T, ...]:
    """Declare a field as a flag with several values, each of which goes through `parse`."""
    declared = Flag(default=default, parse=parse, repeats=True, **details)
    return cast(tuple[T, ...], _field(declared))


def switch(*, default: bool, **details: Unpack[_Details]) -> bool:
    """Declare a field as `--NAME` and `--no-NAME`."""
    return cast(bool, _field(Flag(default=default, parse=values.boolean, **details)))


def positional(*, default: str, **details: Unpack[_Details]) -> str:
    """Declare a field as a positional argument. Only the command line applies its default."""
    declared = Flag(default=default, parse=str, positional_only=True, **details)
    declared = replace(declared, positional_help=declared.help, help=None)
    return cast(str, field(metadata={_METADATA_KEY: declared}))


@cache
def flags_in(settings: type) -> tuple[Flag, ...]:
    """Return a settings class's flags, in the order of its fields. Flags compare by identity."""
    flags = []
    for each in fields(settings):
        if _METADATA_KEY not in each.metadata:
            continue
        declared = replace(each.metadata[_METADATA_KEY], key=each.name)
        flags.append(declared)
        if declared.file_help:
            flags.append(_file_flag(declared))
    return tuple(flags)


def _field(declared: Flag) -> Any:
    metadata = {_METADATA_KEY: declared}
    return field(default=declared.default, repr=not declared.secret, metadata=metadata)


def _file_flag(secret: Flag) -> Flag:
    return Flag(
        key=f"{secret.key}_file",
        default=None,
        parse=values.secret_in_file,
        metavar="FILE",
        help=secret.file_help,
        group=secret.group,
        commands=secret.commands,
        file_for=secret,
    )
