"""Reading JSON that anyone may have written."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton.protocol.errors import StartupError

Keys = dict[str, Any]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while a file is interpreted into a refusal that names the file."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise StartupError(
            f"cannot read {path} ({error}); restore it or download the model again"
        ) from None


def read_json(path: Path) -> Keys:
    with blaming(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; restore it or download the model again")
    return content


def read_optional(path: Path) -> Keys:
    """Read a JSON file that may be missing, without its null entries.

    A link that leads nowhere, as in a cache that has lost a file, is damage and not absence.
    """
    if not os.path.lexists(path):
        return {}
    return {key: value for key, value in read_json(path).items() if value is not None}


def size(raw: Keys, key: str, default: int | None = None, least: int = 1) -> int:
    """Read a whole number. Without a default, the key is required."""
    value = raw[key] if default is None else raw.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < least or value % 1:
        raise ValueError(f"{key} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def positive(raw: Keys, key: str, default: float | None = None) -> float:
    value = raw[key] if default is None else raw.get(key) or default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def flag(raw: Keys, key: str) -> bool:
    if raw.get(key, False) not in (True, False):
        raise ValueError(f"{key} must be true or false, not {raw[key]!r}")
    return bool(raw.get(key))
