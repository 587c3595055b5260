"""Sharing slots and pages between tenants: whose turn it is, and who must make room.

A tenant's *load* is the fraction of the slots that it holds, or of the pages if that is more. The
tenant with the least load for its weight goes next. So those who want more end up with loads in
proportion to their weights, and what one does not use is anyone's.

A tenant takes room from another only if it then has no more load for its weight than the other has
left. The other therefore cannot take it back, and preemption does not thrash.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from baton.engine.sequence import Room, Sequence
from baton.protocol.ledger import REQUESTS


@dataclass
class _Holding:
    """What one tenant has running."""

    sequences: list[Sequence] = field(default_factory=list)
    """The oldest comes first."""
    pages: int = 0

    @property
    def weight(self) -> float:
        # An operator may have changed the weight since the older ones came.
        return self.sequences[-1].prompt.weight


class Shares:
    """The policy for slots and pages. It only gives advice, on which the scheduler acts."""

    def __init__(self, room: Room, pages_for: Callable[[Sequence], int]) -> None:
        self._room = room
        self._pages_for = pages_for
        self._present: Counter[tuple[str, int]] = Counter()
        """How many sequences, running or waiting, there are of each tenant and priority."""

    @property
    def contested(self) -> bool:
        """Whether any two sequences differ in tenant or priority. If not, age decides all."""
        return len(self._present) > 1

    def open(self, sequence: Sequence) -> None:
        kind = (sequence.prompt.tenant, sequence.prompt.priority)
        self._present[kind] += 1
        sequence.account.enter(REQUESTS, 0, partial(self._close, kind))

    def in_turn(self, heads: list[Sequence], running: Collection[Sequence]) -> list[Sequence]:
        """Sort waiting sequences by their tenants' loads, and then by what their lanes run."""
        if len(heads) < 2:
            return heads
        holdings = self._holdings(running) if self.contested else {}
        loads = {tenant: self._load(held) / held.weight for tenant, held in holdings.items()}
        lanes = Counter(sequence.lane for sequence in running)
        return sorted(heads, key=lambda head: (loads.get(head.prompt.tenant, 0), lanes[head.lane]))

    def lane_lacks(self, sequence: Sequence, lane: list[Sequence], cap: Room) -> Room:
        """By how much admitting a sequence would take its lane's running ones over their cap.

        A lane that has nothing running may start one sequence, however long. Each tenant's first
        may use half of what the cap leaves, since the prompts under way cannot make room for it.
        """
        if not lane:
            return Room(0, 0)
        sizes = list(map(self._pages_for, lane))
        if all(other.prompt.tenant != sequence.prompt.tenant for other in lane):
            whole = self._room
            cap = Room((cap.slots + whole.slots) // 2, (max(cap.pages, *sizes) + whole.pages) // 2)
        pages = sum(sizes) + self._pages_for(sequence)
        return Room(max(0, len(lane) + 1 - cap.slots), max(0, pages - cap.pages))

    def victims(self, claimant: Sequence, lack: Room, among: Iterable[Sequence]) -> list[Sequence]:
        """Whom to preempt so that a waiting sequence has what it lacks.

        The list is empty if its tenant's share does not reach that far.
        """
        holdings = self._holdings(among)
        own = holdings.pop(claimant.prompt.tenant, _Holding())
        is_first = not own.sequences
        own.sequences.append(claimant)
        own.pages += self._pages_for(claimant)

        victims: list[Sequence] = []
        freed_pages = 0
        while len(victims) < lack.slots or freed_pages < lack.pages:
            if not holdings:
                return []
            tenant = max(holdings, key=lambda t: self._load(holdings[t]) / holdings[t].weight)
            other = holdings[tenant]
            their_weight = other.weight
            # A tenant's first sequence claims as an equal, or a light tenant would never get one.
            weight = max(own.weight, their_weight) if is_first else own.weight
            candidates = [each for each in other.sequences if each.preemptible]
            if not candidates:
                del holdings[tenant]
                continue
            victim = _least_urgent(candidates)
            other.sequences.remove(victim)
            other.pages -= self._pages_for(victim)
            if self._load(other) * weight < self._load(own) * their_weight:
                del holdings[tenant]
            else:
                victims.append(victim)
                freed_pages += self._pages_for(victim)
        return victims

    def victim_for_growth(self, running: dict[Sequence, None]) -> Sequence:
        """Whom to preempt when a stream needs a page and the pool has none.

        The oldest goes last, whatever its share, or a sequence that needs most of the pool might
        never get a token.
        """
        if not self.contested or len(running) == 1:
            return next(reversed(running))
        oldest = next(iter(running))
        holdings = [held for held in self._holdings(running).values() if held.sequences != [oldest]]
        most = max(holdings, key=lambda held: held.pages / held.weight)
        return _least_urgent([each for each in most.sequences if each is not oldest])

    def _holdings(self, running: Iterable[Sequence]) -> dict[str, _Holding]:
        by_tenant: dict[str, list[Sequence]] = {}
        for sequence in running:
            by_tenant.setdefault(sequence.prompt.tenant, []).append(sequence)
        return {
            tenant: _Holding(sequences, sum(map(self._pages_for, sequences)))
            for tenant, sequences in by_tenant.items()
        }

    def _load(self, held: _Holding) -> float:
        return max(len(held.sequences) / self._room.slots, held.pages / self._room.pages)

    def _close(self, kind: tuple[str, int]) -> None:
        self._present[kind] -= 1
        if not self._present[kind]:
            del self._present[kind]


def _least_urgent(sequences: list[Sequence]) -> Sequence:
    """The newest of one tenant's sequences with the highest `priority`.

    One that has been preempted before counts as urgent, or it might never get anywhere.
    """
    best = min(each.prompt.priority for each in sequences)
    return max(
        reversed(sequences),
        key=lambda each: best if each.was_preempted else each.prompt.priority,
    )
