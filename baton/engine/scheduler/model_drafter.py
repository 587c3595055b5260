"""Guessing with a smaller model: the scheduler's half. `runner/drafts.py` is the other.

The draft model runs at the end of a step, on the step thread, and its guesses come back with the
step's tokens. The next step verifies them:

    step 1    verify, sample │ draft model: take up the new tokens, guess │
    step 2                                                                 verify, sample │ ...

It has KV of its own, which is never cached or moved. A stream that comes with a long prompt, or
after a preemption or a failover, catches up by a few tokens at each step and has no guesses so long.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from baton.engine.kv.pool import PagePool
from baton.engine.kv.recurrent import FRAMES
from baton.engine.kv.tables import Tables
from baton.engine.runner.batch import Indices
from baton.engine.scheduler.drafters import Drafter, Wanted
from baton.engine.sequence import NO_PAGES, Sequence
from baton.engine.step import DraftSpan
from baton.protocol.ledger import DRAFT_PAGES, SLOTS
from baton.protocol.requests import Sampling

_COST_OF_A_ROW = 0.04
"""Verifying one more token makes a step longer by about this share."""
_TOKENS_A_STEP = 2.0
"""With guesses, a stream gets about this many tokens in the time of a plain step."""


class DraftModel(NamedTuple):
    """What the scheduler must know of a draft model."""

    tables: Tables
    pages: int
    context: int
    streams: int
    step_tokens: int
    """Its first pass in a step takes at most so many streams and tokens."""
    catch_up_tokens: int
    """Of those, this many may be older than the step. That bounds how long others wait."""
    cost: float
    """A guess takes this share of the time of a step."""
    vocab_size: int
    """The larger model has this many tokens. The two may differ in their padding."""


@dataclass
class _State:
    """What the draft model has of one running sequence."""

    sampling: Sampling
    pages: Indices = field(default_factory=lambda: NO_PAGES)
    frames: Indices | None = None
    computed: int = 0
    """This many of the sequence's tokens have KV. That of guesses never counts."""
    guess: list[int] = field(default_factory=list)


class ModelDrafter(Drafter):
    """Owns the draft model's page pool. Pages go back through each sequence's account."""

    def __init__(self, model: DraftModel) -> None:
        self.pool = PagePool(model.pages)
        self.least_chance = min(0.8, _TOKENS_A_STEP * (model.cost + _COST_OF_A_ROW))
        self._model = model
        self._states: dict[Sequence, _State] = {}

    def prepare(self, wanted: list[Wanted]) -> list[DraftSpan]:
        spans = []
        spare = self._model.step_tokens
        catch_up = self._model.catch_up_tokens
        # Those that are least behind go first, so that a long prompt takes no guesses from them.
        in_order = sorted(wanted, key=lambda each: self._behind(each.sequence))
        for want in in_order[: self._model.streams]:
            behind = self._behind(want.sequence)
            length = min(behind, catch_up, spare - want.sampled)
            if length < min(behind, 1) or not self._pays(want.sequence, behind):
                continue
            if span := self._span(want, length, guesses=length == behind):
                spans.append(span)
                catch_up -= length
                spare -= length + want.sampled
        return spans

    def note_guess(self, sequence: Sequence, guess: list[int]) -> None:
        state = self._states[sequence]
        state.computed = len(sequence.tokens)
        known = [token < self._model.vocab_size for token in guess]
        state.guess = guess[: [*known, False].index(False)]

    def propose(self, wanted: Mapping[Sequence, int]) -> list[list[int]]:
        guesses = []
        for sequence in wanted:
            state = self._states.get(sequence)
            guesses.append(state.guess if state and not self._behind(sequence) else [])
        return guesses

    def _behind(self, sequence: Sequence) -> int:
        state = self._states.get(sequence)
        return len(sequence.tokens) - (state.computed if state else 0)

    def _pays(self, sequence: Sequence, behind: int) -> bool:
        """Whether the reply may go on for long enough to make up for catching up."""
        tokens_left = min(sequence.kv_target, self._model.context) - len(sequence.tokens)
        return tokens_left > 2 * (behind // self._model.catch_up_tokens)

    def _span(self, want: Wanted, length: int, guesses: bool) -> DraftSpan | None:
        """Plan for a sequence's next `length` tokens, unless the pool or the context lacks room."""
        sequence, tables = want.sequence, self._model.tables
        # Frames can take back no more than a block of guesses.
        most = min(want.most, tables.page_size) if tables.frame else want.most
        end = len(sequence.tokens) + want.sampled + most
        held = tables.pages_in(len(self._states[sequence].pages)) if sequence in self._states else 0
        # Pages are taken for all of its tokens at once, or several prompts might each get a part.
        lacking = max(0, tables.pages_for(end) - held)
        if end > self._model.context or lacking > self.pool.free:
            return None
        state = self._states.get(sequence) or self._open(sequence)
        if (new := tables.blocks_for(end) - len(state.pages)) > 0:
            fresh = self.pool.take(new * tables.count, sequence.account, DRAFT_PAGES)
            state.pages = tables.grown(state.pages, tables.blocks_for(end), fresh)
        start = state.computed
        state.computed += length
        state.guess = []
        return DraftSpan(
            span=want.span,
            start=start,
            tokens=sequence.tokens[start : start + length],
            pages=state.pages,
            guesses=most if guesses else 0,
            sampling=state.sampling,
            prompt_length=len(sequence.prompt.tokens),
            frames=state.frames,
        )

    def _open(self, sequence: Sequence) -> _State:
        # A guess uses the stream's noise, so that the two models mostly draw the same token.
        sampling = replace(
            sequence.sampling,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            repetition_penalty=1.0,
            logprobs=None,
        )
        state = self._states[sequence] = _State(sampling)
        sequence.account.enter(SLOTS, 0, partial(self._states.pop, sequence))
        if pages := self.pool.take(self._model.tables.frame_pages, sequence.account, DRAFT_PAGES):
            state.frames = np.array(pages, np.int32).reshape(FRAMES, -1)
        return state
