"""Parsers for flags' values. Each takes text, and raises ValueError with what the text must be."""

import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Parser = Callable[[str], T]

_SHORTEST_SECRET = 16
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def checked(convert: Parser[T], is_good: Callable[[T], object], must_be: str) -> Parser[T]:
    """Make a parser that converts the text and tests the result. Both may raise ValueError."""

    def parse(text: str) -> T:
        try:
            value = convert(text)
            if is_good(value):
                return value
        except ValueError:
            pass
        raise ValueError(f"must be {must_be}")

    return parse


def whole(lowest: int, highest: int = 2**31 - 1) -> Parser[int]:
    must_be = f"a whole number from {lowest} to {highest}"
    return checked(int, lambda value: lowest <= value <= highest, must_be)


def tokens(lowest: int, highest: int = 2**31 - 1) -> Parser[int]:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""

    def convert(text: str) -> int:
        if short := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmgKMG])", text.strip()):
            base = 1024 if short[2].isupper() else 1000
            return int(Fraction(short[1]) * base ** ("kmg".index(short[2].lower()) + 1))
        return int(text)

    must_be = f"a whole number from {lowest} to {highest}, which may be written as 32k or 32K"
    return checked(convert, lambda value: lowest <= value <= highest, must_be)


def number(lowest: float, highest: float) -> Parser[float]:
    must_be = f"a number from {lowest:g} to {highest:g}"
    return checked(float, lambda value: lowest <= value <= highest, must_be)


def seconds(lowest: float) -> Parser[float]:
    must_be = f"a number of seconds, at least {lowest:g}"
    return checked(float, lambda value: lowest <= value < math.inf, must_be)


def one_of(*choices: str) -> Parser[str]:
    return checked(str, lambda value: value in choices, f"one of {', '.join(choices)}")


def matching(pattern: str, must_be: str) -> Parser[str]:
    return checked(str, re.compile(pattern).fullmatch, must_be)


def json_object(text: str) -> str:
    """The value stays text, so that it can be handed to a child process as it is."""
    checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")(text)
    return text


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("must be true or false")
    return text.lower() in _TRUE


def secret(text: str) -> str:
    if len(text.strip()) < _SHORTEST_SECRET:
        raise ValueError(f"must be at least {_SHORTEST_SECRET} characters")
    return text.strip()


def secret_in_file(path: str) -> str:
    try:
        return secret(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        rule = f"a secret is UTF-8 text of at least {_SHORTEST_SECRET} characters"
        cause = getattr(error, "strerror", None) or rule
        raise ValueError(f"must be a readable file that holds a secret ({cause})") from None


api_key = matching(r"[!-+\--~]+", "printable ASCII, with no spaces or commas")
host = matching(r"\S+", "an address or a name")
_LOG_LEVELS = ("debug", "info", "warning", "error")
log_level = checked(str.lower, _LOG_LEVELS.__contains__, f"one of {', '.join(_LOG_LEVELS)}")
name = matching(r".+", "a name")
url = matching(r"https?://[^/?#@\s]+(/[^?#\s]*)?", "a URL such as http://127.0.0.1:8000")
