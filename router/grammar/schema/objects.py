"""Rules for JSON objects: the listed properties in the schema's order, and then any others."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from baton.router.grammar.schema.normal import Keywords, Schema
from baton.router.grammar.schema.rules import COLON, COMMA, NOTHING, Rules, Symbols
from baton.router.grammar.schema.shapes import Shape, Shapes
from baton.router.grammar.schema.strings import Strings

_VALIDATED = ("dependentRequired", "dependentSchemas", "unevaluatedProperties")
_MAX_COUNTED = 16
"""Counting optional properties takes a rule for each pair of a property and a count."""


class _Members(NamedTuple):
    """One or more of an object's members, and whether the object must have any of them."""

    symbols: Symbols
    required: bool


class Objects:
    """Writes the object rules of one schema. `value` gives the symbol for some subschemas."""

    def __init__(
        self,
        rules: Rules,
        shapes: Shapes,
        strings: Strings,
        value: Callable[[Sequence[Schema]], str],
    ) -> None:
        self._rules = rules
        self._shapes = shapes
        self._strings = strings
        self._value = value

    def options(self, shape: Shape) -> list[Symbols]:
        least, most = shape.counts("Properties")
        required = len(shape.required)
        if most is not None and most < max(least, required):
            return []
        self._rules.relaxed |= any(map(shape.given, _VALIDATED))
        names = dict.fromkeys([*shape.properties, *shape.required])
        listed = [self._listed(shape, name) for name in names]
        other = self._other(shape, names)
        # Nothing stops the model from giving another property twice, which counts once.
        self._rules.relaxed |= other != NOTHING and least > required + 1
        if len(listed) == required:
            room = None if most is None else most - required
            others = self._rules.separated(other, least - required, room)
            members = self._in_order([*listed, _Members([others], least > required)])
        elif least <= max(required, 1) and most is None:
            members = self._in_order([*listed, self._any_number(other)])
        elif len(listed) <= _MAX_COUNTED:
            members = _Members([self._counted(listed, other, least, most)], False)
        else:
            self._rules.relaxed = True
            members = self._in_order([*listed, self._any_number(other)])
        options: list[Symbols] = [['"{"', *members.symbols, '"}"']]
        return options if least or required else [*options, ['"{"', '"}"']]

    def _listed(self, shape: Shape, name: str) -> _Members:
        schemas = []
        for part in shape.parts:
            if name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            else:
                schemas.append(_for_others(part))
        # Matching the name against a pattern here could stall the router.
        self._rules.relaxed |= any(shape.given("patternProperties"))
        self._rules.relaxed |= not all(map(_allows_any_name, shape.given("propertyNames")))
        symbols = [self._strings.one_of([name]), COLON, self._value(schemas)]
        return _Members(symbols, name in shape.required)

    def _other(self, shape: Shape, listed: Collection[str]) -> str:
        """Match one member whose name is not listed."""
        patterns = [
            (part, *self._strings.matching(pattern), schema)
            for part in shape.parts
            for pattern, schema in part.get("patternProperties", {}).items()
        ]
        additional = self._value(shape.given("additionalProperties"))
        if additional == NOTHING and not patterns:
            return NOTHING
        name = self._other_name(shape, listed)
        if name is None:
            return NOTHING
        # A name that matches two patterns is held to only one of their schemas.
        self._rules.relaxed |= len(patterns) > 1
        options = []
        for owner, matching, _, schema in patterns:
            schemas = [schema, *(_for_others(part) for part in shape.parts if part is not owner)]
            key = self._rules.terminal(f"{name} & {matching}")
            options.append([key, COLON, self._value(schemas)])
        unmatched = [name, *(f"~{matching}" for _, matching, exact, _ in patterns if exact)]
        key = self._rules.terminal(" & ".join(unmatched)) if len(unmatched) > 1 else name
        return self._rules.choice(*options, [key, COLON, additional])

    def _other_name(self, shape: Shape, listed: Collection[str]) -> str | None:
        compared = bool(listed or shape.given("patternProperties"))
        terminals = []
        for name in self._shapes.of(shape.given("propertyNames")):
            self._rules.relaxed |= bool(name.given("not") or name.given("if"))
            all_listed = name.values is not None and all(value in listed for value in name.values)
            terminal = None if all_listed else self._strings.of(name, compared)
            if terminal:
                terminals.append(terminal)
        if not terminals:
            return None
        allowed = " | ".join(terminals)
        if listed:
            allowed = f"({allowed}) & ~{self._strings.every_spelling(listed)}"
        return self._rules.terminal(allowed)

    def _any_number(self, other: str) -> _Members:
        return _Members([self._rules.separated(other, 1, None)], False)

    def _in_order(self, members: Sequence[_Members]) -> _Members:
        """Join members by halves, since llguidance needs stack for each rule in a chain."""
        if len(members) == 1:
            return members[0]
        middle = len(members) // 2
        left, right = self._in_order(members[:middle]), self._in_order(members[middle:])
        if right.required:
            both = [*left.symbols, COMMA, *right.symbols]
        else:
            both = [*left.symbols, self._rules.choice([COMMA, *right.symbols], [])]
        if left.required:
            return _Members(both, True)
        return _Members([self._rules.choice(both, right.symbols)], right.required)

    def _counted(self, listed: list[_Members], other: str, least: int, most: int | None) -> str:
        """Match from `least` to `most` members, and at least one.

        `after[n]` matches the rest of the object if n members came before. It is written for the
        end of the object first, and then for each earlier place.
        """
        after = []
        for count in range(len(listed) + 1):
            room = None if most is None else most - count
            others = self._rules.separated(other, least - count, room)
            may_end = count >= max(least, 1) and (room is None or room >= 0)
            options = [[COMMA, others] if count else [others], *([[]] if may_end else [])]
            after.append(self._rules.choice(*options))
        for member in reversed(listed):
            before = []
            for count in range(len(after) - 1):
                taken = [*([COMMA] if count else []), *member.symbols, after[count + 1]]
                skipped = [] if member.required else [[after[count]]]
                before.append(self._rules.choice(taken, *skipped))
            after = before
        return after[0]


def _for_others(part: Keywords) -> Schema:
    """Return a schema that is sure to apply to a property that `part` does not list."""
    schema: Schema = part.get("additionalProperties", True)
    return True if part.get("patternProperties") else schema


def _allows_any_name(schema: Schema) -> bool:
    return schema in (True, {"type": "string"})
