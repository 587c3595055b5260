"""Keeping each step within the gap's target, while the worker has streams."""

import numpy as np

from baton.engine.scheduler.plan import StepPlan
from baton.engine.sequence import Sequence
from baton.protocol.costs import pairs_in
from baton.transport.links.link import Link
from baton.worker.halves import Core


class Pacer:
    """Owns the routers' targets. It sizes prompt chunks, and says when a newcomer must wait."""

    def __init__(self, core: Core) -> None:
        self.gaps: dict[Link, float] = {}
        """Each router's --target-itl in seconds, if it has one."""
        self._scheduler = core.scheduler
        self._costs = core.costs
        core.scheduler.pace_prompts(self._tokens_that_fit)

    @property
    def _target(self) -> float | None:
        return min(self.gaps.values(), default=None)

    def would_harm_streams(self, newcomer: Sequence) -> bool:
        """Whether the running streams meet the target, and with one more would not.

        A resumed stream is one of them already. A tenant's first never waits for other tenants'.
        """
        slots, costs = self._scheduler.slots, self._costs.costs
        running = slots.order
        streams = running[slots.kv_target[running] > slots.prefill_end[running]]
        context = int(np.maximum(slots.computed, slots.prefill_end)[streams].sum())
        before = costs.of_streams(len(streams), context)
        after = costs.of_streams(len(streams) + 1, context + len(newcomer.tokens))
        longest = costs.longest_step(self._target)
        # Where the target is out of reach for two streams, waiting would only serve them one by one.
        if newcomer.generated or len(streams) < 2 or after <= longest:
            return False
        tenants = {sequence.prompt.tenant for sequence in slots.sequences[streams].tolist()}
        return before <= costs.gap(self._target) and newcomer.prompt.tenant in tenants

    def _tokens_that_fit(self, plan: StepPlan, start: int) -> int:
        is_stream = plan.lengths == 1
        if not is_stream.any() and not any(each.generated for each in self._scheduler.running):
            return plan.spare_tokens
        costs = self._costs.costs
        streams_seconds = costs.of_streams(int(is_stream.sum()), int(plan.starts[is_stream].sum()))
        chunks = list(
            zip(plan.lengths[~is_stream].tolist(), plan.starts[~is_stream].tolist(), strict=True)
        )
        taken = sum(costs.of_prompts(tokens, pairs_in(tokens, at)) for tokens, at in chunks)
        room = costs.room_for_prompts(streams_seconds, self._target) - taken
        tokens = self._costs.tokens_within(room, start)
        # The first chunk has two tokens whatever they cost, so that prompts do advance. A chunk of
        # one would pass for a stream.
        if tokens < 2:
            return 0 if chunks else 2
        return tokens
