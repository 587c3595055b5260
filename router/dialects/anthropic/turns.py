"""A conversation's turns as Anthropic spells them, and as the chat messages that they make."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from baton.router.dialects.anthropic.tools import ToolChange
from baton.router.dialects.fields import Fields
from baton.router.grammar.constraint import Json

_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
"""Claude Code starts its system prompt with this. It varies, and so would defeat the cache."""


def _or_string(block: Any) -> BeforeValidator:
    """Let a list of `block` also be given as a string, which stands for one block of text."""
    return BeforeValidator(_as_blocks, str | list[block])


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of blocks")
    if any(isinstance(block, dict) and block.get("type") == "image" for block in content):
        raise ValueError("images are not supported, since this server reads only text")
    return content


_BY_TYPE = Field(discriminator="type")
_Block = TypeVar("_Block")
_List = Annotated[list[_Block], Field(fail_fast=True)]


class TextBlock(Fields):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[_List[TextBlock], _or_string(TextBlock)]


class PlainSource(Fields):
    type: Literal["text"]
    data: str


class BlocksSource(Fields):
    type: Literal["content"]
    content: TextBlocks


def _only_plain_text(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") not in ("text", "content"):
        raise ValueError("only a document of plain text is supported, and no PDF, URL or file")
    return source


class DocumentBlock(Fields):
    type: Literal["document"]
    source: Annotated[PlainSource | BlocksSource, _BY_TYPE, BeforeValidator(_only_plain_text)]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        source = self.source
        body = source.data if isinstance(source, PlainSource) else _join(source.content)
        return "\n".join(filter(None, [self.title, self.context, body]))


class SearchResultBlock(Fields):
    type: Literal["search_result"]
    title: str
    source: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _join(self.content)])


class ToolReferenceBlock(Fields):
    # A tool search gives these. Every tool is offered from the start, so the name is enough.
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_Readable = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ResultBlock = Annotated[_Readable, _BY_TYPE]


def _join(blocks: Sequence[_Readable]) -> str:
    return "\n".join(block.text for block in blocks)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_List[_ResultBlock], _or_string(_ResultBlock)] = Field([])
    is_error: bool = False
    status: str = ""

    def as_message(self) -> Json:
        text = _join(self.content)
        # Templates have no place for this flag, so only the text can tell the model.
        failed = self.is_error or self.status == "failed"
        if failed and not text.lower().startswith("error"):
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})

    def as_call(self) -> Json:
        function = {"name": self.name, "arguments": self.input}
        return {"id": self.id, "type": "function", "function": function}


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str


class OpaqueBlock(Fields):
    # Only Anthropic's own servers can read these, so the model is not shown them.
    type: Literal["redacted_thinking", "fallback"]


_UserBlock = Annotated[_Readable | ToolResultBlock, _BY_TYPE]
_AssistantBlock = Annotated[TextBlock | ToolUseBlock | ThinkingBlock | OpaqueBlock, _BY_TYPE]
_SystemBlock = Annotated[TextBlock | ToolChange, _BY_TYPE]


class UserTurn(Fields):
    role: Literal["user"]
    content: Annotated[_List[_UserBlock], _or_string(_UserBlock)]

    def as_messages(self) -> Iterator[Json]:
        """Make a message of each tool result, and one of each run of other blocks."""
        run: list[_Readable] = []
        for block in self.content:
            if not isinstance(block, ToolResultBlock):
                run.append(block)
                continue
            if run:
                yield {"role": "user", "content": _join(run)}
                run = []
            yield block.as_message()
        if run or not self.content:
            yield {"role": "user", "content": _join(run)}


class AssistantTurn(Fields):
    role: Literal["assistant"]
    content: Annotated[_List[_AssistantBlock], _or_string(_AssistantBlock)]

    def as_messages(self) -> Iterator[Json]:
        # A reply's blocks are pieces of one text, so nothing goes between them.
        text = "".join(block.text for block in self.content if block.type == "text")
        reasoning = "".join(block.thinking for block in self.content if block.type == "thinking")
        calls = [block.as_call() for block in self.content if block.type == "tool_use"]
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if calls:
            message["tool_calls"] = calls
        yield message


class TurnConfig(Fields):
    effort: str | None = None


class SystemTurn(Fields):
    role: Literal["system"]
    content: Annotated[_List[_SystemBlock], _or_string(_SystemBlock)] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    def as_messages(self) -> Iterator[Json]:
        texts = [block.text for block in self.content if block.type == "text"]
        texts = [_BILLING_LINE.sub("", text) for text in texts]
        if any(texts):
            yield {"role": "system", "content": "\n".join(filter(None, texts))}


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def chat_messages(turns: Sequence[Turn]) -> list[Json]:
    """Return the turns as chat messages, without the system turns whose time has passed."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages: list[Json] = []
    for index, turn in enumerate(turns):
        is_brief = turn.role == "system" and turn.clear_at == "next_user_message"
        if not (is_brief and index < last_user):
            messages += turn.as_messages()
    return messages
