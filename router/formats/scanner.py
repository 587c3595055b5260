"""Text that arrives in pieces, for parsers that are written as if they had all of it.

A parser is a generator, and it yields when it needs more text. No step here decides anything that
later text could change, so a reply reads the same however it is split into tokens.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from baton.router.formats.phrases import Found, Phrases, any_of

Result = TypeVar("Result")
Waits = Generator[None, None, Result]
Write = Callable[[str], object]


class Scanner:
    """Holds the text that has arrived and has not been read yet."""

    def __init__(self) -> None:
        self.ended = False
        self.cut = False
        """The text ended at `max_tokens` or at a stop string, and not because the model was done."""
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def unread(self, text: str) -> None:
        """Put `text` back in front of what is unread."""
        self._text = text + self._text[self._at :]
        self._at = 0

    def skip(self, found: Found) -> None:
        self._at += len(found.text)

    def rest(self) -> str:
        """Read all that has arrived."""
        return self._read_to(len(self._text))

    def peek(self, *phrases: str) -> Waits[Found | None]:
        """Return the one of `phrases` that comes next, after any whitespace. Nothing is read."""
        choices = any_of(*phrases, after_space=True)
        while not self.ended:
            match = choices.whole_or_start.match(self._text, self._at)
            if match is None or match.lastindex:
                return choices.found(match)
            yield
        return choices.found(choices.whole.match(self._text, self._at))

    def accept(self, *phrases: str) -> Waits[Found | None]:
        """Read the one of `phrases` that comes next, after any whitespace, if one does."""
        found = yield from self.peek(*phrases)
        if found:
            self.skip(found)
        return found

    def until(self, choices: Phrases, write: Write) -> Waits[Found | None]:
        """Give `write` the text before the next of `choices`, and return that phrase unread.

        The result is None if the text ends first. An unfinished phrase is then left for `rest`.
        """
        while True:
            match = choices.whole.search(self._text, self._at) if self.ended else None
            match = match or choices.whole_or_start.search(self._text, self._at)
            write(self._read_to(match.start() if match else len(self._text)))
            found = choices.found(match)
            if found or self.ended:
                return found
            yield

    def _read_to(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        return text
