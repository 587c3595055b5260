"""The body of POST /v1/responses, and the conversation in it."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from baton.protocol.door import MAX_LOGPROBS
from baton.protocol.errors import invalid
from baton.router.chat.conversation import Conversation
from baton.router.dialects.fields import GenerationBody
from baton.router.dialects.responses.history import as_messages
from baton.router.dialects.responses.input_items import (
    ConfigurationUpdate,
    Item,
    MoreTools,
    SpelledItem,
    with_known_type,
)
from baton.router.dialects.responses.options import ReasoningOptions, TextOptions
from baton.router.dialects.responses.toolbox import Toolbox
from baton.router.dialects.responses.tools import GivenChoice, Tools
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.limits import MAX_MESSAGES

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

_Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("must be a string or a list of items")
    for item in items:
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            raise _unsupported(f"An item_reference is not supported. {STATELESS}")
        if item.get("type") in ("compaction", "compaction_trigger"):
            raise _unsupported("Compaction items are not supported: send a summary as a message.")
    return [with_known_type(item) for item in items]


def _unsupported(message: str) -> ApiError:
    return ApiError(invalid(message, "input", "unsupported_parameter"))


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

    input: Annotated[_Items, BeforeValidator(_as_items, str | list[SpelledItem])]
    instructions: str | None = None
    n: int = Field(1, ge=1, le=1)
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field([])
    tool_choice: GivenChoice = "auto"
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

    @model_validator(mode="after")
    def _apply_updates(self) -> Self:
        """Let each `configuration_update` in the input replace the settings before it."""
        for item in self.input:
            if not isinstance(item, ConfigurationUpdate):
                continue
            if item.tools is not None:
                raise _unsupported(
                    "A configuration_update cannot change tools: list them in tools."
                )
            if item.reasoning.effort is not None:
                self.reasoning = item.reasoning
            if item.text.format is not None:
                self.text = TextOptions(format=item.text.format, verbosity=self.text.verbosity)
        return self

    def toolbox(self) -> Toolbox:
        """Gather the request's tools, and those that items of its input add."""
        tools = list(self.tools)
        for item in self.input:
            if isinstance(item, MoreTools):
                tools += item.tools
        return Toolbox(tools)

    def as_conversation(self, toolbox: Toolbox) -> Conversation:
        messages = as_messages(self.input, toolbox)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise ApiError(invalid("input has no message, call or output.", "input"))
        hints = {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}
        return Conversation(
            messages,
            toolbox.functions(),
            self.chat_template_kwargs,
            param="input",
            hints={name: hint for name, hint in hints.items() if hint is not None},
        )
