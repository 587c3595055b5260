"""Tools as Anthropic spells them, and the changes that a conversation makes to them."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from baton.protocol.errors import invalid
from baton.router.chat.parsed import NAME_PATTERN
from baton.router.dialects.fields import Fields
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.limits import MAX_TOOLS


class AnthropicTool(Fields):
    type: str = "custom"
    name: str = Field("", pattern=f"^{NAME_PATTERN}$")
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False
    eager_input_streaming: bool = False

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of Anthropic's own, like web search, which come with no schema."""
        return self.type != "custom"

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.type == "function":
            raise ValueError("this is OpenAI's form; give name, description and input_schema")
        if not self.is_built_in and (not self.name or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        return self

    def as_chat_tool(self) -> Json:
        function: Json = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        function["parameters"] = self.input_schema
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


class ToolByName(Fields):
    type: Literal["tool_reference", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""


class ToolDefinition(Fields):
    type: Literal["tool_definition"]
    definition: AnthropicTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Fields):
    # A system turn may have these among its blocks.
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolDefinition, Field(discriminator="type")]


def tools_to_offer(
    declared: Sequence[AnthropicTool], changes: Sequence[ToolChange]
) -> list[AnthropicTool]:
    """Return the client's own tools that are left after `changes`.

    A template lists the tools once, so the model sees only how the conversation has left them.
    """
    known = {tool.name: tool for tool in declared}
    removed = set()
    for change in changes:
        tool = change.tool
        if tool.type == "tool_definition":
            known[tool.name] = tool.definition
        elif tool.type != "tool_reference":
            continue  # Anthropic's servers would have run it.
        if change.type == "tool_removal":
            removed.add(tool.name)
        else:
            removed.discard(tool.name)
    if len(known) > MAX_TOOLS:
        raise ApiError(invalid(f"A request may define at most {MAX_TOOLS} tools.", "messages"))
    return [tool for tool in known.values() if not tool.is_built_in and tool.name not in removed]
