"""POST /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from baton.protocol.door import MAX_LOGPROBS
from baton.protocol.errors import invalid
from baton.router.chat.parsed import CallPiece
from baton.router.chat.reply_rules import Mode, ToolChoice, tool_choice
from baton.router.dialects.choices import ChoicesBody, ChoicesDialect
from baton.router.dialects.conversation_job import conversation_job
from baton.router.dialects.fields import Fields, one_of
from baton.router.dialects.messages import Messages, TemplateFields
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.job import Job
from baton.router.reply import Delta, join_parsed

_TOOL_CHOICES = (
    '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or allowed_tools'
)


class Named(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Named

    def choice(self) -> ToolChoice:
        return ToolChoice("required", (self.function.name,), single=True)


class SomeTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(fail_fast=True)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: SomeTools

    def choice(self) -> ToolChoice:
        names = tuple(tool.function.name for tool in self.allowed_tools.tools)
        return ToolChoice(self.allowed_tools.mode, names)


class ChatBody(TemplateFields, ChoicesBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = ChoicesBody.refused | {
        "functions": (),
        "audio": (),
        "web_search_options": (),
        "chat_template": (),
        "moderation": (),
        "echo": (False,),
        "add_special_tokens": (False,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }

    messages: Messages
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Annotated[Mode | NamedTool | AllowedTools, one_of(_TOOL_CHOICES)] = "auto"
    parallel_tool_calls: bool = True
    tool_stream: bool = False


class Chat(ChoicesDialect[ChatBody]):
    """A chat completion, whose choices are messages with content, reasoning and tool calls."""

    schema = ChatBody
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _job(self, context: int) -> Job:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError(invalid("top_logprobs needs logprobs to be true.", "top_logprobs"))
        choice = tool_choice(body.tool_choice, body.parallel_tool_calls)
        return conversation_job(
            self.model,
            body,
            body.conversation(body.messages),
            context,
            replace(choice, eager=body.tool_stream),
            body.response_format.constraint(),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )

    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        message: Json = {"role": "assistant"} if deltas[0].first else {}
        parsed = join_parsed(deltas)
        ending = deltas[-1].finish_reason
        may_be_call = streamed and self.body.tools and ending in (None, "tool_calls")
        if parsed.text:
            message["content"] = parsed.text
        elif parsed.calls or may_be_call:
            # Clients join a stream's pieces, so one "" would turn a call's null content into "".
            message["content"] = None
        else:
            message["content"] = ""
        if not streamed:
            message["refusal"] = None
        if parsed.reasoning:
            # Clients know one name or the other.
            message["reasoning_content"] = message["reasoning"] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = _calls(parsed.calls, streamed)
        return {"delta" if streamed else "message": message}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        entries = [self._logprob_entry(each.token, each.in_text) for each in deltas if each.token]
        return {"content": entries, "refusal": None}


def _calls(pieces: list[CallPiece], streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for piece in pieces:
        if piece.index not in calls:
            calls[piece.index] = {"index": piece.index} if streamed else {}
            calls[piece.index]["function"] = {}
        call = calls[piece.index]
        if piece.name is not None:
            call |= {"id": piece.id, "type": "function", "function": {"name": piece.name}}
        call["function"]["arguments"] = call["function"].get("arguments", "") + piece.arguments
    return list(calls.values())
