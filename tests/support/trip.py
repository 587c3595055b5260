"""A tool whose arguments have every type, and a loop."""

import jsonschema

from tests.support.chat_models import WEATHER
from tests.support.families import parsed

CLOSED = WEATHER | {"additionalProperties": False}
TRIP = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "mode": {"enum": ["7", "by air", 8]},
        "note": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        "paid": {"type": "boolean"},
        "cost": {"type": "number", "minimum": 0},
        "stop": {"$ref": "#/$defs/Stop"},
    },
    "required": ["zip", "stop"],
    "$defs": {
        "Stop": {
            "type": "object",
            "properties": {
                "to": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 1},
                "at": {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "x"}], "items": False},
            },
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}
A_TRIP = {
    "zip": "007",
    "mode": "7",
    "note": 'é "a" \\',
    "paid": True,
    "cost": 1.5,
    "stop": {"to": [{"at": []}], "at": [-3, "x"]},
}


def tool(name, parameters, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def assert_valid(calls):
    for name, arguments in parsed(calls):
        jsonschema.validate(arguments, {"weather": CLOSED, "trip": TRIP}.get(name, {"const": {}}))
