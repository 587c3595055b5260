"""A response's job and events. A whole reply is what its stream of events adds up to."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from baton.protocol.errors import Failure
from baton.router.chat.parsed import CallPiece, ParsedText
from baton.router.dialects import Dialect
from baton.router.dialects.conversation_job import conversation_job
from baton.router.dialects.responses.body import ResponsesBody
from baton.router.dialects.responses.output_items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from baton.router.dialects.responses.tools import BuiltInTool
from baton.router.errors import error_body
from baton.router.grammar.constraint import Json
from baton.router.job import Job
from baton.router.reply import Delta

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "parallel_tool_calls",
    "top_logprobs",
}
_ECHOED_AS_GIVEN = {"tool_choice", "text", "reasoning"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
"""A failed response must have one of OpenAI's few codes. Codex does not retry `invalid_prompt`."""


class Responses(Dialect[ResponsesBody]):
    """A response, which is a list of items. Only the last is open, and a new one closes it."""

    schema = ResponsesBody
    id_prefix = "resp_"
    end_of_stream = b""

    def whole(self, choices: Sequence[Sequence[Delta]]) -> Json:
        events = itertools.chain.from_iterable(map(self.events, choices[0]))
        (last,) = deque(events, maxlen=1)
        response: Json = last["response"]
        return response

    def events(self, delta: Delta) -> Iterator[Json]:
        return map(self._numbered, self._events(delta))

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        events = [self._numbered(event) for event in self._begin()]
        # A failed response has no code for a full context. Codex stops reading at that response,
        # so it would miss the error event's own code.
        if failure.code != "context_length_exceeded":
            response = self._response("failed")
            code = _ERROR_CODES.get(failure.status, "server_error")
            response["error"] = {"code": code, "message": failure.message}
            events.append(self._numbered({"type": "failed", "response": response}))
        # The API puts the error's fields at the top, but openai's client raises only for "error".
        body = error_body(failure)
        error = body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        return [*events, error]

    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))

    def _job(self, context: int) -> Job:
        body = self.body
        self._toolbox = body.toolbox()
        self._begun = False
        self._items: list[OutputItem] = []
        self._unsent_logprobs: list[Json] = []
        self._numbers = itertools.count()
        wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        return conversation_job(
            self.model,
            body,
            body.as_conversation(self._toolbox),
            context,
            self._toolbox.choice(body.tool_choice, body.parallel_tool_calls),
            body.text.format.constraint(),
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if wants_logprobs else None,
        )

    def _events(self, delta: Delta) -> Iterator[Json]:
        self._count([delta])
        yield from self._begin()
        if self.job.logprobs is not None and delta.token and not delta.is_reasoning:
            self._unsent_logprobs.append(self._logprob_entry(delta.token, delta.in_text))
        yield from self._add(delta.parsed)
        if delta.finish_reason:
            yield from self._finish(delta.finish_reason)

    def _begin(self) -> Iterator[Json]:
        """Clients need these events first, even in a stream that fails before its first token."""
        if not self._begun:
            self._begun = True
            for name in ("created", "in_progress"):
                yield {"type": name, "response": self._response("in_progress")}

    def _add(self, parsed: ParsedText) -> Iterator[Json]:
        # One token can end the open call and start some text, so that call's pieces go first.
        rest_of_call = list(itertools.takewhile(lambda piece: piece.name is None, parsed.calls))
        for piece in rest_of_call:
            yield from self._add_call_piece(piece)
        if parsed.reasoning:
            if not self._is_open(ReasoningItem):
                packed = "reasoning.encrypted_content" in self.body.include
                yield from self._open(ReasoningItem(len(self._items), packed))
            yield from self._write(parsed.reasoning)
        if parsed.text:
            yield from self._add_text(parsed.text)
        for piece in parsed.calls[len(rest_of_call) :]:
            yield from self._add_call_piece(piece)

    def _add_text(self, text: str) -> Iterator[Json]:
        if not self._is_open(MessageItem):
            yield from self._open(MessageItem(len(self._items)))
        yield from self._write(text)

    def _add_call_piece(self, piece: CallPiece) -> Iterator[Json]:
        if piece.name is not None:
            tool = self._toolbox.tool_name(piece.name)
            kind = CustomCallItem if self._toolbox.is_custom(tool) else FunctionCallItem
            yield from self._open(kind(len(self._items), piece.id, tool))
        if piece.arguments:
            yield from self._write(piece.arguments)

    def _finish(self, reason: str) -> Iterator[Json]:
        # A response that stops normally always has a message, even if that is empty.
        has_message = any(isinstance(item, MessageItem) for item in self._items)
        if reason == "stop" and not has_message:
            yield from self._add_text("")
        at_limit = reason == "length"
        if self._items:
            yield from self._items[-1].close(at_limit)
        status = "incomplete" if at_limit else "completed"
        yield {"type": status, "response": self._response(status)}

    def _is_open(self, kind: type[OutputItem]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _open(self, item: OutputItem) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].close(at_limit=False)
        self._items.append(item)
        yield from item.open()

    def _write(self, text: str) -> Iterator[Json]:
        logprobs = self._unsent_logprobs
        self._unsent_logprobs = []
        return self._items[-1].write(text, logprobs)

    def _numbered(self, event: Json) -> Json:
        return event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}

    def _response(self, status: str) -> Json:
        usage = {
            "input_tokens": self.job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.job.prompt_tokens + self.completion_tokens,
        }
        incomplete = {"reason": "max_output_tokens"} if status == "incomplete" else None
        # A client can tell from this list that its built-in tools were left out.
        tools = [tool for tool in self.body.tools if not isinstance(tool, BuiltInTool)]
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
            "tools": [tool.model_dump() for tool in tools],
            **self.body.model_dump(include=_ECHOED),
            **self.body.model_dump(include=_ECHOED_AS_GIVEN, by_alias=True, exclude_none=True),
        }
