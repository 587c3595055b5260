"""The bodies of the two routes, and the conversation in them."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from baton.protocol.errors import invalid
from baton.router.chat.conversation import Conversation
from baton.router.chat.reply_rules import Mode, ToolChoice
from baton.router.dialects.anthropic.tools import AnthropicTool, ToolChange, tools_to_offer
from baton.router.dialects.anthropic.turns import SystemTurn, TextBlocks, Turn, chat_messages
from baton.router.dialects.fields import Body, Fields, GenerationBody, Stops
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Constraint, Json, json_constraint
from baton.router.limits import MAX_MESSAGES, MAX_TOOLS

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_CONVERSATION_REFUSES: dict[str, tuple[Any, ...]] = {"thread": (), "chat_template": ()}


class AnthropicToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class ConversationFields(Fields):
    # These are the fields that make the prompt, which both routes take.
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextBlocks = Field([])
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = Field({})

    @cached_property
    def own_tools(self) -> list[AnthropicTool]:
        """The tools that the client has described. Only these are offered to the model."""
        blocks = [block for turn in self.messages for block in turn.content]
        changes = [block for block in blocks if isinstance(block, ToolChange)]
        return tools_to_offer(self.tools, changes)

    def conversation(self) -> Conversation:
        system = SystemTurn(role="system", content=list(self.system))
        messages = chat_messages([system, *self.messages])
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()  # An empty prefill asks for an ordinary reply.
        if not messages:
            raise ApiError(invalid("messages has no content.", "messages"))
        final = messages[-1]
        return Conversation(
            messages,
            [tool.as_chat_tool() for tool in self.own_tools],
            self._thinking_variables() | self.chat_template_kwargs,
            continue_final_message=final["role"] == "assistant" and "tool_calls" not in final,
            hints=self._hints(),
        )

    def _thinking_variables(self) -> Json:
        if self.thinking is None:
            return {}
        # Templates know the switch by one name or the other.
        return dict.fromkeys(("enable_thinking", "thinking"), self.thinking.type != "disabled")

    def _hints(self) -> Json:
        effort = self.output_config.effort
        for turn in self.messages:
            if turn.role == "system":
                effort = turn.output_config.effort or effort
        return {"reasoning_effort": effort} if effort else {}


class CountTokensBody(ConversationFields, Body):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = _CONVERSATION_REFUSES


class MessagesBody(ConversationFields, GenerationBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = (
        GenerationBody.refused | _CONVERSATION_REFUSES | {"compaction": (), "response_format": ()}
    )

    max_tokens: int = Field(ge=0)
    n: int = Field(1, ge=1, le=1)
    stop_sequences: Stops = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    output_format: Annotated[
        OutputFormat | None, Field(description="The older spelling of output_config.format")
    ] = None

    @model_validator(mode="after")
    def _take_stop_sequences(self) -> Self:
        self.stop = self.stop_sequences or self.stop
        return self

    def choice(self) -> ToolChoice:
        given = self.tool_choice
        if given.type == "tool" and not given.name:
            param = "tool_choice.name"
            raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
        self._check_no_built_in_is_forced()
        return ToolChoice(
            _MODES[given.type],
            names=(given.name,) if given.type == "tool" else None,
            single=given.type == "tool" or given.disable_parallel_tool_use,
            eager=any(tool.eager_input_streaming for tool in self.own_tools),
        )

    def format_constraint(self) -> Constraint | None:
        if self.output_config.format:
            return json_constraint("output_config.format", self.output_config.format.schema_)
        if self.output_format:
            return json_constraint("output_format", self.output_format.schema_)
        return None

    def _check_no_built_in_is_forced(self) -> None:
        given = self.tool_choice
        if _MODES[given.type] != "required":
            return
        tools = [*self.tools, *self.own_tools]
        candidates = [tool for tool in tools if given.type == "any" or tool.name == given.name]
        if candidates and all(tool.is_built_in for tool in candidates):
            message = (
                f"tool_choice demands {candidates[0].type[:128]}, one of Anthropic's own tools. "
                "This server can offer only tools that have an input_schema."
            )
            raise ApiError(invalid(message, "tool_choice", "unsupported_parameter"))
