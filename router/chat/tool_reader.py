"""Finding tool calls in a choice's text as it arrives. What is no call is given back as text."""

import json
import re
from collections.abc import Callable, Collection

from baton.router.chat.parsed import NAME_PATTERN, CallPiece, ParsedText
from baton.router.chat.text import unfinished_marker
from baton.router.chat.tool_formats import CallFormat

_JSON_HEAD = re.compile(
    rf'\{{\s*"name"\s*:\s*"({NAME_PATTERN})"\s*,'  # {"name": "f",
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'  # "arguments":
)
_LONGEST_JSON_HEAD = 256
_BARE_HEAD = re.compile(rf"({NAME_PATTERN})(?:\[CALL_ID\]\w{{0,32}})?(?:\[ARGS\])?")
"""Newer Mistral models write the name outside the JSON, as in `f[ARGS]{...}`."""


class _JsonEnd:
    """Finds where a JSON object closes, in text that comes in pieces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = self._escaped = False

    def find(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._in_string = character != '"'
                self._escaped = character == "\\"
            elif character == '"':
                self._in_string = True
            elif character == "<":
                # JSON has no "<" outside a string, so a closing tag has cut the object short.
                return index
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None


class CallReader:
    """A streaming parser of one choice's tool calls.

    Each state is a method that takes what it can from `_unread`, and returns whether to go on:

        _text             passes content through, until the format's opener
        _between_calls    skips markers and punctuation, until a call or more content starts
        _whole_object     reads a JSON object, until it is known whether that is a call
        _arguments        streams a call's arguments
        _rest_of_wrapper  skips what follows the arguments in {"name": ..., "arguments": ...}
        _ignore           drops everything after the only call that was allowed
    """

    def __init__(
        self, form: CallFormat, names: Collection[str], forced: bool, single: bool
    ) -> None:
        self.count = 0
        """This many calls have started."""
        self.done = False
        """The one call that was allowed is complete."""
        self._form = form
        self._names = names
        self._forced = forced
        self._single = single
        tags = "|".join(map(re.escape, form.markers[:2] or [" "]))
        self._separator = re.compile(rf"(?:{tags}|[\s,;\[\]])*")
        closer = "|".join(re.escape(marker) for marker in form.markers if marker in form.tail)
        self._closing = re.compile(rf"[\s;]*\]?\s*(?:{closer})?\s*")
        self._unread = ""
        self._before_object = ""
        """This separator led up to `_object`. Both are content if that proves to be no call."""
        self._object = ""
        self._scanner = _JsonEnd()
        self._wrapped = False
        self._has_content = False
        self._state: Callable[[ParsedText], bool] = self._between_calls if forced else self._text

    def begin(self, name: str, parsed: ParsedText) -> None:
        """Take all that follows as the arguments of `name`."""
        self._start_call(name, parsed, wrapped=False)

    def add(self, text: str, last: bool, parsed: ParsedText) -> None:
        self._unread += text
        while self._unread and self._state(parsed):
            pass
        if not last or self._forced:
            return
        if self._state not in (self._arguments, self._rest_of_wrapper, self._ignore):
            # What was held back can no longer become a call.
            rest = self._before_object + self._object + self._unread
            if self.count and self._state == self._between_calls:
                rest = "" if self._separator.fullmatch(rest) else self._after_calls(rest)
            parsed.text += rest

    def _text(self, parsed: ParsedText) -> bool:
        text = self._unread
        bare = self._form.bare and not self._has_content and text.lstrip().startswith("{")
        # An empty opener would be found again and again, with nothing taken from the text.
        found = text.find(self._form.opener) if self._form.opener else -1
        opener = 0 if bare else found
        safe = opener if opener >= 0 else len(text) - unfinished_marker(text, [self._form.opener])
        content = text[:safe].rstrip()  # Space before a call is not content, so it is held back.
        parsed.text += content
        self._unread = text[len(content) :]
        if content:
            self._has_content = True
        if opener >= 0:
            self._state = self._between_calls
        return opener >= 0

    def _between_calls(self, parsed: ParsedText) -> bool:
        form = self._form
        text = self._unread[: len(self._unread) - unfinished_marker(self._unread, form.markers)]
        match = self._separator.match(text)
        start = match.end() if match else 0
        head = _BARE_HEAD.match(text, start) if "[ARGS]" in form.markers else None
        if start == len(text) or (head and head.end() == len(text)):
            return False
        separator = text[:start]
        if self.count and not (form.opener in separator or form.bare or separator.strip() == ","):
            # Nothing announces another call, so even JSON is content from here on.
            self._unread = self._after_calls(self._unread)
            self._has_content = True
            self._state = self._text
        elif text[start] == "{":
            self._before_object = self._unread[:start]
            self._unread = self._unread[start:]
            self._scanner = _JsonEnd()
            self._state = self._whole_object
        elif head and text[head.end()] == "{":
            self._unread = self._unread[head.end() :]
            self._start_call(head[1], parsed, wrapped=False)
        else:
            # No call follows the opener, so the model only mentioned it.
            parsed.text += self._after_calls(separator) if self.count else separator
            self._unread = self._unread[start:]
            self._has_content = True
            self._state = self._text
        return True

    def _after_calls(self, text: str) -> str:
        """Return `text` without the punctuation and the tag that close the calls before it."""
        return self._closing.sub("", text, count=1)

    def _whole_object(self, parsed: ParsedText) -> bool:
        """Stream a call that names its function first. Any other must be read to its end."""
        head = None
        if len(self._object) < _LONGEST_JSON_HEAD:
            head = _JSON_HEAD.match(self._object + self._unread)
        if head and self._is_function(head[1]):
            self._unread = (self._object + self._unread)[head.end() :]
            self._start_call(head[1], parsed, wrapped=True)
            return True
        taken, closed = self._take_to_end()
        self._object += taken
        if closed:
            self._read_object(parsed)
        return closed

    def _read_object(self, parsed: ParsedText) -> None:
        try:
            call = json.loads(self._object)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters")) or {}
            has_arguments = "arguments" in call or "parameters" in call
            if self._form.bare and not has_arguments and call.keys() - {"name", "type"}:
                name = None  # An object such as {"name": "f", "age": 3} is an answer.
        except (ValueError, KeyError, RecursionError):
            name = arguments = None
        if isinstance(name, str) and self._is_function(name) and isinstance(arguments, dict | str):
            self._start_call(name, parsed, wrapped=False)
            if isinstance(arguments, dict):
                arguments = json.dumps(arguments, ensure_ascii=False)
            # JSON can spell a lone surrogate, which UTF-8 cannot carry to the client.
            arguments = arguments.encode(errors="replace").decode()
            parsed.calls.append(CallPiece(self.count - 1, arguments))
            self._end_call()
        else:
            before = self._after_calls(self._before_object) if self.count else self._before_object
            parsed.text += before + self._object
            self._before_object = self._object = ""
            self._has_content = True
            self._state = self._text

    def _arguments(self, parsed: ParsedText) -> bool:
        taken, closed = self._take_to_end()
        parsed.calls.append(CallPiece(self.count - 1, taken))
        if closed and self._wrapped and not self._single:
            self._scanner = _JsonEnd(depth=1)
            self._state = self._rest_of_wrapper
        elif closed:
            self._end_call()
        return closed

    def _rest_of_wrapper(self, parsed: ParsedText) -> bool:
        _, closed = self._take_to_end()
        if closed:
            self._end_call()
        return closed

    def _ignore(self, parsed: ParsedText) -> bool:
        return False

    def _start_call(self, name: str, parsed: ParsedText, wrapped: bool) -> None:
        parsed.calls.append(CallPiece(self.count, "", self._form.new_id(), name))
        self.count += 1
        self._before_object = self._object = ""
        self._scanner = _JsonEnd()
        self._wrapped = wrapped
        self._state = self._arguments

    def _end_call(self) -> None:
        self.done = self._single
        self._state = self._ignore if self._single else self._between_calls

    def _take_to_end(self) -> tuple[str, bool]:
        """Take the unread part of the open JSON object, and say whether the object has closed."""
        end = self._scanner.find(self._unread)
        taken = self._unread[:end]
        self._unread = "" if end is None else self._unread[end:]
        return taken, end is not None

    def _is_function(self, name: str) -> bool:
        """Whether `name` makes an object a call.

        With no opener to go by, JSON that merely has a name is an answer and not a call.
        """
        return name in self._names if self._form.bare else bool(re.fullmatch(NAME_PATTERN, name))
