"""Writing the grammar of a schema, in time that is linear in the schema's size."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from baton.router.grammar.schema.arrays import Arrays
from baton.router.grammar.schema.errors import TOO_DEEP, SchemaError
from baton.router.grammar.schema.normal import Keywords, NormalSchema, Schema
from baton.router.grammar.schema.numbers import Numbers
from baton.router.grammar.schema.objects import Objects
from baton.router.grammar.schema.rules import NOTHING, Rules, Symbols
from baton.router.grammar.schema.shapes import Shape, Shapes, is_only
from baton.router.grammar.schema.strings import Strings

_FREE_STEPS = 1500
_MAX_STEPS = 60_000
"""A schema may take the free steps and one for each of its bytes, up to this many in all."""
_MAX_SEPARATE_TERMINALS = 8
"""llguidance is quickest with a string as a terminal of its own, but limits a rule's options."""


class Compiled(NamedTuple):
    lark: str
    relaxed: bool
    """The grammar allows more than the schema does, so a reply must still be validated."""


def compile_schema(schema: Keywords) -> Compiled:
    """Raise SchemaError if the schema is invalid, is beyond a limit, or allows nothing."""
    try:
        return _Compiler(schema).compile()
    except RecursionError:
        raise SchemaError(TOO_DEEP) from None


class _Compiler:
    """Gives each subschema a symbol. A container's rule is named first and written later."""

    def __init__(self, schema: Keywords) -> None:
        self._rules = rules = Rules(min(_FREE_STEPS + len(json.dumps(schema)), _MAX_STEPS))
        self._strings = Strings(rules)
        self._schema = NormalSchema(schema, self._strings.read_pattern, rules.spend)
        self._shapes = Shapes(self._schema, rules)
        self._objects = Objects(rules, self._shapes, self._strings, self._value)
        self._arrays = Arrays(rules, self._shapes, self._value)
        self._values: dict[tuple[int, ...], str] = {}
        self._symbols: dict[tuple[int, ...], list[str]] = {}
        self._unwritten: list[tuple[str, Callable[[Shape], list[Symbols]], Shape]] = []

    def compile(self) -> Compiled:
        start = self._value([self._schema.root])
        while self._unwritten:
            name, write, shape = self._unwritten.pop()
            self._rules.define(name, write(shape))
        relaxed = self._rules.relaxed or not self._shapes.one_ofs_are_exact()
        return Compiled(self._rules.text(start), relaxed)

    def _value(self, schemas: Sequence[Schema]) -> str:
        """Return the symbol for a value that meets all of `schemas`."""
        self._rules.spend(1 + len(schemas) // 8)
        schemas = [schema for schema in schemas if schema is not True]
        key = tuple(map(id, schemas))
        if key not in self._values:
            shapes = self._shapes.of(schemas)
            self._values[key] = self._any_of([s for shape in shapes for s in self._of(shape)])
        return self._values[key]

    def _any_of(self, symbols: list[str]) -> str:
        symbols = list(dict.fromkeys(symbols))
        terminals = [symbol for symbol in symbols if not symbol.startswith("r")]
        if len(terminals) > _MAX_SEPARATE_TERMINALS:
            symbols = [symbol for symbol in symbols if symbol.startswith("r")]
            symbols.append(self._rules.terminal(" | ".join(terminals)))
        return self._rules.choice(*([symbol] for symbol in symbols)) if symbols else NOTHING

    def _of(self, shape: Shape) -> list[str]:
        """Return symbols that together match the values that have `shape`."""
        if shape.key not in self._symbols:
            self._rules.relaxed |= bool(shape.given("if"))
            self._rules.relaxed |= not all(is_only(each, "type") for each in shape.given("not"))
            self._symbols[shape.key] = self._scalars(shape) + self._containers(shape)
        return self._symbols[shape.key]

    def _scalars(self, shape: Shape) -> list[str]:
        string = self._strings.of(shape)
        symbols = [string] if string else []
        if not shape.kinds.isdisjoint(("integer", "fraction")):
            symbols += Numbers(shape, self._rules).symbols()
        for kind, value in (("boolean", True), ("boolean", False), ("null", None)):
            if kind in shape.kinds and shape.allows_listed(value):
                symbols.append(f'"{json.dumps(value)}"')
        return symbols

    def _containers(self, shape: Shape) -> list[str]:
        symbols = []
        writers = (("object", dict, self._objects.options), ("array", list, self._arrays.options))
        for kind, python_type, write in writers:
            if shape.values is None:
                variants = [shape] if kind in shape.kinds else []
            else:
                values = [v for v in shape.values.values() if isinstance(v, python_type)]
                variants = [Shape([*shape.parts, _spelled_out(value)]) for value in values]
            for variant in variants:
                symbols.append(self._rules.reserve())
                self._unwritten.append((symbols[-1], write, variant))
        return symbols


def _spelled_out(value: Any) -> Keywords:
    """Return keywords that only this object or array meets."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
