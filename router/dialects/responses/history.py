"""A request's input items as the messages that a chat template takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.router.dialects.responses import custom_tools
from baton.router.dialects.responses.input_items import (
    AgentMessage,
    BuiltInItem,
    CallOutput,
    CustomToolCall,
    FunctionCall,
    InputMessage,
    Item,
    Reasoning,
)
from baton.router.dialects.responses.toolbox import Toolbox, ToolName
from baton.router.grammar.constraint import Json


def as_messages(items: Sequence[Item], toolbox: Toolbox) -> list[Json]:
    history = _History(toolbox)
    for item in items:
        history.add(item)
    return [turn.as_message() if isinstance(turn, _Reply) else turn for turn in history.turns]


@dataclass
class _Reply:
    """The pieces of one assistant's message."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.texts)}
        if self.thoughts:
            message["reasoning_content"] = message["reasoning"] = "".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class _History:
    """Joins the items of each reply into the one message that the model wrote.

    A reply's reasoning, text and calls come back as separate items. Only as one message do they
    make the same tokens again, which the prefix cache still has.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self.turns: list[Json | _Reply] = []
        self._toolbox = toolbox
        self._after_text = False
        self._built_in_calls: set[str] = set()

    def add(self, item: Item) -> None:
        is_text = isinstance(item, InputMessage) and item.role == "assistant"
        if isinstance(item, InputMessage):
            self._add_message(item)
        elif isinstance(item, AgentMessage):
            self.turns.append({"role": "user", "content": item.content})
        elif isinstance(item, Reasoning):
            self._add_reasoning(item.text())
        elif isinstance(item, FunctionCall):
            self._add_call(item.call_id, item, item.arguments)
        elif isinstance(item, CustomToolCall):
            self._add_call(item.call_id, item, custom_tools.as_arguments(item.input))
        elif isinstance(item, CallOutput):
            self._add_output(item)
        else:
            if isinstance(item, BuiltInItem) and item.call_id:
                self._built_in_calls.add(item.call_id)
            return
        self._after_text = is_text

    def _add_message(self, item: InputMessage) -> None:
        if item.role != "assistant":
            self.turns.append({"role": item.role, "content": item.content})
        elif self._after_text:
            # One reply never has two text items in a row, so this one starts another.
            self.turns.append(_Reply(texts=[item.content]))
        else:
            self._reply().texts.append(item.content)

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._reply().thoughts.append(text)

    def _add_call(
        self, call_id: str, item: FunctionCall | CustomToolCall | CallOutput, arguments: str
    ) -> None:
        name = self._toolbox.function_name(ToolName(item.name, item.namespace or None))
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._reply().calls.append(call)

    def _add_output(self, item: CallOutput) -> None:
        call_id = item.call_id
        if call_id in self._built_in_calls:
            return  # Its call was left out.
        if call_id is None:
            # Templates take a tool's output only as the answer to a call.
            call_id = f"call_{len(self.turns)}"
            self._add_call(call_id, item, "{}")
        self.turns.append({"role": "tool", "tool_call_id": call_id, "content": item.output})

    def _reply(self) -> _Reply:
        """Return the reply that is being put together, starting one if need be."""
        last = self.turns[-1] if self.turns else None
        if not isinstance(last, _Reply):
            last = _Reply()
            self.turns.append(last)
        return last
