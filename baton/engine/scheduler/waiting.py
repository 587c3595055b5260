"""The sequences that have passed the door, and do not run yet."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import filterfalse

from baton.engine.sequence import Sequence
from baton.protocol.ledger import QUEUE_PLACES

MOST_OVERTAKES = 32
"""Once this many of a better priority have gone ahead of a line's oldest, it goes next."""


class WaitingQueue:
    """Owns the waiting sequences, in one line for each tenant and lane.

    `Shares` chooses among the lines' heads. A place in the queue is a ledger entry.
    """

    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def add(self, sequence: Sequence, at_front: bool) -> None:
        self._lines.setdefault(_line_of(sequence), _Line()).add(sequence, at_front)
        sequence.account.enter(QUEUE_PLACES, 1, partial(self._remove, sequence))

    def heads(self, passed_over: Callable[[Sequence], bool]) -> list[Sequence]:
        """Each line's first sequence that is not passed over. The line served last comes last."""
        firsts = (next(filterfalse(passed_over, line), None) for line in self._lines.values())
        return [first for first in firsts if first is not None]

    def leave(self, sequence: Sequence) -> None:
        """Take out a sequence that starts to run. Its line goes last, so that ties take turns."""
        line = self._lines.pop(_line_of(sequence))
        self._lines[_line_of(sequence)] = line
        line.note_served(sequence)
        sequence.account.give_back(QUEUE_PLACES)

    def _remove(self, sequence: Sequence) -> None:
        line = self._lines[_line_of(sequence)]
        line.remove(sequence)
        if not line.by_age:
            del self._lines[_line_of(sequence)]


def _line_of(sequence: Sequence) -> Hashable:
    return sequence.prompt.tenant, sequence.lane


class _Line:
    """The lowest `priority` goes first, and equals in the order in which they came."""

    def __init__(self) -> None:
        self.by_age: OrderedDict[Sequence, None] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[Sequence, None]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        if next(iter(self.by_age)).overtaken >= MOST_OVERTAKES:
            yield from self.by_age
        else:
            for priority in sorted(self._by_priority):
                yield from self._by_priority[priority]

    def add(self, sequence: Sequence, at_front: bool) -> None:
        equals = self._by_priority.setdefault(sequence.prompt.priority, OrderedDict())
        self.by_age[sequence] = equals[sequence] = None
        equals.move_to_end(sequence, last=not at_front)
        if sequence.was_preempted:
            # It keeps its age, or a flood of urgent requests would send it to the back each time.
            for younger in [each for each in self.by_age if each.arrival > sequence.arrival]:
                self.by_age.move_to_end(younger)

    def note_served(self, sequence: Sequence) -> None:
        oldest = next(iter(self.by_age))
        if sequence.prompt.priority < oldest.prompt.priority:
            oldest.overtaken += 1

    def remove(self, sequence: Sequence) -> None:
        priority = sequence.prompt.priority
        del self.by_age[sequence], self._by_priority[priority][sequence]
        if not self._by_priority[priority]:
            del self._by_priority[priority]
