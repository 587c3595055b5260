"""Rules for JSON arrays."""

from collections.abc import Callable, Sequence

from baton.router.grammar.schema.normal import Schema
from baton.router.grammar.schema.rules import COMMA, NOTHING, Rules, Symbols
from baton.router.grammar.schema.shapes import Shape, Shapes

_VALIDATED = ("contains", "unevaluatedItems")
_MAX_SET_VALUES = 64
"""A rule's parameter in llguidance has this many bits."""


class Arrays:
    """Writes the array rules of one schema. `value` gives the symbol for some subschemas."""

    def __init__(
        self, rules: Rules, shapes: Shapes, value: Callable[[Sequence[Schema]], str]
    ) -> None:
        self._rules = rules
        self._shapes = shapes
        self._value = value

    def options(self, shape: Shape) -> list[Symbols]:
        least, most = shape.counts("Items")
        if most is not None and most < least:
            return []
        self._rules.relaxed |= any(map(shape.given, _VALIDATED))
        items = None
        if any(shape.given("uniqueItems")) and (most is None or most > 1):
            items = self._distinct(shape, least, most)
            self._rules.relaxed |= items is None
        options: list[Symbols] = [['"["', items or self._items(shape, least, most), '"]"']]
        return options if least else [*options, ['"["', '"]"']]

    def _items(self, shape: Shape, least: int, most: int | None) -> str:
        """Match one item or more. The rules are written from the last place back to the first."""
        places = max(map(len, shape.given("prefixItems")), default=0)
        if most is not None:
            places = min(places, most)
        later = self._value(shape.given("items"))
        rest = self._rules.separated(later, least - places, None if most is None else most - places)
        for place in reversed(range(places)):
            item = self._value(_schemas_at(shape, place))
            may_end = [[item]] if place + 1 >= least else []
            rest = self._rules.choice([item, COMMA, rest], *may_end)
        return rest

    def _distinct(self, shape: Shape, least: int, most: int | None) -> str | None:
        """Match one item or more with none twice, if the schema lists what they can be."""
        shapes = self._shapes.of(shape.given("items"))
        values = shapes[0].values if len(shapes) == 1 else None
        if values is None or len(values) > _MAX_SET_VALUES or shape.given("prefixItems"):
            return None
        symbols = [self._value([*shape.given("items"), {"const": v}]) for v in values.values()]
        symbols = [symbol for symbol in symbols if symbol != NOTHING]
        if any(symbol.startswith("r") for symbol in symbols):
            return None
        if len(symbols) < max(least, 1):
            return NOTHING
        # The parameter has a bit for each value, which is set once that value has been written.
        name = self._rules.reserve()
        item, more = f"item_{name}", f"more_{name}"
        unused = [f"{s} {more}::set_bit({n}) %if bit_clear({n})" for n, s in enumerate(symbols)]
        most = min(most or len(symbols), len(symbols))
        may_end = f'"" %if bit_count_gt(_, {max(least, 1) - 1})'
        may_go_on = f"{COMMA} {item}::_ %if bit_count_le(_, {most - 1})"
        self._rules.verbatim(
            [f"{item}::_: {' | '.join(unused)}", f"{more}::_: {may_end} | {may_go_on}"]
        )
        self._rules.define(name, [[f"{item}::0x0"]])
        return name


def _schemas_at(shape: Shape, place: int) -> list[Schema]:
    schemas = []
    for part in shape.parts:
        prefix = part.get("prefixItems", [])
        schemas.append(prefix[place] if place < len(prefix) else part.get("items", True))
    return schemas
