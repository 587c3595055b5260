"""Learning what a worker's steps cost, from the steps that it runs anyway."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from baton.engine.step import StepInput
from baton.protocol.costs import GUESSED_COSTS, Costs, pairs_in

LEAST_LOCAL_TOKENS = 16
"""A repeated prompt lacks at most a page, so this many are always too few for a hand-off."""

_UNNOTICED = 0.5
"""A step may grow by this fraction. That is less than a hand-off's copies cost a CPU's streams."""
_KEPT_OF_A_SHAPE = 6
"""Timings are kept by the step's rough shape, so that a flood of one shape ousts no other."""
_HALF_WEIGHT_SECONDS = 5.0
"""A timing counts half once the worker has stepped for this long since, and a third at twice that."""
_REFIT_SECONDS = 0.25
_SETTLING_STEPS, _SETTLING_SECONDS = 20, 1.0
_MEMORY = 0.9
"""In a running average, what came before keeps this much of its weight at each new value."""
_OVERRUN_DEVIATIONS = 5
_LEAST_OVERRUN, _MOST_OVERRUN = 1.25, 2.0
_OVERRUN_HALF_LIFE_SECONDS = 20.0
"""One step that is too long makes every stream in it miss, so a bad moment is long remembered."""
_TRANSFER_HALF_LIFE_SECONDS = 120.0
"""Slow transfers are forgotten in time, since routers would plan no more that could correct them."""
_WEIGHT_OF_GUESS = 0.003
_RIDGE = np.array([0.0, 1e-4, 1e-3, 0.0, 1e-3])
"""Each term's ridge penalty. Where timings cannot tell terms apart, the least penalized gets the cost."""


