"""Whether a router stays up, small and quick while its clients misbehave. It needs Linux.

python -m benchmarks.router.flood

It starts a `baton router` with default flags, 1 GB of memory and 1,024 files, on loopback, with stand-in workers.
Another process sends the load. Times are those of a new short request and of /live, each on a new connection.
"""

import asyncio
import multiprocessing
import re
import resource
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop

from baton.engine.hub import find_model
from baton.router.settings import RouterSettings
from baton.transport.links.listener import allow_many_connections
from baton.worker.settings import DEFAULT_MODEL
from benchmarks.router.__main__ import CHAT, COMPLETIONS, ENDLESS, Router, cpu_seconds, flowing, request, role
from benchmarks.router.stand_in import PROSE, StandIn

MEMORY_CAP = 10**9
FILES = 1024
STREAMS = 50
ANSWER_SECONDS = 2.0
UPLOAD_BYTES = 11_000_000
HOLD_SECONDS = 3.0
"""A silent connection or an unfinished upload is kept this long, unless the router ends it."""
LIVE = b"GET /live HTTP/1.1\r\nhost: test\r\n\r\n"


@dataclass(frozen=True)
class Load:
    silent: int
    uploads: int
    prompts: int
    prompt_bytes: int = 15_000_000


@dataclass(frozen=True)
class Figures:
    peak_mib: float
    slowest: float


async def send(port: int, data: bytes, patience: float, turn: asyncio.Semaphore | None = None) -> str:
    """Send `data` until an answer comes, and return its status, or what happened in its place."""
    try:
        async with turn or nullcontext():
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return "not connected"
    answer = asyncio.create_task(reader.readline())
    with suppress(OSError, RuntimeError):
        for start in range(0, len(data), 1 << 16):
            if answer.done():
                break
            writer.write(data[start : start + (1 << 16)])
            await writer.drain()
            await asyncio.sleep(0)
    try:
        return (await asyncio.wait_for(answer, patience))[9:12].decode() or "closed"
    except TimeoutError:
        return "kept"
    except OSError:
        return "closed"
    finally:
        writer.transport.abort()


async def flood(port: int, load: Load) -> dict[str, dict[str, int]]:
    text = (PROSE * (load.prompt_bytes // len(PROSE) + 1))[: load.prompt_bytes]
    prompt = request(COMPLETIONS, 1, text)
    upload = prompt[:UPLOAD_BYTES]
    files = asyncio.Semaphore(5000)  # This process has a limit on open files too.
    turn = asyncio.Semaphore(64)  # Opening all at once would stall it, and make its uploads silent too.

    async def stay_silent() -> str:
        async with files:
            return await send(port, b"", HOLD_SECONDS, turn)

    kinds = {
        "uploads": asyncio.gather(*(send(port, upload, HOLD_SECONDS, turn) for _ in range(load.uploads))),
        "prompts": asyncio.gather(*(send(port, prompt, 60, turn) for _ in range(load.prompts))),
        "silent": asyncio.gather(*(stay_silent() for _ in range(load.silent))),
    }
    return {kind: dict(Counter(await outcomes)) for kind, outcomes in kinds.items()}


def run_flood(port: int, load: Load) -> dict[str, dict[str, int]]:
    allow_many_connections()
    return uvloop.run(flood(port, load))


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def verdict(claim: str, holds: bool) -> bool:
    print(f"{'PASS' if holds else 'FAIL'}  {claim}", flush=True)
    return holds


async def meet(load: Load, pool: ProcessPoolExecutor, verdicts: list[bool]) -> Figures:
    print(f"== {load}", flush=True)
    worker = StandIn(find_model(DEFAULT_MODEL, with_weights=False))
    with closing(worker), role("router", f"--workers={worker.addresses}") as (process, port):
        process.rlimit(resource.RLIMIT_NOFILE, (FILES, FILES))
        process.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        router = Router(process, port)
        await router.wait_ready()
        await router.open_streams(request(CHAT, ENDLESS), STREAMS)
        idle, started = peak_mib(process.pid), time.monotonic()
        cpu = cpu_seconds(process)
        waits, statuses = [], Counter[str]()
        flooding = asyncio.get_running_loop().run_in_executor(pool, run_flood, port, load)
        # This ends only once the client has read every token that the worker sent.
        async with flowing(router, worker, 20 * STREAMS):
            while not flooding.done():
                for asked in (request(CHAT, 1), LIVE):
                    sent = time.monotonic()
                    statuses[await send(port, asked, 30)] += 1
                    waits.append(time.monotonic() - sent)
                    worker.tokens_sent -= asked is not LIVE  # The streams' tally never sees this token.
                await asyncio.sleep(0.1)
        peak, budget = peak_mib(process.pid), RouterSettings().request_memory
        print(f"{time.monotonic() - started:.0f} s, {cpu_seconds(process) - cpu:.1f} s of its CPU: {await flooding}")
        print(f"memory: {idle:.0f} MiB idle, {peak:.0f} MiB at the peak")
        print(f"{dict(statuses)} after {1000 * statistics.median(waits):.0f} ms, at worst {1000 * max(waits):.0f} ms")
        print(f"{router.tally.tokens:,} tokens, with a longest gap of {1000 * router.tally.longest_gap:.0f} ms")
        running = not any(connection.ended.done() for connection in router.connections)
        verdicts += [
            verdict("it stays up", await send(port, LIVE, 30) == "200"),
            verdict(f"it grows by less than its budget of {budget} MiB", peak - idle < budget),
            verdict("running streams lose no token", running),
            verdict("all are answered within 2 s", set(statuses) == {"200"} and max(waits) < ANSWER_SECONDS),
        ]
        await router.hang_up()
    return Figures(peak, max(waits))


async def main() -> bool:
    verdicts: list[bool] = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        once = await meet(Load(5000, 200, 20), pool, verdicts)
        tenfold = await meet(Load(50_000, 2000, 200), pool, verdicts)
        flat = tenfold.peak_mib < 1.25 * once.peak_mib and tenfold.slowest < ANSWER_SECONDS
        verdicts.append(verdict("at ten times the load, memory grows by under a quarter, and time holds", flat))
        # Only the tokenizer can tell that these do not fit.
        await meet(Load(0, 0, 20, 5_000_000), pool, verdicts)
    return all(verdicts)


if __name__ == "__main__":
    print(__doc__.split("\n\n")[-1])
    raise SystemExit(not uvloop.run(main()))
