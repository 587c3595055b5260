"""How much of a long prompt's transfer hides behind its prefill, on each transport.

python -m benchmarks.overlap [MODEL]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from baton.engine.hub import find_model
from baton.worker.settings import DEFAULT_MODEL
from tests.support.isolation import leave_the_network
from tests.support.roles import Roles

PROMPT_TOKENS = 2048
ROUNDS = 5


def record(path: Path, role: str) -> None:
    """In a worker's process: note when steps start and end, and when pages have been verified."""
    from baton.engine.runner.runner import Runner
    from baton.transport.handoff.receiver import Receiver

    notes, launch, verify = path.open("a", buffering=1), Runner.launch, Receiver._landed

    def timed_launch(runner: Runner, step: Any, on_output: Callable[[Any], None]) -> None:
        def timed_output(output: Any) -> None:
            notes.write(f"{role}-end {time.monotonic()} 0\n")
            on_output(output)

        notes.write(f"{role}-start {time.monotonic()} 0\n")
        launch(runner, step, timed_output)

    def timed_verify(receiver: Receiver, pages: int) -> None:
        verify(receiver, pages)
        notes.write(f"arrived {time.monotonic()} {pages}\n")

    Runner.launch, Receiver._landed = timed_launch, timed_verify


def measure(model: Path, transport: str, folder: Path) -> None:
    notes, rounds = folder / "notes", []
    roles = Roles(model, folder)
    secret = {"cluster_secret": "a secret for the benchmark"}
    roles.flags = {"transport": transport, "kv_cache_tokens": 2 * PROMPT_TOKENS, **secret}
    try:
        workers = [roles.worker(f"{role}-0", fault=partial(record, notes, role)) for role in ("prefill", "decode")]
        api = roles.router(*workers, **secret).api
        for first in range(100, 100 + ROUNDS):  # Each prompt starts differently, so none is cached.
            notes.write_text("")
            api.complete(list(range(first, first + PROMPT_TOKENS)), max_tokens=1)
            events = [
                (kind, float(at), int(pages)) for kind, at, pages in map(str.split, notes.read_text().splitlines())
            ]
            times = {name: [at for kind, at, _ in events if kind == name] for name, *_ in events}
            start, end = times["prefill-start"][0], times["prefill-end"][-1]
            early = sum(pages for _, at, pages in events if at <= end) / sum(pages for *_, pages in events)
            rounds.append((end - start, early, times["decode-start"][0] - end))
    finally:
        for role in roles.started:
            role.kill()
    prefill, early, delay = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{transport:9} prefill {prefill:.2f} s; {early:.0%} of the bytes arrived before it ended; "
        f"decode started {1000 * delay:.1f} ms later ({delay / prefill:.2%})"
    )


def main() -> None:
    model = find_model(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)
    leave_the_network()
    for transport in ("shm", "zmq", "mooncake"):
        with tempfile.TemporaryDirectory() as folder:
            measure(model, transport, Path(folder))


if __name__ == "__main__":
    main()
