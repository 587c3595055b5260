"""Summing up the work that a scheduler has, for routers to predict from."""

from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.slots import Slots
from baton.engine.step import SlotNumbers
from baton.protocol.costs import NO_LOAD, Load, pairs_in


def running_streams(slots: Slots) -> tuple[SlotNumbers, int]:
    """The slots that generate, now or after their prompts, and their context in all."""
    running = slots.order
    streams = running[slots.kv_target[running] > slots.prefill_end[running]]
    return streams, int(slots.computed[streams].clip(slots.prefill_end[streams]).sum())


def load_of(scheduler: Scheduler) -> Load:
    """A waiting sequence counts as if none of it were cached, since finding out is not free."""
    slots = scheduler.slots
    running = slots.order
    computed, prefill_end = slots.computed[running], slots.prefill_end[running]
    streaming, context = running_streams(slots)
    streams = len(streaming)

    chunks = [
        (int(slots.prefill_end[slot] - slots.computed[slot]), int(slots.computed[slot]))
        for slot in running[prefill_end - computed > 1].tolist()
        if not slots.waits_for_kv(slot)
    ]
    for sequence in scheduler.waiting:
        chunks.append((sequence.prefill_length, 0))
        if sequence.generates:
            streams += 1
            context += sequence.prefill_length
    tokens = sum(length for length, _ in chunks)
    return Load(streams, context, len(chunks), tokens, sum(pairs_in(*each) for each in chunks))


def deferred_load_of(scheduler: Scheduler) -> Load:
    """The part of the load that a new prompt would go ahead of."""
    slots = scheduler.slots
    running = set(slots.order.tolist()) if scheduler.pace.deferred_slots else set()
    left = (
        Load.of_prompt(int(slots.prefill_end[slot]), int(slots.computed[slot]))
        for slot in running.intersection(scheduler.pace.deferred_slots)
        if not slots.waits_for_kv(slot)
    )
    return sum((each for each in left if each.prompt_tokens > 1), NO_LOAD)
