"""POST /v1/responses, stateless. A whole reply is what its stream of events adds up to."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from baton.protocol.errors import Failure
from baton.router.chat.reply_rules import tool_choice
from baton.router.dialects import Dialect
from baton.router.dialects.conversation_job import conversation_job
from baton.router.dialects.responses_body import ResponsesBody
from baton.router.errors import error_body
from baton.router.grammar.constraint import Json
from baton.router.job import Job
from baton.router.reply import Delta

Kind = Literal["reasoning", "message", "function_call"]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "parallel_tool_calls",
    "top_logprobs",
}
_ECHOED_AS_GIVEN = {"tools", "tool_choice", "text", "reasoning"}


@dataclass
class _Item:
    """One entry of a response's `output`, as far as it has been generated."""

    kind: Kind
    index: int
    call: Json = field(default_factory=dict)
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)
    status: str = "in_progress"
    unique: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def place(self) -> Json:
        """The fields by which an event says which item, and which part of it, it is about."""
        item_id = f"{_ID_PREFIXES[self.kind]}_{self.unique}"
        place = {"item_id": item_id, "output_index": self.index}
        return place if self.call else place | {"content_index": 0}

    @property
    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        return {
            "type": "output_text",
            "text": self.text,
            "annotations": [],
            "logprobs": list(self.logprobs),
        }

    def as_json(self) -> Json:
        item: Json = {"id": self.place["item_id"], "type": self.kind, "status": self.status}
        if self.call:
            return item | self.call | {"arguments": self.text}
        item["content"] = [] if self.status == "in_progress" else [self.part]
        if self.kind == "reasoning":
            item["summary"] = []
        else:
            item["role"] = "assistant"
        return item


class Responses(Dialect[ResponsesBody]):
    """A response, which is a list of items. Only the last is open, and a new kind closes it."""

    schema = ResponsesBody
    id_prefix = "resp_"
    end_of_stream = b""

    def whole(self, choices: Sequence[Sequence[Delta]]) -> Json:
        *_, last = itertools.chain.from_iterable(map(self.events, choices[0]))
        response: Json = last["response"]
        return response

    def events(self, delta: Delta) -> Iterator[Json]:
        self._count([delta])
        if delta.first:
            for name in ("created", "in_progress"):
                yield self._event(name, response=self._response("in_progress"))
        if self.job.logprobs is not None and delta.token and not delta.is_reasoning:
            self._unsent_logprobs.append(self._logprob_entry(delta.token, delta.in_text))
        parsed = delta.parsed
        if parsed.reasoning:
            yield from self._write("reasoning", parsed.reasoning)
        # A response that stops normally always has a message, even if that is empty.
        stops = delta.finish_reason == "stop"
        if parsed.text or (stops and not any(item.kind == "message" for item in self._items)):
            yield from self._write("message", parsed.text)
        for piece in parsed.calls:
            if piece.name is not None:
                yield from self._open("function_call", {"call_id": piece.id, "name": piece.name})
            if piece.arguments:
                yield from self._write("function_call", piece.arguments)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close(status)
            yield self._event(status, response=self._response(status))

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": failure.message}
        failed = self._event("failed", response=response)
        # The API puts the error's fields at the top, but openai's client raises only for "error".
        body = error_body(failure)
        error = self._event("", **body["error"], **body) | {"type": "error"}
        return [failed, error]

    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))

    def _job(self, context: int) -> Job:
        body = self.body
        self._items: list[_Item] = []
        self._unsent_logprobs: list[Json] = []
        self._numbers = itertools.count()
        wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        logprobs = body.top_logprobs if wants_logprobs else None
        choice = tool_choice(body.tool_choice, body.parallel_tool_calls)
        return conversation_job(
            self.model,
            body,
            body.as_conversation(),
            context,
            choice,
            body.text_constraint(),
            body.max_output_tokens,
            logprobs,
        )

    def _open(self, kind: Kind, call: Json) -> Iterator[Json]:
        yield from self._close("completed")
        item = _Item(kind, len(self._items), call)
        self._items.append(item)
        yield self._event("output_item.added", output_index=item.index, item=item.as_json())
        if not call:
            yield self._event("content_part.added", **item.place, part=item.part)

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self._items or self._items[-1].kind != kind:
            yield from self._open(kind, {})
        item = self._items[-1]
        logprobs = self._unsent_logprobs
        self._unsent_logprobs = []
        item.text += text
        item.logprobs += logprobs
        extra = {"logprobs": logprobs} if kind == "message" else {}
        yield self._event(f"{_EVENT_NAMES[kind]}.delta", **item.place, delta=text, **extra)

    def _close(self, status: str) -> Iterator[Json]:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        name = f"{_EVENT_NAMES[item.kind]}.done"
        if item.call:
            yield self._event(name, **item.place, name=item.call["name"], arguments=item.text)
        else:
            extra = {"logprobs": item.logprobs} if item.kind == "message" else {}
            yield self._event(name, **item.place, text=item.text, **extra)
            yield self._event("content_part.done", **item.place, part=item.part)
        yield self._event("output_item.done", output_index=item.index, item=item.as_json())

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        usage = {
            "input_tokens": self.job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.job.prompt_tokens + self.completion_tokens,
        }
        incomplete = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "output": [item.as_json() for item in self._items],
            "usage": None if status == "in_progress" else usage,
            "error": None,
            "incomplete_details": incomplete,
            "store": False,
            **self.body.model_dump(include=_ECHOED),
            **self.body.model_dump(include=_ECHOED_AS_GIVEN, by_alias=True, exclude_none=True),
        }
