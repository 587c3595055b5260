"""What a worker's steps cost, and the work that it has. Routers predict from these two.

    seconds of a step = step + stream × streams  + context × the streams' tokens so far
                             + token  × prompt tokens + pair × pairs that those attend to

A *pair* is a prompt token and one of the tokens before it, so a late chunk costs more than an early.
"""

import math
import operator

from msgspec import Struct
from msgspec.structs import astuple

_DEFAULT_GAP_STEPS = 4
"""Without --target-itl, a gap may be this many steps of a stream that has the worker to itself."""
_LEAST_FOR_PROMPTS = 0.1
"""Prompts may add this share to a step even if its streams leave no time, so they do end."""
_LEAST_FOR_PROMPTS_BY_DEFAULT = 0.5
"""Without --target-itl nobody has asked for more than no stall, so prompts get this share."""


def pairs_in(tokens: int, start: int) -> int:
    """How many pairs a chunk of prompt tokens has, if its first is at position `start`."""
    return tokens * start + tokens * tokens // 2


class Load(Struct, frozen=True):
    """The work that a worker has taken on, whether it runs yet or not."""

    streams: int = 0
    context: int = 0
    """The streams have this many tokens so far, in all."""
    prompts: int = 0
    prompt_tokens: int = 0
    """The worker itself has yet to compute this many tokens of those prompts."""
    pairs: int = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.streams + other.streams,
            self.context + other.context,
            self.prompts + other.prompts,
            self.prompt_tokens + other.prompt_tokens,
            self.pairs + other.pairs,
        )

    def __sub__(self, other: "Load") -> "Load":
        return Load(*map(operator.sub, astuple(self), astuple(other)))

    @classmethod
    def of_prompt(cls, length: int, cached: int) -> "Load":
        tokens = max(0, length - cached)
        return cls(prompts=1, prompt_tokens=tokens, pairs=pairs_in(tokens, cached))


NO_LOAD = Load()


class Costs(Struct, frozen=True):
    """The seconds that each of these adds to a step."""

    step: float
    stream: float
    context: float
    token: float
    pair: float
    moved_token: float = 0.0
    """The seconds that a token's KV takes to come from another worker."""
    overrun: float = 1.25
    """Hardly any step takes longer than predicted by more than this factor."""
    is_settled: bool = True
    """Whether enough steps were timed to tell it from its peers. A first step is often cold."""

    def of_streams(self, streams: int, context: int) -> float:
        """How long a step takes that has no prompt tokens."""
        return self.step + self.stream * streams + self.context * context

    def of_prompts(self, tokens: int, pairs: int) -> float:
        """How much prompt tokens add to the steps that they are in."""
        return self.token * tokens + self.pair * pairs

    def tokens_within(self, seconds: float, start: int) -> int:
        """How many tokens of a prompt, from position `start` on, add at most so many seconds."""
        if seconds <= 0:
            return 0
        first = self.token + self.pair * start
        # This solves first * n + pair * n * n / 2 = seconds, in the form that holds for pair = 0 too.
        return int(2 * seconds / (first + math.sqrt(first * first + 2 * self.pair * seconds)))

    def gap(self, target: float | None) -> float:
        """The longest gap between two tokens that is within the target, or else the default."""
        return target or _DEFAULT_GAP_STEPS * self.of_streams(1, 0)

    def longest_step(self, target: float | None) -> float:
        """The longest step that may be planned, if it is to stay within the gap's target."""
        return self.gap(target) / self.overrun

    def room_for_prompts(self, streams_seconds: float, target: float | None) -> float:
        """How many seconds prompts may add to a step whose streams take so long."""
        left = self.longest_step(target) - streams_seconds
        least = _LEAST_FOR_PROMPTS if target else _LEAST_FOR_PROMPTS_BY_DEFAULT
        return max(left, least * streams_seconds)


GUESSED_COSTS = Costs(step=0.01, stream=0.0005, context=0.0, token=0.0005, pair=0.0)
"""These stand in until a step has been timed. While all workers have them, only ratios matter."""
