"""The stored format, version 1. A later release must go on reading it.

    baton-kv-v1 / model / heads / first byte of the name / name

`model` is a digest of all that decides the KV's values and layout, `heads` a range of KV heads such
as 0-4, and `name` the cache's name for the item, which covers its tenant. In little-endian, a file is:

    8 bytes   "BATON-KV"
    4 bytes   the format's version
    4 bytes   the number of pages
    8 bytes   the bytes in one head of one page
    16 bytes  XXH3-128 of the path from `model` on, and of all other bytes of the file
              the pool's checksums, as [pages, heads]
              the KV, as [pages, heads, bytes]

So a file that is torn, altered, or put in another's place fails its digest.
"""

import hashlib
import json
import struct
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.protocol.fingerprint import Fingerprint

VERSION = 1
ROOT = f"baton-kv-v{VERSION}"

_MAGIC = b"BATON-KV"
_HEADER = struct.Struct("<8sIIQ")
_DIGEST_BYTES = 16
_MODEL_FIELDS = (
    "architecture",
    "rope",
    "kv_dtype",
    "page_size",
    "page_layout",
    "weights",
    "quantization",
)
"""A new template or tokenizer gives other tokens, but the same tokens still have the same KV."""

Bytes = NDArray[np.uint8]


class DamagedEntry(ValueError):
    pass


class Entry(NamedTuple):
    """Some heads of one item. Both arrays are [pages, heads, bytes]."""

    checksums: Bytes
    kv: Bytes


class Shape(NamedTuple):
    """The bytes that one head of one page has in each of an entry's arrays."""

    checksum_bytes: int
    head_bytes: int


def model_folder(fingerprint: Fingerprint) -> str:
    facts = json.dumps([getattr(fingerprint, name) for name in _MODEL_FIELDS])
    return hashlib.sha256(facts.encode()).hexdigest()[:32]


def path_of(model: str, heads: range, name: bytes) -> str:
    return f"{model}/{heads.start}-{heads.stop}/{name[:1].hex()}/{name.hex()}"


def heads_in(folder: str) -> range | None:
    """Read the name of a folder of heads, or return None if it is no such name."""
    first, _, stop = folder.partition("-")
    return range(int(first), int(stop)) if first.isdecimal() and stop.isdecimal() else None


def file_bytes(pages: int, heads: int, shape: Shape) -> int:
    return _HEADER.size + _DIGEST_BYTES + pages * heads * sum(shape)


def encode(path: str, entry: Entry) -> list[memoryview]:
    """Return the file's parts, so that the KV is not copied again."""
    pages, _, head_bytes = entry.kv.shape
    header = _HEADER.pack(_MAGIC, VERSION, pages, head_bytes)
    body = [array.ravel().data for array in entry]
    return [memoryview(header), memoryview(_digest(path, header, body)), *body]


def decode(path: str, content: bytes, pages: int, heads: int, shape: Shape) -> Entry:
    """Read a file that should have so many pages and heads, or raise `DamagedEntry`."""
    header = _HEADER.pack(_MAGIC, VERSION, pages, shape.head_bytes)
    start = _HEADER.size + _DIGEST_BYTES
    if len(content) != file_bytes(pages, heads, shape) or not content.startswith(header):
        raise DamagedEntry("an entry has the wrong size or header")
    body = memoryview(content)[start:]
    if content[_HEADER.size : start] != _digest(path, header, [body]):
        raise DamagedEntry("an entry failed its checksum")
    arrays = np.split(np.frombuffer(body, np.uint8), [pages * heads * shape.checksum_bytes])
    return Entry(*(array.reshape(pages, heads, -1) for array in arrays))


def _digest(path: str, header: bytes, body: list[memoryview]) -> bytes:
    digest = xxhash.xxh3_128(path.encode() + header)
    for part in body:
        digest.update(part)
    return digest.digest()
