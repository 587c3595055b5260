"""Trying a constraint's grammar a byte at a time, and running the router's door for grammars."""

import asyncio
import json
import random
from contextlib import contextmanager, suppress

import numpy as np
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.router.grammar.constraint import json_constraint

BACKTRACKS = {"pattern": r"^(a|aa)+\1b$"}, json.dumps("a" * 99 + "cb")
"""A schema and a reply that take years to validate."""

_BYTES = LLTokenizer("byte")
_WEIGHTS = dict.fromkeys(range(128), 1.0) | dict.fromkeys(b'"]},', 12.0) | dict.fromkeys(b"@.:-e", 4.0)
_WEIGHTS[_BYTES.eos_token] = 5.0


class Grammar:
    """The grammar of a JSON schema."""

    def __init__(self, schema):
        constraint = json_constraint("schema", schema)
        self.unenforced = constraint.unenforced
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(_BYTES, f"start: {constraint.rule}", log_level=0, limits=limits)
        assert not self._start.is_error(), self._start.get_error()

    def accepts(self, text):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def wander(self, seed, limit=2000):
        """Return what a model writes that picks allowed bytes at random, or None if it passes `limit`."""
        matcher, pick, written = self._start.deep_copy(), random.Random(seed), bytearray()
        while len(written) < limit:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), f"a dead end after {written}: {matcher.get_error()}"
            allowed = np.flatnonzero(mask).tolist()
            (token,) = pick.choices(allowed, [_WEIGHTS.get(token, 0.05) for token in allowed])
            if token == _BYTES.eos_token:
                return written.decode()
            assert matcher.consume_token(token), matcher.get_error()
            written.append(token)
        return None


@contextmanager
def door_loop():
    """Give a function that runs coroutines on one loop, and end the processes that they started."""
    before = set(psutil.Process().children())
    with asyncio.Runner() as runner:
        try:
            yield runner.run
        finally:
            for process in set(psutil.Process().children()) - before:
                with suppress(psutil.NoSuchProcess):  # The door ends those whose question was cancelled.
                    process.kill()
            runner.run(asyncio.sleep(0.1))
