"""The body of POST /v1/responses, and the conversation in it."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from baton.protocol.door import MAX_LOGPROBS
from baton.protocol.errors import invalid
from baton.router.chat.conversation import Conversation
from baton.router.chat.reply_rules import Mode, ToolChoice
from baton.router.dialects.fields import Fields, GenerationBody, one_of
from baton.router.dialects.messages import Function, Text
from baton.router.errors import ApiError
from baton.router.grammar.constraint import ANY_OBJECT, Constraint, Json, json_constraint
from baton.router.limits import MAX_MESSAGES, MAX_TOOLS

STATELESS = (
    "Baton stores no responses: send the whole conversation in input, with store false or left out."
)
_STATEFUL = {
    "store": (False,),
    "background": (False,),
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
}
_TOOL_CHOICES = '"none", "auto", "required", {"type": "function", "name": ...} or allowed_tools'


class InputMessage(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class FunctionCallOutput(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


class Thought(Fields):
    text: str


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: list[Thought] = Field([], fail_fast=True)


_AnyItem = InputMessage | FunctionCall | FunctionCallOutput | Reasoning
Item = Annotated[_AnyItem, Field(discriminator="type")]
_Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("must be a string or a list of items")
    if any(item.get("type") == "item_reference" or item.keys() == {"id"} for item in items):
        message = f"An item_reference is not supported. {STATELESS}"
        raise ApiError(invalid(message, "input", "unsupported_parameter"))
    return [item | {"type": item.get("type") or "message"} for item in items]


class _Typed(Fields):
    type: Literal["function"]


class FunctionTool(Function, _Typed):
    pass


class NamedFunction(_Typed):
    name: str

    def choice(self) -> ToolChoice:
        return ToolChoice("required", (self.name,), single=True)


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(fail_fast=True)

    def choice(self) -> ToolChoice:
        return ToolChoice(self.mode, tuple(tool.name for tool in self.tools))


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat = TextFormat.model_validate({"type": "text"})
    verbosity: str | None = None


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.refused,
        **_STATEFUL,
        "response_format": (),
        "max_tokens": (),
        "context_management": (),
        "moderation": (),
        "image": (),
    }

    input: Annotated[_Items, BeforeValidator(_as_items, str | list[_AnyItem])]
    instructions: str | None = None
    n: int = Field(1, ge=1, le=1)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[Mode | NamedFunction | AllowedFunctions, one_of(_TOOL_CHOICES)] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Json = Field({})
    chat_template_kwargs: Json = Field({})

    def why_refused(self, name: str) -> str:
        reason = super().why_refused(name)
        return f"{reason} {STATELESS}" if name in _STATEFUL else reason

    def as_conversation(self) -> Conversation:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            _add(messages, item)
        functions = [tool.model_dump(exclude={"type"}, exclude_unset=True) for tool in self.tools]
        hints = {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}
        variables = {name: hint for name, hint in hints.items() if hint is not None}
        return Conversation(
            messages,
            [{"type": "function", "function": function} for function in functions],
            variables | self.chat_template_kwargs,
            param="input",
        )

    def text_constraint(self) -> Constraint | None:
        form = self.text.format
        if form.type == "text":
            return None
        schema = ANY_OBJECT if form.type == "json_object" else form.schema_
        if schema is None:
            param = "text.format.schema"
            raise ApiError(invalid(f"{param} is required.", param, "missing_required_parameter"))
        return json_constraint("text.format", schema)


def _add(messages: list[Json], item: Item) -> None:
    """Add an input item to the messages.

    An assistant's reasoning, text and calls are separate items, but one message to a template.
    """
    if isinstance(item, FunctionCallOutput):
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        return
    if isinstance(item, InputMessage) and item.role != "assistant":
        messages.append({"role": item.role, "content": item.content})
        return
    last = messages[-1] if messages else {}
    # A call joins the assistant's last message. Anything else does so only if that has no text yet.
    is_call = isinstance(item, FunctionCall)
    if last.get("role") != "assistant" or (last["content"] and not is_call):
        last = {"role": "assistant", "content": ""}
        messages.append(last)
    if isinstance(item, FunctionCall):
        function = {"name": item.name, "arguments": item.arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        last.setdefault("tool_calls", []).append(call)
    elif isinstance(item, Reasoning):
        reasoning = "".join(thought.text for thought in item.content)
        last["reasoning_content"] = last["reasoning"] = reasoning
    else:
        last["content"] = item.content
