"""Where a CPU step's time goes, and how near that is to what the machine can do.

python -m benchmarks.kernels [MODEL [QUANTIZATION]]

Each kind of operation is timed by running the step's program with only those in it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numba
import numpy as np
import torch

from baton.engine.cores import CoreShare, usable_cores
from baton.engine.hub import find_model
from baton.engine.kernels.cpu import program
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT
from baton.engine.kernels.cpu.team import Team
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.engine.runner.batch import Batch, Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from baton.worker.settings import DEFAULT_MODEL

CORES = usable_cores()
# sequences, tokens of each, tokens before them, threads
STEPS = [
    (1, 1, 192, CORES),
    (4, 1, 1072, CORES),
    (8, 1, 320, CORES),
    (16, 1, 320, CORES),
    (4, 1, 256, 1),
    (8, 1, 320, 1),
    (1, 256, 0, CORES),
    (1, 256, 0, 1),
    (1, 256, 640, 1),
]
KINDS = {"products": [program.MATMUL, program.ROUTINE], "attention": [program.ATTEND, program.ATTEND_IN_PANELS]}
_SECONDS, READ_BYTES, SIDE = 6, 512 << 20, 2048


def in_turn(works: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median seconds. They take turns, since a shared machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in works}
    end = time.perf_counter() + _SECONDS
    while time.perf_counter() < end or len(times["step"]) < 5:
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


@numba.njit(nogil=True)
def read_all(words: np.ndarray) -> int:
    """From eight places in turn, which is faster than from one."""
    total, part = 0, len(words) // 8
    for i in range(part):
        for stream in range(8):
            total += words[stream * part + i]
    return total


def machine_limits(pool: ThreadPoolExecutor, threads: int) -> dict[str, Callable[[], object]]:
    """On each thread: reading `READ_BYTES` of memory, and torch's fastest product of two squares."""
    memory = [Arena().take(READ_BYTES // 8, torch.int64).fill_(1).numpy() for _ in range(threads)]
    squares = [torch.randn(SIDE, SIDE).to(torch.bfloat16 if HAS_BFLOAT16_DOT else torch.float32)] * threads
    return {
        "read": lambda: list(pool.map(read_all, memory)),
        "multiply": lambda: list(pool.map(torch.mm, squares, squares)),
    }


def run_only(engine: Engine, batch: Batch, codes: list[int]) -> None:
    run = Team.run
    with patch.object(Team, "run", lambda team, ops, *rest: run(team, ops[np.isin(ops["code"], codes)], *rest)):
        engine.run_batch(batch)


def main() -> None:
    folder = find_model(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)
    config, cores = read_config(folder / "config.json", *sys.argv[2:3]), CoreShare(CORES)
    engine = Engine(config, SafetensorsWeights(folder), EngineSettings(device="cpu", kv_cache_tokens=8192), cores)
    engine.store.write(range(engine.pages), [memoryview(b"\x3c" * engine.store.page_bytes)] * engine.pages)
    pool = ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=[1])
    limits = {threads: machine_limits(pool, threads) for threads in (1, CORES)}
    bytes_a_weight = config.weight_bytes(1, engine.layout.dtype.itemsize) / config.parameters
    head = config.vocab_size * config.hidden
    layers = config.parameters - head * (1 if config.tied_embeddings else 2)
    print("sequences x tokens, context, threads: step = products + attention + the rest; the limit and its share")
    for sequences, tokens, context, cores.cores in STEPS:
        blocks, drawn = engine.layout.pages_for(context + tokens), int(tokens == 1)
        tables = np.arange(sequences * blocks, dtype=np.int32).reshape(sequences, -1)
        batch = make_batch([Span([1000] * tokens, context, pages, drawn) for pages in tables], engine.layout.page_size)
        parts = {kind: partial(run_only, engine, batch, codes) for kind, codes in KINDS.items()}
        times = in_turn({"step": partial(engine.run_batch, batch), **parts, **limits[cores.cores]})
        # A prompt's step stops at the last layer's KV.
        weights = layers + head if drawn else layers * (config.layers - 1) / config.layers
        attention = 2 * config.layers * config.heads * config.head_dim * (context + tokens / 2)
        moved = weights * bytes_a_weight + sequences * blocks * engine.layout.page_bytes
        bandwidth, operations = (
            cores.cores * READ_BYTES / times["read"],
            cores.cores * 2 * SIDE**3 / times["multiply"],
        )
        least = max(moved / bandwidth, 2 * sequences * tokens * (weights + attention) / operations)
        step, products, attending = (1e3 * times[kind] for kind in ("step", *KINDS))
        print(
            f"{sequences:3} x {tokens:3}, {context:4}, {cores.cores}: {step:6.1f} ms = {products:6.1f} + "
            f"{attending:5.1f} + {step - products - attending:4.1f}; {1e3 * least:6.1f} ms, {least / times['step']:.0%}"
            f", at {bandwidth / 1e9:.1f} GB/s and {operations / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main()
