"""Speculative decoding: how many tokens to guess, and for whom.

`runner/tokens.py` verifies the guesses.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from baton.engine.scheduler.drafters import Drafter, Wanted
from baton.engine.sequence import Sequence
from baton.engine.step import DraftSpan
from baton.protocol.ledger import DRAFTERS

_MEMORY = 0.85
"""The weight that a stream's record keeps at each new draft."""
_PROBE_STEPS = 16
"""A stream that has stopped drafting tries one token after this many steps."""


@dataclass
class _Record:
    """How well one stream's guesses have fared. The counts start hopeful, and older ones fade."""

    right: float = 3.0
    tried: float = 3.5
    steps_without_draft: int = 0

    def worthwhile(self, least_chance: float) -> int:
        """How many tokens ahead a guess is still worth its row."""
        chance = min(max(self.right / self.tried, 1e-3), 0.999)
        reach = int(math.log(least_chance) / math.log(chance))
        return reach or int(self.steps_without_draft >= _PROBE_STEPS)


class Speculation:
    """Owns the drafter, and each stream's record of accepted guesses."""

    def __init__(self, drafter: Drafter, most_tokens: int, step_tokens: int) -> None:
        """Drafts fill a step up to `step_tokens`, beyond which a row is no longer cheap."""
        self.counters = Counter(draft_tokens=0, draft_tokens_accepted=0)
        self._drafter = drafter
        self._most_tokens = most_tokens
        self._step_tokens = step_tokens
        self._records: dict[Sequence, _Record] = {}

    def open(self, sequence: Sequence) -> None:
        self._records[sequence] = _Record()
        sequence.account.enter(DRAFTERS, 1, partial(self._close, sequence))

    def share(self, step_tokens: int) -> int:
        """The longest draft, perhaps 0, for each stream of a step that has `step_tokens` so far."""
        return max(0, min(self._most_tokens, self._step_tokens // step_tokens - 1))

    def propose(self, rooms: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guess for the streams that are about to step, each with room for so many more tokens."""
        wanted = {}
        for sequence, room in rooms.items():
            self._records[sequence].steps_without_draft += 1
            most = self._most(sequence, room)
            if most > 0:
                wanted[sequence] = most
        drafts = {}
        guesses = self._drafter.propose(wanted)
        for (sequence, most), guess in zip(wanted.items(), guesses, strict=True):
            # A draft ends before a stop token, so only a step's last accepted token ends a stream.
            drafts[sequence] = _before_stop(guess[:most], sequence.sampling.stop_token_ids)
        return drafts

    def prepare(self, streams: list[Wanted]) -> list[DraftSpan]:
        """Plan any work for the guesses of the step after this one."""
        wanted = [each._replace(most=self._most(each.sequence, each.most)) for each in streams]
        return self._drafter.prepare([each for each in wanted if each.most > 0])

    def note_guess(self, sequence: Sequence, guess: list[int]) -> None:
        self._drafter.note_guess(sequence, guess)

    def note_result(self, sequence: Sequence, drafted: int, right: int) -> None:
        self.counters["draft_tokens"] += drafted
        self.counters["draft_tokens_accepted"] += right
        record = self._records[sequence]
        record.right = _MEMORY * record.right + right
        record.tried = _MEMORY * record.tried + min(right + 1, drafted)
        record.steps_without_draft = 0

    def _most(self, sequence: Sequence, room: int) -> int:
        worthwhile = self._records[sequence].worthwhile(self._drafter.least_chance)
        return min(room, worthwhile, sequence.kv_target - len(sequence.tokens))

    def _close(self, sequence: Sequence) -> None:
        del self._records[sequence]
        self._drafter.release(sequence)


def _before_stop(tokens: list[int], stop_token_ids: tuple[int, ...]) -> list[int]:
    return list(takewhile(lambda token: token not in stop_token_ids, tokens))
