"""A conversation as chat completions spell it. /tokenize takes the same."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from baton.protocol.errors import invalid
from baton.router.chat.conversation import Conversation
from baton.router.chat.parsed import NAME_PATTERN
from baton.router.dialects.fields import Fields
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.limits import MAX_MESSAGES, MAX_TOOLS

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""Each type of content part has its text in the field that this names."""


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    refusal: str = ""


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        text = part.get(_TEXT_PARTS.get(str(part.get("type")))) if isinstance(part, dict) else part
        if not isinstance(text, str):
            form = '{"type": "text", "text": "..."}'
            raise ValueError(f"only text is supported, in parts of the form {form}")
        texts.append(text)
    return "\n".join(texts)


def _as_given(given: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Check a tool but keep its dict, since even the order of its keys reaches the prompt."""
    check(given)
    return given


Text = Annotated[str, BeforeValidator(_as_text, str | list[TextPart])]


class ThinkingPart(Fields):
    # Mistral's API has an assistant's reasoning among the parts of its content.
    type: Literal["thinking"]
    thinking: Text


def _is_thinking_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


_Content = Annotated[str, BeforeValidator(_as_text, str | list[TextPart | ThinkingPart])]


class Function(Fields):
    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str = ""
    parameters: Json = Field({})
    strict: bool = Field(False, strict=True)


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: _Content | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_thinking(cls, given: Any) -> Any:
        """Move an assistant's thinking parts from `content` to `thinking`."""
        if not isinstance(given, dict):
            return given
        if not isinstance(given.get("thinking"), str | list | None):
            given = given | {"thinking": None}  # Some chat apps keep a state of their own there.
        parts = given.get("content")
        if given.get("role") != "assistant" or not isinstance(parts, list):
            return given
        thoughts = [_as_text(part.get("thinking")) for part in parts if _is_thinking_part(part)]
        if not thoughts:
            return given
        rest = [part for part in parts if not _is_thinking_part(part)]
        return given | {"content": rest, "thinking": list(filter(None, thoughts))}

    def for_template(self, index: int) -> Json:
        if self.content is None and self.role in ("system", "developer", "user"):
            param = f"messages[{index}].content"
            raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
        role = "tool" if self.role == "function" else self.role
        content = self.content or self.refusal or ""
        message: Json = {**(self.model_extra or {}), "role": role, "content": content}
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        reasoning = self.reasoning_content or self.reasoning or self.thinking
        if reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        return message


_ToolAsGiven = Annotated[Tool, WrapValidator(_as_given)]
Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class TemplateFields(Fields):
    tools: list[_ToolAsGiven] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    documents: Annotated[list[Json], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = None
    verbosity: str | None = None

    def conversation(self, messages: list[Message]) -> Conversation:
        hints = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        variables = {} if self.documents is None else {"documents": self.documents}
        tools: list[Any] = self.tools
        return Conversation(
            [message.for_template(index) for index, message in enumerate(messages)],
            tools,
            variables | self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            hints={name: hint for name, hint in hints.items() if hint is not None},
        )
