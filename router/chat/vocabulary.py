"""Text to token ids and back."""

import re
import secrets
from collections.abc import Callable
from functools import cache
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders

from baton.router.budget import charge
from baton.router.chat.room import Room, encode

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_BYTES_PER_SPELLING = 256
_ANY_LENGTH = Room(2**31)


def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of byte-level BPE's alphabet to the byte that it spells.

    Printable bytes are spelled as themselves, and the others from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    as_themselves = {chr(byte): byte for byte in printable}
    shifted = {chr(256 + index): byte for index, byte in enumerate(others)}
    return as_themselves | shifted


_BYTE_OF = _byte_level_alphabet()


class Vocabulary:
    """Owns the model's tokenizer, and a guarded copy of it for chats.

    Control tokens, such as <|im_end|>, give a chat its structure. A template may write them, but
    one that a user typed must stay text, or the user could forge a turn. The guarded copy reads
    their spellings as text, and knows the tokens themselves only by secret aliases.
    """

    def __init__(self, tokenizer_json: bytes, templates: str = "") -> None:
        """`templates` is the text of the model's chat templates."""
        self._json = tokenizer_json
        self._tokenizer = self._load()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: index for index, token in self._added.items()}
        self._tokens_in: dict[tuple[str, ...], dict[str, int]] = {}
        self.special_ids = {index for index, token in self._added.items() if token.special}
        controls = [token for token in self._added.values() if _is_control(token, templates)]
        longest_first = sorted((token.content for token in controls), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # A template may put brackets around a user's text, so what is between them is hidden too.
        insides = [
            text[1:-1] for text in longest_first if re.search(r"[|｜]\w|\w[|｜]", text[1:-1])
        ]
        self._hidden = re.compile("|".join(map(re.escape, longest_first + insides)) or "(?!)")
        self._mark = secrets.token_hex(8)
        self._guarded, self._true_ids = self._guarded_copy(controls)
        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        self.needs_context = not isinstance(self._tokenizer.decoder, decoders.ByteLevel)
        """Whether a token's text can depend on the whole characters before it."""
        tokenizer = self._tokenizer
        self._decode_one = cache(lambda token_id, skip: tokenizer.decode([token_id], skip))
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        """No token's text has more characters than this."""

    def encode(self, text: str, add_special_tokens: bool, room: Room | None = None) -> list[int]:
        """A text that a client wrote must come with its `room`."""
        if room is None:
            return encode(self._tokenizer, text, add_special_tokens)
        return room.encode(self._tokenizer, text, add_special_tokens, self.longest_token)

    def encode_rendered(
        self, render: Callable[[Any], str], untrusted: Any, room: Room = _ANY_LENGTH
    ) -> list[int]:
        """Encode `render(untrusted)`, leaving control tokens spelled in `untrusted` as text."""
        mark = secrets.token_hex(8)  # It is new each time, since a template's error can quote it.
        spellings: list[str] = []

        def hide(match: re.Match[str]) -> str:
            charge(_BYTES_PER_SPELLING, passing=True)
            spellings.append(match[0])
            return f"{mark}:{len(spellings) - 1}:{mark}"

        text = render(_map_strings(untrusted, lambda string: self._hidden.sub(hide, string)))
        if not spellings:
            return self.encode(text, False, room)
        # The control tokens still in the text are the template's own, so only they get aliases.
        text = self._control.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(f"{mark}:(\\d+):{mark}", lambda match: spellings[int(match[1])], text)
        ids = room.encode(self._guarded, text, False, self.longest_token)
        return [self._true_ids.get(token, token) for token in ids]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        text: str
        if len(ids) == 1:
            text = self._decode_one(ids[0], skip_special_tokens)
        else:
            text = self._tokenizer.decode(ids, skip_special_tokens)
        return text

    def pieces(self, ids: list[int]) -> list[str]:
        """Return the tokens as the tokenizer's file spells them."""
        return [self._tokenizer.id_to_token(token_id) or "" for token_id in ids]

    def added_token(self, text: str) -> int | None:
        return self._added_ids.get(text)

    def added_tokens_in(self, phrases: tuple[str, ...]) -> dict[str, int]:
        """Return the added tokens that occur in `phrases`, by their text, with the longest first.

        The result is kept, so `phrases` must not come from a user.
        """
        if phrases not in self._tokens_in:
            text = "\0".join(phrases)
            found = [token for token in self._added_ids if token.strip() and token in text]
            found.sort(key=len, reverse=True)
            self._tokens_in[phrases] = {token: self._added_ids[token] for token in found}
        return self._tokens_in[phrases]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's exact bytes, which may be only part of a character."""
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _alias(self, control: str) -> str:
        return f"\0{self._mark}{self._added_ids[control]}\0"

    def _guarded_copy(self, controls: list[AddedToken]) -> tuple[Tokenizer, dict[int, int]]:
        """Return the guarded tokenizer, and the real token id for each of its aliases' ids."""
        tokenizer = self._load()
        tokenizer.add_special_tokens([token.content for token in controls if not token.special])
        tokenizer.encode_special_tokens = True
        aliases = []
        for token in controls:
            flags = {flag: getattr(token, flag) for flag in _MATCHING_FLAGS}
            aliases.append(AddedToken(self._alias(token.content), **flags))
        tokenizer.add_tokens(aliases)
        true_ids = {}
        for token in controls:
            alias_id = tokenizer.token_to_id(self._alias(token.content)) or 0
            true_ids[alias_id] = self._added_ids[token.content]
        return tokenizer, true_ids

    def _load(self) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_buffer(self._json)
        # A tokenizer.json may ask for truncation or padding, which would change prompts silently.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _is_control(token: AddedToken, templates: str) -> bool:
    if token.special:
        return True
    # Some models do not mark as special the tokens that start a turn, which have bars in them.
    return bool(re.search("[|｜]", token.content)) and token.content in templates


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    return value
