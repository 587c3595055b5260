"""A step as two values: what the scheduler asks of the runner, and what the runner answers.

A *span* is the consecutive tokens of one sequence that a step computes. Every array here has one
entry for each span, unless it says otherwise.

    span              length   first token     logit rows   samples
    decode            1        LAST_SAMPLED    1            1
    with a draft      1 + k    LAST_SAMPLED    1 + k        1 + k
    prompt chunk      n        given           0            0
    its last chunk    n        given           1            1
    prompt logprobs   n        given           n            0

Nobody changes a `StepInput` once it is made. It can be made before the step ahead of it has run,
because the runner fills in each `LAST_SAMPLED` from what it sampled for that slot.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import compress
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.engine.runner.batch import Indices
from baton.engine.sampling.guide import Guide
from baton.protocol.requests import Sampling, Token

LAST_SAMPLED = -1

SlotNumbers = NDArray[np.intp]
"""Slot numbers index other arrays in every step, which NumPy does fastest with `intp`."""


class NewPages(NamedTuple):
    """Rows that replace a slot's page table from `first_block` on."""

    slot: int
    first_block: int
    pages: Indices
    frames: Indices
    """The pages of the slot's recurrent state, as [frames, pages]. Most models have none."""


class ModelInput(NamedTuple):
    """The forward pass of a step. Every tensor-parallel rank gets the same one."""

    slots: SlotNumbers
    starts: Indices
    """The position of each span's first token."""
    lengths: Indices
    logit_counts: Indices
    """For how many of a span's tokens, counted from its end, logits are wanted."""
    tokens: Indices
    """The spans' tokens, end to end."""
    leases: Indices
    """A `BufferLease` for each span under HiSparse, and otherwise no rows."""
    new_pages: Sequence[NewPages]
    """The runner keeps each slot's page table, so a step carries only what has changed."""


class NewSlot(NamedTuple):
    """How to sample for a slot's new owner. It comes with that owner's first step."""

    slot: int
    sampling: Sampling
    tokens: Sequence[int]
    """The owner's tokens so far, from which penalties start counting."""
    prompt_length: int
    guide: Guide | None = None


class LogprobsWanted(NamedTuple):
    """A span whose logits are not sampled from, but give the logprobs of the next prompt tokens."""

    following: Sequence[int]
    alternatives: int


class DraftSpan(NamedTuple):
    """What a draft model is to do for one of the step's spans, once its tokens are sampled."""

    span: int
    start: int
    tokens: Sequence[int]
    """The sequence's tokens from position `start` on, for which the draft model has no KV yet."""
    pages: Indices
    guesses: int
    """If not 0, the step's tokens follow `tokens`, and this many are to be guessed after them."""
    sampling: Sampling
    prompt_length: int
    frames: Indices | None = None


class StepInput(NamedTuple):
    """Everything that rank 0 needs for a step. The other ranks do not sample, and get `model`."""

    model: ModelInput
    samples: Indices
    """How many tokens to sample: 1 after a span's last known token, and 1 per drafted token."""
    prefill_spans: range
    """The spans that start with given tokens. Those before them start with `LAST_SAMPLED`."""
    new_slots: Sequence[NewSlot]
    drafts: Mapping[int, Sequence[int]]
    """By span, the guessed tokens that it ends in."""
    prompt_logprobs: Mapping[int, LogprobsWanted]
    """By span, the prompt tokens whose logprobs are wanted."""
    draft_spans: Sequence[DraftSpan] = ()

    @property
    def prompt_tokens(self) -> int:
        """How many of its tokens were known beforehand, and so are neither a stream's nor drafts."""
        spans = self.prefill_spans
        if not spans:
            return 0
        drafted = sum(len(draft) for span, draft in self.drafts.items() if span in spans)
        return int(self.model.lengths[spans.start :].sum()) - drafted


class SlotStatus(IntEnum):
    OK = 0
    MASK_LATE = 1
    """The grammar's mask was not ready, so no token was sampled. A later step tries again."""
    DISCARDED = 2
    """The span was planned on a token that the step before did not give, so it is ignored."""
    FAILED = 3
    """The span's logits are not numbers, or its grammar allows no token."""


class StepOutput(NamedTuple):
    """The runner's answer. Once it exists, the step's KV is in the pages on every rank."""

    statuses: NDArray[np.int8]
    accepted: Indices
    """How many of `token_ids` belong to each span."""
    token_ids: Indices
    logprobs: Sequence[Token | None]
    """An entry for each of `token_ids`, or none at all if no slot of the step wants logprobs."""
    prompt_logprobs: Mapping[int, Sequence[Token]]
    """By span, its prompt tokens' logprobs. A token whose logits were not numbers has none."""
    guesses: Mapping[int, list[int]] = MappingProxyType({})
    """By span, what a draft model expects after its tokens."""

    def only(self, spans: NDArray[np.bool_]) -> "StepOutput":
        """The same output, but with no token and no status for the spans that are not marked."""
        kept = spans.repeat(self.accepted)
        logprobs = list(compress(self.logprobs, kept))
        return StepOutput(
            self.statuses * spans,
            self.accepted * spans,
            self.token_ids[kept],
            logprobs,
            self.prompt_logprobs,
            {span: guess for span, guess in self.guesses.items() if spans[span]},
        )
