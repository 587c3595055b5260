"""The items of a response's `output`, each with the events that stream it.

The events here lack the "response." before their types, and their sequence numbers.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from pydantic_core import from_json

from baton.router.dialects.responses import custom_tools, packed_reasoning
from baton.router.dialects.responses.toolbox import ToolName
from baton.router.grammar.constraint import Json


class OutputItem(ABC):
    """One entry of `output`, as far as it has been generated. It is opened, written and closed."""

    kind: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._index = index
        self._status = "in_progress"
        self._text = ""

    def as_json(self) -> Json:
        return {"id": self._id, "type": self.kind, "status": self._status, **self._fields()}

    def open(self) -> Iterator[Json]:
        yield {"type": "output_item.added", "output_index": self._index, "item": self.as_json()}

    def write(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._text += text
        yield from self._delta_events(text, logprobs)

    def close(self, at_limit: bool) -> Iterator[Json]:
        """`at_limit` says that the reply ran out of tokens while this item was open."""
        self._status = "incomplete" if at_limit and not self._is_whole() else "completed"
        yield from self._done_events()
        yield {"type": "output_item.done", "output_index": self._index, "item": self.as_json()}

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": name, "item_id": self._id, "output_index": self._index, **fields}

    def _is_whole(self) -> bool:
        """Whether the item's own text shows that nothing of it is missing."""
        return False

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _delta_events(self, text: str, logprobs: list[Json]) -> Iterator[Json]: ...

    @abstractmethod
    def _done_events(self) -> Iterator[Json]: ...


class _TextItem(OutputItem):
    """An item whose `content` is one part of text."""

    def open(self) -> Iterator[Json]:
        yield from super().open()
        yield self._event("content_part.added", part=self._part())

    def _event(self, name: str, /, **fields: object) -> Json:
        return super()._event(name, content_index=0, **fields)

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]

    @abstractmethod
    def _part(self) -> Json: ...


class MessageItem(_TextItem):
    """What the model says to the user."""

    kind = "message"
    id_prefix = "msg"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Json] = []

    def _fields(self) -> Json:
        return {"content": self._content(), "role": "assistant"}

    def _part(self) -> Json:
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": logprobs}

    def _delta_events(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        self._logprobs += logprobs
        yield self._event("output_text.delta", delta=text, logprobs=logprobs)

    def _done_events(self) -> Iterator[Json]:
        yield self._event("output_text.done", text=self._text, logprobs=self._logprobs)
        yield self._event("content_part.done", part=self._part())


class ReasoningItem(_TextItem):
    """What the model thinks."""

    kind = "reasoning"
    id_prefix = "rs"

    def __init__(self, index: int, packed: bool) -> None:
        """With `packed`, the finished item also has its text as `encrypted_content`."""
        super().__init__(index)
        self._packed = packed

    def _fields(self) -> Json:
        fields: Json = {"content": self._content(), "summary": []}
        if self._packed and self._status != "in_progress":
            fields["encrypted_content"] = packed_reasoning.pack(self._text)
        return fields

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}

    def _delta_events(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        yield self._event("reasoning_text.delta", delta=text)

    def _done_events(self) -> Iterator[Json]:
        yield self._event("reasoning_text.done", text=self._text)
        yield self._event("content_part.done", part=self._part())


class _CallItem(OutputItem):
    """A call, whose text is the JSON of the arguments that the model wrote."""

    def __init__(self, index: int, call_id: str | None, tool: ToolName) -> None:
        super().__init__(index)
        self._call: Json = {"call_id": call_id, "name": tool.name}
        if tool.namespace is not None:
            self._call["namespace"] = tool.namespace

    def _is_whole(self) -> bool:
        try:
            from_json(self._text)
        except ValueError:
            return False
        return True


class FunctionCallItem(_CallItem):
    """A call of a function."""

    kind = "function_call"
    id_prefix = "fc"

    def _fields(self) -> Json:
        return self._call | {"arguments": self._text}

    def _delta_events(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def _done_events(self) -> Iterator[Json]:
        name = self._call["name"]
        yield self._event("function_call_arguments.done", name=name, arguments=self._text)


class CustomCallItem(_CallItem):
    """A call of a custom tool. Only whole arguments show what its input is, so it has one delta."""

    kind = "custom_tool_call"
    id_prefix = "ctc"

    def _fields(self) -> Json:
        return self._call | {"input": self._input()}

    def _delta_events(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        yield from ()

    def _done_events(self) -> Iterator[Json]:
        text = self._input()
        yield self._event("custom_tool_call_input.delta", delta=text)
        yield self._event("custom_tool_call_input.done", input=text)

    def _input(self) -> str:
        if self._status == "in_progress":
            return ""
        return custom_tools.as_input(self._text, cut_short=self._status == "incomplete")
