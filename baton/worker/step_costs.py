"""What a worker's steps have lately cost, by which it weighs computing against the alternatives."""

import math
from dataclasses import dataclass

from baton.engine.step import StepInput

LEAST_LOCAL_TOKENS = 16
"""A repeated prompt lacks at most a page, so this many are always too few for a hand-off."""

_MEMORY = 0.8
"""Each measurement keeps this much of its weight at the next."""
_UNNOTICED = 0.5
"""A step may grow by this fraction. That is less than a hand-off's copies cost a CPU's streams."""


@dataclass
class _TokenCost:
    """Decaying sums over the steps that had prompt chunks."""

    seconds: float = 0.0
    tokens: float = 0.0
    largest_chunk: float = 0.0

    @property
    def seconds_each(self) -> float:
        return max(0.0, self.seconds) / self.tokens if self.tokens else math.inf

    def note(self, tokens: int, seconds: float) -> None:
        self.seconds = _MEMORY * self.seconds + seconds
        self.tokens = _MEMORY * self.tokens + tokens
        self.largest_chunk = max(_MEMORY * self.largest_chunk, tokens)


class StepCosts:
    """Owns the time of a step without prompt chunks, and what each prompt token adds to it."""

    def __init__(self) -> None:
        self._usual_seconds = 0.0
        self._in_any_step = _TokenCost()
        self._beside_streams = _TokenCost()
        """This is less, since such a step reads the weights anyway."""

    @property
    def unnoticed_tokens(self) -> int:
        """How many prompt tokens a step can take without its streams noticing."""
        cost = self._beside_streams
        # A measurement says little of chunks that are much larger.
        tokens = 2 * cost.largest_chunk
        if cost.seconds_each:
            tokens = min(tokens, _UNNOTICED * self._usual_seconds / cost.seconds_each)
        return max(LEAST_LOCAL_TOKENS, int(tokens))

    def seconds_for(self, tokens: int) -> float:
        """How long so many prompt tokens would take. Until any were timed, that is for ever."""
        return tokens * self._in_any_step.seconds_each

    def note(self, step: StepInput, seconds: float) -> None:
        tokens = step.prompt_tokens
        if tokens <= len(step.prefill_spans):
            # A prompt's last token costs what a stream's does.
            usual = self._usual_seconds or seconds
            self._usual_seconds = _MEMORY * usual + (1 - _MEMORY) * seconds
        elif step.prefill_spans.start:
            self._beside_streams.note(tokens, seconds - self._usual_seconds)
            self._in_any_step.note(tokens, seconds - self._usual_seconds)
        else:
            self._in_any_step.note(tokens, seconds)
