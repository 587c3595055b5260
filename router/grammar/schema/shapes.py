"""Multiplying out `$ref`, `allOf`, `anyOf` and `oneOf`, into alternatives without them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from baton.router.grammar.schema.errors import TOO_DEEP, SchemaError
from baton.router.grammar.schema.normal import Keywords, NormalSchema, Schema, identity, is_integer
from baton.router.grammar.schema.rules import Rules

KINDS = ("object", "array", "string", "integer", "fraction", "boolean", "null")
"""Unlike JSON Schema's types, these do not overlap: its "number" is an integer or a fraction."""
_COMBINING = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
_MAX_DEPTH = 100
_MAX_PRODUCT = 64
"""Unions that apply to one value multiply. One that would make more shapes than this is relaxed."""


class Shape:
    """One alternative: a value has this shape if it meets the keywords of all the parts."""

    def __init__(self, parts: Iterable[Keywords]) -> None:
        unique = {id(part): part for part in parts}
        self.parts = list(unique.values())
        self.key = tuple(unique)

    def given(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, what: str) -> tuple[int, int | None]:
        """Return the tightest bounds on "Length", "Items" or "Properties"."""
        return max(self.given(f"min{what}"), default=0), min(self.given(f"max{what}"), default=None)

    @cached_property
    def steps(self) -> float:
        """About how much work it is to read this shape once."""
        lists = self.given("enum") + self.given("properties") + self.given("required")
        return 1 + (len(self.parts) + sum(map(len, lists))) / 16

    @cached_property
    def kinds(self) -> set[str]:
        kinds = set(KINDS)
        for types in self.given("type"):
            kinds &= _kinds_of(types)
        for negated in self.given("not"):
            if is_only(negated, "type"):
                kinds -= _kinds_of(negated["type"])
        return kinds

    @cached_property
    def values(self) -> dict[Hashable, Any] | None:
        """The values that `enum` and `const` leave, by identity, or None if there is neither."""
        values = None
        for listed in self.given("enum") + [[value] for value in self.given("const")]:
            allowed = {identity(value): value for value in listed if kind_of(value) in self.kinds}
            values = allowed if values is None else {k: values[k] for k in values if k in allowed}
        return values

    def allows_listed(self, value: Any) -> bool:
        return self.values is None or identity(value) in self.values

    @cached_property
    def properties(self) -> dict[str, list[Schema]]:
        """The schemas under `properties`, by name, in the order in which a reply has them."""
        properties = defaultdict(list)
        for listed in self.given("properties"):
            for name, schema in listed.items():
                properties[name].append(schema)
        return dict(properties)

    @cached_property
    def required(self) -> dict[str, None]:
        names = [name for listed in self.given("required") for name in listed]
        # A tag with a default is not under `required`, but its union cannot be read without it.
        names += [tag for tag in self.given("discriminator") if tag in self.properties]
        return dict.fromkeys(names)


def is_only(schema: Schema, keyword: str) -> bool:
    return isinstance(schema, dict) and list(schema) == [keyword]


def kind_of(value: Any) -> str:
    if isinstance(value, Decimal):
        return "integer" if is_integer(value) else "fraction"
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean"}
    return kinds.get(type(value), "null")


def _kinds_of(types: str | list[str]) -> set[str]:
    names = {types} if isinstance(types, str) else set(types)
    return names | {"integer", "fraction"} if "number" in names else names


