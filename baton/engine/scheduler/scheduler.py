"""Continuous batching, for every role.

There are no phases. A step advances each running sequence's count of computed tokens, by one or by
a chunk.

    add ─▶ waiting ──admit──▶ running (has a slot and pages) ──schedule ─▶ runner ─▶ update──▶ ...
              ▲                  │
              └─────preempt──────┘

With overlap scheduling, a step is scheduled while the one before it runs, and the runner goes
straight on:

    runner    ── step 1 ──────────┬─ step 2 ──────────────────┬─ step 3
    loop         schedule 2       │ update 1, schedule 3      │ update 2, schedule 4

The price is that a newcomer may wait one step more, and that a stream which samples a stop token
has one more row computed, which is dropped like any aborted work.

Nothing here ends a sequence. Its place in the queue, its slot and its pages are ledger entries, so
closing its account removes it from wherever it is.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from baton.engine.kv.manager import Allocation, KVManager
from baton.engine.scheduler.forks import Families
from baton.engine.scheduler.limits import SchedulerLimits
from baton.engine.scheduler.pace import Pace
from baton.engine.scheduler.planner import StepPlanner
from baton.engine.scheduler.progress import Progress, token_notes
from baton.engine.scheduler.shares import Shares
from baton.engine.scheduler.slots import Slots, Wait
from baton.engine.scheduler.speculation import Speculation
from baton.engine.scheduler.waiting import WaitingQueue
from baton.engine.sequence import NO_SLOT, Room, Sequence
from baton.engine.step import SlotStatus, StepInput, StepOutput
from baton.protocol.ledger import SLOTS
from baton.protocol.requests import Token

_LOOKS_PER_CLAIM = 16
"""Weighing all tenants' loads costs more than scheduling a step, so a full batch does it rarely."""


@dataclass(frozen=True)
class _Misfit:
    """The last sequence that did not fit, and how things stood then."""

    sequence: Sequence
    running: int
    spare_pages: int


@dataclass(eq=False)
class _InFlight:
    """A step that has been scheduled, and whose output has not come."""

    step: StepInput
    sequences: NDArray[np.object_]
    """Each span's owner."""
    ended: list[int] = field(default_factory=list)
    """The spans whose owners have ended meanwhile. Their slots may have new owners by now."""


