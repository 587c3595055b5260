"""What a request's parameter demands of the output: a JSON schema, a pattern, or a choice."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from baton.protocol.errors import invalid
from baton.router.errors import ApiError

Json = dict[str, Any]

ANY_OBJECT: Json = {"type": "object"}
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""With free whitespace, a model that is at a loss writes it until max_tokens."""
_NAME_MAPS = ("properties", "patternProperties", "$defs", "definitions")
"""The keys inside these keywords are the user's own names, and not keywords."""
_DATA = ("const", "enum", "default", "examples")
"""The values of these keywords are data, and not schemas."""
_IDLE_KEYWORDS = (("propertyNames", {"type": "string"}), ("uniqueItems", False))


@dataclass(frozen=True)
class Constraint:
    """What the request parameter `param` demands of the output, as a Lark expression."""

    param: str
    rule: str


def json_constraint(param: str, schema: Json) -> Constraint:
    schema = _without_idle_keywords(schema) | {"x-guidance": _COMPACT}
    return Constraint(param, f"%json {json.dumps(schema)}")


def _without_idle_keywords(schema: Any) -> Any:
    """Drop keywords that constrain nothing, which generators write and llguidance would refuse."""
    if isinstance(schema, list):
        return [_without_idle_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _NAME_MAPS and isinstance(value, dict):
            kept[key] = {name: _without_idle_keywords(each) for name, each in value.items()}
        elif (key, value) not in _IDLE_KEYWORDS:
            kept[key] = value if key in _DATA else _without_idle_keywords(value)
    return kept


def regex_constraint(param: str, pattern: str) -> Constraint:
    trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if trailing_backslashes % 2:  # llguidance would silently drop the odd one.
        raise ApiError(invalid(f"{param} ends in a lone backslash.", param, "invalid_grammar"))
    # "dw" makes \d and \w match only ASCII, as they do in a JSON schema.
    return Constraint(param, f"/{regex_to_lark(pattern, 'dw')}/")


def choice_constraint(param: str, choices: Sequence[str]) -> Constraint:
    alternatives = "|".join(map(_escape_for_regex, choices))
    return Constraint(param, f"/(?:{alternatives})/")


def _escape_for_regex(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
