"""The choices of one prompt share its pages, so that it is computed once and moved once.

    elder       [ page ][ page ][ tail ]      fetches the KV, or computes it
    follower     shared  shared [ copy ]      parked until the elder has it

Each choice writes its own tokens behind the prompt's, so the page that the prompt ends in cannot be shared.
"""

from collections.abc import Callable

from engine.scheduler import Scheduler, Sequence
from transport.movers import PageStore


class Siblings:
    def __init__(self, scheduler: Scheduler, store: PageStore, family_of: Callable[[Sequence], object]) -> None:
        self._scheduler = scheduler
        self._store = store
        self._family_of = family_of
        self._elders: dict[Sequence, Sequence] = {}

    def shared_pages(self, sequence: Sequence) -> list[int]:
        """What `sequence` would share if it were seated now."""
        elder = self._elder(sequence)
        return [] if elder is None else elder.pages[: self._full_pages(sequence)].tolist()

    def follow(self, sequence: Sequence) -> bool:
        """Park a sequence that has just been seated behind its elder, if it has one."""
        if (elder := self._elder(sequence)) is not None:
            self._elders[sequence], sequence.parked = elder, True
        return elder is not None

    def settle(self) -> list[tuple[Sequence, Sequence]]:
        """Start each follower whose elder has the prompt's KV, and return those pairs. Call it before seating."""
        started, seated = [], self._scheduler.seated
        for follower, elder in list(self._elders.items()):
            if follower in seated and elder in seated:
                if elder.computed < len(follower.tokens) - 1:
                    continue
                self._inherit(follower, elder)
                started.append((follower, elder))
            elif follower in seated:
                self._scheduler.unseat(follower)  # the shared pages will never be filled
            del self._elders[follower]
        return started

    def _elder(self, sequence: Sequence) -> Sequence | None:
        if sequence.generated:
            return None  # its own tokens need KV too, so it has a hand-off of its own
        family = self._family_of(sequence)
        first = next((other for other in self._scheduler.seated if self._family_of(other) is family), sequence)
        return None if first is sequence else first

    def _full_pages(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - 1) // self._scheduler.pool.page_size

    def _inherit(self, follower: Sequence, elder: Sequence) -> None:
        follower.computed, follower.scores, follower.parked = len(follower.tokens) - 1, elder.scores, False
        if follower.computed % self._scheduler.pool.page_size:
            tail = self._full_pages(follower)
            self._store.write([int(follower.pages[tail])], self._store.read([int(elder.pages[tail])]))
