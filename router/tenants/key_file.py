"""The format of --api-key-file: TOML, with one table for each tenant.

A key may have been typed in the wrong place, so an error quotes no value and no unknown field.
"""

import hashlib
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.router.tenants.tenant import Tenant
from baton.settings import values

_NAME = re.compile(r"\w[\w .@-]{0,63}")
_PLACE = re.compile(r"\(at [^()]*\)$")
_LIMIT = (lambda value: type(value) is int and 0 < value < 2**53, "a whole number above 0")
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "weight": (
        lambda value: type(value) in (int, float) and 0.001 <= value <= 1000,
        "a number from 0.001 to 1000",
    ),
    "requests_per_minute": _LIMIT,
    "tokens_per_minute": _LIMIT,
    "admin": (lambda value: type(value) is bool, "true or false"),
}


@dataclass(frozen=True, repr=False)
class KeyFile:
    """What a key file says. A tenant may have any number of keys, or none."""

    names: list[str]
    by_key: dict[str, Tenant]


def read_text(path: str) -> str:
    """Return the file's text, or raise ValueError with the cause."""
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None


def parse_key_file(text: str) -> KeyFile:
    """Return the tenants and their keys, or raise ValueError with the cause."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = "".join(_PLACE.findall(str(error)))
        cure = "put each key in quotes, and give each name and field once"
        cure += "; the file has a no-break space" * ("\xa0" in text)
        raise ValueError(f"it is not valid TOML {place}; {cure}") from None
    # A file that is being rewritten is empty for a moment, so that must not revoke anything.
    if not tables:
        raise ValueError("it has no tenant; to revoke the last one's keys, write key = []")
    by_key: dict[str, Tenant] = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        if not isinstance(table, dict) or "key" not in table:
            raise ValueError(f'entry {number} must be a line [NAME], and then key = "..."')
        if not _NAME.fullmatch(name):
            rule = "at most 64 letters, digits, spaces and . @ _ -"
            raise ValueError(f"the name of entry {number} must be {rule}")
        keys = table["key"] if isinstance(table["key"], list) else [table["key"]]
        if any(isinstance(key, str) and key in tables for key in keys):
            raise ValueError(f"a key of entry {number} is also a name, and names are public")
        tenant = _tenant(name, table)
        for key in keys:
            _check_key(name, key)
            if by_key.setdefault(key, tenant) is not tenant:
                raise ValueError(f"[{by_key[key].name}] and [{name}] have the same key")
    return KeyFile(list(tables), by_key)


def _tenant(name: str, table: dict[str, Any]) -> Tenant:
    options = {field: value for field, value in table.items() if field != "key"}
    for field, value in options.items():
        if field not in _OPTIONS:
            raise ValueError(f"[{name}] has a field other than key, {', '.join(_OPTIONS)}")
        is_good, must_be = _OPTIONS[field]
        if not is_good(value):
            must_be += ", without quotes" * isinstance(value, str)
            raise ValueError(f"{field} in [{name}] must be {must_be}")
    # The id outlasts a rotation of keys. No key has a space, so no --api-key has the same id.
    tenant_id = hashlib.sha256(f"tenant {name}".encode()).hexdigest()[:32]
    weight = float(options.pop("weight", 1))
    return Tenant(tenant_id, name, weight, **{"admin": False, **options})


def _check_key(name: str, key: object) -> None:
    if not isinstance(key, str):
        raise ValueError(f"key in [{name}] must be a string in quotes, or a list of them")
    try:
        values.api_key(key)
    except ValueError as error:
        raise ValueError(f"key in [{name}] {error}") from None


def checked_path(path: str) -> str:
    """Parse the flag. Links in the path stay unresolved, since Kubernetes swaps them."""
    try:
        parse_key_file(read_text(path))
    except ValueError as error:
        raise ValueError(f"must be a file of keys, but {error}") from None
    return path
