"""A request's input items as the messages that a chat template takes."""

from collections.abc import Sequence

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
    return history.messages


class _History:
    """Joins the items of each reply into the one message that the model wrote.

    A reply's reasoning, text and calls come back as separate items. Only as one message do they
    make the same tokens again, which the prefix cache still has.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox
        self._after_text = False
        self._built_in_calls: set[str] = set()

    def add(self, item: Item) -> None:
        is_text = isinstance(item, InputMessage) and item.role == "assistant"
        if isinstance(item, InputMessage):
            self._add_message(item)
        elif isinstance(item, AgentMessage):
            self.messages.append({"role": "user", "content": item.content})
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
        # One reply never has two text items in a row, so a second one starts another message.
        if item.role != "assistant" or self._after_text:
            self.messages.append({"role": item.role, "content": item.content})
        else:
            self._reply()["content"] += item.content

    def _add_reasoning(self, text: str) -> None:
        if text:
            reply = self._reply()
            reply["reasoning_content"] = reply["reasoning"] = reply.get("reasoning", "") + text

    def _add_call(
        self, call_id: str, item: FunctionCall | CustomToolCall | CallOutput, arguments: str
    ) -> None:
        name = self._toolbox.function_name(ToolName(item.name, item.namespace or None))
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._reply().setdefault("tool_calls", []).append(call)

    def _add_output(self, item: CallOutput) -> None:
        call_id = item.call_id
        if call_id in self._built_in_calls:
            return  # Its call was left out.
        if call_id is None:
            # Templates take a tool's output only as the answer to a call.
            call_id = f"call_{len(self.messages)}"
            self._add_call(call_id, item, "{}")
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": item.output})

    def _reply(self) -> Json:
        """Return the assistant's message that is being put together, starting it if need be."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]
