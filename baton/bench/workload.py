"""What is asked: each request's lengths, and which parts of its prompt it shares with others."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from baton.bench.trace import BLOCK_TOKENS, TraceLine


@dataclass(frozen=True)
class Request:
    input_length: int
    output_length: int
    blocks: Sequence[tuple[int, int]]
    """The id and length of each part of the prompt. What lies beyond `input_length` is not sent."""
    seconds: float = 0.0
    """When its trace sent it."""

    def prompt(self, salt: str, alphabet: range) -> list[int]:
        """Made on demand, since a long trace's tokens take gigabytes. Two salts share no prefix."""
        noise = b"".join(hashlib.shake_128(f"{salt}/{id}".encode()).digest(4 * length) for id, length in self.blocks)
        tokens: list[int] = (np.frombuffer(noise, "<u4", self.input_length) % len(alphabet) + alphabet.start).tolist()
        return tokens

    def cut_to(self, context: int) -> "Request":
        """The prompt loses its end, which is the least shared. The reply gives way only down to half the context."""
        output_length = min(self.output_length, max(context - self.input_length, context // 2))
        return replace(self, input_length=min(self.input_length, context - output_length), output_length=output_length)


def of_shape(count: int, input_length: int, output_length: int, prefix: int, spread: float, seed: int) -> list[Request]:
    """Lengths vary evenly by up to `spread` of themselves. The shared prefix comes on top of `input_length`."""
    pick = random.Random(f"{seed}/lengths")

    def near(length: int) -> int:
        return max(1, round(length * pick.uniform(1 - spread, 1 + spread)))

    lengths = [(near(input_length), near(output_length)) for _ in range(count)]
    return [Request(prefix + own, reply, [(0, prefix), (id, own)]) for id, (own, reply) in enumerate(lengths, 1)]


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
