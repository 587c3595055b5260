"""Phrases: the fixed text that a format puts around thoughts and calls, and finding it in a stream.

A phrase is a string such as `<function=NAME>`. Its whitespace is optional, since models are not
exact about it. The words in `SLOTS` stand for text that varies.
"""

import re
from dataclasses import dataclass
from functools import cache

from baton.router.chat.parsed import NAME_PATTERN

SLOTS = {
    "NAME": NAME_PATTERN,  # A function's name.
    "KEY": r"(?:->(?=\w)|[^<>\n]){1,128}?",  # An argument's name.
    "TYPE": r"\w{1,16}",  # What the format calls the type of an argument's value.
    "WORD": r"\w{1,32}",  # Something that Baton has no use for, such as a call's index.
    "NOISE": r"[^<]{0,64}",  # Stray text between two markers.
    "NEWLINE": r"\n?",  # A line break that pads a value, and is no part of it.
    "END": r"\s{0,16}\Z",  # The end of the reply.
}
_CAPTURED = ("NAME", "KEY", "TYPE")
_SPACE = r"\s{0,16}"
"""This has a bound, so that a flood of whitespace is not searched again for each token."""
_PART = re.compile(rf"(\s+|{'|'.join(SLOTS)})")


def parts(phrase: str) -> list[str]:
    """Split a phrase into its words, its slots and its runs of whitespace."""
    return [part for part in _PART.split(phrase) if part]


def words(phrase: str) -> list[str]:
    return [part for part in parts(phrase) if part not in SLOTS and not part.isspace()]


@dataclass(frozen=True, slots=True)
class Found:
    """A phrase as the model wrote it."""

    phrase: str
    text: str
    slots: dict[str, str]


class Phrases:
    """Finds whichever of some phrases comes first. Of two at one place, the first listed wins."""

    def __init__(self, phrases: tuple[str, ...], after_space: bool) -> None:
        self._phrases = phrases
        self._with_slots: list[re.Pattern[str]] = []
        wholes = []
        wholes_or_starts = []
        for phrase in phrases:
            pieces = [" "] * after_space + parts(phrase.strip())
            whole = "".join(_atoms(pieces))
            # The empty group tells which phrase matched.
            wholes.append(f"{whole}()")
            wholes_or_starts.append(f"{_unfinished(pieces)}|{whole}()")
            self._with_slots.append(re.compile("".join(_atoms(pieces, capture=True))))
        self.whole = re.compile("|".join(wholes) or "(?!)")
        self.whole_or_start = re.compile("|".join(wholes_or_starts) or "(?!)")
        """This also matches text at the very end that more text could make into a phrase."""

    def found(self, match: re.Match[str] | None) -> Found | None:
        """Say which phrase one of the two patterns matched, if it matched a whole one."""
        if match is None or match.lastindex is None:
            return None
        index = match.lastindex - 1
        again = self._with_slots[index].match(match.string, match.start())
        assert again is not None
        return Found(self._phrases[index], again[0], again.groupdict())


@cache
def any_of(*phrases: str, after_space: bool = False) -> Phrases:
    """Compile phrases, once for all requests. They come from formats, and never from a user."""
    return Phrases(phrases, after_space)


def _atoms(pieces: list[str], capture: bool = False) -> list[str]:
    """Return a regular expression for each character, slot and run of whitespace."""
    atoms: list[str] = []
    for piece in pieces:
        if piece.isspace():
            atoms.append(_SPACE)
        elif piece not in SLOTS:
            atoms += map(re.escape, piece)
        elif capture and piece in _CAPTURED:
            atoms.append(f"(?P<{piece}>{SLOTS[piece]})")
        else:
            atoms.append(SLOTS[piece])
    return atoms


def _unfinished(pieces: list[str]) -> str:
    """Return a regular expression for a phrase that the end of the text has cut short."""
    atoms = _atoms(pieces)
    # A phrase is finished with its last character. One that ends in a slot could still grow.
    if pieces and pieces[-1] not in SLOTS:
        atoms.pop()
    return "".join(rf"(?:{atom}|\Z)" for atom in atoms) + r"\Z"
