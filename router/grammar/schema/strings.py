"""Terminals for JSON strings. Each allows the escapes of the strings that it stands for."""

import json
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

from baton.router.grammar.schema import characters, patterns
from baton.router.grammar.schema.characters import Ranges
from baton.router.grammar.schema.formats import format_pattern
from baton.router.grammar.schema.patterns import Character, Group, LookAround, Node, Repeat
from baton.router.grammar.schema.rules import Rules, repeated
from baton.router.grammar.schema.shapes import Shape

_QUOTE = r'"\""'
_EMPTY = '""'
_WORD_OR_CHARACTER = re.compile(r"([\w .-]+)|(.)", re.ASCII | re.DOTALL)
"""A word has only one spelling, so it is written in one piece."""
_MAX_SPELLED_CHARACTERS = 8192
"""A longer enum has only its usual spellings, to keep llguidance within its limits."""
_MAX_LOOK_AHEADS = 4
_MAX_COUNT_WITH_LOOK_AHEADS = 8
"""Each look-ahead multiplies the states that llguidance explores, and so does counting characters.

Beyond these numbers it can give up in the middle of a reply, so the validator has the look-aheads.
"""


class _Edge(Enum):
    """What lies on one side of a part of a pattern."""

    ANY_TEXT = auto()
    """The pattern has no more on this side, and it matches anywhere in a string."""
    QUOTE = auto()
    """The string has no more on this side, because of ^ or $."""
    PATTERN = auto()
    """There is more of the pattern."""


