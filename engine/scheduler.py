"""Continuous batching, for both roles.

There are no phases: a step advances each sequence's count of computed tokens, by one or by a chunk.

    add ─▶ waiting ──seat──▶ seated (holds pages) ──plan, complete──▶ ...
              ▲                  │
              └──────unseat──────┘

Nothing here ends a sequence. Its place, its seat and its pages are ledger entries, so closing its account removes
it from wherever it is.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from engine.batch import Indices, Span
from engine.guide import NOT_YET, Guide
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
        self.scores: list[Token] = []
        """The logprobs of prompt[1:], as far as they are known."""
        self.guide: Guide | None = None

    @property
    def runnable(self) -> bool:
        return self.uncomputed > 0 and not self.parked and not (self.guide and self.guide.behind)

    @property
    def scoring(self) -> bool:
        request = self.request
        return request.prompt_logprobs is not None and not request.output and len(self.scores) < len(request.prompt) - 1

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


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_step_tokens: int, max_logit_rows: int = 0) -> None:
        self.pool = pool
        self.seated: dict[Sequence, None] = {}
        self.preemptions = 0
        self.short_of_pages = False
        """Whether that is why the last call of `seat` stopped."""
        self._queues: dict[Hashable, OrderedDict[Sequence, None]] = {}
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens
        self._max_logit_rows = max(max_logit_rows, max_sequences)

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    def add(self, admitted: Admitted, account: Account, lane: Hashable) -> Sequence:
        sequence = Sequence(admitted, account, lane)
        self._enqueue(sequence, first=bool(sequence.request.output))
        return sequence

    def seat(
        self,
        allowed: Callable[[Sequence], bool] = lambda _: True,
        shared: Callable[[Sequence], list[int]] = lambda _: [],
        passed_over: Collection[Sequence] = (),
    ) -> list[Sequence]:
        """Give pages for all of their tokens to as many waiting sequences as fit, starting with those `shared`."""
        seated, self.short_of_pages = [], False
        while len(self.seated) < self._max_sequences and (sequence := self._next_waiting(allowed, passed_over)):
            first_pages = shared(sequence)
            needed = self.pool.pages_for(len(sequence.tokens)) - len(first_pages)
            # Generating sequences each keep a page to grow into, or a newcomer would be preempted at once.
            if needed + (len(self.seated) if sequence.request.sampling else 0) > self.pool.free:
                self.short_of_pages = True
                break
            self._queues[sequence.lane] = self._queues.pop(sequence.lane)  # to the back, so that ties take turns
            sequence.account.give_back(QUEUE_PLACES)
            self.seated[sequence] = None
            sequence.account.enter(SEATS, 1, partial(self.seated.pop, sequence))
            if first_pages:
                self.pool.share(first_pages, sequence.account)
                sequence.pages = np.array(first_pages, np.int32)
            self._extend(sequence, needed)
            seated.append(sequence)
        return seated

    def plan(self) -> Step | None:
        """Choose the next step. Call it only while no step runs, and pass each step to `complete`."""
        for sequence in list(self.seated):
            self._make_room(sequence)
        runnable = [sequence for sequence in self.seated if sequence.runnable]
        runnable.sort(key=lambda sequence: sequence.uncomputed > 1)  # streams before prompts
        step = Step([], [])
        budget, logit_rows = self._max_step_tokens, self._max_logit_rows
        for sequence in runnable:
            if not budget or not logit_rows:
                break
            span = _next_span(sequence, budget, logit_rows)
            budget, logit_rows = budget - len(span.tokens), logit_rows - span.logit_rows
            step.sequences.append(sequence)
            step.spans.append(span)
            sequence.account.pin(step)
        return step if step.spans else None

    def complete(self, step: Step, tokens: list[Token | None]) -> list[tuple[Sequence, Token | None]]:
        """Apply a step, given a token for each row of its logits. Return each live sequence, with any new token."""
        rows, advanced = iter(tokens), []
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            own = list(islice(rows, span.logit_rows))
            sequence.account.unpin(step)
            if sequence.account.closed:
                continue
            sequence.computed += len(span.tokens)
            token = own[0] if own and not sequence.scoring else None
            if sequence.scoring:
                sequence.scores += [score or Token(-1) for score in own]
            elif token is NOT_YET:
                sequence.computed, token = sequence.computed - 1, None
            elif token is not None:
                sequence.tokens.append(token.id)
            advanced.append((sequence, token))
        return advanced

    def unseat(self, sequence: Sequence) -> None:
        """Send a sequence that is in no step back to the head of the queue. It keeps its account."""
        sequence.account.preempt()
        sequence.pages, sequence.computed, sequence.parked = _NO_PAGES, 0, False
        if sequence.scoring:
            sequence.scores = []
        self._enqueue(sequence, first=True)

    def _next_waiting(self, allowed: Callable[[Sequence], bool], passed_over: Collection[Sequence]) -> Sequence | None:
        """The head of the lane with the fewest seats, so that no lane's backlog starves another."""
        firsts = (next((s for s in queue if s not in passed_over), None) for queue in self._queues.values())
        heads = [head for head in firsts if head is not None and allowed(head)]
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


def _next_span(sequence: Sequence, budget: int, logit_rows: int) -> Span:
    """A span is scored in every row, or drawn from in its last, or neither."""
    start, count = sequence.computed, min(sequence.uncomputed, budget)
    if sequence.scoring:
        count = logit_rows = min(count, logit_rows, len(sequence.request.prompt) - 1 - start)
    else:
        logit_rows = int(count == sequence.uncomputed and sequence.request.sampling is not None)
    return Span(sequence.tokens[start : start + count], start, sequence.pages, logit_rows)
