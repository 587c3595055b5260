"""A reply's content blocks, each of which streams as a start, some deltas and a stop."""

import hashlib
from abc import ABC, abstractmethod

from baton.router.dialects.anthropic.tool_input import ToolInput
from baton.router.grammar.constraint import Json


class Block(ABC):
    """One entry of a message's `content`, as far as it has been generated."""

    content: Json
    """This is the empty block that a stream starts with, until `finish` fills it."""

    @abstractmethod
    def add(self, text: str) -> list[Json]:
        """Take more of the block's text, and return the deltas to send."""

    @abstractmethod
    def finish(self) -> list[Json]:
        """Fill `content`, and return the last deltas."""


class Text(Block):
    def __init__(self) -> None:
        self.content = {"type": "text", "text": ""}
        self._pieces: list[str] = []

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [{"type": "text_delta", "text": text}]

    def finish(self) -> list[Json]:
        self.content = self.content | {"text": "".join(self._pieces)}
        return []


class Thought(Block):
    def __init__(self) -> None:
        self.content = {"type": "thinking", "thinking": "", "signature": ""}
        self._pieces: list[str] = []

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [{"type": "thinking_delta", "thinking": text}]

    def finish(self) -> list[Json]:
        thinking = "".join(self._pieces)
        # Clients drop a thought that has no signature. Baton never checks one that comes back.
        signature = hashlib.sha256(thinking.encode()).hexdigest()
        self.content = self.content | {"thinking": thinking, "signature": signature}
        return [{"type": "signature_delta", "signature": signature}]


class ToolUse(Block):
    def __init__(self, call_id: str | None, name: str, eager: bool) -> None:
        self.content = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        self._input = ToolInput(eager)

    def add(self, text: str) -> list[Json]:
        return _json_deltas(self._input.add(text))

    def finish(self) -> list[Json]:
        rest, value = self._input.finish()
        self.content = self.content | {"input": value}
        return _json_deltas(rest)


def _json_deltas(text: str) -> list[Json]:
    return [{"type": "input_json_delta", "partial_json": text}] if text else []
