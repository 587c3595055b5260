"""The grammar of a call's arguments.

The `schema` package writes the grammar of JSON. For every other notation, the rules for objects,
arrays and raw strings are written here. These rules enforce types, keys,
options, lengths and plain patterns. A strict tool's finished call is validated for the rest.
"""

import json
import re
from collections import deque
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from baton.router.formats.description import GEMMA, JSON, PYTHON, Notation, Tags
from baton.router.formats.schema_types import branches, properties_of, required_of
from baton.router.grammar.constraint import Json, escaped, json_constraint, refusal_of
from baton.router.grammar.lark import TEXT, GrammarWriter, either

_ANYTHING: Json = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_WORDS = {True: '"true" | "True"', False: '"false" | "False"', None: '"null" | "None"'}
"""Some templates print these as Python does, and the reader takes both spellings."""
_NUMBER_KEYWORDS = {"type", "enum", "multipleOf"}
_NUMBER_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_COMMA = "/, ?/"
_MOST_TRACKED_KEYS = 64
"""A rule's parameter has this many bits, with which to remember the keys that have been written."""
_LONGEST_COUNTED = 4096
_PLAIN_PATTERN = re.compile(
    r"""\^(?:
        [\w @:/,=#%-] | [.*+?|)] | \((?:\?:)?(?!\?) | \\[dws./+*?()|$-]
      | \{\d{1,3}(?:,\d{0,3})?\}
      | \[\^?(?:[\w .@:/+-]|\\[dws./-])+\]
    )*\$""",
    re.VERBOSE | re.ASCII,
)
"""A pattern of this form means the same to llguidance as it does in a schema."""


class _Keys(NamedTuple):
    """How a notation writes an object's keys. Both strings are regular expressions."""

    any_key: str
    before_value: str
    in_quotes: bool = False

    def spell(self, key: str | None) -> str:
        """Match a key, or any key if it is None, up to its value."""
        if key is None:
            return f"/{self.any_key}{self.before_value}/"
        written = json.dumps(key, ensure_ascii=False) if self.in_quotes else key
        return f"/{escaped(written)}{self.before_value}/"


_QUOTED_KEYS = _Keys(r'"(?:[^"\\\x00-\x1f]|\\["\\nt])*"', ": ?", in_quotes=True)
_BARE_KEYS = _Keys(r'[^{}\[\],:<"\s][^{}\[\],:<"\n]*', ": ?")
_KEYWORDS = _Keys("[A-Za-z0-9_.-]+", "=")


def arguments_rule(writer: GrammarWriter, notation: Notation | Tags, schema: Json) -> str:
    if notation is JSON:
        return writer.rule(json_constraint("tools", schema).rule)
    refusal = refusal_of(schema)
    return writer.rule(refusal) if refusal else _Rules(writer, notation, schema).arguments()


