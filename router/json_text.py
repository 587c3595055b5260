"""Parsing the JSON that clients write."""

import re
from typing import Any

from pydantic_core import from_json

_LONE_SURROGATE = re.compile(
    rb"""
    \\ud (?:
        [89ab][0-9a-f]{2} (?! \\ud[c-f] )                     # A first half with no second.
      | (?<! \\ud[89ab][0-9a-f]{2} \\ud ) [c-f][0-9a-f]{2}    # A second half with no first.
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_REPLACEMENT = "\ufffd".encode()


def parse_json(text: bytes) -> Any:
    """Parse UTF-8 JSON, or raise `ValueError`. Half of a surrogate pair becomes U+FFFD.

    JavaScript writes such a half when it cuts a string in the middle of an emoji.
    """
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        # Only a text that failed is searched, so that the others pay nothing. Escaped backslashes
        # are spelled another way first, so that each backslash that is left starts an escape.
        unambiguous = text.replace(rb"\\", rb"\u005c")
        mended, count = _LONE_SURROGATE.subn(_REPLACEMENT, unambiguous)
        if not count:
            raise
    return from_json(mended, allow_inf_nan=False)
