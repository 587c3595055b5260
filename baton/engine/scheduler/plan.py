"""One step while the scheduler puts it together."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.engine.runner.batch import Indices
from baton.engine.sequence import Sequence
from baton.engine.step import (
    LAST_SAMPLED,
    DraftSpan,
    LogprobsWanted,
    ModelInput,
    NewPages,
    NewSlot,
    SlotNumbers,
    StepInput,
)

Integer = TypeVar("Integer", np.int32, np.intp)


class StepPlan:
    """Gathers spans within the step's two budgets, then freezes them into a `StepInput`.

    It starts with a token for each decoding slot, so only prompts and drafts are added one by one.
    """

    def __init__(
        self, decoding: SlotNumbers, starts: Indices, most_tokens: int, most_logit_rows: int
    ) -> None:
        count = min(len(decoding), most_tokens, most_logit_rows)
        self.spare_tokens = most_tokens - count
        self.spare_logit_rows = most_logit_rows - count
        self.token_count = count
        self._decoding = count
        self.slots = decoding[:count]
        self.starts = starts[:count]
        self.lengths = np.ones(count, np.int32)
        self.samples = self.lengths.copy()
        self.new_slots: list[NewSlot] = []
        self.draft_spans: list[DraftSpan] = []
        self._given: dict[int, list[int]] = {}
        """By span, its last tokens, as far as the scheduler knows them."""
        self._drafts: dict[int, list[int]] = {}
        self._prompt_logprobs: dict[int, LogprobsWanted] = {}

    @property
    def full(self) -> bool:
        return not self.spare_tokens or not self.spare_logit_rows

    def room_beside_streams(self, cap: int | None) -> int:
        """How many more prompt tokens fit, if a step that has streams may have only `cap`."""
        if cap is None or not self._decoding:
            return self.spare_tokens
        return max(0, cap - (self.token_count - self._decoding))

    def add_prompt_chunk(self, sequence: Sequence, start: int, most: int) -> int:
        """Add as many of a sequence's known tokens as fit, up to `most`, and return the count."""
        span = len(self.slots)
        end = min(sequence.prefill_length, start + min(most, self.spare_tokens))
        if sequence.lacks_prompt_logprobs and start < sequence.reusable_length:
            # For prompt logprobs, every row of the span has logits and none is sampled from. So the
            # last token waits for a span of its own.
            end = min(end, start + self.spare_logit_rows, sequence.reusable_length)
            following = sequence.tokens[start + 1 : end + 1]
            self._prompt_logprobs[span] = LogprobsWanted(following, sequence.prompt.logprobs or 0)
            self.spare_logit_rows -= len(following)
        samples = int(end == len(sequence.tokens))
        self._given[span] = sequence.tokens[start:end]
        self.slots = _with(self.slots, sequence.slot)
        self.starts = _with(self.starts, start)
        self.lengths = _with(self.lengths, end - start)
        self.samples = _with(self.samples, samples)
        self._spend(end - start, samples)
        return end - start

    def add_draft(self, span: int, draft: list[int]) -> None:
        self._drafts[span] = draft
        self._given[span] = self._given.get(span, []) + draft
        self.lengths[span] += len(draft)
        self.samples[span] += len(draft)
        self._spend(len(draft), len(draft))

    def freeze(self, leases: Indices, new_pages: list[NewPages]) -> StepInput:
        tokens = np.full(self.token_count, LAST_SAMPLED, np.int32)
        if self._given:
            ends = self.lengths.cumsum()
            for span, given in self._given.items():
                tokens[ends[span] - len(given) : ends[span]] = given
        logit_counts = self.samples.copy()
        for span in self._prompt_logprobs:
            logit_counts[span] = self.lengths[span]
        for array in (self.slots, self.starts, self.lengths, self.samples, logit_counts, tokens):
            array.setflags(write=False)
        model = ModelInput(
            self.slots, self.starts, self.lengths, logit_counts, tokens, leases, new_pages
        )
        prefill_spans = range(self._decoding, len(self.slots))
        return StepInput(
            model,
            self.samples,
            prefill_spans,
            self.new_slots,
            self._drafts,
            self._prompt_logprobs,
            self.draft_spans,
        )

    def _spend(self, tokens: int, logit_rows: int) -> None:
        self.token_count += tokens
        self.spare_tokens -= tokens
        self.spare_logit_rows -= logit_rows


def _with(array: NDArray[Integer], value: int) -> NDArray[Integer]:
    return np.concatenate([array, [value]], dtype=array.dtype)
