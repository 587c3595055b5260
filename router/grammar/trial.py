"""The process in which `GrammarDoor` runs what a schema could hang or crash.

It has limits on time, memory and stack. Its argument names its job: "compile" or "validate". Each
line of input is that job's arguments as a JSON array. Each line of output is a JSON string: what is
wrong with the grammar or the reply, or "". It is null if a reply could not be validated.
"""

import json
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 3
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = {"compile": 1 << 20, "validate": 64 << 20}
"""A decode worker's threads have far more, so a grammar that compiles here cannot overflow them."""
_VALIDATOR_FRAMES = 20_000
"""The validator takes about ten for each level of a reply's nesting."""


def _compile(tokenizer: LLTokenizer, grammar: str) -> str:
    error = LLMatcher.validate_grammar(grammar)
    # Some grammars compile, and then match nothing. One that names token ids, as in <[7]>,
    # cannot be tried for that without the model's own tokenizer.
    if not error and "<[" not in grammar:
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        error = matcher.get_error().partition("\n")[0]
        error = error.replace("NoExtensionBias", "nothing can match it")
    return error[:2000]


def _validator() -> Callable[..., str | None]:
    # Only this job's processes spend the time that importing jsonschema takes.
    from baton.router.grammar.schema.validation import find_fault

    def validate(schema: dict[str, Any], text: str) -> str | None:
        try:
            return find_fault(schema, text)
        except Exception:
            return None

    sys.setrecursionlimit(_VALIDATOR_FRAMES)
    return validate


def _serve(job: str) -> None:
    run = partial(_compile, LLTokenizer("byte")) if job == "compile" else _validator()
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # The timer's signal ends the process.
        answer = run(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The process ends when its input does.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES[sys.argv[1]])
    threading.Thread(target=_serve, args=[sys.argv[1]]).start()
