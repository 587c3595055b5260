"""Fitting prompts into a flex worker's steps, so that as many requests as can meet the targets."""

from baton.engine.scheduler.load import running_streams
from baton.engine.scheduler.pace import Pace
from baton.engine.scheduler.plan import StepPlan
from baton.engine.sequence import Sequence
from baton.protocol.costs import Load, pairs_in
from baton.protocol.messages import Targets
from baton.transport.links.link import Link
from baton.worker.halves import Core

_MOST_TARGETS_LATE = 10
"""A prompt that has waited this many times the first token's target gives way no more."""


class Pacer(Pace):
    """Owns the routers' targets. It orders and sizes prompt chunks, and makes newcomers wait."""

    def __init__(self, core: Core) -> None:
        self.targets: dict[Link, Targets] = {}
        self._scheduler = core.scheduler
        self._costs = core.costs
        self._journal = core.journal
        core.scheduler.pace = self

    @property
    def _gap(self) -> float | None:
        return min((each.gap for each in self.targets.values() if each.gap), default=None)

    @property
    def _first_token(self) -> float | None:
        given = (each.first_token for each in self.targets.values() if each.first_token)
        return min(given, default=None)

    def admissible(self, heads: list[Sequence]) -> list[Sequence]:
        """Hold back a new stream if the running ones meet the target, and with it would not.

        Those after it in turn wait too, so that it gets the next place. A resumed stream never
        waits, nor does a tenant's first, nor a prompt that is computed for another worker.
        """
        if self._gap is None:
            return heads  # The default promises only that prompts stall no stream.
        slots, costs = self._scheduler.slots, self._costs.costs
        streams, context = running_streams(slots)
        # Where the target is out of reach anyway, waiting would only serve streams one by one.
        if len(streams) < 2 or costs.of_streams(len(streams), context) > costs.gap(self._gap):
            return heads
        tenants = {sequence.prompt.tenant for sequence in slots.sequences[streams].tolist()}
        admissible, is_full = [], False
        for head in heads:
            may_wait = head.generates and not head.generated and head.prompt.tenant in tenants
            step = costs.of_streams(len(streams) + 1, context + len(head.tokens))
            is_full |= may_wait and step > costs.longest_step(self._gap)
            if not (may_wait and is_full):
                admissible.append(head)
        return admissible

    def order(self, plan: StepPlan, prompts: list[Sequence]) -> list[Sequence]:
        """Put last the prompts that will miss the target anyway, or they would make others miss."""
        self.deferred_slots = ()
        target = self._first_token
        if target is None or len(prompts) < 2:
            return prompts
        costs = self._costs.costs
        streams_seconds = costs.of_streams(len(plan.starts), int(plan.starts.sum()))
        room = costs.of_prompts(plan.spare_tokens, 0)
        if len(plan.starts):
            room = min(room, costs.room_for_prompts(streams_seconds, self._gap))
        step = streams_seconds + room
        ahead, late = [], []
        steps_ahead = 1.0  # A prompt's last chunk seldom ends with a step, and may be handed off.
        for prompt in prompts:
            left = Load.of_prompt(prompt.prefill_length, self._scheduler.computed(prompt))
            steps = costs.of_prompts(left.prompt_tokens, left.pairs) / room
            waited = self._journal.age(prompt)
            will_miss = waited + (steps_ahead + steps) * step > target
            if will_miss and waited < _MOST_TARGETS_LATE * target and not prompt.generated:
                late.append(prompt)
            else:
                ahead.append(prompt)
                steps_ahead += steps
        self.deferred_slots = [prompt.slot for prompt in late]
        return ahead + late

    def tokens_that_fit(self, plan: StepPlan, start: int) -> int:
        is_stream = plan.lengths == 1
        if not is_stream.any() and not any(each.generated for each in self._scheduler.running):
            return plan.spare_tokens
        costs = self._costs.costs
        streams_seconds = costs.of_streams(int(is_stream.sum()), int(plan.starts[is_stream].sum()))
        chunks = list(
            zip(plan.lengths[~is_stream].tolist(), plan.starts[~is_stream].tolist(), strict=True)
        )
        taken = sum(costs.of_prompts(tokens, pairs_in(tokens, at)) for tokens, at in chunks)
        room = costs.room_for_prompts(streams_seconds, self._gap) - taken
        tokens = self._costs.tokens_within(room, start)
        # The first chunk has two tokens whatever they cost, so that prompts do advance. A chunk of
        # one would pass for a stream.
        if tokens < 2:
            return 0 if chunks else 2
        return tokens
