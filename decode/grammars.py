"""Guides that follow a grammar, with llguidance.

A grammar is compiled on another thread. A mask usually takes far less time than waking a thread
does, so the step thread works it out itself, until a grammar shows that it is slow. From then on
its masks too are made elsewhere.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.decode.threads import TenantThreads
from baton.engine.sampling.guide import Guide, Mask
from baton.protocol.messages import ModelCard
from baton.protocol.requests import Prompt

_SLOW_MASK_SECONDS = 0.005
_LEXER_FUEL = 800_000
"""The work that one mask may take. This is four times llguidance's default.

A pattern takes up to four times as much once each of its characters may also be escaped.
"""

NewGuide = Callable[[Sequence[int]], Guide]
"""Makes a guide, given the tokens that a resumed stream already has."""


class Grammars:
    """Owns what guides share: llguidance's tokenizer, and threads for compiling and slow masks."""

    def __init__(self, card: ModelCard, vocab_size: int, wake: Callable[[], object]) -> None:
        """`wake` has the worker's loop look again for work, and may be called from any thread."""
        self.wake = wake
        self.nothing_allowed: Mask = np.zeros(-(-vocab_size // 8), np.uint8)
        self.in_vocabulary: Mask = np.packbits(np.ones(vocab_size, np.uint8), bitorder="little")
        self.slow = TenantThreads(2, "slow-masks")
        self.compiling = TenantThreads(16, "grammars")
        self.tokenizer: LLTokenizer | str
        """This is a message if llguidance cannot use the model's tokenizer."""
        try:
            # Making this holds the GIL for dozens of steps' time, so it is not left to first use.
            self.tokenizer = _load_tokenizer(card, vocab_size)
        except ValueError as error:
            self.tokenizer = f"this model's tokenizer cannot follow a grammar ({error})"

    def __call__(self, grammar: str, owner: Prompt) -> NewGuide:
        """Start compiling `grammar`, in its owner's turn, once for all of the result's guides."""
        return partial(_Guide, self, _Grammar(self, grammar, owner))


def _load_tokenizer(card: ModelCard, vocab_size: int) -> LLTokenizer:
    source, eos_token_ids = card.tokenizer.decode(), list(card.eos_token_ids)
    try:
        return LLTokenizer(source, vocab_size, eos_token_ids)
    except ValueError:
        # llguidance pads a tokenizer but will not cut one. Small Gemma 3 models have no logit for
        # their tokenizer's last token, so the masks are cut instead.
        tokenizer = LLTokenizer(source, None, eos_token_ids)
        if tokenizer.vocab_size < vocab_size:
            raise
        return tokenizer


class _Grammar:
    """One compiled grammar. Its compilation is cancelled if all its guides are released first."""

    def __init__(self, grammars: Grammars, source: str, owner: Prompt) -> None:
        self.owner = owner
        self.slow = False
        self._guides = 0
        self._compiled = grammars.compiling.submit(
            owner, partial(_compile, grammars.tokenizer, source)
        )

    def join(self) -> Future[LLMatcher]:
        self._guides += 1
        return self._compiled

    def leave(self) -> None:
        self._guides -= 1
        if not self._guides:
            self._compiled.cancel()

    def matcher(self) -> LLMatcher:
        return self._compiled.result().deep_copy()


def _compile(tokenizer: LLTokenizer | str, source: str) -> LLMatcher:
    if isinstance(tokenizer, str):
        raise ValueError(tokenizer)
    limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


class _Guide:
    """One stream's place in a grammar. Only one thread at a time works on its matcher."""

    def __init__(self, grammars: Grammars, grammar: _Grammar, output: Sequence[int]) -> None:
        self.error: str | None = None
        self._grammars = grammars
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._missed = False
        self._released = False
        self._accepted: list[int] = []
        """The tokens that the matcher has not been given yet."""
        self._mask = grammars.nothing_allowed
        self._elsewhere: Future[None] | None = Future()
        """While another thread makes the next mask, this says when it has."""
        first_mask = partial(self._work_elsewhere, list(output), self._elsewhere)
        grammar.join().add_done_callback(
            lambda _: grammars.compiling.submit(grammar.owner, first_mask)
        )

    @property
    def behind(self) -> bool:
        elsewhere = self._elsewhere
        return self._missed and elsewhere is not None and not elsewhere.done()

    def accept(self, token_ids: list[int]) -> None:
        self._accepted = token_ids
        if self._grammar.slow:
            self.prepare()  # Another thread can start now, and has the whole next forward pass.

    def prepare(self) -> None:
        tokens, self._accepted = self._accepted, []
        if tokens and self._grammar.slow:
            self._elsewhere = Future()
            next_mask = partial(self._work_elsewhere, tokens, self._elsewhere)
            self._grammars.slow.submit(self._grammar.owner, next_mask)
        elif tokens:
            self._work(tokens)

    def mask(self, patience: float) -> Mask | None:
        if self._elsewhere is not None:
            try:
                self._elsewhere.result(patience)
            except TimeoutError:
                self._missed = True
                self._elsewhere.add_done_callback(lambda _: self._grammars.wake())
                return None
            self._elsewhere = None
            self._missed = False
        return self._mask

    def masks_along(self, draft: Sequence[int]) -> list[Mask]:
        if not draft or self._grammar.slow or self._matcher is None or self.error:
            return []
        ahead = self._matcher.deep_copy()
        masks = [self._mask]
        with suppress(ValueError):  # The stream itself will meet that error, if it gets there.
            for token in draft:
                allowed = masks[-1][token // 8] >> token % 8 & 1
                if self._grammar.slow or not allowed:
                    break
                masks.append(self._mask_after(ahead, [token]))
        return masks[1:]

    def release(self) -> None:
        self._released = True
        # The matcher is dropped now, as the runner keeps a guide until its slot has a new owner.
        self._matcher = None
        self._grammar.leave()

    def _work_elsewhere(self, tokens: list[int], done: Future[None]) -> None:
        try:
            self._work(tokens)
        finally:
            done.set_result(None)

    def _work(self, tokens: list[int]) -> None:
        self._mask = self._grammars.nothing_allowed
        try:
            if not self._released:
                matcher = self._matcher = self._matcher or self._grammar.matcher()
                self._mask = self._mask_after(matcher, tokens)
        except Exception as error:
            self.error = str(error).partition("\n")[0][:300]

    def _mask_after(self, matcher: LLMatcher, tokens: list[int]) -> Mask:
        # These go in one by one, so that a long resumed stream does not hold the GIL.
        for token in tokens[:-1]:
            matcher.consume_token(token)
        started = time.thread_time()
        matcher.consume_tokens(tokens[-1:])
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if time.thread_time() - started > _SLOW_MASK_SECONDS:
            self._grammar.slow = True
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        in_vocabulary = self._grammars.in_vocabulary
        return mask[: len(in_vocabulary)] & in_vocabulary
