"""A model's tokenizer, with the tokens that transformers adds to it from the files beside it."""

import json
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from baton.engine.loading.config.keys import Keys, blaming, read_json, read_optional

_SPECIAL_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)


class _Token(msgspec.Struct):
    """An added token as transformers saves it. A flag that is None takes the library's default."""

    content: str
    special: bool | None = None
    normalized: bool | None = None
    single_word: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None

    def added(self, **changes: bool) -> AddedToken:
        fields: Keys = msgspec.structs.asdict(self) | changes
        return AddedToken(**{name: value for name, value in fields.items() if value is not None})


def read_tokenizer(folder: Path) -> tuple[bytes, dict[str, str], int | None]:
    """Return the whole tokenizer as JSON, the special tokens by name, and the id of EOS."""
    content = read_json(folder / "tokenizer.json")
    with blaming(folder / "tokenizer.json"):
        tokenizer = Tokenizer.from_buffer(_serialized(content))
    original = repr(sorted(tokenizer.get_added_tokens_decoder().items()))

    settings = read_optional(folder / "tokenizer_config.json")
    with blaming(folder / "tokenizer_config.json"):
        special = _special_tokens(settings)
        numbered = msgspec.convert(
            settings.get("added_tokens_decoder", {}), dict[int, _Token], str_keys=True
        )
    with blaming(folder / "special_tokens_map.json"):
        mapped = _special_tokens(read_optional(folder / "special_tokens_map.json"))
    if "added_tokens_decoder" in settings:
        special = mapped | special
    else:
        # Before transformers saved that key, these two files had the last word.
        special |= mapped
        numbered = _listed_tokens(folder / "added_tokens.json", tokenizer, special)

    _add_tokens(tokenizer, numbered, special)
    if repr(sorted(tokenizer.get_added_tokens_decoder().items())) != original:
        content["added_tokens"] = json.loads(tokenizer.to_str())["added_tokens"]
    named = {name: special[name].content for name in _SPECIAL_TOKENS if name in special}
    return _serialized(content), named, tokenizer.token_to_id(named.get("eos_token", ""))


def _serialized(content: Keys) -> bytes:
    """Write the tokenizer anew, so that the file's whitespace does not change its digest."""
    return json.dumps(content, separators=(",", ":")).encode()


def _special_tokens(settings: Keys) -> dict[str, _Token]:
    """Return the special tokens in transformers' order. One with no name is keyed by its text."""
    named = {name: settings[name] for name in _SPECIAL_TOKENS if name in settings}
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, str):
            named[name] = value
    tokens = {name: _token(value) for name, value in named.items()}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    if isinstance(extra, dict):
        return tokens | {name: _token(value) for name, value in extra.items() if value}
    unnamed = [_token(value) for value in msgspec.convert(extra, list) if value]
    return tokens | {token.content: token for token in unnamed}


def _token(value: Any) -> _Token:
    return _Token(value) if isinstance(value, str) else msgspec.convert(value, _Token)


def _listed_tokens(
    path: Path, tokenizer: Tokenizer, special: dict[str, _Token]
) -> dict[int, _Token]:
    """Read those tokens of added_tokens.json that the tokenizer lacks."""
    with blaming(path):
        ids = msgspec.convert(read_optional(path), dict[str, int])
    known = tokenizer.get_added_tokens_decoder()
    texts = {token.content for token in special.values()}
    return {index: _Token(text, text in texts) for text, index in ids.items() if index not in known}


def _add_tokens(
    tokenizer: Tokenizer, numbered: dict[int, _Token], special: dict[str, _Token]
) -> None:
    """As in transformers, the numbers give only the order: a new token gets the next free id."""
    known = {repr(token) for token in tokenizer.get_added_tokens_decoder().values()}
    # A token with a role, such as EOS, is special whatever its own entry says.
    roles = {special[name].content for name in _SPECIAL_TOKENS if name in special}
    tokenizer.add_tokens(
        [
            token.added(special=True) if token.content in roles else token.added()
            for _, token in sorted(numbered.items())
            if repr(token.added()) not in known
        ]
    )
    texts = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [token.added(special=True) for token in special.values() if token.content not in texts]
    )
