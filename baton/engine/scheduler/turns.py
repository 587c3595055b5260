"""Sharing the steps' prompt tokens between tenants, by start-time fair queuing.

Each tenant has a virtual time, which advances by the tokens that it gets divided by its weight. The
earliest goes first in a step, and the next gets what that leaves. A tenant that was idle starts at
the present, so it has saved nothing up, and is ahead of any that has just had a turn.

A newcomer's short prompt would still take a whole step's time if a backlog filled that step up. So
the others sit that step out, though never two in a row.
"""

from itertools import takewhile

from baton.engine.sequence import Sequence
from baton.protocol.ledger import Account

MOST_CHUNKS_AHEAD = 8
"""Once this many chunks have gone ahead of a tenant's oldest prompt, that gets one."""


class PromptTurns:
    """The policy for prompt chunks. It orders them, and the planner says what each then got."""

    def __init__(self) -> None:
        self._now = 0.0
        self._times: dict[str, float] = {}
        """The virtual time of each tenant that is ahead of the present."""
        self._overtakes: dict[str, int] = {}
        """By tenant, how many chunks have gone ahead of its oldest prompt since that had one."""
        self._oldest: dict[str, Account] = {}
        """Each tenant's oldest prompt is known by its account, which keeps no tokens alive."""
        self._others_sat_out = False

    def order(self, prompts: list[Sequence], contested: bool) -> list[Sequence]:
        """Of running sequences, given oldest first, return those that get tokens, in order."""
        if not contested:
            # A tenant that has the worker to itself owes nothing for that.
            self._times, self._overtakes = {}, {}
            self._oldest = {each.prompt.tenant: each.account for each in prompts[:1]}
            self._others_sat_out = False
            return prompts

        before, self._oldest = self._oldest, {}
        for sequence in prompts:
            self._oldest.setdefault(sequence.prompt.tenant, sequence.account)
        self._overtakes = {tenant: self._overtakes.get(tenant, 0) for tenant in self._oldest}
        self._now = min(map(self._time, self._oldest), default=self._now)
        self._times = {tenant: time for tenant, time in self._times.items() if time > self._now}

        # Of tenants with the same time, the one that came last has not had a turn yet.
        newest_first = reversed(self._oldest)
        tenants = sorted(newest_first, key=self._time)
        newcomers = list(takewhile(lambda tenant: tenant not in before, tenants))
        self._others_sat_out = 0 < len(newcomers) < len(tenants) and not self._others_sat_out
        if self._others_sat_out:
            tenants = newcomers
        places = {tenant: place for place, tenant in enumerate(tenants)}

        def rank(sequence: Sequence) -> tuple[int, int]:
            tenant = sequence.prompt.tenant
            by_age = self._overtakes[tenant] >= MOST_CHUNKS_AHEAD
            return places[tenant], 0 if by_age else sequence.prompt.priority

        return sorted((each for each in prompts if each.prompt.tenant in places), key=rank)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Note what one of the sequences that `order` returned has got."""
        tenant = sequence.prompt.tenant
        self._times[tenant] = self._time(tenant) + tokens / sequence.prompt.weight
        is_oldest = sequence.account is self._oldest[tenant]
        self._overtakes[tenant] = 0 if is_oldest else self._overtakes.get(tenant, 0) + 1

    def _time(self, tenant: str) -> float:
        return self._times.get(tenant, self._now)
