"""The JSON of `text` and `reasoning`, which a request sets and an input item can change."""

from typing import Literal, Self

from pydantic import Field, model_validator

from baton.protocol.errors import invalid
from baton.router.dialects.fields import Fields
from baton.router.errors import ApiError
from baton.router.grammar.constraint import ANY_OBJECT, Constraint, Json, json_constraint


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _name_the_schema(self) -> Self:
        # The reply repeats the format, and OpenAI's types demand a name there.
        if self.type == "json_schema" and self.name is None:
            self.name = "response"
        return self

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        schema = ANY_OBJECT if self.type == "json_object" else self.schema_
        if schema is None:
            param = "text.format.schema"
            raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
        return json_constraint("text.format", schema)


class TextOptions(Fields):
    format: TextFormat = TextFormat.model_validate({"type": "text"})
    verbosity: str | None = None


class ReasoningOptions(Fields):
    effort: str | None = None
