"""Reasoning as `encrypted_content`, for clients that send back nothing else of it.

It is only encoded. The same text is in the item's `content`, so there is nothing to hide.
"""

import base64

_PREFIX = "baton:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Return the reasoning, or "" if another server made `packed`."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
