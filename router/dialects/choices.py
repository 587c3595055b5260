"""What chat and completions share: replies made of choices, and `response_format`."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, TypeVar

from pydantic import Field

from baton.protocol.errors import invalid
from baton.router.dialects import Dialect
from baton.router.dialects.fields import Fields, GenerationBody
from baton.router.errors import ApiError
from baton.router.grammar.constraint import ANY_OBJECT, Constraint, Json, json_constraint
from baton.router.reply import Delta


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(
        None, alias="schema", description="With json_object, as llama.cpp takes it"
    )

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return json_constraint("response_format", self.schema_ or ANY_OBJECT)
        if self.json_schema is None or self.json_schema.schema_ is None:
            param = "response_format.json_schema.schema"
            raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
        return json_constraint("response_format", self.json_schema.schema_)


class ChoicesBody(GenerationBody):
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


Body = TypeVar("Body", bound=ChoicesBody)


class ChoicesDialect(Dialect[Body]):
    """Writes the envelope and the usage of a reply. A subclass writes what each choice holds."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, choices: Sequence[Sequence[Delta]]) -> Json:
        whole = [self._choice(deltas, streamed=False) for deltas in choices]
        return self._envelope(self.reply_object, whole) | {"usage": self._usage()}

    def events(self, delta: Delta) -> Iterable[Json]:
        chunk = self._envelope(self.chunk_object, [self._choice([delta], streamed=True)])
        options = self.body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return [chunk]

    def last_events(self) -> Iterable[Json]:
        usage = self._envelope(self.chunk_object, []) | {"usage": self._usage()}
        return [usage] if self.body.stream_options.include_usage else []

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _choice(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        self._count(deltas)
        choice: Json = {
            "index": deltas[0].index,
            **self._content(deltas, streamed),
            "logprobs": None if self.job.logprobs is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if deltas[0].first:
                choice["prompt_token_ids"] = self.job.prompts[deltas[0].index // self.body.n]
        return choice

    def _usage(self) -> Json:
        prompt = self.job.prompt_tokens
        completion = self.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    def _token_name(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return super()._token_name(token_id)

    @abstractmethod
    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...
