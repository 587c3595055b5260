"""Checking a schema, and copying it into the one form that the grammar and the validator read.

The copy is in the spelling of draft 2020-12, whichever draft the schema mixes. It has only the
keywords that constrain something, its numbers are exact, and each `$ref` is "#/$defs/N".
"""

from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

from baton.router.grammar.schema.errors import SchemaError
from baton.router.grammar.schema.formats import FORMATS
from baton.router.grammar.schema.references import References

Keywords = dict[str, Any]
Schema = Keywords | bool

_NUMBER_KEYWORDS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
_KEYWORDS_OF_TYPE = {
    "null": "",
    "boolean": "",
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
    "string": "minLength maxLength pattern format",
    "array": "prefixItems items minItems maxItems uniqueItems contains minContains maxContains"
    " unevaluatedItems",
    "object": "properties patternProperties additionalProperties propertyNames required"
    " minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
_APPLICABLE = {name: frozenset(words.split()) for name, words in _KEYWORDS_OF_TYPE.items()}
_FOR_EVERY_TYPE = frozenset(
    ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else")
)
_COUNTS = {
    f"{end}{what}"
    for end in ("min", "max")
    for what in ("Length", "Items", "Contains", "Properties")
}
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")


class NormalSchema:
    """A schema's copy: its root, and the definitions that can be reached from there."""

    def __init__(
        self, schema: Keywords, on_pattern: Callable[[str], str], spend: Callable[[int], None]
    ) -> None:
        """The copy has `on_pattern(pattern)` for each pattern. `spend` counts subschemas."""
        self.definitions: dict[str, Schema] = {}
        self._on_pattern = on_pattern
        self._spend = spend
        self._references = References(schema)
        self._pointers: dict[int, Keywords] = {}
        self._pending: list[tuple[str, Any, str]] = []
        self.root = self._copy(schema, "")
        while self._pending:
            name, target, base = self._pending.pop()
            self.definitions[name] = self._copy(target, base, entered=True)

    def target(self, reference: str) -> Schema:
        return self.definitions[reference.removeprefix("#/$defs/")]

    def _copy(self, schema: Any, base: str, entered: bool = False) -> Schema:
        """`entered` says that `base` already takes account of the schema's own id."""
        self._spend(1)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise SchemaError("a schema must be an object or a boolean")
        if not entered:
            base = self._references.base_inside(schema, base)
        schema = _in_new_spelling(schema)
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keyword in schema:
                # It is the same as $ref, unless it can lead into one of several schemas.
                if "$ref" in schema or self._references.has_inner_ids:
                    raise SchemaError(f"{keyword} cannot be combined with $ref or an inner $id")
                schema["$ref"] = schema[keyword]
        applicable = _FOR_EVERY_TYPE.union(*(_APPLICABLE[name] for name in _types(schema)))
        copy = {
            keyword: self._value(keyword, value, base)
            for keyword, value in schema.items()
            if keyword in applicable
        }
        if copy.get("format") not in FORMATS:
            copy.pop("format", None)
        if copy.get("not") is True:
            return False
        if list(copy) == ["$ref"]:
            # Equal references are one object, so that what they point to is compiled once.
            return self._pointer(schema["$ref"], base)
        match schema.get("discriminator"):
            case {"propertyName": str(tag)}:
                copy["discriminator"] = tag
        return copy or True

    def _value(self, keyword: str, value: Any, base: str) -> Any:
        if keyword == "type":
            return value
        if keyword == "const":
            return _exact(value)
        if keyword == "enum":
            return _exact(_expect(keyword, value, list))
        if keyword == "$ref":
            return self._pointer(_expect(keyword, value, str), base)["$ref"]
        if keyword == "pattern":
            return self._on_pattern(_expect(keyword, value, str))
        if keyword == "format":
            return _expect(keyword, value, str)
        if keyword == "uniqueItems":
            return _expect(keyword, value, bool)
        if keyword == "required":
            return _names(keyword, value)
        if keyword == "dependentRequired":
            return {key: _names(keyword, v) for key, v in _expect(keyword, value, dict).items()}
        if keyword in _COUNTS or keyword in _APPLICABLE["number"]:
            return _number(keyword, value)
        if keyword in _SCHEMA_LISTS:
            return [self._copy(item, base) for item in _expect(keyword, value, list)]
        if keyword in _SCHEMA_MAPS:
            rename = self._on_pattern if keyword == "patternProperties" else str
            items = _expect(keyword, value, dict).items()
            return {rename(key): self._copy(item, base) for key, item in items}
        return self._copy(value, base)

    def _pointer(self, reference: str, base: str) -> Keywords:
        target, base = self._references.resolve(reference, base)
        if id(target) not in self._pointers:
            name = str(len(self._pointers))
            self._pointers[id(target)] = {"$ref": f"#/$defs/{name}"}
            self._pending.append((name, target, base))
        return self._pointers[id(target)]


def _in_new_spelling(schema: Keywords) -> Keywords:
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and bound in schema:
                schema[exclusive] = schema.pop(bound)
    if "dependencies" in schema:
        items = _expect("dependencies", schema["dependencies"], dict).items()
        schema["dependentSchemas"] = {
            name: {"required": need} if isinstance(need, list) else need for name, need in items
        }
    return schema


def _types(schema: Keywords) -> list[str]:
    given = schema.get("type", list(_APPLICABLE))
    names = given if isinstance(given, list) else [given]
    for name in names:
        if not isinstance(name, str) or name not in _APPLICABLE:
            raise SchemaError(f"Invalid type: {str(name)[:80]}")
    return names


def _expect(keyword: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        names = {str: "a string", bool: "a boolean", list: "an array", dict: "an object"}
        raise SchemaError(f"{keyword} must be {names[kind]}")
    return value


def _names(keyword: str, value: Any) -> list[str]:
    return [_expect(f"a name in {keyword}", name, str) for name in _expect(keyword, value, list)]


def _number(keyword: str, value: Any) -> Decimal | int:
    number = _exact(value)
    if not isinstance(number, Decimal):
        raise SchemaError(f"{keyword} must be a number")
    if keyword == "multipleOf" and number <= 0:
        raise SchemaError("multipleOf must be greater than 0")
    if keyword not in _COUNTS:
        return number
    if number < 0 or not is_integer(number):
        raise SchemaError(f"{keyword} must be an integer that is not negative")
    return int(number)


def _exact(value: Any) -> Any:
    """Turn the numbers in a JSON value into the decimals that were written: 0.1 is a tenth."""
    if isinstance(value, list):
        return [_exact(item) for item in value]
    if isinstance(value, dict):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    number = Decimal(repr(value))
    if not number.is_finite():
        raise SchemaError(f"{value} is not a JSON number")
    return number


def is_integer(number: Decimal) -> bool:
    return number == number.to_integral_value()


def identity(value: Any) -> Hashable:
    """Return a key that two JSON values share if they are equal. 1 equals 1.0, but not true."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return (bool, value) if isinstance(value, bool) else value
