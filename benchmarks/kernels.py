"""Where a CPU step's time goes, and how near that is to what the machine can do.

python -m benchmarks.kernels [MODEL]

Each kind of operation is timed by running the step's program with only those in it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from baton.flags import DEFAULT_MODEL
from engine.batch import Span, make_batch
from engine.config import read_config
from engine.cores import CoreShare, usable_cores
from engine.engine import Engine
from engine.hub import find_model
from engine.kernels.cpu import program
from engine.kernels.cpu.memory import Arena
from engine.kernels.cpu.target import HAS_BFLOAT16_DOT
from engine.kernels.cpu.team import Team
from engine.settings import EngineSettings
from engine.weights import SafetensorsWeights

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
KINDS = {"products": [program.MATMUL], "attention": [program.ATTEND, program.ATTEND_IN_PANELS]}


def seconds(work: Callable[[], object], least: float = 0.5) -> float:
    work()
    times: list[float] = []
    while sum(times) < least or len(times) < 3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@numba.njit(nogil=True)
def read_all(words: np.ndarray) -> int:
    """From eight places in turn, which is faster than from one."""
    total, part = 0, len(words) // 8
    for i in range(part):
        for stream in range(8):
            total += words[stream * part + i]
    return total


def machine_limits(threads: int) -> tuple[float, float]:
    """Bytes a second read from memory, and operations a second in torch's fastest matrix product."""
    memory = [Arena().take(64 << 20, torch.int64).fill_(1).numpy() for _ in range(threads)]
    squares = [torch.randn(1024, 1024).to(dtype) for dtype in (torch.float32, torch.bfloat16)[: 1 + HAS_BFLOAT16_DOT]]
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=[1]) as pool:
        reading = seconds(lambda: list(pool.map(read_all, memory)))
        products = [seconds(lambda x=x: list(pool.map(torch.mm, [x] * threads, [x] * threads))) for x in squares]
    return threads * memory[0].nbytes / reading, threads * 2 * 1024**3 / min(products)


def main() -> None:
    folder = find_model(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)
    config, cores, run = read_config(folder / "config.json"), CoreShare(CORES), Team.run
    engine = Engine(config, SafetensorsWeights(folder), EngineSettings(device="cpu", kv_cache_tokens=8192), cores)
    engine.store.write(range(engine.pages), [memoryview(b"\x3c" * engine.store.page_bytes)] * engine.pages)
    limits = {threads: machine_limits(threads) for threads in (1, CORES)}
    for threads, (bandwidth, operations) in limits.items():
        print(f"{threads} threads read {bandwidth / 1e9:.1f} GB/s and multiply at {operations / 1e9:.0f} GFLOP/s")
    head = config.vocab_size * config.hidden
    layers = config.parameters - head * (1 if config.tied_embeddings else 2)
    print("sequences x tokens, context, threads: step = products + attention + the rest; the limit and its share")
    for sequences, tokens, context, cores.cores in STEPS:
        blocks, drawn = engine.layout.pages_for(context + tokens), int(tokens == 1)
        tables = np.arange(sequences * blocks, dtype=np.int32).reshape(sequences, -1)
        batch = make_batch([Span([1000] * tokens, context, pages, drawn) for pages in tables], engine.layout.page_size)
        times = {"step": seconds(lambda batch=batch: engine.run_batch(batch))}
        for kind, codes in KINDS.items():
            Team.run = lambda team, ops, *rest, codes=codes: run(team, ops[np.isin(ops["code"], codes)], *rest)
            times[kind] = seconds(lambda batch=batch: engine.run_batch(batch))
        Team.run = run
        # A prompt's step stops at the last layer's KV.
        weights = layers + head if drawn else layers * (config.layers - 1) / config.layers
        attention = 2 * config.layers * config.heads * config.head_dim * (context + tokens / 2)
        moved = weights * engine.layout.dtype.itemsize + sequences * blocks * engine.layout.page_bytes
        bandwidth, operations = limits[cores.cores]
        least = max(moved / bandwidth, 2 * sequences * tokens * (weights + attention) / operations)
        step, products, attending = (1e3 * times[kind] for kind in ("step", *KINDS))
        print(
            f"{sequences:3} x {tokens:3}, {context:4}, {cores.cores}: {step:6.1f} ms = {products:6.1f} + "
            f"{attending:5.1f} + {step - products - attending:4.1f}; {1e3 * least:6.1f} ms, {least / times['step']:.0%}"
        )


if __name__ == "__main__":
    main()
