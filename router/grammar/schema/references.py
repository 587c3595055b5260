"""Finding what a `$ref` points to, inside its own schema. Nothing is ever fetched."""

from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from baton.router.grammar.schema.errors import SchemaError

_DATA = ("const", "enum", "default", "examples")
"""The values of these keywords are data, and not schemas."""
_NAME_MAPS = ("properties", "patternProperties", "$defs", "definitions")
"""The keys inside these keywords are the user's own names, and not keywords."""
_MAX_URI_CHARACTERS = 2048


class References:
    """Resolves the references of one schema. A base is the URI that a relative one starts from."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._id_keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self.root_base = self.base_inside(root, "")

    def base_inside(self, schema: dict[str, Any], base: str) -> str:
        own = schema.get(self._id_keyword)
        return _join(base, own.partition("#")[0]) if isinstance(own, str) else base

    def resolve(self, reference: str, base: str) -> tuple[Any, str]:
        """Return the schema that `reference` points to, and the base inside it."""
        address, _, fragment = reference.partition("#")
        uri = _join(base, address)
        if uri != self.root_base and uri not in self._named:
            raise SchemaError(f"$ref {reference[:200]} is remote, and Baton does not fetch schemas")
        # Generators give a definition an id, and still write its pointers from the root.
        for start in [uri] if address else [uri, self.root_base]:
            with suppress(LookupError, TypeError, ValueError):
                return self._follow(start, unquote(fragment))
        raise SchemaError(f"$ref {reference[:200]} points to nothing")

    @cached_property
    def has_inner_ids(self) -> bool:
        return sum("#" not in uri for uri in self._named) > 1

    def _follow(self, uri: str, fragment: str) -> tuple[Any, str]:
        if fragment and not fragment.startswith("/"):
            return self._named[f"{uri}#{fragment}"], uri
        target: Any = self._root if uri == self.root_base else self._named[uri]
        for step in fragment.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
            if isinstance(target, dict):
                uri = self.base_inside(target, uri)
        return target, uri

    @cached_property
    def _named(self) -> dict[str, Any]:
        """The subschemas that have an id or an anchor, by URI. Few schemas need this."""
        named: dict[str, Any] = {}
        pending: list[tuple[Any, str]] = [(self._root, "")]
        while pending:
            schema, base = pending.pop()
            if isinstance(schema, list):
                pending += [(item, base) for item in schema]
            if not isinstance(schema, dict):
                continue
            base = self.base_inside(schema, base)
            named.setdefault(base, schema)
            old_anchor = str(schema.get(self._id_keyword)).partition("#")[2]
            for anchor in (schema.get("$anchor"), schema.get("$dynamicAnchor"), old_anchor):
                if anchor and isinstance(anchor, str):
                    named[f"{base}#{anchor}"] = schema
            for keyword, value in schema.items():
                if keyword in _NAME_MAPS and isinstance(value, dict):
                    pending.append((list(value.values()), base))
                elif keyword not in _DATA:
                    pending.append((value, base))
        return named


def _join(base: str, address: str) -> str:
    if not address:
        return base
    with suppress(ValueError):
        uri = urljoin(base, address)
        if len(uri) <= _MAX_URI_CHARACTERS:
            return uri
    raise SchemaError(f"{address[:200]} is not a usable URI")
