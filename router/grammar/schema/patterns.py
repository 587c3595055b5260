"""Reading a schema's regular expression into a tree, which the grammar and the validator share.

The dialect is ECMA-262, by code point. pydantic passes on whatever its user wrote, so the usual
spellings of Python and Rust are read too, such as `(?P<name>`, `(?i)`, `\\Z` and `[[:alpha:]]`.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from baton.router.grammar.schema import characters
from baton.router.grammar.schema.characters import Ranges, complement, one_of, union
from baton.router.grammar.schema.errors import SchemaError


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Group:
    """Alternatives, each a sequence. It has a number if it captures."""

    options: list[list["Node"]]
    number: int | None = None


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAround:
    group: Group
    kind: str
    """What follows its "(?": one of "=", "!", "<=" and "<!"."""


@dataclass(frozen=True)
class Assertion:
    """A place in the text, such as its start, as Python writes it."""

    python: str


@dataclass(frozen=True)
class Backreference:
    group: Group


Node = Character | Group | Repeat | LookAround | Assertion | Backreference

START = Assertion(r"\A")
END = Assertion(r"\Z")
_ASSERTIONS = {
    "^": START,
    "$": END,
    r"\A": START,
    r"\z": END,
    r"\Z": END,
    r"\b": Assertion(r"(?a:\b)"),
    r"\B": Assertion(r"(?!(?a:\b))"),
}


def _runs(ends: str) -> Ranges:
    """Read the first and the last character of each run, as in "09AZ"."""
    return union(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True))


_SPACES = one_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") + _runs("\t\r\u2000\u200a")
_CLASSES = {"d": _runs("09"), "w": _runs("09AZ__az"), "s": union(_SPACES)}
_POSIX_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "cntrl": "\x00\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
_DOT = complement(one_of("\n\r\u2028\u2029"))
_CONTROLS = dict(zip("abfnrtv0", "\a\b\f\n\r\t\v\0", strict=True))
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_PROPERTY_STEPS = 100

_ASSERTION = re.compile(r"[$^]|\\[AzZbB]")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,?)([0-9]{0,9})\})\??")
_IGNORED = re.compile(r"(?:\s|#.*)+")
_FLAGS = re.compile(r"\(\?([aimsux]*)(?:-([imsux]+))?([:)])")
_LOOK_AROUND = re.compile(r"\(\?(<?[=!])")
_CAPTURE = re.compile(r"\((?:\?P?<([\w$]+)>|(?!\?))")
_BACKREFERENCE = re.compile(r"\\([1-9][0-9]?)|\\k<([\w$]+)>|\(\?P=(\w+)\)")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w =:-]{1,64})\}|([A-Z]))")
_POSIX_CLASS = re.compile(rf"\[:({'|'.join(_POSIX_CLASSES)}):\]")
_SURROGATE_PAIR = re.compile(r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)")
_CODE = re.compile(r"\\(?:[ux]\{(\w{1,8})\}|x(\w{2})|u(\w{4})|U(\w{8}))")
_CONTROL = re.compile(r"\\c([a-zA-Z])")
_RANGE_DASH = re.compile(r"-(?!\])")


def parse(pattern: str, spend: Callable[[int], None] = lambda steps: None) -> Group:
    """Read `pattern`. `spend` is told of work that is out of proportion to its length."""
    try:
        return _Parser(pattern, spend).whole()
    except (SchemaError, ValueError) as error:
        raise SchemaError(f"the pattern {pattern[:80]!r} cannot be read: {error}") from None


class _Parser:
    """Reads one pattern from left to right. Each method takes the text of what it returns."""

    def __init__(self, pattern: str, spend: Callable[[int], None]) -> None:
        self._pattern = pattern
        self._spend = spend
        self._at = 0
        self._flags: set[str] = set()
        self._opened = 0
        self._captures: dict[str, Group] = {}
        """The groups that have been closed, by number and by name."""
        self._properties: set[str] = set()

    def whole(self) -> Group:
        options = self._options()
        if self._at < len(self._pattern):
            raise SchemaError("a ) closes nothing")
        return Group(options)

    def _options(self) -> list[list[Node]]:
        options: list[list[Node]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            items = options[-1]
            if "x" in self._flags and self._match(_IGNORED):
                continue
            if self._skip("|"):
                options.append([])
            elif quantifier := self._match(_QUANTIFIER):
                if not items:
                    raise SchemaError("there is nothing to repeat")
                items[-1] = Repeat(items[-1], *_counts(quantifier))
            elif flags := self._match(_FLAGS):
                changed = self._flags.union(flags[1]).difference(flags[2] or "")
                if flags[3] == ":":
                    items.append(self._group(changed))
                else:
                    self._flags = changed
            else:
                items.append(self._item())
        return options

    def _item(self) -> Node:
        if found := self._match(_ASSERTION):
            by_line = "m" in self._flags and found[0] in ("^", "$")
            return Assertion(f"(?m:{found[0]})") if by_line else _ASSERTIONS[found[0]]
        if found := self._match(_LOOK_AROUND):
            return LookAround(self._group(self._flags), found[1])
        if found := self._match(_CAPTURE):
            return self._capture(found[1])
        if found := self._match(_BACKREFERENCE):
            group = self._captures.get("".join(found.groups("")))
            if group is None:
                raise SchemaError(f"{found[0]} refers to no earlier group")
            return Backreference(group)
        if self._skip("("):
            raise SchemaError("a group is of an unknown kind")
        if self._skip("."):
            return Character(characters.EVERYTHING if "s" in self._flags else _DOT)
        if self._skip("[^"):
            return Character(complement(self._cased(self._class())))
        return Character(self._cased(self._class() if self._skip("[") else self._character()))

    def _group(self, flags: set[str], number: int | None = None) -> Group:
        outer_flags, self._flags = self._flags, flags
        options = self._options()
        self._flags = outer_flags
        if not self._skip(")"):
            raise SchemaError("a ( is not closed")
        return Group(options, number)

    def _capture(self, name: str | None) -> Group:
        self._opened += 1
        group = self._group(self._flags, self._opened)
        self._captures[str(group.number)] = group
        if name:
            self._captures[name] = group
        return group

    def _class(self) -> Ranges:
        runs: list[tuple[int, int]] = []
        while not self._skip("]"):
            if posix := self._match(_POSIX_CLASS):
                runs += _runs(_POSIX_CLASSES[posix[1]])
                continue
            first = self._character()
            if not (_is_single(first) and self._match(_RANGE_DASH)):
                runs += first
                continue
            last = self._character()
            if not _is_single(last):  # As in [+-\d], where the dash stands for itself.
                runs += first + one_of("-") + last
            elif last < first:
                raise SchemaError("a range is backwards")
            else:
                runs.append((first[0][0], last[0][0]))
        return union(runs)

    def _character(self) -> Ranges:
        """Read a plain character, or an escape that stands for one or for a set of them."""
        if not self._pattern.startswith("\\", self._at):
            return one_of(self._next())
        if found := self._match(_PROPERTY):
            ranges = self._property(found[2] or found[3])
            return ranges if found[1] == "p" else complement(ranges)
        if found := self._match(_SURROGATE_PAIR):
            return one_of(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._match(_CODE):
            code = int("".join(found.groups("")), 16)
            if code > sys.maxunicode:
                raise SchemaError(f"{found[0]} is no character")
            return ((code, code),)
        if found := self._match(_CONTROL):
            return one_of(chr(ord(found[1]) % 32))
        self._skip("\\")
        letter = self._next()
        if letter in "dwsDWS":
            return _CLASSES[letter] if letter.islower() else complement(_CLASSES[letter.lower()])
        if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise SchemaError(f"\\{letter} means nothing")
        return one_of(_CONTROLS.get(letter, letter))

    def _property(self, name: str) -> Ranges:
        if name not in self._properties:  # Finding its characters may take a scan of Unicode.
            self._spend(_PROPERTY_STEPS)
            self._properties.add(name)
        ranges = characters.with_property(name)
        self._spend(len(ranges) // 32)
        return ranges

    def _cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        self._spend(2)
        return characters.in_either_case(ranges)

    def _match(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        found = expression.match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        if found:
            self._at += len(text)
        return found

    def _next(self) -> str:
        if self._at == len(self._pattern):
            raise SchemaError("it ends too soon")
        self._at += 1
        return self._pattern[self._at - 1]


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    sign, least, comma, most = quantifier.groups()
    if sign:
        return _QUANTIFIERS[sign]
    if not comma:
        return int(least + most), int(least + most)
    if most and int(most) < int(least):
        raise SchemaError(f"{quantifier[0]} is backwards")
    return int(least), int(most) if most else None


def largest_count(node: Node) -> int:
    """Return the largest number in any of a pattern's repeats."""
    match node:
        case Group(options):
            return max((largest_count(item) for items in options for item in items), default=0)
        case LookAround(group):
            return largest_count(group)
        case Repeat(item, least, most):
            return max(least, most or 0, largest_count(item))
    return 0


def for_python(node: Node) -> str:
    """Write a pattern so that Python matches what ECMA-262 does."""
    match node:
        case Character(ranges):
            return characters.character_class(ranges)
        case Group(options, number):
            body = "|".join("".join(map(for_python, items)) for items in options)
            return f"({body})" if number else f"(?:{body})"
        case Repeat(item, least, most):
            return f"(?:{for_python(item)}){{{least},{'' if most is None else most}}}"
        case LookAround(group, kind):
            return f"(?{kind}{for_python(group)})"
        case Assertion(python):
            return python
        case Backreference(group):
            # A group that took no part in the match counts as empty.
            return rf"(?({group.number})\{group.number})"
