"""What a reply's text turns out to hold: reasoning, content and tool calls."""

from dataclasses import dataclass, field

NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"
"""The names that a function may have."""


@dataclass(frozen=True, slots=True)
class CallPiece:
    """The next stretch of a call's arguments. Only a call's first piece has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class ParsedText:
    """A stretch of a choice's output, sorted into reasoning, content and tool calls."""

    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    finished_calls: tuple[tuple[str, str], ...] = ()
    """The name and the whole arguments of each call that ends in this stretch."""
