"""The running sequences as arrays, so that a step of many streams takes few lines of Python."""

from array import array
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from baton.engine.runner.batch import Indices
from baton.engine.sequence import NO_SLOT, Sequence
from baton.engine.step import SlotNumbers


class Wait(Enum):
    """Why steps pass a running sequence by. It can have several reasons at once."""

    HANDOFF = 1
    LOWER_TIER = 2
    PARENT = 4
    MASK = 8
    DRAFT = 16
    """The sequence has a draft in flight, so it is not known where its next span starts."""
    PREEMPTION = 32
    """The sequence is to be preempted once the steps that have it end."""
    MIGRATION = 64
    """The sequence has made its last token here, and keeps its pages for another worker."""


_NO_TOKEN = -1
_WAITS_FOR_KV = Wait.HANDOFF.value | Wait.LOWER_TIER.value | Wait.PARENT.value


class Slots:
    """One row in each array for every running sequence. Only the scheduler writes to them.

        0          computed        + in_flight     prefill_end              kv_target
        ├── has KV ───┼── in a step ───┼── to prefill ──┼──── to decode ────────┤

    Before `prefill_end` the scheduler knows the tokens. From there on, the runner supplies each
    from what it sampled last, so a step can be planned while `in_flight` is not 0.
    """

    def __init__(self, count: int) -> None:
        self.running: dict[Sequence, None] = {}
        """The sequences that have a slot, the oldest first."""
        self.sequences = np.full(count, None, object)
        self.computed = np.zeros(count, np.int32)
        self.in_flight = np.zeros(count, np.int32)
        self.prefill_end = np.zeros(count, np.int32)
        self.kv_target = np.zeros(count, np.int32)
        self.capacity = np.zeros(count, np.int32)
        """How many tokens the slot's pages have room for."""
        self.scheduled = np.zeros(count, bool)
        """Whether a step has told the runner of the slot's owner."""
        self._token_lists = np.full(count, None, object)
        """Each owner's `tokens`, so that appending to all of them touches no sequence."""
        self._stop_tokens = np.full((count, 1), _NO_TOKEN, np.int32)
        """Each owner's stop tokens. The array grows as wide as the longest list so far."""
        self._waits = np.zeros(count, np.uint8)
        self._free = list(reversed(range(count)))
        self._order = array("q")

    @property
    def full(self) -> bool:
        return not self._free

    @property
    def next_free(self) -> int:
        return self._free[-1]

    @property
    def order(self) -> SlotNumbers:
        """The slots in use, the oldest owner's first."""
        return np.array(self._order, np.intp)

    def assign(self, sequence: Sequence, computed: int, capacity: int) -> None:
        """Give `next_free` to a sequence."""
        slot = sequence.slot = self._free.pop()
        self.running[sequence] = None
        self._order.append(slot)
        self.sequences[slot] = sequence
        self.computed[slot] = computed
        self.in_flight[slot] = 0
        self.prefill_end[slot] = sequence.prefill_length
        self.kv_target[slot] = sequence.kv_target
        self.capacity[slot] = capacity
        self.scheduled[slot] = False
        self._waits[slot] = 0
        self._token_lists[slot] = sequence.tokens
        stops = sequence.sampling.stop_token_ids
        if len(stops) > self._stop_tokens.shape[1]:
            more = len(stops) - self._stop_tokens.shape[1]
            self._stop_tokens = np.pad(
                self._stop_tokens, [(0, 0), (0, more)], constant_values=_NO_TOKEN
            )
        self._stop_tokens[slot] = _NO_TOKEN
        self._stop_tokens[slot, : len(stops)] = stops

    def vacate(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._order.remove(sequence.slot)
        self.sequences[sequence.slot] = self._token_lists[sequence.slot] = None
        self._free.append(sequence.slot)
        sequence.slot = NO_SLOT

    def pause(self, slot: int, reason: Wait) -> None:
        self._waits[slot] |= reason.value

    def resume(self, slot: int, reason: Wait) -> None:
        self._waits[slot] &= 0xFF ^ reason.value

    def waits_for_kv(self, slot: int) -> bool:
        return bool(self._waits[slot] & _WAITS_FOR_KV)

    def ready(self, most_in_flight: int) -> tuple[SlotNumbers, SlotNumbers]:
        """The slots that a new step could decode, and those it could prefill, the oldest first."""
        starts = self.computed + self.in_flight
        ready = (starts < self.kv_target) & (self._waits == 0) & (self.in_flight < most_in_flight)
        order = self.order
        slots = order[ready[order]]
        decoding = (starts >= self.prefill_end)[slots]
        return slots[decoding], slots[~decoding]

    def append(self, slots: SlotNumbers, token_ids: Indices) -> dict[int, str]:
        """Append each token to its slot's sequence, and return any finish reasons by token index.

        Call this once `computed` has advanced. A slot's tokens are consecutive in `token_ids`, and
        only its last can end the sequence.
        """
        # This is a loop over `tokens.append(token_id)`, with no Python between the calls.
        list(map(list.append, self._token_lists[slots].tolist(), token_ids.tolist()))
        at_target = (self.computed == self.kv_target)[slots].nonzero()[0].tolist()
        last_of_slot = {int(slots[index]): index for index in at_target}
        stopped = (self._stop_tokens[slots] == token_ids[:, None]).nonzero()[0].tolist()
        reasons = dict.fromkeys(last_of_slot.values(), "length")
        reasons.update(dict.fromkeys(stopped, "stop"))  # A stop token outranks the length.
        return reasons

    def have_room(self, slots: SlotNumbers) -> NDArray[np.bool_]:
        """Whether each slot's pages have room for the first token of its next span."""
        return (self.computed + self.in_flight < self.capacity)[slots]

    def starts(self, slots: SlotNumbers) -> Indices:
        """The position at which each slot's next span starts."""
        return (self.computed + self.in_flight)[slots]
