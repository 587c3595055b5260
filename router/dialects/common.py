"""What the dialects share: the sampling fields of a body, and the shape of a reply."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from protocol.door import MAX_BIASED_TOKENS, MAX_STOP_TOKEN_IDS
from protocol.errors import invalid
from protocol.requests import Request, Sampling
from router.errors import ApiError
from router.limits import MAX_CHOICES, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOTAL_PROMPT_TOKENS
from router.model import ServedModel
from router.reply import Delta, TextOptions

Json = dict[str, Any]

_UNSUPPORTED: Json = {
    "tools": [],
    "functions": [],
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({}, {"type": "text"}),
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "modalities": ([], ["text"]),
    "audio": {},
    "use_beam_search": False,
    "bad_words": [],
    "continue_final_message": False,
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids", "chat_template"]),
    **dict.fromkeys(["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
}
"""Parameters that would change the answer, with the value, or the tuple of values, that asks for nothing."""


class Fields(BaseModel):
    """A null is the same as a field left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = Field({}, max_length=MAX_BIASED_TOKENS)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


Body = TypeVar("Body", bound=GenerationBody)


class Dialect(ABC, Generic[Body]):
    """One API request: its prompts and sampling going in, and its JSON coming out."""

    schema: type[Body]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    continues_prompt: ClassVar[bool]

    def __init__(self, body: Body, model: ServedModel, context: int) -> None:
        self.body = body
        self.model = model
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model.check_name(body.model)}
        for name, value in (body.model_extra or {}).items():
            harmless = _UNSUPPORTED.get(name, (value,))
            if value not in (harmless if isinstance(harmless, tuple) else (harmless,)):
                raise ApiError(invalid(f"{name} is not supported.", name, "unsupported_parameter"))
        self.prompts = self._read_prompts(context)
        self._prompt_tokens = sum(map(len, self.prompts))
        if len(self.prompts) * body.n > MAX_CHOICES:
            raise ApiError(invalid(f"The number of prompts times n may be at most {MAX_CHOICES}.", "n"))
        if self._prompt_tokens * body.n > MAX_TOTAL_PROMPT_TOKENS:
            raise ApiError(invalid(f"Prompt tokens times n may be at most {MAX_TOTAL_PROMPT_TOKENS}.", "n"))
        self._completion_tokens = 0

    @property
    def text_options(self) -> TextOptions:
        body = self.body
        stops = [stop for stop in body.stop if stop]
        return TextOptions(stops, body.include_stop_str_in_output, body.skip_special_tokens, self.continues_prompt)

    def requests(self, tenant: str, room_after: Callable[[int], int]) -> list[Request]:
        """One for each choice, in the order of their indices."""
        body, card = self.body, self.model.card
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        chosen: Json = {name: card.sampling_defaults[name] for name in names if name in card.sampling_defaults}
        chosen |= {name: getattr(body, name) for name in names if getattr(body, name) is not None}
        chosen |= {
            "top_k": max(0, int(chosen.get("top_k", 0))),
            "seed": secrets.randbits(63) if body.seed is None else body.seed,
            "stop_token_ids": (*body.stop_token_ids, *(() if body.ignore_eos else card.eos_token_ids)),
            "logprobs": self._logprobs(),
        }
        chosen |= {
            name: getattr(body, name) for name in ("min_tokens", "presence_penalty", "frequency_penalty", "logit_bias")
        }
        requests: list[Request] = []
        for prompt in self.prompts:
            max_tokens = self._max_tokens()
            if max_tokens is None:
                max_tokens = min(room_after(len(prompt)), max(self._default_max_tokens(), body.min_tokens))
            for choice in range(body.n):
                sampling = Sampling(max_tokens=max_tokens, choice=choice, **chosen)
                requests.append(Request(f"{self.id}-{len(requests)}", prompt, sampling, tenant))
        return requests

    def reply(self, choices: Sequence[Sequence[Delta]]) -> Json:
        self._completion_tokens = sum(map(len, choices))
        whole = [self._choice(deltas) | self._content(deltas, streamed=False) for deltas in choices]
        return {**self._head, "object": self.reply_object, "choices": whole, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        self._completion_tokens += 1
        choice = self._choice([delta]) | self._content([delta], streamed=True)
        chunk = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self.body.stream_options.include_usage:
            chunk["usage"] = self._usage() if self.body.stream_options.continuous_usage_stats else None
        return chunk

    def last_chunks(self) -> list[Json]:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [usage] if self.body.stream_options.include_usage else []

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        choice: Json = {
            "index": deltas[0].index,
            "logprobs": None if self._logprobs() is None else self._format_logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas]
            if deltas[0].first:
                choice["prompt_token_ids"] = self.prompts[deltas[0].index // self.body.n]
        return choice

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _token_name(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        raw = self.model.vocabulary.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _max_tokens(self) -> int | None:
        return self.body.max_tokens

    def _default_max_tokens(self) -> int:
        return int(self.model.card.sampling_defaults.get("max_new_tokens", 2**31))

    @abstractmethod
    def _read_prompts(self, context: int) -> list[list[int]]: ...

    @abstractmethod
    def _logprobs(self) -> int | None: ...

    @abstractmethod
    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json: ...

    @abstractmethod
    def _format_logprobs(self, deltas: Sequence[Delta]) -> Json: ...
