"""A call's arguments as a `tool_use` block's input, which must be an object whatever was written.

Anthropic's clients parse the input as it streams, and raise if it is not JSON. So arguments that
are no object become {"INVALID_JSON": text}, which a tool refuses and the model can learn from.
"""

import re

from msgspec.json import encode
from pydantic_core import from_json

from baton.router.grammar.constraint import Json

_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?P<closing_quote>"?)|[\[\]{}]', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}
_GROWTH_BETWEEN_CHECKS = 1 + 1 / 16
"""A check reads all the text so far. Spacing checks out like this keeps their total cost linear."""


class ToolInput:
    """Collects one call's arguments, and gives out pieces of JSON that add up to an object."""

    def __init__(self, eager: bool) -> None:
        """With `eager`, text is given out as it comes. Otherwise all of it waits for `finish`."""
        self._eager = eager
        self._text = ""
        self._sent = ""
        self._next_check = 0.0

    def add(self, arguments: str) -> str:
        """Take more text, and return the JSON that is now safe to send."""
        self._text += arguments
        if not self._eager or len(self._text) < self._next_check:
            return ""
        self._next_check = len(self._text) * _GROWTH_BETWEEN_CHECKS
        # What is sent cannot be taken back, so it must be possible to close it whatever follows.
        ending = _ending(self._text)
        if not ending or _as_object(self._text + ending) is None:
            return ""
        fresh = self._text[len(self._sent) :]
        self._sent = self._text
        return fresh

    def finish(self) -> tuple[str, Json]:
        """Return the rest of the JSON, and the input of a reply that is not streamed."""
        text = self._text if self._text.strip() else "{}"
        value = _as_object(text)
        if value is not None:
            return text[len(self._sent) :], value
        value = {"INVALID_JSON": text}
        if not self._sent:
            return encode(value).decode(), value
        # The fields that have gone out are given again as null, so no tool runs on half a value.
        ending = _ending(self._sent)
        sent_fields = _as_object(self._sent + ending) or {}
        last_fields = encode(dict.fromkeys(sent_fields) | value).decode().removeprefix("{")
        comma = "," if sent_fields else ""
        return ending.removesuffix("}") + comma + last_fields, value


def _as_object(text: str) -> Json | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _ending(start: str) -> str:
    """Return the quote and the brackets that close whatever is open at the end of `start`."""
    closers = []
    for token in _STRING_OR_BRACKET.finditer(start):
        if token[0] in _CLOSERS:
            closers.append(_CLOSERS[token[0]])
        elif token[0] in _CLOSERS.values():
            del closers[-1:]
        elif not token["closing_quote"]:
            closers.append('"')
    return "".join(reversed(closers))
