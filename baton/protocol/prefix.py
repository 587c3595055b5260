"""The names of a request's prefixes, one for each whole block of tokens.

    key 0 = SHA-256(SHA-256(tenant, salt), block 0)      key 1 = SHA-256(key 0, block 1)      ...

So a key stands for everything up to its block and for whose it is, and no client can make one
collide. Workers and routers derive the same keys.
"""

import json
from collections.abc import Sequence
from hashlib import sha256
from struct import pack
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # That module needs msgspec, which the GPU check does without.
    from baton.protocol.requests import Prompt


class CachedBlocks(NamedTuple):
    """How many of a prompt's first blocks a cache has."""

    blocks: int = 0
    """This many are there in every page table, so computing could go on from their end."""
    full: int = 0
    """This many are there in the full-attention tables. With state that forgets, it may be more."""


NO_BLOCKS = CachedBlocks()


def blocks_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def extend_keys(keys: list[bytes], prompt: "Prompt", tokens: Sequence[int], page_size: int) -> None:
    """Add the missing keys for `tokens`' whole blocks, under `prompt`'s tenant and salt."""
    if keys:
        key = keys[-1]
    else:
        owner = json.dumps([prompt.tenant, prompt.cache_salt])
        key = sha256(owner.encode()).digest()
    rest = tokens[len(keys) * page_size : len(tokens) // page_size * page_size]
    packed = pack(f"<{len(rest)}I", *rest)
    size = 4 * page_size
    for start in range(0, len(packed), size):
        key = sha256(key + packed[start : start + size]).digest()
        keys.append(key)


def hint(key: bytes) -> int:
    """Shorten a key for routers, where a collision costs only a poor choice of worker."""
    return int.from_bytes(key[:7], "little")
