"""The seam for guessing a stream's next tokens, and the drafter that looks for them in the stream's own text."""

from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

_MATCHES = ((3, 2), (6, 5), (12, 64))
"""How many tokens match, and how many that is trusted to foretell."""


class Drafter(Protocol):
    """One stream's. It is called on the worker's loop between steps. A wrong guess costs only time."""

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        """What may follow `tokens`, which are those of the last call and more."""

    def release(self) -> None: ...


class NgramDrafter:
    """Finds the latest place where the text's ending has stood before, and guesses what followed there."""

    def __init__(self) -> None:
        self._text = bytearray()

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        self._text += array("I", tokens[len(self._text) // 4 :]).tobytes()
        start = count = 0
        for length, trusted in _MATCHES:
            if (found := self._after_match(length)) is None:
                break
            start, count = found, min(most, trusted)
        # Past the end of the text, the guess goes on repeating itself.
        return [tokens[start + ahead % (len(tokens) - start)] for ahead in range(count)]

    def release(self) -> None:
        self._text.clear()

    def _after_match(self, length: int) -> int | None:
        ending, end = self._text[-4 * length :], len(self._text) - 4
        while (at := self._text.rfind(ending, 0, max(end, 0))) > 0 and at % 4:
            end = at + len(ending) - 1  # it straddles tokens
        return at // 4 + length if at >= 0 and len(ending) == 4 * length else None


DRAFTERS: dict[str, Callable[[], Drafter]] = {"ngram": NgramDrafter}
