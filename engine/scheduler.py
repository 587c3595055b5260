"""Continuous batching, for both roles.

There are no phases: a step advances each sequence's count of computed tokens, by one or by a chunk.

    add ─▶ waiting ──seat──▶ seated (holds pages) ──plan, complete──▶ ...
              ▲                  │
              └──────unseat──────┘

Nothing here ends a sequence. Its place, its seat and its pages are ledger entries, so closing its account removes
it from wherever it is.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.batch import Indices, Span
from engine.pool import PagePool
from protocol.door import Admitted
from protocol.ledger import QUEUE_PLACES, SEATS, Account
from protocol.requests import Token

_NO_PAGES: Indices = np.zeros(0, np.int32)


class Sequence:
    def __init__(self, admitted: Admitted, account: Account, lane: Hashable) -> None:
        self.admitted = admitted
        self.request = admitted.request
        self.account = account
        self.lane = lane
        """Sequences wait in order within a lane, and lanes take turns."""
        # Prefill leaves the last token to decode, which needs its logits.
        self.tokens = self.request.prompt + self.request.output if self.request.sampling else self.request.prompt[:-1]
        self.computed = 0
        """KV for tokens[:computed] is in `pages`."""
        self.pages = _NO_PAGES
        self.parked = False
        """Seated, but its KV is on the way from elsewhere, so steps pass it by."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def finish_reason(self) -> str | None:
        sampling = self.request.sampling
        if sampling is None or not self.generated:
            return None
        if self.tokens[-1] in sampling.stop_token_ids:
            return "stop"
        return "length" if self.generated >= sampling.max_tokens else None


@dataclass(frozen=True, eq=False)
class Step:
    sequences: list[Sequence]
    spans: list[Span]

    @property
    def sampled(self) -> list[Sequence]:
        """The sequences that get a new token, in the order of the step's logits."""
        return [sequence for sequence, span in zip(self.sequences, self.spans, strict=True) if span.wants_logits]


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.seated: dict[Sequence, None] = {}
        self.preemptions = 0
        self._queues: dict[Hashable, OrderedDict[Sequence, None]] = {}
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    def add(self, admitted: Admitted, account: Account, lane: Hashable) -> Sequence:
        sequence = Sequence(admitted, account, lane)
        self._enqueue(sequence, first=bool(sequence.request.output))
        return sequence

    def seat(self, allowed: Callable[[Sequence], bool] = lambda _: True) -> list[Sequence]:
        """Give pages for all of their tokens to as many waiting sequences as fit."""
        seated = []
        while len(self.seated) < self._max_sequences and (sequence := self._next_waiting(allowed)):
            needed = self.pool.pages_for(len(sequence.tokens))
            # Generating sequences each keep a page to grow into, or a newcomer would be preempted at once.
            if needed + (len(self.seated) if sequence.request.sampling else 0) > self.pool.free:
                break
            self._queues[sequence.lane] = self._queues.pop(sequence.lane)  # to the back, so that ties take turns
            sequence.account.give_back(QUEUE_PLACES)
            self.seated[sequence] = None
            sequence.account.enter(SEATS, 1, partial(self.seated.pop, sequence))
            self._extend(sequence, needed)
            seated.append(sequence)
        return seated

    def plan(self) -> Step | None:
        """Choose the next step. Call it only while no step runs, and pass each step to `complete`."""
        for sequence in list(self.seated):
            self._make_room(sequence)
        runnable = [sequence for sequence in self.seated if sequence.uncomputed and not sequence.parked]
        runnable.sort(key=lambda sequence: sequence.uncomputed > 1)  # streams before prompts
        step = Step([], [])
        budget = self._max_step_tokens
        for sequence in runnable:
            if not budget:
                break
            count = min(sequence.uncomputed, budget)
            budget -= count
            start, samples = sequence.computed, count == sequence.uncomputed and sequence.request.sampling is not None
            step.sequences.append(sequence)
            step.spans.append(Span(sequence.tokens[start : start + count], start, sequence.pages, samples))
            sequence.account.pin(step)
        return step if step.spans else None

    def complete(self, step: Step, tokens: list[Token | None]) -> list[tuple[Sequence, Token | None]]:
        """Apply a step. Return each sequence that is still alive, with its new token if it got one."""
        drawn = dict(zip(step.sampled, tokens, strict=True))
        advanced = []
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            sequence.account.unpin(step)
            if sequence.account.closed:
                continue
            sequence.computed += len(span.tokens)
            if (token := drawn.get(sequence)) is not None:
                sequence.tokens.append(token.id)
            advanced.append((sequence, token))
        return advanced

    def unseat(self, sequence: Sequence) -> None:
        """Send a sequence that is in no step back to the head of the queue. It keeps its account."""
        sequence.account.preempt()
        sequence.pages, sequence.computed, sequence.parked = _NO_PAGES, 0, False
        self._enqueue(sequence, first=True)

    def _next_waiting(self, allowed: Callable[[Sequence], bool]) -> Sequence | None:
        """The head of the lane with the fewest seats, so that no lane's backlog starves another."""
        heads = [head for queue in self._queues.values() if allowed(head := next(iter(queue)))]
        seats = Counter(sequence.lane for sequence in self.seated if len(heads) > 1)
        return min(heads, key=lambda head: seats[head.lane], default=None)

    def _enqueue(self, sequence: Sequence, first: bool) -> None:
        queue = self._queues.setdefault(sequence.lane, OrderedDict())
        queue[sequence] = None
        queue.move_to_end(sequence, last=not first)
        sequence.account.enter(QUEUE_PLACES, 1, partial(self._dequeue, sequence))

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.lane]
        del queue[sequence]
        if not queue:
            del self._queues[sequence.lane]

    def _extend(self, sequence: Sequence, count: int) -> None:
        sequence.pages = np.append(sequence.pages, np.array(self.pool.take(count, sequence.account), np.int32))

    def _make_room(self, sequence: Sequence) -> None:
        """Find a page for a sequence's next token, at the cost of the newest sequences, itself included."""
        while sequence in self.seated and len(sequence.pages) * self.pool.page_size < len(sequence.tokens):
            if self.pool.free:
                self._extend(sequence, 1)
            else:
                self.preemptions += 1
                self.unseat(next(reversed(self.seated)))
