"""Validating a finished reply, with jsonschema.

A pattern or a schema can make this take forever, so it runs only in the trial process.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from baton.router.grammar.schema import patterns
from baton.router.grammar.schema.formats import format_pattern
from baton.router.grammar.schema.normal import Keywords, NormalSchema, identity, is_integer

_Errors = Iterator[ValidationError]
_MAX_PATH_CHARACTERS = 200


def find_fault(schema: Keywords, text: str) -> str:
    """Return where and why `text` does not conform to `schema`, or "" if it does."""
    try:
        # Floats would make 0.3 no multiple of 0.1, and round a number onto its bound.
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse)
    except ValueError as error:
        return f"it is not JSON: {error}"
    fault = best_match(_validator(json.dumps(schema)).iter_errors(value))
    return _describe(fault) if fault else ""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


@lru_cache(16)
def _validator(schema: str) -> Any:
    # Every reference in the normal form points into it, so jsonschema has nothing to fetch.
    normal = NormalSchema(json.loads(schema), _for_python, lambda steps: None)
    return _Validator({"allOf": [normal.root], "$defs": normal.definitions})


def _for_python(pattern: str) -> str:
    return patterns.for_python(patterns.parse(pattern))


def _describe(error: ValidationError) -> str:
    """Name the place and the keyword. jsonschema's own message would quote the whole value."""
    path = error.json_path[:_MAX_PATH_CHARACTERS]
    if error.validator is None:
        return f"{path} has a value where the schema allows none"
    detail = ""
    if error.validator == "oneOf" and not error.context:
        detail = ": it matches more than one option"
    elif error.validator in ("required", "dependentRequired", "uniqueItems"):
        detail = f": {error.message[:_MAX_PATH_CHARACTERS]}"
    return f'{path} does not meet "{error.validator}"{detail}'


def _pattern(validator: Any, pattern: str, value: Any, schema: Keywords) -> _Errors:
    # Python's own `re` refuses a look-behind whose length varies.
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError("no match")


def _format(validator: Any, name: str, value: Any, schema: Keywords) -> _Errors:
    return _pattern(validator, patterns.for_python(format_pattern(name)), value, schema)


def _multiple_of(validator: Any, step: Decimal, value: Any, schema: Keywords) -> _Errors:
    if not isinstance(value, Decimal):
        return
    _, digits, exponent = value.as_tuple()
    assert isinstance(exponent, int)
    numerator, denominator = step.as_integer_ratio()
    scaled = int(Decimal((0, digits, 0))) * denominator
    # The power of ten is never worked out in full, since a model can write 1e999999999.
    if exponent >= 0:
        remainder = scaled * pow(10, exponent, numerator) % numerator
    else:
        remainder = scaled % (numerator * 10 ** min(-exponent, scaled.bit_length()))
    if remainder:
        yield ValidationError("no multiple")


def _unique_items(validator: Any, unique: bool, value: Any, schema: Keywords) -> _Errors:
    # jsonschema's own check compares each object with every other.
    if not (unique and isinstance(value, list)):
        return
    first_places: dict[object, int] = {}
    for place, item in enumerate(value):
        first = first_places.setdefault(identity(item), place)
        if first != place:
            yield ValidationError(f"items {first} and {place} are equal")
            return


def _is_integer(checker: Any, value: Any) -> bool:
    return isinstance(value, Decimal) and is_integer(value)


_Validator = validators.extend(
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    },
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", _is_integer),
)
