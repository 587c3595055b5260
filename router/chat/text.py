"""A choice's tokens as text: never half a character, and never any part of a stop string."""

from collections.abc import Collection, Sequence

from baton.router.chat.vocabulary import Vocabulary

_UNFINISHED = "\ufffd"
"""The tokenizer decodes the bytes of an incomplete character to this."""
_CONTEXT_TOKENS = 4
_LONGEST_WAIT_TOKENS = 64


class Detokenizer:
    """Turns one choice's tokens into text, a token at a time.

    A token's spacing can depend on what precedes it, so it is decoded in a window that starts with
    a few earlier tokens. The first `_emitted` characters of the window's text are not new.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are tokens to spell out even if they are special."""
        self._markers = markers
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def add(self, token_id: int) -> str:
        if token_id in self._markers:
            return self.spell(token_id)
        self._window.append(token_id)
        text = self._decode(self._window)
        if text.endswith(_UNFINISHED) and len(self._window) < _LONGEST_WAIT_TOKENS:
            fresh = text.rstrip(_UNFINISHED)[self._emitted :]
            self._emitted += len(fresh)
            return fresh
        fresh = text[self._emitted :]
        # Tokens that gave no text would be useless as context, so the window keeps growing.
        if fresh or len(self._window) >= _LONGEST_WAIT_TOKENS:
            self._restart(self._window[self._context_tokens :])
        return fresh

    def spell(self, token_id: int) -> str:
        """Add one of the tokenizer's added tokens as its text, even if it would be skipped."""
        fresh = self.finish() + self._vocabulary.token_bytes(token_id).decode()
        self._restart([])
        return fresh

    def skips(self, token_id: int) -> bool:
        if not self._skip_special_tokens:
            return False
        return token_id in self._vocabulary.special_ids and token_id not in self._markers

    def finish(self) -> str:
        return self._decode(self._window)[self._emitted :]

    def _restart(self, context: list[int]) -> None:
        """Start a new window with `context`, less any first tokens that split a character."""
        text = ""
        if not self._vocabulary.needs_context:
            context = []
        while context:
            text = self._decode(context)
            if _UNFINISHED not in text:
                break
            context = context[1:]
            text = ""
        self._window = context
        self._context_tokens = len(context)
        self._emitted = len(text)

    def _decode(self, ids: list[int]) -> str:
        return self._vocabulary.decode(ids, self._skip_special_tokens)


class StopStrings:
    """Holds text back for exactly as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self.stopped_at: str | None = None
        """The stop string that ended the text."""
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def add(self, fresh: str, may_stop: bool) -> str:
        """Return the text that is now safe to send."""
        if not self._stops:
            return fresh
        text = self._held + fresh
        seen = len(self._held)
        matches = []
        for stop in self._stops:
            # A match that ends in the held text was passed over while min_tokens forbade stopping.
            start = text.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches and may_stop:
            end, start = min(matches)
            self.stopped_at = text[start:end]
            self._held = ""
            return text[:end] if self._keep_stop else text[:start]
        safe = len(text)
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                safe = at
                break
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held
