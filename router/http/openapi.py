"""The OpenAPI schema, which FastAPI cannot make since the handlers read their own bodies."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from baton.router.dialects.fields import GenerationBody
from baton.router.grammar.constraint import Json
from baton.router.http.gate import OPEN_PATHS
from baton.router.http.reply_shapes import Error

_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class Route(NamedTuple):
    """A route, with what the schema says of it."""

    path: str
    summary: str
    handler: Callable[..., Any]
    reply: type
    body: type[BaseModel] | None = None
    acts: bool = False
    """The route changes something, so it is a POST even though it takes no body."""
    error: type = Error

    @property
    def method(self) -> str:
        return "post" if self.body or self.acts else "get"


def describe(routes: Sequence[Route], keyed: bool) -> Json:
    bodies, body_types = _schemas([route.body for route in routes if route.body])
    replies, reply_types = _schemas(
        [shape for route in routes for shape in (route.reply, route.error)]
    )
    for schema in body_types.values():
        _allow_nulls(schema)
    paths = {}
    for route in routes:
        content = {"application/json": {"schema": replies[route.reply]}}
        if route.body and issubclass(route.body, GenerationBody):
            content["text/event-stream"] = {}
        success = {"description": route.summary, "content": content}
        error_content = {"application/json": {"schema": replies[route.error]}}
        error = {"description": "An error", "content": error_content}
        operation: Json = {
            "summary": route.summary,
            "operationId": route.handler.__name__,
            "responses": {"200": success, "4XX": error, "5XX": error},
        }
        if route.body:
            operation["requestBody"] = {
                "required": True,
                "content": {"application/json": {"schema": bodies[route.body]}},
            }
        if "{name" in route.path:
            name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [name]
        if keyed and route.path not in OPEN_PATHS:
            operation["security"] = [{scheme: []} for scheme in _KEY_SCHEMES]
        paths[route.path.replace(":path", "")] = {route.method: operation}
    schemes = _KEY_SCHEMES if keyed else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton")},
        "paths": paths,
        "components": {"schemas": body_types | reply_types, "securitySchemes": schemes},
    }


def _schemas(types: Sequence[type]) -> tuple[dict[type, Json], dict[str, Json]]:
    """Return a reference to each type's schema, and the definitions that those refer to."""
    references, shared = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(each)) for each in types],
        ref_template="#/components/schemas/{model}",
    )
    return {each: references[each, "validation"] for each in types}, shared["$defs"]


def _allow_nulls(schema: Json) -> None:
    """Say that each optional field may be null, since the API takes that as the field left out."""
    null = {"type": "null"}
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", ()):
            notes = {key: field.pop(key) for key in ("title", "default") if key in field}
            schema["properties"][name] = notes | {"anyOf": [*field.get("anyOf", [field]), null]}
