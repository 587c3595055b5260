"""Sorting a chat choice's text, as it arrives, into reasoning, content and tool calls."""

from baton.router.chat.parsed import ParsedText
from baton.router.chat.text import unfinished_marker
from baton.router.chat.tool_reader import CallReader

THINK = "<think>"
END_THINK = "</think>"


class MessageReader:
    """Parses one choice's text, like vLLM's reasoning parser followed by its tool call parser.

    It splits off a leading <think> block itself, and passes the rest to `calls`. Text that could
    be the start of a tag is held back until more arrives.
    """

    def __init__(
        self, thinking: bool | None, calls: CallReader | None = None, function: str | None = None
    ) -> None:
        """`thinking` says whether the text starts inside a <think> block, or is None if it may.

        If `function` is given, all of the content is that function's arguments.
        """
        self.calls = calls
        self.thinking = thinking
        self._function = function
        self._held = ""
        self._after_thought = False

    def add(self, text: str, last: bool) -> ParsedText:
        parsed = ParsedText()
        content = self._split_off_reasoning(text, last, parsed)
        if self.calls is None:
            parsed.text = content
            return parsed
        if self._function is not None and content:
            self.calls.begin(self._function, parsed)
            self._function = None
        self.calls.add(content, last, parsed)
        return parsed

    def _split_off_reasoning(self, text: str, last: bool, parsed: ParsedText) -> str:
        """Put the reasoning in `parsed`, and return the text that follows it."""
        text = self._held + text
        self._held = ""
        if self.thinking is None:
            start = text.lstrip()
            if THINK.startswith(start) and start != THINK and not last:
                self._held = text
                return ""
            self.thinking = start.startswith(THINK)
            if self.thinking:
                text = start.removeprefix(THINK)
        if self.thinking:
            parsed.reasoning, closed, text = text.partition(END_THINK)
            self.thinking = not closed
            self._after_thought = True
            may_close = not closed and not last
            unsure = unfinished_marker(parsed.reasoning, [END_THINK]) if may_close else 0
            if unsure:
                self._held = parsed.reasoning[-unsure:]
                parsed.reasoning = parsed.reasoning[:-unsure]
        if self._after_thought:
            # The blank lines that models write after </think> are not content.
            text = text.lstrip()
            self._after_thought = not text
        return text
