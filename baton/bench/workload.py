"""What is asked: each request's lengths, and which parts of its prompt it shares with others."""

import hashlib
import random
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from baton.bench.trace import BLOCK_TOKENS, TraceLine


@dataclass(frozen=True)
class Request:
    """A recipe for one request. Blocks with the same id get the same tokens."""

    input_length: int
    output_length: int
    blocks: Sequence[tuple[int, int]]
    """The id and length of each part of the prompt. What lies beyond `input_length` is not sent."""
    seconds: float = 0.0
    """When the request came in its trace, counted from the trace's first one."""
    pace: float = 1.0
    """At a given rate, the wait after it is divided by this."""
    turns: int = 1
    """Each turn adds a prompt and a reply of these lengths to all that came before."""

    def prompt(self, salt: str, alphabet: range) -> list[int]:
        """Make the tokens, which for a whole trace would take gigabytes to keep.

        Prompts with different salts share no prefix.
        """
        noise = b"".join(_noise(f"{salt}/{id}", length) for id, length in self.blocks)
        numbers = np.frombuffer(noise, "<u4", self.input_length)
        tokens: list[int] = (numbers % len(alphabet) + alphabet.start).tolist()
        return tokens

    def follow_up(self, turn: int) -> "Request":
        """Return what a later turn adds to the prompt: as much as the first, without the prefix."""
        id, length = self.blocks[-1]
        return Request(length, self.output_length, [(id + (turn << 32), length)])

    def cut_to(self, context: int) -> "Request":
        """Return the request shortened to fit `context`.

        The reply is cut first, but not below half the context. Then the prompt loses its end, which
        is the part that it shares least.
        """
        output_length = min(self.output_length, max(context - self.input_length, context // 2))
        input_length = min(self.input_length, context - output_length)
        return replace(self, input_length=input_length, output_length=output_length)


def _noise(key: str, tokens: int) -> bytes:
    """Return four bytes for each token. The same key always gives the same bytes."""
    return hashlib.shake_128(key.encode()).digest(4 * tokens)


def of_shape(
    count: int, phases: Sequence[tuple[int, int, float]], prefix: int, spread: float, seed: int
) -> list[Request]:
    """Make requests whose lengths vary evenly by up to `spread` of themselves.

    A phase is a prompt's length, a reply's length and a pace. Each gets requests in proportion to
    its pace, so all last equally long. The shared prefix comes on top of the prompt's length.
    """
    pick = random.Random(f"{seed}/lengths")
    ends = list(accumulate(pace for _, _, pace in phases))

    def near(length: int) -> int:
        return max(1, round(length * pick.uniform(1 - spread, 1 + spread)))

    requests = []
    for id in range(1, count + 1):
        input_length, output_length, pace = phases[bisect(ends, (id - 0.5) / count * ends[-1])]
        own = near(input_length)
        blocks = [(0, prefix), (id, own)]
        requests.append(Request(prefix + own, near(output_length), blocks, pace=pace))
    return requests


def of_trace(trace: Sequence[TraceLine]) -> list[Request]:
    return [
        Request(
            line["input_length"],
            max(1, line["output_length"]),
            [(id, BLOCK_TOKENS) for id in line["hash_ids"]],
            (line["timestamp"] - trace[0]["timestamp"]) / 1000,
        )
        for line in trace
    ]