class StepCosts:
    """Owns the timings of recent steps and transfers, and the `Costs` that fit them best."""

    def __init__(self, cheap_step_tokens: int) -> None:
        self.measured: Costs | None = None
        self._cheap_step_tokens = cheap_step_tokens
        self._timings: dict[tuple[int, int, int], deque[tuple[float, ...]]] = {}
        self._stepped_seconds = self._refit_at = 0.0
        self._steps = 0
        self._streams_seconds = 0.0
        self._largest_chunk = 0
        self._ratio, self._deviation = 1.0, 0.05
        """Steps with prompts have taken so many times their prediction, give or take so much."""
        self._overrun = _LEAST_OVERRUN
        self._moved_tokens = self._moving_seconds = 0.0

    @property
    def costs(self) -> Costs:
        return self.measured or GUESSED_COSTS

    @property
    def unnoticed_tokens(self) -> int:
        """How many prompt tokens a step can take without its streams noticing."""
        return max(LEAST_LOCAL_TOKENS, self.tokens_within(_UNNOTICED * self._streams_seconds, 0))

    def tokens_within(self, seconds: float, start: int) -> int:
        """As in `Costs`, but with no trust in chunks far larger than any that has been timed."""
        trusted = max(LEAST_LOCAL_TOKENS, 2 * self._largest_chunk)
        return min(trusted, self.costs.tokens_within(seconds, start))

    def seconds_for(self, tokens: int) -> float:
        """How long so many prompt tokens would take. Until any were timed, that is for ever."""
        if not self._largest_chunk:
            return math.inf
        steps = math.ceil(tokens / self._largest_chunk)
        return steps * self.costs.step + self.costs.of_prompts(tokens, pairs_in(tokens, 0))

    def note_transfer(self, tokens: int, seconds: float) -> None:
        self._moved_tokens = _MEMORY * self._moved_tokens + tokens
        self._moving_seconds = _MEMORY * self._moving_seconds + seconds

    def note(self, step: StepInput, seconds: float) -> None:
        if seconds <= 0:
            return
        streams, context, tokens, pairs = _terms(step)
        self._streams_seconds = self.costs.of_streams(streams, context)
        if tokens and streams:
            self._note_error(seconds, self._streams_seconds + self.costs.of_prompts(tokens, pairs))
        self._largest_chunk = max(self._largest_chunk, tokens)
        self._moving_seconds *= 0.5 ** (seconds / _TRANSFER_HALF_LIFE_SECONDS)
        self._steps += 1
        self._stepped_seconds += seconds

        length = (context + pairs) // (streams + tokens)
        shape = (streams.bit_length(), tokens.bit_length(), length.bit_length() // 2)
        timings = self._timings.setdefault(shape, deque(maxlen=_KEPT_OF_A_SHAPE))
        timings.append((1, streams, context, tokens, pairs, seconds, self._stepped_seconds))
        if len(timings) == 1 or self._stepped_seconds >= self._refit_at:
            self._refit_at = self._stepped_seconds + _REFIT_SECONDS
            self.measured = self._fit()

    def _note_error(self, seconds: float, predicted: float) -> None:
        ratio = min(seconds / predicted, _MOST_OVERRUN)
        self._deviation += (1 - _MEMORY) * (abs(ratio - self._ratio) - self._deviation)
        self._ratio += (1 - _MEMORY) * (ratio - self._ratio)
        lately = self._ratio + _OVERRUN_DEVIATIONS * self._deviation
        remembered = 1 + (self._overrun - 1) * 0.5 ** (seconds / _OVERRUN_HALF_LIFE_SECONDS)
        self._overrun = min(max(lately, remembered, _LEAST_OVERRUN), _MOST_OVERRUN)

    def _fit(self) -> Costs:
        rows = np.array([timing for timings in self._timings.values() for timing in timings])
        terms, seconds, at = rows[:, :5], rows[:, 5], rows[:, 6]
        # Errors count relative to the step's time. That also keeps a hiccup from counting much.
        weights = seconds**-2 / (1 + (self._stepped_seconds - at) / _HALF_WEIGHT_SECONDS)
        has_prompt = terms[:, 3] > 0
        if has_prompt.all() or not has_prompt.any():
            # One kind of step leaves the other's cost open. So we add a weak guess, which is that
            # a step takes about as long as a few tokens add to it.
            terms = np.vstack([terms, [1, 0, 0, -self._cheap_step_tokens, 0]])
            seconds = np.append(seconds, 0)
            weights = np.append(weights, _WEIGHT_OF_GUESS * weights.max())
        step, stream, context, token, pair = _least_squares(terms, seconds, weights)
        return Costs(
            step=max(step, 1e-6),
            stream=stream,
            context=context,
            token=max(token, 1e-9),
            pair=pair,
            moved_token=self._moving_seconds / max(1.0, self._moved_tokens),
            overrun=self._overrun,
            is_settled=self._steps >= _SETTLING_STEPS
            and self._stepped_seconds >= _SETTLING_SECONDS,
        )


def _terms(step: StepInput) -> tuple[int, int, int, int]:
    """Count a step's streams, their context, its prompt tokens and their pairs."""
    starts, lengths = step.model.starts, step.model.lengths
    streams = step.prefill_spans.start
    context = int(starts[:streams].sum())
    tokens = pairs = 0
    for span in step.prefill_spans:
        start = int(starts[span])
        length = int(lengths[span]) - len(step.drafts.get(span, ()))
        if length == 1:  # A prompt's last token costs what a stream's does.
            streams += 1
            context += start
        else:
            tokens += length
            pairs += pairs_in(length, start)
    return streams, context, tokens, pairs


def _least_squares(
    terms: NDArray[np.float64], seconds: NDArray[np.float64], weights: NDArray[np.float64]
) -> list[float]:
    """Fit a cost to each term. None may be negative, so the most negative is dropped in turn."""
    weighted = terms.T * weights
    gram, moments = weighted @ terms, weighted @ seconds
    scale = np.sqrt(gram.diagonal())
    kept = np.flatnonzero(scale)
    while True:
        normalized = gram[np.ix_(kept, kept)] / np.outer(scale[kept], scale[kept])
        found = np.linalg.solve(
            normalized + np.diag(_RIDGE[kept] + 1e-9), moments[kept] / scale[kept]
        )
        if found.min() >= 0:
            break
        kept = np.delete(kept, found.argmin())
    costs = np.zeros(len(scale))
    costs[kept] = found / scale[kept]
    return [float(cost) for cost in costs]
