"""Sets of characters, and the ways in which a JSON string can spell one of a set."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache

import regex

from baton.router.grammar.schema.errors import SchemaError

Ranges = tuple[tuple[int, int], ...]
"""A set of code points, as the first and the last of each run, in order."""

EVERYTHING: Ranges = ((0, sys.maxunicode),)
_SURROGATES: Ranges = ((0xD800, 0xDFFF),)
_FIRST_PAIR = 0x10000
"""From this code point on, an escape takes two surrogates."""
_NEVER_RAW: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), *_SURROGATES)
_ESCAPED_BY_SOME = "\"\\/<>&'=+`"
"""Of the printable ASCII characters, these are the only ones that a JSON library escapes."""
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def union(runs: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(runs):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    firsts = [0, *(last + 1 for _, last in ranges)]
    lasts = [*(first - 1 for first, _ in ranges), sys.maxunicode]
    return tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union(complement(ranges) + removed))


def one_of(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


@lru_cache(256)
def with_property(name: str) -> Ranges:
    r"""Return the set that `\p{name}` stands for."""
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _every_character())
    except regex.error:
        raise SchemaError(f"there is no Unicode property {name}") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


@lru_cache(256)
def in_either_case(ranges: Ranges) -> Ranges:
    found = regex.findall(character_class(ranges), _cased_characters(), regex.IGNORECASE)
    return union(ranges + one_of("".join(found)))


@cache
def _every_character() -> str:
    codes = array("I", range(sys.maxunicode + 1))
    return codes.tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


@cache
def _cased_characters() -> str:
    return "".join(regex.findall(r"\p{Changes_When_Casemapped}+", _every_character()))


def character_class(ranges: Ranges) -> str:
    """Write a set as a regular expression that Python and llguidance read alike."""
    if not ranges:
        return r"[^\s\S]"
    runs = (_code(a) if a == b else f"{_code(a)}-{_code(b)}" for a, b in ranges)
    return f"[{''.join(runs)}]"


def _code(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else rf"\x{code:02x}"
    return rf"\u{code:04x}" if code < _FIRST_PAIR else rf"\U{code:08x}"


@lru_cache(1024)
def spellings(ranges: Ranges, needless_escapes: bool = False) -> str:
    r"""Return a regular expression for one character of a set, raw or escaped.

    A needless escape is one that no library writes, such as \u0061 for "a". A model that did not
    expect a property's name takes that way out if it has it, and spells the name at six tokens a
    letter.
    """
    options = [character_class(without(ranges, _NEVER_RAW))]
    letters = [
        letter
        for character, letter in _SHORT_ESCAPES.items()
        if any(first <= ord(character) <= last for first, last in ranges)
    ]
    if letters:
        options.append(r"\\" + character_class(one_of("".join(letters))))
    single = without(ranges, (*_SURROGATES, (_FIRST_PAIR, sys.maxunicode)))
    if not needless_escapes:
        single = without(single, without(((0x20, 0x7E),), one_of(_ESCAPED_BY_SOME)))
    if single:
        options.append(rf"\\u{_hexadecimal(single)}")
    for lows, highs in _surrogate_pairs(without(ranges, ((0, _FIRST_PAIR - 1),))).items():
        options.append(rf"\\u{_hexadecimal(union(highs))}\\u{_hexadecimal(lows)}")
    return "|".join(options)


def _surrogate_pairs(ranges: Ranges) -> dict[Ranges, list[tuple[int, int]]]:
    """Map each set of low surrogates to the high ones that it can follow."""
    offsets = tuple((first - _FIRST_PAIR, last - _FIRST_PAIR) for first, last in ranges)
    pairs = {}
    for lows, highs in _divide(offsets, 0x400).items():
        shifted = tuple((0xDC00 + first, 0xDC00 + last) for first, last in lows)
        pairs[shifted] = [(0xD800 + first, 0xD800 + last) for first, last in highs]
    return pairs


def _hexadecimal(ranges: Ranges, width: int = 4) -> str:
    """Return a regular expression for these numbers, as `width` digits in either case."""
    if ranges == ((0, 16**width - 1),):
        return f"[0-9a-fA-F]{{{width}}}" if width else ""
    options = []
    for rest, leading in _divide(ranges, 16 ** (width - 1)).items():
        digits = "".join(f"{n:x}{n:X}" for first, last in leading for n in range(first, last + 1))
        first_digit = digits[0] if len(set(digits)) == 1 else character_class(one_of(digits))
        options.append(first_digit + _hexadecimal(rest, width - 1))
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _divide(ranges: Ranges, divisor: int) -> dict[Ranges, list[tuple[int, int]]]:
    """Divide each number of a set. Map each set of remainders to the quotients that have it."""
    remainders = defaultdict(list)
    for first, last in ranges:
        top, bottom = last // divisor, first // divisor
        if top == bottom:
            remainders[top, top].append((first % divisor, last % divisor))
            continue
        remainders[bottom, bottom].append((first % divisor, divisor - 1))
        remainders[top, top].append((0, last % divisor))
        if top - bottom > 1:
            remainders[bottom + 1, top - 1].append((0, divisor - 1))
    quotients = defaultdict(list)
    for run, left in remainders.items():
        quotients[tuple(left)].append(run)
    return quotients
