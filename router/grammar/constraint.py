"""What a request's parameter demands of the output: a JSON schema, a pattern, or a choice."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from baton.protocol.errors import invalid
from baton.router.errors import ApiError
from baton.router.grammar.schema.compiler import compile_schema
from baton.router.grammar.schema.errors import SchemaError

Json = dict[str, Any]

ANY_OBJECT: Json = {"type": "object"}
REFUSAL = "refused schema: "
"""In the error of a grammar that was written for a bad schema, this comes before the reason."""


@dataclass(frozen=True)
class Constraint:
    """What the request parameter `param` demands of the output, as a Lark expression."""

    param: str
    rule: str
    unenforced: Json | None = None
    """The schema, if `rule` allows more than it does. A finished output must then be validated."""


def json_constraint(param: str, schema: Json) -> Constraint:
    """A bad schema gets a rule that does not compile, so `GrammarDoor` gives every verdict."""
    try:
        lark, relaxed = compile_schema(schema)
    except SchemaError as error:
        return Constraint(param, _refusal(str(error)))
    return Constraint(param, f"%lark {{\n{lark}\n}}", schema if relaxed else None)


def refusal_of(schema: Json) -> str | None:
    """Return the rule that `json_constraint` gives a bad schema, or None if it is sound."""
    try:
        compile_schema(schema)
    except SchemaError as error:
        return _refusal(str(error))
    return None


def _refusal(reason: str) -> str:
    """llguidance refuses an option that it does not know, and quotes it between backticks."""
    printable = reason.replace("`", "'").encode(errors="replace").decode()
    return f"%regex {json.dumps({REFUSAL + printable: 0})}"


def regex_constraint(param: str, pattern: str) -> Constraint:
    trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if trailing_backslashes % 2:  # llguidance would silently drop the odd one.
        raise ApiError(invalid(f"{param} ends in a lone backslash.", param, "invalid_grammar"))
    # "dw" makes \d and \w match only ASCII, as they do in a JSON schema.
    return Constraint(param, f"/{regex_to_lark(pattern, 'dw')}/")


def choice_constraint(param: str, choices: Sequence[str]) -> Constraint:
    alternatives = "|".join(map(escaped, choices))
    return Constraint(param, f"/(?:{alternatives})/")


def escaped(text: str) -> str:
    """Return a regular expression that matches exactly `text`."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
