"""The JSON of the items in a request's `input`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton.router.dialects.fields import Fields
from baton.router.dialects.messages import Text
from baton.router.dialects.responses import packed_reasoning
from baton.router.dialects.responses.options import ReasoningOptions, TextFormat
from baton.router.dialects.responses.tools import Tools
from baton.router.grammar.constraint import Json

_UNREADABLE_PARTS = {
    "input_image": "An image",
    "input_file": "A file",
    "input_audio": "Audio",
    "encrypted_content": "Encrypted content",
}


def _note_unreadable_parts(output: Any) -> Any:
    """Put a note in place of each part of a tool's output that is not text.

    The client cannot choose what a tool returns, so a refusal would end its conversation for good.
    """
    if not isinstance(output, list):
        return output
    parts = []
    for part in output:
        what = _UNREADABLE_PARTS.get(str(part.get("type"))) if isinstance(part, dict) else None
        parts.append(f"[{what} was left out, since you can read only text.]" if what else part)
    return parts


_Output = Annotated[Text, BeforeValidator(_note_unreadable_parts, str | list[Json])]


class InputMessage(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class AgentMessage(Fields):
    # Codex passes these between an agent and the agents that it starts.
    type: Literal["agent_message"]
    content: _Output


class FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""


class CustomToolCall(Fields):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""


class CallOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    """A client leaves this out when it ran a tool that the model did not call."""
    name: str = "tool"
    namespace: str | None = None
    output: _Output


class Thought(Fields):
    text: str


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)
    encrypted_content: str = ""
    summary: list[Thought] = Field([], fail_fast=True)

    def text(self) -> str:
        """Return the fullest form of the reasoning that the client kept."""
        content = "".join(thought.text for thought in self.content)
        summary = "\n\n".join(thought.text for thought in self.summary)
        return content or packed_reasoning.unpack(self.encrypted_content) or summary


class MoreTools(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Tools


class TextUpdate(Fields):
    format: TextFormat | None = None


class ConfigurationUpdate(Fields):
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextUpdate = TextUpdate()
    tools: Json | None = Field(None, description="Not supported")


class BuiltInItem(Fields):
    # This stands for any item that records the use of a built-in tool, on a server that had it.
    type: Literal["built_in"]
    call_id: str | None = None


_OWN_TYPES = {
    "message",
    "agent_message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "reasoning",
    "additional_tools",
    "tool_search_output",
    "configuration_update",
}
_BUILT_IN_TYPES = re.compile(
    r"\w+_call(_output)?|mcp_\w+|program(_output)?|current_time_reminder|reasoning_deadline"
)


def with_known_type(item: Json) -> Json:
    """Give an item the type that selects its model.

    An unknown type stays, and so is refused, since the item may hold part of the conversation.
    """
    kind = str(item.get("type") or "message")
    if kind not in _OWN_TYPES and _BUILT_IN_TYPES.fullmatch(kind):
        kind = "built_in"
    return item | {"type": kind}


SpelledItem = (
    InputMessage
    | AgentMessage
    | FunctionCall
    | CustomToolCall
    | CallOutput
    | Reasoning
    | MoreTools
    | ConfigurationUpdate
)
"""A client spells these types itself, so the OpenAPI schema lists them."""
Item = Annotated[SpelledItem | BuiltInItem, Field(discriminator="type")]