class _Rules:
    """Writes the rules for one function's arguments in one notation."""

    def __init__(self, writer: GrammarWriter, notation: Notation | Tags, root: Json) -> None:
        self._writer = writer
        self._notation = notation
        self._root = root
        self._names: dict[int, str] = {}
        """The rule for each schema that has been met, by its identity, since schemas can loop."""
        self._met: list[Any] = []
        self._unwritten: deque[tuple[str, Any]] = deque()

    def arguments(self) -> str:
        objects = [
            each for each in branches(self._root, self._root) if each.get("type") == "object"
        ]
        rule = self._writer.rule(either(map(self._outermost, objects or [{}])))
        while self._unwritten:
            name, schema = self._unwritten.popleft()
            self._writer.define(name, either(map(self._branch, self._typed_branches(schema))))
        return rule

    def _outermost(self, schema: Json) -> str:
        notation = self._notation
        if isinstance(notation, Tags):
            members = {key: self._tagged(notation, key, each) for key, each in _members(schema)}
            return self._in_any_order(members, schema, "")
        if notation is PYTHON:
            return f'"(" {self._pairs(schema, _KEYWORDS)} ")"'
        return self._object(schema)

    def _tagged(self, tags: Tags, key: str | None, schema: Any) -> str:
        """Match one argument with its tags."""
        writer = self._writer
        known = {} if key is None else {"KEY": escaped(key)}
        options = []
        found = self._typed_branches(schema)
        has_container = any(branch["type"] in ("array", "object") for branch in found)
        for branch in found:
            if branch["type"] == "string":
                # The lexer would take a container's start for such a string, and never back up.
                branch = {} if has_container else branch
                head = writer.spell(tags.head, TYPE=tags.string_type, **known)
                options.append(f"{head} {self._raw_string(branch, tags.closer)}")
            else:
                head = writer.spell(tags.head, TYPE=f"(?:{'|'.join(tags.other_types)})", **known)
                options.append(f"{head} {self._branch(branch)} {writer.spell(tags.closer)}")
        return writer.rule(either(options))

    def _typed_branches(self, schema: Any) -> list[Json]:
        found = branches(schema, self._root)
        if found and all("type" in branch for branch in found):
            return found
        return branches(_ANYTHING, _ANYTHING)

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict) or not schema:
            schema = _ANYTHING
        if id(schema) not in self._names:
            self._names[id(schema)] = self._writer.new_name()
            self._met.append(schema)  # Once it was freed, another could get its identity.
            self._unwritten.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _branch(self, schema: Json) -> str:
        kind = schema["type"]
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "boolean":
            return either(_WORDS[each] for each in schema.get("enum", (True, False)))
        if kind == "null":
            return either([_WORDS[None]])
        if kind == "string" and self._notation is GEMMA:
            (quote,) = GEMMA.quotes
            return f"{self._writer.spell(quote)} {self._raw_string(schema, quote)}"
        wanted = _NUMBER_KEYWORDS
        if kind == "string":
            wanted = {"type", "enum", "minLength", "maxLength", "pattern", "format"}
        scalar = {keyword: value for keyword, value in schema.items() if keyword in wanted}
        return self._writer.rule(json_constraint("tools", scalar).rule)

    def _object(self, schema: Json) -> str:
        keys = _BARE_KEYS if self._notation is GEMMA else _QUOTED_KEYS
        return f'"{{" {self._pairs(schema, keys)} "}}"'

    def _pairs(self, schema: Json, keys: _Keys) -> str:
        members = {key: f"{keys.spell(key)} {self._value(each)}" for key, each in _members(schema)}
        return self._in_any_order(members, schema, _COMMA)

    def _in_any_order(self, members: dict[str | None, str], schema: Json, separator: str) -> str:
        """Match each member at most once, and each required one once.

        Models do not keep to a schema's order, and Gemma's are trained to sort the keys.
        """
        required = set(required_of(schema))
        named = sorted((key for key in members if key is not None), key=lambda k: k not in required)
        tracked = named[:_MOST_TRACKED_KEYS]
        repeatable = [members[key] for key in members if key not in tracked]
        if not tracked:
            member = either(repeatable)
            return self._writer.rule(f"({member} ({separator} {member})*)?" if repeatable else "")
        needed = len(required.intersection(tracked))
        first = self._writer.new_name()
        later = self._writer.new_name()
        for name, before in ((first, ""), (later, separator)):
            options = [f'"" %if is_ones([0:{needed}])' if needed else '""']
            for bit, key in enumerate(tracked):
                member = f"{before} {members[key]}"
                options.append(f"{member} {later}::set_bit({bit}) %if bit_clear({bit})")
            options += [f"{before} {member} {later}::_" for member in repeatable]
            self._writer.define(f"{name}::_", " | ".join(options))
        return f"{first}::0x0"

    def _array(self, schema: Json) -> str:
        items = schema.get("items")
        # A tuple is `prefixItems`, or a list of `items` in older drafts.
        leading = schema.get("prefixItems", items)
        leading = [self._value(each) for each in leading] if isinstance(leading, list) else []
        others = schema.get("additionalItems") if isinstance(items, list) else items
        least = _count(schema, "minItems") or 0
        most = len(leading) if others is False else _count(schema, "maxItems")
        if most == 0:
            return '"[]"'
        leading = leading[:most] or [self._value(others)]
        limit = "" if most is None else most - len(leading)
        rest = ""
        if limit != 0:
            rest = f"({_COMMA} {self._value(others)}){{{max(0, least - len(leading))},{limit}}}"
        for at in reversed(range(len(leading))):
            item = self._writer.rule(f"{_COMMA if at else ''} {leading[at]} {rest}")
            rest = item if at < least else f"{item}?"
        return f'"[" {rest} "]"'

    def _raw_string(self, schema: Json, closer: str) -> str:
        """Match a string in which nothing is escaped, and the phrase that closes it."""
        demands = []
        if "enum" in schema:
            demands.append(f"/(?:{'|'.join(map(escaped, schema['enum']))})/")
        least = _count(schema, "minLength") or 0
        most = _count(schema, "maxLength")
        if least or most is not None:
            demands.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        demands += _pattern(schema.get("pattern"))
        text = self._writer.terminal(" & ".join(demands)) if demands else TEXT
        return self._writer.text_up_to(closer, text)


def _members(schema: Json) -> list[tuple[str | None, Any]]:
    """List an object's keys with their schemas. None stands for any key that is not listed."""
    listed = properties_of(schema)
    others = schema.get("additionalProperties", True)
    if "patternProperties" in schema:
        others = True
    unlisted = dict.fromkeys(required_of(schema), others or True)
    members = [*(unlisted | listed).items(), (None, others)]
    return [(key, value) for key, value in members if value is not False]


def _count(schema: Json, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and 0 <= value <= _LONGEST_COUNTED else None


def _pattern(pattern: Any) -> list[str]:
    """Return a terminal for the strings that `pattern` allows, if it is a plain one."""
    if not isinstance(pattern, str) or not _PLAIN_PATTERN.fullmatch(pattern):
        return []
    depth = 0
    for character in re.sub(r"\\.", "", pattern):
        depth += (character == "(") - (character == ")")
        if character == "|" and not depth:
            return []  # In ^a|b$, each anchor holds only one of the alternatives.
    return [f"/(?:{regex_to_lark(pattern[1:-1], 'dw')})/"]
