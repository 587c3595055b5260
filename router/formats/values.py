"""Turning values that were not written in JSON into JSON text."""

import json
import re

from pydantic_core import from_json

from baton.router.formats.description import GEMMA, Notation
from baton.router.formats.schema_types import type_of

_PYTHON_TOKEN = re.compile(
    r"""(?P<quote>"{3}|'{3}|"|')(?P<string>(?:\\.|[^\\])*?)(?:(?P=quote)|\\?\Z)"""
    r"""|(?<=[{,])(?P<key>[^=,'"(){}]{1,256}+)="""
    r"|(?P<word>[\w.$@-]++|[()]|,(?=\s*+[)\]}]))",
    re.DOTALL,
)
_GEMMA_TOKEN = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>'
    r'|(?<=[{,])\s*+(?P<key>[^{}\[,<"][^{},<"]{0,255}):'
    r"|(?P<word>\w++)",
    re.DOTALL,
)
# Parentheses make a tuple, and the only comma that counts as a word is a trailing one.
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",": ""}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\'\"/", "\n\r\t\b\f\\'\"/", strict=True))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json_object(written: str, notation: Notation) -> str:
    """Translate a call's arguments, with their brackets. If they are broken, they stay as written."""
    inside = f"{{{written[1:-1]}}}"
    translated = _from_gemma(inside) if notation is GEMMA else _from_python(inside)
    return translated if _json_type(translated) else written


def as_json_value(written: str, types: set[str]) -> str:
    """Translate a value that was written without quotes, and may have any of `types`.

    It is a string unless it spells a value that fits. If `types` is empty, any JSON fits.
    """
    spellings = [written.strip()]
    if types and not ("string" in types and written.startswith("(")):
        # Some templates print values as Python does, and their models have learned that.
        spellings.append(_from_python(written.strip()))
    for spelling in spellings:
        found = _json_type(spelling)
        fits = found in types or (found == "integer" and "number" in types)
        if found not in (None, "string") and (fits or "string" not in types):
            return spelling
    return quoted(written)


def _json_type(text: str) -> str | None:
    try:
        return type_of(from_json(text, allow_inf_nan=False))
    except ValueError:
        return None


def _from_gemma(text: str) -> str:
    def translate(token: re.Match[str]) -> str:
        if token["string"] is not None:
            return quoted(token["string"])
        return _key_or_word(token)

    return _GEMMA_TOKEN.sub(translate, text)


def _from_python(text: str) -> str:
    def translate(token: re.Match[str]) -> str:
        if token["string"] is not None:
            return quoted(_unescaped(token["string"]))
        return _key_or_word(token)

    return _PYTHON_TOKEN.sub(translate, text)


def _key_or_word(token: re.Match[str]) -> str:
    if token["key"]:
        return f"{quoted(token['key'].strip())}: "
    return _WORDS.get(token["word"], token["word"])


def _unescaped(string: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    # JSON's escapes spell an emoji as two halves, which this joins.
    halves = _ESCAPE.sub(character, string).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "replace")
