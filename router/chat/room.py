"""Tokenizing a text only if it may fit, since that takes seconds and gigabytes for a long one."""

import random
from dataclasses import dataclass

from tokenizers import Tokenizer

from baton.protocol.errors import too_long
from baton.router.budget import borrow, charge
from baton.router.errors import ApiError

_PIECE_CHARACTERS = 16 << 10
_TOKENS_PER_CUT = 64
"""A cut through a text adds fewer tokens than this, since it splits only the tokens near it."""
_FAR_TOO_LONG = 1.25
_SAMPLES = 32
_SAMPLE_CHARACTERS = 128

# The tokenizer's peak was measured at 95 bytes for each space, and 320 for each digit.
_WORK_PER_BYTE = 100
_WORK_PER_TOKEN = 230
_BYTES_PER_ID = 40


@dataclass(frozen=True)
class Room:
    """How long a text may be."""

    tokens: int
    param: str = "prompt"
    """Errors name this request parameter as their cause."""
    characters: int = 0
    """A text of up to this many characters may have any number of tokens."""

    def encode(
        self, tokenizer: Tokenizer, text: str, add_special_tokens: bool, longest_token: int
    ) -> list[int]:
        """Return the ids of the text, tokenized whole, or raise `ApiError`.

        A text that is only a little too long is left for the door, whose error has its length.
        """
        is_limited = len(text) > self.characters
        if is_limited and len(text) > self.tokens * longest_token:
            raise self._refusal(text)
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        tokens = size
        if len(text) > 2 * _PIECE_CHARACTERS:
            tokens = _estimate(tokenizer, text)
            if is_limited and tokens > _FAR_TOO_LONG * self.tokens:
                self._count_in_pieces(tokenizer, text)
        with borrow(_WORK_PER_BYTE * size + _WORK_PER_TOKEN * tokens):
            ids = encode(tokenizer, text, add_special_tokens)
        if is_limited and self.characters and len(ids) > self.tokens:
            raise self._refusal(text)  # A text that is only counted meets no door.
        charge(_BYTES_PER_ID * len(ids), passing=True)
        return ids

    def _count_in_pieces(self, tokenizer: Tokenizer, text: str) -> None:
        """Raise as soon as the text surely has too many tokens."""
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            # A special token in the next piece or the last may swallow any amount of white space.
            piece = text[start : start + _PIECE_CHARACTERS].strip()
            with borrow((_WORK_PER_BYTE + _WORK_PER_TOKEN) * len(piece)):
                at_least += max(0, len(encode(tokenizer, piece, False)) - _TOKENS_PER_CUT)
            if at_least > self.tokens:
                raise self._refusal(text)

    def _refusal(self, text: str) -> ApiError:
        limit = f"This model's maximum context length is {self.tokens} tokens"
        message = f"{limit}; these {len(text)} characters cannot fit."
        if self.characters:
            message += f" A text that does not fit may have {self.characters} characters."
        return ApiError(too_long(message, self.param))


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL.
    encodings = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encodings[0].ids
    return ids


def _estimate(tokenizer: Tokenizer, text: str) -> int:
    """Guess the number of tokens, so that a text that fits is seldom tokenized twice.

    The samples are at random places, so that no text can be made to look lighter than it is.
    """
    stride = len(text) // _SAMPLES
    starts = [n * stride + random.randrange(stride - _SAMPLE_CHARACTERS) for n in range(_SAMPLES)]
    sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
    return len(encode(tokenizer, sample, False)) * len(text) // len(sample)
