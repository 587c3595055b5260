"""What a worker's steps have lately cost, by which it weighs computing against the alternatives."""

import math

from baton.engine.step import StepInput

LEAST_LOCAL_TOKENS = 16
"""A repeated prompt lacks at most a page, so this many are always too few for a hand-off."""

_MEMORY = 0.8
"""Each measurement keeps this much of its weight at the next."""
_UNNOTICED = 0.5
"""A step may grow by this fraction. That is less than a hand-off's copies cost a CPU's streams."""


class StepCosts:
    """Owns the time of a step without prompt chunks, and what each prompt token adds to it."""

    def __init__(self) -> None:
        self._usual_seconds = 0.0
        self._extra_seconds = self._prompt_tokens = 0.0
        self._largest_chunk = 0.0

    @property
    def unnoticed_tokens(self) -> int:
        """How many prompt tokens a step can take without its streams noticing."""
        # A measurement says little of chunks that are much larger.
        tokens = 2 * self._largest_chunk
        if self._extra_seconds > 0:
            tokens = min(tokens, _UNNOTICED * self._usual_seconds / self.seconds_for(1))
        return max(LEAST_LOCAL_TOKENS, int(tokens))

    def seconds_for(self, tokens: int) -> float:
        """How long so many prompt tokens would take. Until any were timed, that is for ever."""
        if not self._prompt_tokens:
            return math.inf
        return tokens * max(0.0, self._extra_seconds) / self._prompt_tokens

    def note(self, step: StepInput, seconds: float) -> None:
        tokens = step.prompt_tokens
        if tokens <= len(step.prefill_spans):
            # A prompt's last token costs what a stream's does.
            usual = self._usual_seconds or seconds
            self._usual_seconds = _MEMORY * usual + (1 - _MEMORY) * seconds
            return
        has_streams = step.prefill_spans.start > 0
        extra = seconds - self._usual_seconds if has_streams else seconds
        self._extra_seconds = _MEMORY * self._extra_seconds + extra
        self._prompt_tokens = _MEMORY * self._prompt_tokens + tokens
        self._largest_chunk = max(_MEMORY * self._largest_chunk, tokens)