class Strings:
    """Writes the string terminals of one schema. Every terminal includes its quotes."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._parsed: dict[str, Group] = {}
        self._written: dict[tuple[int, bool], tuple[str, bool]] = {}
        self._dropped = 0
        """How many parts of patterns have been left to the validator."""
        self._look_aheads_left = 0

    def read_pattern(self, pattern: str) -> str:
        """Check `pattern`, and keep its tree for the other methods."""
        if pattern not in self._parsed:
            self._rules.spend(len(pattern) // 4)
            self._parsed[pattern] = patterns.parse(pattern, self._rules.spend)
        return pattern

    def of(self, shape: Shape, compared: bool = False) -> str | None:
        """Return the terminal for the strings that have `shape`, or None if there are none.

        Free text may have needless escapes. Text that is `compared` with other terminals may not,
        since it could then pass for a different string.
        """
        least, most = shape.counts("Length")
        if "string" not in shape.kinds or (most is not None and most < least):
            return None
        trees = [self._parsed[pattern] for pattern in shape.given("pattern")]
        trees += map(format_pattern, shape.given("format"))
        counted = max(least, most or 0) > _MAX_COUNT_WITH_LOOK_AHEADS
        demands = [self._quoted_pattern(tree, counted)[0] for tree in trees]
        if shape.values is not None:
            texts = [value for value in shape.values.values() if isinstance(value, str)]
            texts = [t for t in texts if least <= len(t) and (most is None or len(t) <= most)]
            if not texts:
                return None
            demands.append(self.one_of(texts))
        elif least or most is not None or not demands:
            spellings = characters.spellings(characters.EVERYTHING, not (compared or demands))
            character = self._rules.terminal(f"/{spellings}/")
            demands.append(self._quoted(repeated(character, least, most)))
        return demands[0] if len(demands) == 1 else self._rules.terminal(" & ".join(demands))

    def matching(self, pattern: str) -> tuple[str, bool]:
        """Return the terminal for a pattern, and whether it allows only what the pattern does."""
        return self._quoted_pattern(self._parsed[pattern], counted=False)

    def one_of(self, texts: Collection[str]) -> str:
        if sum(map(len, texts)) <= _MAX_SPELLED_CHARACTERS:
            return self.every_spelling(texts)
        self._rules.spend(len(texts) // 8)
        usual = (json.dumps(text, ensure_ascii=ascii) for text in texts for ascii in (True, False))
        return self._rules.terminal(" | ".join(map(json.dumps, dict.fromkeys(usual))))

    def every_spelling(self, texts: Collection[str]) -> str:
        options = []
        for text in texts:
            runs = _WORD_OR_CHARACTER.findall(text)
            self._rules.spend(len(runs) / 8)
            parts = [f'"{word}"' if word else self._letter(other) for word, other in runs]
            options.append(" ".join([_QUOTE, *parts, _QUOTE]))
        return self._rules.terminal(" | ".join(options))

    def _letter(self, letter: str) -> str:
        return self._character(characters.one_of(letter))

    def _quoted(self, expression: str) -> str:
        return self._rules.terminal(f"{_QUOTE} {expression} {_QUOTE}")

    def _character(self, ranges: Ranges) -> str:
        return self._rules.terminal(f"/{characters.spellings(ranges)}/")

    def _any(self) -> str:
        return self._character(characters.EVERYTHING)

    def _quoted_pattern(self, tree: Group, counted: bool) -> tuple[str, bool]:
        key = id(tree), counted
        if key not in self._written:
            counted = counted or patterns.largest_count(tree) > _MAX_COUNT_WITH_LOOK_AHEADS
            self._look_aheads_left = 0 if counted else _MAX_LOOK_AHEADS
            dropped = self._dropped
            terminal = self._quoted(self._node(tree, _Edge.ANY_TEXT, _Edge.ANY_TEXT))
            self._written[key] = terminal, self._dropped == dropped
            self._rules.relaxed |= self._dropped > dropped
        return self._written[key]

    def _node(self, node: Node, left: _Edge, right: _Edge) -> str:
        """Match a part of a pattern, with whatever text its edges allow around it."""
        self._rules.spend(0.1)
        match node:
            case Group(options):
                bodies = [self._sequence(items, left, right) for items in options]
                return self._rules.terminal(" | ".join(bodies))
            case Character(ranges):
                body = self._character(ranges)
            case Repeat(item, least, most):
                inner = self._node(item, _Edge.PATTERN, _Edge.PATTERN)
                atom = inner if inner.isalnum() else self._rules.terminal(inner)
                body = repeated(atom, least, most)
            case patterns.Backreference(group):
                # Whatever the group could match stands in for what it did match, if anything.
                self._dropped += 1
                body = f"{self._node(group, _Edge.PATTERN, _Edge.PATTERN)}?"
            case _:
                self._dropped += 1
                body = _EMPTY
        return f"{self._beyond(left)} {body} {self._beyond(right)}".strip()

    def _beyond(self, *edges: _Edge) -> str:
        return f"{self._any()}*" if _Edge.ANY_TEXT in edges else ""

    def _sequence(self, items: Sequence[Node], left: _Edge, right: _Edge) -> str:
        if items and items[0] == patterns.START and left != _Edge.PATTERN:
            return self._sequence(items[1:], _Edge.QUOTE, right)
        if items and items[-1] == patterns.END and right != _Edge.PATTERN:
            return self._sequence(items[:-1], left, _Edge.QUOTE)
        for index, item in enumerate(items):
            # A look-ahead is a second demand on the rest of the string, if all of that is here.
            if isinstance(item, LookAround) and item.kind in ("=", "!") and right != _Edge.PATTERN:
                here = left if index == 0 and left == _Edge.QUOTE else _Edge.PATTERN
                before = self._sequence(items[:index], left, _Edge.PATTERN)
                rest = self._sequence(items[index + 1 :], here, right)
                return f"{before} {self._look_ahead(item, here, rest)}"
        written = []
        for index, item in enumerate(items):
            its_left = left if index == 0 else _Edge.PATTERN
            its_right = right if index == len(items) - 1 else _Edge.PATTERN
            written.append(self._node(item, its_left, its_right))
        return " ".join(written) or self._beyond(left, right) or _EMPTY

    def _look_ahead(self, look: LookAround, left: _Edge, rest: str) -> str:
        if not self._look_aheads_left:
            self._dropped += 1
            return rest
        self._look_aheads_left -= 1
        dropped = self._dropped
        ahead = self._node(look.group, left, _Edge.ANY_TEXT)
        if look.kind == "=":
            return self._rules.terminal(f"{rest} & {ahead}")
        if (
            self._dropped > dropped
        ):  # To forbid more than the pattern does would lose valid strings.
            return rest
        return self._rules.terminal(f"{rest} & ~{ahead}")
