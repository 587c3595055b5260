"""The interface for guessing streams' next tokens, and an n-gram drafter that implements it."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from baton.engine.sequence import Sequence
from baton.engine.step import DraftSpan

_MATCHES = ((3, 2), (6, 5), (12, 64))
"""Pairs of how many tokens match, and how many tokens such a match is trusted to foretell."""
_TOKEN_BYTES = 4


class Wanted(NamedTuple):
    """A stream of the step being planned, which could use a guess in the step after."""

    sequence: Sequence
    span: int
    sampled: int
    """This step gives it at most this many tokens."""
    most: int


class Drafter(Protocol):
    """Guesses for a whole batch at once. A wrong guess costs only time.

    Its methods run on the worker's loop, so slow work goes to the step thread through `prepare`.
    """

    least_chance: float = 0.4
    """A token is worth guessing and verifying if it has this chance of being accepted."""

    def propose(self, wanted: Mapping[Sequence, int]) -> list[list[int]]:
        """For each sequence, in order, guess at most that many tokens to follow its `tokens`."""

    def prepare(self, wanted: list[Wanted]) -> list[DraftSpan]:
        """Return the work that the runner is to do at the end of the step being planned."""
        return []

    def note_guess(self, sequence: Sequence, guess: list[int]) -> None:
        """Take the result of that work. The step's tokens have been appended by now."""
        return

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended. The ledger calls this."""
        return


class NgramDrafter(Drafter):
    """Owns a searchable copy of each stream's tokens."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, NgramText] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> list[list[int]]:
        drafts = []
        for sequence, most in wanted.items():
            if sequence not in self._texts:
                self._texts[sequence] = NgramText()
            drafts.append(self._texts[sequence].guess(sequence.tokens, most))
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)


class NgramText:
    """Finds the latest earlier copy of one text's ending, and guesses what followed it there."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """Guess up to `most` next tokens. `tokens` must extend those of the last call."""
        self._bytes += array("I", tokens[len(self._bytes) // _TOKEN_BYTES :]).tobytes()
        start = count = 0
        for length, trusted in _MATCHES:
            found = self._after_match(length)
            if found is None:
                break
            start = found
            count = min(most, trusted)
        # Past the end of the text, the guess goes on repeating itself.
        return [tokens[start + ahead % (len(tokens) - start)] for ahead in range(count)]

    def _after_match(self, length: int) -> int | None:
        """The position that follows the latest earlier copy of the last `length` tokens."""
        size = _TOKEN_BYTES * length
        if len(self._bytes) < size:
            return None
        ending = self._bytes[-size:]
        at = self._bytes.rfind(ending, 0, len(self._bytes) - _TOKEN_BYTES)
        while at > 0 and at % _TOKEN_BYTES:
            # That match starts in the middle of a token, so look further back.
            at = self._bytes.rfind(ending, 0, at + size - 1)
        return None if at < 0 else at // _TOKEN_BYTES + length
