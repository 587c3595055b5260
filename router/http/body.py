"""Reading a request's body: bounded in size, time and depth, whatever media type it claims."""

import asyncio
import codecs
import re
from email.message import Message
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from baton.protocol.errors import Failure, invalid
from baton.router.budget import Claim, charge
from baton.router.errors import ApiError
from baton.router.json_text import parse_json
from baton.router.limits import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    MAX_JSON_BRACKETS,
    MAX_JSON_DEPTH,
    MAX_OBJECT_KEYS,
    SHORT_BODY_BYTES,
)

Schema = TypeVar("Schema", bound=BaseModel)

_CHARSETS = re.compile(r"utf-(16|32).*|iso8859-\d+|cp\d+|gb.*|big5|shift_jis|euc_.*")
_TOO_LARGE = Failure(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", "body_too_large")
_TOO_SLOW = Failure(408, f"The body did not arrive within {BODY_SECONDS} s.", "body_timeout")
_TOO_DEEP = f"The body's JSON is nested more than {MAX_JSON_DEPTH} deep."
_BUFFER_BYTES = 1536 << 10
"""The HTTP server holds a few copies of the last piece of an upload."""
_BYTES_PER_VALUE = 64
_BYTES_PER_CONTAINER = 512


async def read_body(request: Request, claim: Claim) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(_TOO_LARGE)
    # One buffer that grew would leave holes of every size behind it in the heap.
    blocks = [bytearray()]
    size = charged = 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                size += len(piece)
                if size > MAX_BODY_BYTES:
                    raise ApiError(_TOO_LARGE)
                # Only what has come is charged, so a promise of a large body holds nothing.
                if size > SHORT_BODY_BYTES:
                    claim.has_long_body = True
                    needed = 2 * size + min(6 * size, _BUFFER_BYTES)  # Joining makes a copy.
                    claim.take(needed - charged, passing=True)
                    charged = needed
                if len(blocks[-1]) > SHORT_BODY_BYTES:
                    blocks.append(bytearray())
                blocks[-1] += piece
        return b"".join(blocks)
    except TimeoutError:
        raise ApiError(_TOO_SLOW) from None
    finally:
        blocks.clear()  # An exception can keep this frame long after its claim has ended.


def parse_body(body: bytes, content_type: str, schema: type[Schema]) -> Schema:
    # Parsing and validating hold the GIL, so their work is bounded before it starts.
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_JSON_BRACKETS:
        raise _bad_json(f"The body has more than {MAX_JSON_BRACKETS} opening brackets.")
    _charge_for_parsing(body, brackets)
    try:
        content = parse_json(_as_utf8(body, content_type))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _bad_json(_TOO_DEEP) from None
        raise _bad_json(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise _bad_json("The body must be a JSON object.")
    _check_depth_and_keys(content)
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise ApiError(_first_problem(error)) from None


def _charge_for_parsing(body: bytes, brackets: int) -> None:
    text = len(body) * _character_width(body)
    values = body.count(b",") + body.count(b":")
    charge(text + _BYTES_PER_VALUE * values + _BYTES_PER_CONTAINER * brackets)
    charge(2 * text, passing=True)  # A chat template makes pieces of text, and joins them.


def _character_width(body: bytes) -> int:
    """Python gives each character of a string as many bytes as its widest needs."""
    if body.isascii() and rb"\u" not in body:
        return 1
    has_emoji = any(start in body for start in (b"\xf0", rb"\ud", rb"\uD"))
    return 4 if has_emoji else 2


def _bad_json(message: str) -> ApiError:
    return ApiError(invalid(message, code="invalid_json"))


def _first_problem(error: ValidationError) -> Failure:
    """Describe one of pydantic's errors, naming its field by a path like messages[0].role."""
    problem = error.errors(include_input=False)[0]
    steps = [f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in problem["loc"]]
    path = "".join(steps)[1:]
    if problem["type"] == "missing":
        return invalid(f"{path} is required.", path, "missing_required_parameter")
    return invalid(f"{path}: {problem['msg'].removeprefix('Value error, ')}.", path)


def _as_utf8(body: bytes, content_type: str) -> bytes:
    """Convert a body to plain UTF-8. Windows tools add a byte-order mark, and some use UTF-16."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return body.decode("utf-16").encode()
    if body.startswith(codecs.BOM_UTF8) or "charset" not in content_type.lower():
        return body.removeprefix(codecs.BOM_UTF8)
    header = Message()
    header["content-type"] = content_type
    try:
        charset = codecs.lookup(header.get_content_charset("utf-8")).name
    except LookupError:
        return body
    return body.decode(charset).encode() if _CHARSETS.fullmatch(charset) else body


def _check_depth_and_keys(content: dict[str, Any]) -> None:
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        if any(type(parent) is dict and len(parent) > MAX_OBJECT_KEYS for parent in level):
            raise _bad_json(f"An object in the body has more than {MAX_OBJECT_KEYS} keys.")
        next_level = []
        for parent in level:
            for child in parent.values() if type(parent) is dict else parent:
                if type(child) is dict or type(child) is list:
                    next_level.append(child)
        if not next_level:
            return
        level = next_level
    raise _bad_json(_TOO_DEEP)