class Shapes:
    """Finds the shapes of one schema's subschemas. It reads `oneOf` as `anyOf`."""

    def __init__(self, schema: NormalSchema, rules: Rules) -> None:
        self._schema = schema
        self._rules = rules
        self._known: dict[int, tuple[Keywords, list[Shape]]] = {}
        """An entry holds its schema, so that no other object can come to have that id."""
        self._open: set[int] = set()
        self._one_ofs: list[Keywords] = []

    def of(self, schemas: Sequence[Schema]) -> list[Shape]:
        """Return the shapes that a value can have if it meets all of `schemas`."""
        shapes = self._product([self._of_one(schema) for schema in schemas])
        self._rules.spend(sum(shape.steps for shape in shapes))
        return shapes

    def _of_one(self, schema: Schema) -> list[Shape]:
        if isinstance(schema, bool):
            return [Shape([])] if schema else []
        if id(schema) not in self._known:
            if id(schema) in self._open:
                raise SchemaError("a $ref leads back to itself")
            if len(self._open) > _MAX_DEPTH:
                raise SchemaError(TOO_DEEP)
            self._open.add(id(schema))
            self._known[id(schema)] = schema, self._product(self._factors(schema))
            self._open.remove(id(schema))
        return self._known[id(schema)][1]

    def _factors(self, schema: Keywords) -> list[list[Shape]]:
        """Return a list of shapes for each thing that `schema` demands, in its keys' order."""
        factors = []
        for keyword, value in schema.items():
            if keyword == "$ref":
                factors.append(self._of_one(self._schema.target(value)))
            elif keyword == "allOf":
                factors += map(self._of_one, value)
            elif keyword in ("anyOf", "oneOf"):
                options = {shape.key: shape for each in value for shape in self._spent(each)}
                factors.append(list(options.values()))
            elif keyword == "properties":
                factors.append([Shape([schema])])
        if "properties" not in schema and not _COMBINING.issuperset(schema):
            factors.append([Shape([schema])])
        if "oneOf" in schema:
            self._one_ofs.append(schema)
        return factors

    def _spent(self, schema: Schema) -> list[Shape]:
        shapes = self._of_one(schema)
        self._rules.spend(len(shapes))
        return shapes

    def _product(self, factors: list[list[Shape]]) -> list[Shape]:
        shapes = factors[0] if factors else [Shape([])]
        for factor in factors[1:]:
            if len(shapes) * len(factor) > max(_MAX_PRODUCT, len(shapes), len(factor)):
                self._rules.relaxed = True
                continue
            product = []
            for left in shapes:
                for right in factor:
                    self._rules.spend(1 + (len(left.parts) + len(right.parts)) // 8)
                    product.append(Shape(left.parts + right.parts))
            shapes = [shape for shape in product if shape.kinds]
        return shapes

    def one_ofs_are_exact(self) -> bool:
        """Say whether it is certain that no value meets two options of any `oneOf` that was met."""
        for schema in self._one_ofs:
            own = {key: value for key, value in schema.items() if key not in _COMBINING}
            options = [self.of([option, own]) for option in schema["oneOf"]]
            if not all(self._differ(options, kind) for kind in KINDS):
                return False
        return True

    def _differ(self, options: list[list[Shape]], kind: str) -> bool:
        """Say whether no value of this kind can meet two of the options."""
        rivals = [[shape for shape in shapes if _admits(shape, kind)] for shapes in options]
        rivals = [shapes for shapes in rivals if shapes]
        if len(rivals) < 2 or self._list_different_values(rivals):
            return True
        if kind != "object":
            return False
        every = [shape for shapes in rivals for shape in shapes]
        for tag in every[0].required:
            if all(tag in shape.required for shape in every):
                tags = [self._shapes_of_property(shapes, tag) for shapes in rivals]
                if self._list_different_values(tags):
                    return True
        return False

    def _shapes_of_property(self, owners: list[Shape], name: str) -> list[Shape]:
        return [shape for owner in owners for shape in self.of(owner.properties.get(name, []))]

    def _list_different_values(self, options: list[list[Shape]]) -> bool:
        seen: set[Hashable] = set()
        for shapes in options:
            values: set[Hashable] = set()
            for shape in shapes:
                if shape.values is None:
                    return False
                values.update(shape.values)
            if not seen.isdisjoint(values):
                return False
            seen |= values
        return True


def _admits(shape: Shape, kind: str) -> bool:
    if shape.values is None:
        return kind in shape.kinds
    return any(kind_of(value) == kind for value in shape.values.values())