class Scheduler:
    """Owns the queue, the slots and the KV manager. No other code advances or forks a sequence.

    Its methods run on the worker's loop. The step thread sees only the `StepInput`s that it makes.
    """

    def __init__(
        self, kv: KVManager, limits: SchedulerLimits, speculation: Speculation | None = None
    ) -> None:
        self.kv = kv
        self.limits = limits
        self.waiting = WaitingQueue()
        self.slots = Slots(limits.sequences)
        self.steps_in_flight: deque[_InFlight] = deque()
        self.short_of_pages = False
        """Whether the head of the queue waits because the pool has no room for it."""
        self._speculation = speculation
        self._shares = Shares(Room(limits.sequences, kv.pool.total), kv.pages_for)
        self._planner = StepPlanner(kv, self.slots, self._shares, limits, speculation)
        self._families = Families()
        self._preemptions = 0
        self._misfit: _Misfit | None = None
        self._late_masks: dict[Sequence, None] = {}
        """The sequences that sit steps out until their grammar's mask is ready."""
        self._displaced: dict[Sequence, None] = {}
        """The sequences that must make room for another tenant, while a step still has them."""
        self._looks_until_claim = 0
        """This is set to 0 whenever a sequence comes or goes, since a claim may then succeed."""

    @property
    def running(self) -> dict[Sequence, None]:
        return self.slots.running

    @property
    def counters(self) -> dict[str, int]:
        drafts = self._speculation.counters if self._speculation else {}
        return {**self.kv.counters, **drafts, "preemptions": self._preemptions}

    @property
    def queued_tokens(self) -> int:
        """How many prompt tokens are still to be computed or fetched.

        A sequence with only one token left does not count.
        """
        slots = self.slots
        left = (slots.prefill_end - slots.computed)[slots.order].tolist()
        left += [sequence.prefill_length for sequence in self.waiting]
        return sum(tokens for tokens in left if tokens > 1)

    def computed(self, sequence: Sequence) -> int:
        """How many of a running sequence's tokens have their KV in its pages."""
        return int(self.slots.computed[sequence.slot])

    # From the queue to a slot

    def add(self, sequence: Sequence) -> None:
        self.kv.cache.open(sequence)
        self._shares.open(sequence)
        self._looks_until_claim = 0
        if self._speculation and sequence.generates:
            self._speculation.open(sequence)
        # A resumed stream goes first, since its client is waiting in mid-reply.
        self.waiting.add(sequence, at_front=sequence.generated > 0)

    def next_waiting(self) -> Sequence | None:
        """The sequence whose turn it is to be admitted, unless it is clear that none can be now.

        First this sends back to the queue any fork whose parent left before it had the prompt's KV.
        Otherwise a newcomer might fork from it in turn. It also preempts, if the sequence lacks a
        slot and its tenant is below its share.
        """
        for orphan in list(self._families.orphans):
            self.preempt(orphan)
        self.short_of_pages = False
        if not self.waiting or (self._out_of_slots and not self._claim_is_due()):
            return None
        sequence = self._next_within_lane_cap()
        if sequence is None:
            return None
        if self._out_of_slots:
            self._make_room(sequence, Room(1, 0), self.running)
        if self._out_of_slots:
            self._looks_until_claim = _LOOKS_PER_CLAIM
            return None
        if self._still_misfits(sequence):
            self.short_of_pages = True
            return None
        return sequence

    def parent_for(self, sequence: Sequence) -> Sequence | None:
        """The running choice of the same prompt that a waiting sequence would fork from."""
        siblings = self._families.running_siblings(sequence)
        return next((sibling for sibling in siblings if self.kv.can_fork(sequence, sibling)), None)

    def forks_of(self, parent: Sequence) -> list[Sequence]:
        """The running sequences that wait for `parent` to have its prompt's KV."""
        return self._families.forks_of(parent)

    def admit(self, sequence: Sequence, by_handoff: bool = False) -> Allocation | None:
        """Start a waiting sequence: give it a slot, and pages for all of its tokens.

        Return None if they cannot be had now. With `by_handoff`, steps pass the sequence by until
        `kv_arrived` says that a hand-off has filled the pages.
        """
        self._misfit = None
        parent = self.parent_for(sequence)
        allocation = self._allocate(sequence, parent, by_handoff)
        if allocation is None:
            lack = Room(0, self.kv.pages_for(sequence) - self.kv.spare_pages)
            if self._make_room(sequence, lack, self.running):
                allocation = self._allocate(sequence, parent, by_handoff)
        if allocation is None:
            self.short_of_pages = True
            if self.running and not self.kv.saving:
                self._misfit = _Misfit(sequence, len(self.running), self.kv.spare_pages)
            return None

        slot = self.slots.next_free
        self.waiting.leave(sequence)
        self.slots.assign(sequence, allocation.cached_tokens, self.kv.capacity(sequence))
        sequence.account.enter(SLOTS, 1, partial(self._vacate, sequence))
        self._planner.admitted(sequence)
        self._families.join(sequence, parent)
        if parent is not None:
            self.slots.pause(slot, Wait.PARENT)
            self._start_fork(sequence, parent)
            return allocation
        if by_handoff:
            self.slots.pause(slot, Wait.HANDOFF)
        if allocation.loading:
            self.slots.pause(slot, Wait.LOWER_TIER)
        self._prefill_advanced(sequence)
        return allocation

    def kv_arrived(self, sequence: Sequence, prompt_logprobs: list[Token]) -> None:
        """A hand-off has filled a sequence's pages, and they are verified."""
        self.slots.computed[sequence.slot] = sequence.reusable_length
        sequence.prompt_logprobs += prompt_logprobs
        self.slots.resume(sequence.slot, Wait.HANDOFF)
        self._prefill_advanced(sequence)

    def poll(self) -> list[tuple[Sequence, bool]]:
        """Resume the running sequences whose waits have ended.

        Call this before admitting or scheduling. Return each sequence whose load from a lower tier
        has ended, with whether it succeeded.
        """
        loads = list(self.kv.poll())
        for sequence, loaded in loads:
            if loaded:
                self.slots.resume(sequence.slot, Wait.LOWER_TIER)
                self._prefill_advanced(sequence)
        for sequence in list(self._late_masks):
            # A row planned behind the late one has a stale token, so its step must end first.
            still_behind = sequence.guide is not None and sequence.guide.behind
            if not still_behind and not self.slots.in_flight[sequence.slot]:
                del self._late_masks[sequence]
                self.slots.resume(sequence.slot, Wait.MASK)
        for sequence in list(self._displaced):
            if not any(sequence in flight.sequences for flight in self.steps_in_flight):
                del self._displaced[sequence]
                self._misfit = None
                self._looks_until_claim = 0
                if sequence.slot != NO_SLOT:
                    self._displace(sequence)
        return loads

    def preempt(self, sequence: Sequence) -> None:
        """Send a sequence back to the head of its line. If it has a guide, no step may have it.

        It keeps its account, its tokens and its guide, and nothing of it is cached. This is also
        how a failed hand-off or load is retried in other pages.
        """
        assert sequence.preemptible
        sequence.account.preempt()
        sequence.was_preempted = True
        if sequence.lacks_prompt_logprobs:
            sequence.prompt_logprobs = []
        self.waiting.add(sequence, at_front=True)

    def keep_output(self, sequence: Sequence) -> None:
        """Cache the KV of a reply that has ended by itself, or that must give up its room.

        Call this before it loses its slot. Only whole blocks of computed tokens are kept, so a
        row that is still in flight writes outside them.
        """
        if sequence.slot != NO_SLOT and not self.slots.waits_for_kv(sequence.slot):
            self.kv.cache.finish(sequence, self.computed(sequence))

    def next_victim(self, among: dict[Sequence, None]) -> Sequence:
        """Which of these running sequences goes first when a stream finds no page."""
        return self._shares.victim_for_growth(among)

    def is_streaming(self, sequence: Sequence) -> bool:
        """Whether a sequence is running, and has the KV of all of its tokens but the last."""
        if sequence.slot == NO_SLOT or self.slots.waits_for_kv(sequence.slot):
            return False
        return sequence.generated > 0 and self.computed(sequence) == sequence.reusable_length

    def stop(self, sequence: Sequence) -> bool:
        """Plan no more steps for a running sequence, and return whether its last has ended."""
        self.slots.pause(sequence.slot, Wait.MIGRATION)
        return not self.slots.in_flight[sequence.slot]

    # A step

    @property
    def pace(self) -> Pace:
        return self._planner.pace

    @pace.setter
    def pace(self, pace: Pace) -> None:
        self._planner.pace = pace

    def schedule(self) -> StepInput | None:
        """Plan the next step, if one may start now. Pass the outputs to `update`, in order."""
        if not self.running or (self.steps_in_flight and not self._may_overlap()):
            return None
        decoding, prefilling = self.slots.ready(self.kv.most_in_flight)
        cramped = self._planner.add_blocks(decoding[~self.slots.have_room(decoding)])
        if cramped:
            if not self._preempt_for(cramped):
                return None
            # Some have been preempted, or are still waiting for a page.
            decoding, prefilling = self.slots.ready(self.kv.most_in_flight)
            decoding = decoding[self.slots.have_room(decoding)]

        step = self._planner.plan(decoding, prefilling)
        if step is None:
            return None
        slots = step.model.slots
        self.slots.in_flight[slots] += step.model.lengths
        self.steps_in_flight.append(_InFlight(step, self.slots.sequences[slots]))
        return step

    def update(self, output: StepOutput) -> Progress:
        """Apply the output of the oldest step in flight."""
        done = self.steps_in_flight.popleft()
        step, model = done.step, done.step.model
        self.kv.end_step()

        # A span's last known token, and each drafted one, counts only if a token after it was
        # accepted. So a decode gains 1 - 1 + 1, a chunk in mid-prompt n - 0 + 0, and a span whose
        # mask was late 1 - 1 + 0, which has its position computed again.
        lengths = model.lengths
        gained = lengths - step.samples + output.accepted
        if done.ended:
            # Nothing of these spans may reach their slots, which can have new owners by now.
            live = np.ones(len(lengths), bool)
            live[done.ended] = False
            lengths, gained, output = lengths * live, gained * live, output.only(live)
        self.slots.in_flight[model.slots] -= lengths
        self.slots.computed[model.slots] += gained

        prefilled = self._update_prompts(done, output)
        token_slots = model.slots.repeat(output.accepted)
        finish_reasons = self.slots.append(token_slots, output.token_ids)
        notes = token_notes(step, output, self.slots.sequences, token_slots, finish_reasons)
        self._update_drafts(done, output)
        failed = self._update_statuses(done, output)
        for span in done.ended:
            done.sequences[span].account.unpin(done)
        return Progress(output.token_ids, token_slots, notes, prefilled, failed)

    def _may_overlap(self) -> bool:
        """Whether to plan behind the step in flight. At most two steps are ever in flight."""
        if len(self.steps_in_flight) > 1:
            return False
        sequences = len(self.steps_in_flight[0].sequences)
        # A guess needs the latest token, so a batch that has room for drafts waits for its tokens.
        may_draft = self._speculation is not None and self._speculation.share(sequences) > 0
        return sequences >= self.limits.overlap_from and not may_draft

    def _preempt_for(self, cramped: list[Sequence]) -> bool:
        """Preempt sequences until each of these has its next block, or is preempted.

        Return False if nothing is to be scheduled until the steps in flight have ended, because
        they may have the victim in them.
        """
        for sequence in cramped:
            while sequence.slot != NO_SLOT:
                if self._planner.add_block(sequence, from_headroom=True):
                    break
                if self.kv.can_add_block_soon(sequence):
                    break  # It sits this step out, while pages are being copied elsewhere.
                if self.steps_in_flight:
                    return False
                # Another worker may be reading the pages of one that is not preemptible.
                candidates = dict.fromkeys(each for each in self.running if each.preemptible)
                self._displace(self.next_victim(candidates))
        return True

    def _update_prompts(self, done: _InFlight, output: StepOutput) -> list[tuple[Sequence, int]]:
        """Take up the step's prompt chunks, and return each one's sequence and first position.

        This comes before the new tokens are appended, so a prompt is cached and forked as given.
        """
        prefilled = []
        for span in done.step.prefill_spans:
            if span not in done.ended:
                sequence: Sequence = done.sequences[span]
                sequence.prompt_logprobs += output.prompt_logprobs.get(span, ())
                self._prefill_advanced(sequence)
                prefilled.append((sequence, int(done.step.model.starts[span])))
        return prefilled

    def _update_drafts(self, done: _InFlight, output: StepOutput) -> None:
        for span, draft in done.step.drafts.items():
            if span not in done.ended:
                sequence: Sequence = done.sequences[span]
                self.slots.resume(sequence.slot, Wait.DRAFT)
                if self._speculation and output.accepted[span]:
                    right = int(output.accepted[span]) - 1
                    self._speculation.note_result(sequence, len(draft), right)
        if self._speculation:
            for span, guess in output.guesses.items():
                self._speculation.note_guess(done.sequences[span], guess)

    def _update_statuses(self, done: _InFlight, output: StepOutput) -> list[Sequence]:
        """Pause the sequences whose masks were late, and return those that have failed."""
        failed = []
        for span in output.statuses.nonzero()[0].tolist():
            sequence: Sequence = done.sequences[span]
            if output.statuses[span] == SlotStatus.FAILED:
                failed.append(sequence)
            elif output.statuses[span] == SlotStatus.MASK_LATE:
                self._late_masks[sequence] = None
                self.slots.pause(sequence.slot, Wait.MASK)
        return failed

    def _prefill_advanced(self, sequence: Sequence) -> None:
        """Tell the cache and any waiting forks how much of a sequence's prompt has its KV now."""
        if self.slots.waits_for_kv(sequence.slot):
            return
        self.kv.cache.advanced(sequence, self.computed(sequence))
        for fork in self._families.forks_of(sequence):
            self._start_fork(fork, sequence)

    def _start_fork(self, fork: Sequence, parent: Sequence) -> None:
        """Let a fork run, if its parent has the prompt's KV by now."""
        if self.slots.waits_for_kv(parent.slot) or self.computed(parent) < fork.reusable_length:
            return
        self.kv.copy_to_fork(fork, parent)
        self._families.started(fork)
        fork.prompt_logprobs = parent.prompt_logprobs
        self.slots.computed[fork.slot] = fork.reusable_length
        self.slots.resume(fork.slot, Wait.PARENT)

    @property
    def _out_of_slots(self) -> bool:
        return self.slots.full or self.kv.out_of_buffers

    def _claim_is_due(self) -> bool:
        """Whether to see if a waiting sequence may take a slot of another tenant's."""
        self._looks_until_claim -= 1
        return self._shares.contested and self._looks_until_claim < 0

    def _allocate(
        self, sequence: Sequence, parent: Sequence | None, by_handoff: bool
    ) -> Allocation | None:
        slot = self.slots.next_free
        if parent is None:
            return self.kv.allocate(sequence, slot, by_handoff, alone=not self.running)
        return self.kv.allocate_fork(sequence, slot, parent)

    def _passed_over(self, sequence: Sequence) -> bool:
        """Whether the sequences behind this one in its line may go ahead of it."""
        if sequence.on_hold or sequence.prefetching or sequence in self._displaced:
            return True
        parent = self.parent_for(sequence)
        return self.kv.cache.must_wait(sequence) if parent is None else parent.holds_back_forks

    def _still_misfits(self, sequence: Sequence) -> bool:
        """Whether nothing has improved since it last failed to fit.

        Another attempt would not be free: a long prefix hit takes milliseconds to work out.
        """
        last = self._misfit
        if last is None or last.sequence is not sequence:
            return False
        return last.running == len(self.running) and self.kv.spare_pages <= last.spare_pages

    def _next_within_lane_cap(self) -> Sequence | None:
        """The first head in turn whose lane has room for it, or can make some."""
        full_lanes = set()
        heads = self._shares.in_turn(self.waiting.heads(self._passed_over), self.running)
        for head in self.pace.admissible(heads):
            if head.lane_cap is None:
                return head
            if head.lane not in full_lanes:
                lane = [other for other in self.running if other.lane is head.lane]
                lack = self._shares.lane_lacks(head, lane, head.lane_cap)
                if not any(lack) or self._make_room(head, lack, lane):
                    return head
                # Shorter prompts must not take the room that comes free for this one.
                full_lanes.add(head.lane)
        return None

    def _make_room(self, sequence: Sequence, lack: Room, among: Iterable[Sequence]) -> bool:
        """Preempt others if a waiting sequence's share allows it, and return whether it did."""
        if not self._shares.contested:
            return False
        # What earlier victims have yet to give back may be enough. A slot alone comes at once.
        only_a_slot = self.slots.full and not lack.pages
        if any(victim.slot != NO_SLOT or not only_a_slot for victim in self._displaced):
            return False
        victims = self._shares.victims(sequence, lack, among)
        for victim in victims:
            self._displace(victim)
        return bool(victims)

    def _displace(self, victim: Sequence) -> None:
        """Preempt a sequence for another's sake. Its rows in flight are dropped."""
        if self.slots.in_flight[victim.slot]:
            self._displaced[victim] = None
            if victim.guide is not None:
                # The runner advances a guide by each token that it samples, so none may be dropped.
                self.slots.pause(victim.slot, Wait.PREEMPTION)
                return
        self._preemptions += 1
        self.keep_output(victim)  # It will resume from whatever of that is not evicted by then.
        self.preempt(victim)

    def _vacate(self, sequence: Sequence) -> None:
        """Free a sequence's slot. The ledger calls this before it releases the sequence's pages.

        This is the only place where a step pins an account, so that a running stream costs no pin.
        The ledger sees the pin before it reaches the pages.
        """
        for flight in self.steps_in_flight:
            for span in (flight.step.model.slots == sequence.slot).nonzero()[0].tolist():
                if flight.sequences[span] is not sequence:
                    continue  # That span is an earlier owner's.
                # The slot can have a new owner at once, since the runner takes steps in order. But
                # the pages must wait for this step.
                sequence.account.pin(flight)
                flight.ended.append(span)
        self.slots.vacate(sequence)
        self.kv.forget_pages(sequence)
        self._planner.vacated(sequence)
        self._late_masks.pop(sequence, None)
        self._looks_until_claim = 0
