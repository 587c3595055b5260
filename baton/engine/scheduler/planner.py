"""Choosing a step's spans: streams first, then prompts, then drafts with whatever is left."""

import numpy as np

from baton.engine.kv.manager import KVManager
from baton.engine.scheduler.drafters import Wanted
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.pace import Pace
from baton.engine.scheduler.plan import StepPlan
from baton.engine.scheduler.shares import Shares
from baton.engine.scheduler.slots import Slots, Wait
from baton.engine.scheduler.speculation import Speculation
from baton.engine.scheduler.turns import PromptTurns
from baton.engine.sequence import Sequence
from baton.engine.step import NewPages, NewSlot, SlotNumbers, StepInput


class StepPlanner:
    """Chooses each step's spans, and tracks which page table rows the runner still lacks."""

    def __init__(
        self,
        kv: KVManager,
        slots: Slots,
        shares: Shares,
        limits: SchedulerLimits,
        speculation: Speculation | None,
    ) -> None:
        self.pace = Pace()
        self._kv = kv
        self._slots = slots
        self._shares = shares
        self._turns = PromptTurns()
        self._limits = limits
        self._speculation = speculation
        self._new_pages: dict[Sequence, int] = {}
        """For each sequence whose page table has changed, the first block that the runner lacks."""

    def admitted(self, sequence: Sequence) -> None:
        self._new_pages[sequence] = 0

    def vacated(self, sequence: Sequence) -> None:
        self._new_pages.pop(sequence, None)

    def plan(self, decoding: SlotNumbers, prefilling: SlotNumbers) -> StepInput | None:
        """Make a step of these ready slots, as far as its budgets go.

        The decoding slots must have room for a token.
        """
        limits = self._limits
        starts = self._slots.starts(decoding)
        plan = StepPlan(decoding, starts, limits.step_tokens, limits.max_logit_rows)
        self._add_prompt_chunks(plan, prefilling)
        if not plan.token_count:
            return None
        if self._speculation:
            self._add_drafts(plan, self._speculation)
        return plan.freeze(self._kv.begin_step(plan.slots), self._take_new_pages())

    def add_blocks(self, out_of_room: SlotNumbers) -> list[Sequence]:
        """Give each slot pages for one more block, and return the sequences that got none."""
        if not len(out_of_room):
            return []
        sequences = self._slots.sequences[out_of_room].tolist()
        cramped = [each for each in sequences if not self.add_block(each, from_headroom=True)]
        self._kv.make_headroom()
        return cramped

    def add_block(self, sequence: Sequence, from_headroom: bool) -> bool:
        """Give a sequence pages for one more block, and return whether there were any.

        With `from_headroom`, it may take the pages that are kept free for running streams.
        """
        if not self._kv.add_block(sequence, from_headroom):
            return False
        self._new_pages.setdefault(sequence, len(sequence.pages) - 1)
        self._slots.capacity[sequence.slot] = self._kv.capacity(sequence)
        return True

    def _add_prompt_chunks(self, plan: StepPlan, prefilling: SlotNumbers) -> None:
        """Spend what the streams have left of the budget on prompts."""
        if not len(prefilling):
            return
        slots = self._slots
        # A sequence with one token left is about to decode, so it goes before longer prompts.
        longer = slots.prefill_end[prefilling] - slots.starts(prefilling) > 1
        for sequence in slots.sequences[prefilling[~longer]].tolist():
            if not plan.full:
                self._add_prompt_chunk(plan, sequence)
        if plan.full:
            return
        prompts = self.pace.order(plan, slots.sequences[prefilling[longer]].tolist())
        for sequence in self._turns.order(prompts, self._shares.contested):
            if tokens := self._add_prompt_chunk(plan, sequence):
                self._turns.charge(sequence, tokens)
            if plan.full:
                return

    def _add_prompt_chunk(self, plan: StepPlan, sequence: Sequence) -> int:
        slots, slot = self._slots, sequence.slot
        in_flight = int(slots.in_flight[slot])
        start = int(slots.computed[slot]) + in_flight
        longest = self._kv.longest_span(sequence, start, in_flight)
        if not longest:
            return 0  # The step in flight must end first, so that a checkpoint can be taken.
        if sequence.prefill_length - start > 1:
            paced = self.pace.tokens_that_fit(plan, start)
            longest = min(longest, plan.room_beside_streams(sequence.chunk_cap), paced)
            if not longest:
                return 0
        length = plan.add_prompt_chunk(sequence, start, longest)
        self._kv.reserve_span(sequence, start, length)
        if sequence.generates and not slots.scheduled[slot]:
            slots.scheduled[slot] = True
            tokens = tuple(sequence.tokens)
            prompt_length = len(sequence.prompt.tokens)
            new = NewSlot(slot, sequence.sampling, tokens, prompt_length, sequence.guide)
            plan.new_slots.append(new)
        return length

    def _add_drafts(self, plan: StepPlan, speculation: Speculation) -> None:
        """Fill what is left of the step with drafts, which never delay a prompt or preempt."""
        share = speculation.share(plan.token_count)
        if not share:
            return
        # A guess needs the stream's latest token, so one with a token in flight gets none.
        candidates = np.flatnonzero((plan.samples > 0) & (self._slots.in_flight[plan.slots] == 0))
        spans = {self._slots.sequences[plan.slots[span]]: span for span in candidates.tolist()}

        def room(sequence: Sequence) -> int:
            span = spans[sequence]
            longest = self._kv.longest_span(sequence, int(plan.starts[span]), 0)
            in_span = longest - int(plan.lengths[span])
            return min(share, plan.spare_tokens, plan.spare_logit_rows, in_span)

        guesses = speculation.propose({sequence: room(sequence) for sequence in spans})
        for sequence, guess in guesses.items():
            draft = guess[: room(sequence)]  # The drafts before it may have taken some of its room.
            while len(sequence.tokens) + len(draft) > self._kv.capacity(sequence):
                if not self.add_block(sequence, from_headroom=False):
                    draft = draft[: self._kv.capacity(sequence) - len(sequence.tokens)]
            if draft:
                span = spans[sequence]
                plan.add_draft(span, draft)
                self._kv.reserve_span(sequence, int(plan.starts[span]), int(plan.lengths[span]))
                self._slots.pause(sequence.slot, Wait.DRAFT)
        streams = [Wanted(each, at, int(plan.samples[at]), share) for each, at in spans.items()]
        plan.draft_spans = speculation.prepare(streams)

    def _take_new_pages(self) -> list[NewPages]:
        changes, self._new_pages = self._new_pages, {}
        return [
            NewPages(sequence.slot, first, sequence.pages[first:], sequence.frames)
            for sequence, first in changes.items()
        ]
