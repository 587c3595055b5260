"""What a tool's schema says of an argument's type, for formats that do not write JSON."""

from typing import Any
from urllib.parse import unquote

from baton.router.grammar.constraint import Json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_WORK = 20_000
"""References can loop, or multiply. A schema whose merges copy more entries than this allows anything.

The reader asks on the event loop, so this is a few milliseconds' worth.
"""


class _TooMuchWork(Exception):
    pass


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def branches(schema: Any, root: Json) -> list[Json]:
    """Flatten references and unions into alternatives, each with at most one `type`.

    Together these allow whatever `schema` does, and perhaps more. Bad keywords are passed over.
    """
    try:
        return _Flattener(root).flatten(schema)
    except _TooMuchWork:
        return [{}]


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Json) -> list[str]:
    required = schema.get("required")
    return (
        [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    )


def argument_branches(parameters: Json, key: str) -> list[Json]:
    """Return the alternatives for one argument. There are none if the schema gives it no type."""
    objects = branches(parameters, parameters)
    schemas = [properties_of(each)[key] for each in objects if key in properties_of(each)]
    if not schemas:
        schemas = [each.get("additionalProperties", True) for each in objects]
    found = branches({"anyOf": schemas}, parameters)
    return found if all("type" in branch for branch in found) else []


class _Flattener:
    """Takes one schema apart, and counts the work."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._work = 0

    def flatten(self, schema: Any) -> list[Json]:
        done: list[Json] = []
        pending = [schema]
        while pending:
            branch = pending.pop()
            if not isinstance(branch, dict):
                done += [] if branch is False else [{}]
                continue
            alternatives = self._alternatives(branch)
            if alternatives is None:
                done += _by_type(branch)
            else:
                pending += reversed(alternatives)
        return done

    def _alternatives(self, schema: Json) -> list[Json] | None:
        """Take one reference, `allOf` or union apart. Return None if the schema has none."""
        if "$ref" in schema:
            return [self._dereferenced(schema)]
        for keyword in ("allOf", "anyOf", "oneOf"):
            if keyword not in schema:
                continue
            rest = dict(schema)
            parts = rest.pop(keyword)
            if not isinstance(parts, list):
                return [rest]
            if keyword != "allOf":
                return [self._merged(rest, each) for each in parts if each is not False]
            for each in parts:
                # References are followed now, since merging two schemas would keep only one's.
                rest = self._merged(rest, self._dereferenced(each))
            return [rest]
        return None

    def _dereferenced(self, schema: Any) -> Any:
        if not isinstance(schema, dict) or "$ref" not in schema:
            return schema
        rest = dict(schema)
        return self._merged(rest, _resolve(rest.pop("$ref"), self._root))

    def _merged(self, outer: Json, inner: Any) -> Json:
        """Lay `inner` over `outer`. It wins where both have a keyword, but for an object's keys."""
        inner = inner if isinstance(inner, dict) else {}
        merged: Json = outer | inner
        self._work += 10 + len(merged)
        if "properties" in outer and "properties" in inner:
            merged["properties"] = properties_of(outer) | properties_of(inner)
            self._work += len(merged["properties"])
        if "required" in outer and "required" in inner:
            merged["required"] = required_of(outer) + required_of(inner)
            self._work += len(merged["required"])
        if isinstance(merged.get("enum"), list):
            self._work += len(merged["enum"]) // 10
        if self._work > _MOST_WORK:
            raise _TooMuchWork
        return merged


def _by_type(schema: Json) -> list[Json]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        by_type: dict[str, list[Any]] = {}
        for value in values:
            by_type.setdefault(type_of(value), []).append(value)
        return [{"type": name, "enum": listed} for name, listed in by_type.items()]
    schema = {keyword: value for keyword, value in schema.items() if keyword != "enum"}
    given = schema.get("type", "object" if "properties" in schema else None)
    names = given if isinstance(given, list) else [given]
    return [schema | {"type": name} for name in _TYPES.values() if name in names] or [{}]


def _resolve(reference: Any, root: Json) -> Any:
    """Follow a JSON pointer such as #/$defs/Pet. Any other reference gives None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target
