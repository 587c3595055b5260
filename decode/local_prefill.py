"""Which prompts a decode worker computes itself, though a prefill worker could."""

from functools import partial

from baton.engine.sequence import Sequence
from baton.protocol.ledger import SLOTS
from baton.worker.halves import Core

_STEPS = 4
"""A continuation may be spread over this many steps. A hand-off would hardly be sooner."""


class LocalPrefill:
    """Applies --local-prefill-tokens. Without that flag, it follows what the steps have cost.

    Then a prompt stays if it fits into one step that the streams will not notice. A continuation,
    which is mostly cached here, may take a few such steps, since its KV would have to go both ways.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        # The last token is computed here in any case.
        self._always = max(1, core.profile.limits.local_prefill_tokens)
        self._started: dict[Sequence, None] = {}
        """The running sequences that were taken because the steps had room for them."""

    def takes(self, uncached: int, cached: int) -> bool:
        if uncached <= self._always:
            return True
        if not self._core.profile.adapts_local_prefill:
            return False
        in_a_step = self._core.costs.unnoticed_tokens
        is_short = uncached <= max(in_a_step, cached)
        # What the next few steps have no room for goes to the prefill workers.
        return is_short and self._backlog() + uncached <= _STEPS * in_a_step

    def pace(self, sequence: Sequence) -> None:
        """Spread a sequence that was taken, and has just been admitted, over unnoticed steps."""
        if self._core.profile.adapts_local_prefill:
            sequence.chunk_cap = self._core.costs.unnoticed_tokens
            self._started[sequence] = None
            sequence.account.enter(SLOTS, 0, partial(self._forget, sequence))

    def _backlog(self) -> int:
        scheduler = self._core.scheduler
        return sum(each.reusable_length - scheduler.computed(each) for each in self._started)

    def _forget(self, sequence: Sequence) -> None:
        del self._started[sequence]
        sequence.chunk_cap = None
