"""The fields that every dialect shares: sampling, and vLLM's and SGLang's structured outputs.

The request models have comments in place of docstrings, which pydantic would put in /openapi.json.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from baton.protocol.door import MAX_BIASED_TOKENS, MAX_GIVEN_STOP_TOKEN_IDS, RANGES
from baton.protocol.errors import invalid
from baton.router.errors import ApiError
from baton.router.grammar.constraint import (
    ANY_OBJECT,
    Constraint,
    Json,
    choice_constraint,
    json_constraint,
    regex_constraint,
)
from baton.router.json_text import parse_json
from baton.router.limits import MAX_LIST_ITEMS, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS


def _parse_if_text(schema: Any) -> Any:
    return parse_json(schema.encode()) if isinstance(schema, str) else schema


def _as_stop_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


Schema = Annotated[Json, BeforeValidator(_parse_if_text, Json | str)]
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_LIST_ITEMS, fail_fast=True)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]


class Fields(BaseModel):
    # This is the base of every JSON object in a request. A null counts as a field left out.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Body(Fields):
    # This is the base of a whole request body. An empty optional field also counts as left out.
    model_config = ConfigDict(extra="allow")
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """These parameters would change the answer, but are not supported.

    Each maps to the values that ask for nothing, and so are let through.
    """
    meaningful_when_empty: ClassVar[tuple[str, ...]] = ()

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_options(cls, given: Json) -> Json:
        kept = [name for name, field in cls.model_fields.items() if field.is_required()]
        kept += cls.meaningful_when_empty
        empty: tuple[Any, ...] = ("", [], {})
        return {key: value for key, value in given.items() if key in kept or value not in empty}

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.refused and value not in self.refused[name]:
                raise ApiError(invalid(self.why_refused(name), name, "unsupported_parameter"))
        return self

    def why_refused(self, name: str) -> str:
        return f"{name} is not supported."


def one_of(forms: str) -> WrapValidator:
    """Give a union an error that lists `forms`. Pydantic's own would name only the first member."""

    def check(given: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(f"must be {forms}") from None

    return WrapValidator(check)


def _ranged(name: str, default: float | None = None) -> Any:
    return Field(default, ge=RANGES[name][0], le=RANGES[name][1])


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None


class GenerationBody(Body):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "no_stop_trim": (False,),
        "min_new_tokens": (False,),
        "mirostat": (False,),
        "top_a": (False,),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
        "allowed_token_ids": (),
        "bad_words": (),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "grammar": (),
        "ebnf": (),
        "structural_tag": (),
        "logits_processors": (),
        "custom_logit_processor": (),
        "stop_regex": (),
        "lora_path": (),
        "prompt_embeds": (),
    }

    n: int = Field(1, ge=1, le=MAX_N)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = _ranged("temperature")
    top_p: float | None = _ranged("top_p")
    top_k: int | None = Field(None, ge=-1, le=RANGES["top_k"][1])
    min_p: float | None = _ranged("min_p")
    seed: int | None = _ranged("seed")
    presence_penalty: float = _ranged("presence_penalty", 0.0)
    frequency_penalty: float = _ranged("frequency_penalty", 0.0)
    repetition_penalty: float | None = _ranged("repetition_penalty")
    logit_bias: dict[int, float] = Field({}, max_length=MAX_BIASED_TOKENS)
    stop: Annotated[Stops, BeforeValidator(_as_stop_list, _Stop | Stops)] = []
    stop_token_ids: list[int] = Field([], max_length=MAX_GIVEN_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    cache_salt: str = ""
    priority: int = Field(0, ge=-(2**63), le=2**63 - 1)
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    json_schema: Schema | None = None
    regex: str | None = None

    def constraint(self, own: Constraint | None) -> Constraint | None:
        """Return the request's one constraint, if any. `own` is from a dialect's own parameter."""
        outputs = self.structured_outputs
        schemas = {
            "structured_outputs.json": outputs.json_,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
            "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
        }
        patterns = {
            "structured_outputs.regex": outputs.regex,
            "guided_regex": self.guided_regex,
            "regex": self.regex,
        }
        choices = {"structured_outputs.choice": outputs.choice, "guided_choice": self.guided_choice}
        given = [own] if own else []
        for param, schema in schemas.items():
            if schema is not None:
                given.append(json_constraint(param, schema))
        for param, pattern in patterns.items():
            if pattern:
                given.append(regex_constraint(param, pattern))
        for param, options in choices.items():
            if options:
                given.append(choice_constraint(param, options))
        if len(given) > 1:
            message = f"Give either {given[0].param} or {given[1].param}, not both."
            raise ApiError(invalid(message, given[1].param))
        return given[0] if given else None
