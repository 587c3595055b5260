"""Where the reader puts what it has read, and what of that is held back from the client."""

import secrets
import string

from baton.router.chat.parsed import CallPiece, ParsedText

_ID_CHARACTERS = string.ascii_letters + string.digits


class Output:
    """Collects one choice's reasoning, content and calls until `take` hands them on.

    A call is held until it is complete, so that no client runs one that `max_tokens` cut short.
    """

    def __init__(self, may_call: bool, eager: bool, short_ids: bool) -> None:
        """An `eager` call is not held, but handed on as it is written."""
        self.calls = 0
        """This many calls have been handed on, whole or in part."""
        self.in_call = False
        self._may_call = may_call
        self._eager = eager
        self._short_ids = short_ids
        self._parsed = ParsedText()
        self._space = ""
        """Whitespace that would not be content if only calls came after it."""
        self._has_content = False
        self._after_markup = False
        self._name = ""
        self._arguments: list[str] = []

    def take(self) -> ParsedText:
        parsed, self._parsed = self._parsed, ParsedText()
        return parsed

    def reasoning(self, text: str) -> None:
        self._parsed.reasoning += text
        self._after_markup = True

    def content(self, text: str) -> None:
        if self._after_markup and not self._has_content:
            # The blank lines that models write after a thought or a call are not content.
            self._space = ""
            text = text.lstrip()
        sure = text.rstrip() if self._may_call else text
        if sure:
            self._parsed.text += self._space + sure
            self._space = ""
            self._has_content = True
        self._space += text[len(sure) :]

    def start_call(self, name: str) -> None:
        self.in_call = self._after_markup = True
        self._name = name
        self._arguments = []
        if self._eager:
            self._announce()

    def arguments(self, text: str) -> None:
        self._arguments.append(text)
        if self._eager and text:
            self._parsed.calls.append(CallPiece(self.calls - 1, text))

    def finish_call(self) -> None:
        self.in_call = False
        arguments = "".join(self._arguments)
        if not self._eager:
            self._announce()
            self._parsed.calls.append(CallPiece(self.calls - 1, arguments))
        self._parsed.finished_calls += ((self._name, arguments),)

    def finish(self) -> None:
        if not self._name:
            self._parsed.text += self._space

    def _announce(self) -> None:
        unique = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(24))
        call_id = unique[:9] if self._short_ids else f"call_{unique}"
        self._parsed.calls.append(CallPiece(self.calls, "", call_id, self._name))
        self.calls += 1
