"""What a router costs.

python -m benchmarks.router [streams] [first_token] [long_prompt] [flat] [lookups] [real_worker]

The router is a real `baton router` with its default flags and the default model's tokenizer, reached over loopback.
But for real_worker, its two workers are a stand-in with no model, which shares this process with the client.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.error
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import psutil
import uvloop

from baton.cli.lifeline import spawn
from baton.cluster import get_json
from baton.engine.hub import find_model
from baton.engine.loading.config import read_json
from baton.transport.links.listener import allow_many_connections, open_listener
from baton.worker.settings import DEFAULT_MODEL
from benchmarks.router.client import Connection, Tally, post
from benchmarks.router.lookups import lookups
from benchmarks.router.stand_in import PROSE, STEP_SECONDS, StandIn

COMPLETIONS, CHAT = ROUTES = "/v1/completions", "/v1/chat/completions"
STREAMS = 1000
TARGET_RATE = 15_000
SECONDS = 2
LONG_PROMPT_TOKENS = 100_000
ENDLESS = 100_000
SHORT_PROMPT = PROSE[:400]
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def request(route: str, max_tokens: int, text: str = SHORT_PROMPT, **more: object) -> bytes:
    prompt = {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}
    return post(route, **prompt | more, max_tokens=max_tokens)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


@contextmanager
def role(*arguments: str) -> Iterator[tuple[psutil.Process, int]]:
    """A process of the `baton` command, and its port."""
    with open_listener("127.0.0.1", 0) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        given = [*arguments, f"--listener-fd={descriptor}"]
        process, lifeline = spawn(given, os.environ, [descriptor], stderr=subprocess.DEVNULL)
    try:
        yield psutil.Process(process.pid), port
    finally:
        process.kill()
        process.wait()
        lifeline.close()


class Router:
    """A running router, and its client."""

    def __init__(self, process: psutil.Process, port: int) -> None:
        self.process = process
        self.tally = Tally()
        self.connections: list[Connection] = []
        self._port = port

    async def wait_ready(self) -> None:
        while True:
            with suppress(urllib.error.HTTPError):
                await self._get("/health")
                break
            await asyncio.sleep(0.1)
        for route in ROUTES:
            await self.ask_in_turn(request(route, 1), 20)

    async def open_streams(self, asked: bytes, count: int) -> None:
        """All at once. It returns when each has its first token."""
        fresh = await asyncio.gather(*(Connection.open(self._port, self.tally) for _ in range(count)))
        self.connections += fresh
        await asyncio.gather(*(connection.ask(asked) for connection in fresh))

    async def ask_in_turn(self, asked: bytes, count: int, pause: float = 0, seconds: float = math.inf) -> list[float]:
        """The seconds to each first token, on one connection. It asks fewer times if `seconds` run out."""
        connection, waits, started = await Connection.open(self._port, self.tally), [], time.monotonic()
        while len(waits) < count and (len(waits) < 2 or time.monotonic() < started + seconds):
            waits.append(await connection.ask(asked))
            await connection.ended
            await asyncio.sleep(random.uniform(0, 2 * pause))
        connection.close()
        return waits

    async def hang_up(self) -> None:
        while self.connections:
            self.connections.pop().close()
        while (await self._get("/cluster"))["in_flight"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _get(self, route: str) -> dict[str, object]:
        return await asyncio.to_thread(get_json, f"http://127.0.0.1:{self._port}{route}", None, 60)

    @contextmanager
    def measuring(self, label: str) -> Iterator[None]:
        tally = self.tally
        tokens, chunks, cpu, started = tally.tokens, tally.chunks, cpu_seconds(self.process), time.monotonic()
        yield
        tokens, chunks, cpu = tally.tokens - tokens, tally.chunks - chunks, cpu_seconds(self.process) - cpu
        rate = tokens / (time.monotonic() - started)
        print(
            f"{label}: {rate:6,.0f} tokens/s, {1e6 * cpu / tokens:4.1f} CPU us and {chunks / tokens:.2f} chunks a token"
        )


@asynccontextmanager
async def on_stand_in() -> AsyncIterator[tuple[Router, StandIn]]:
    worker = StandIn(find_model(DEFAULT_MODEL, with_weights=False))
    with closing(worker), role("router", f"--workers={worker.addresses}") as started:
        router = Router(*started)
        await router.wait_ready()
        gc.freeze()  # or this process's collections would count as the router's pauses
        yield router, worker


@asynccontextmanager
async def flowing(router: Router, worker: StandIn, rate: int) -> AsyncIterator[None]:
    """Tokens flow on the open streams. It ends when the client has counted every one that the worker sent."""
    missing = worker.tokens_sent - router.tally.tokens
    worker.tokens_per_second = rate
    yield
    worker.tokens_per_second = 0
    async with asyncio.timeout(30):
        while worker.tokens_sent - router.tally.tokens != missing:  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def streams() -> None:
    print(f"{STREAMS:,} streams take turns in the stand-in's steps of {1000 * STEP_SECONDS:.0f} ms")
    async with on_stand_in() as (router, worker):
        for route in ROUTES:
            await router.open_streams(request(route, ENDLESS), STREAMS)
            for rate in (TARGET_RATE, 2 * TARGET_RATE):
                with router.measuring(f"{route:20} offered {rate:,}"):
                    async with flowing(router, worker, rate):
                        await asyncio.sleep(SECONDS)
            await router.hang_up()


async def first_token() -> None:
    print("ms from sending a request to reading its first token, which the stand-in gives at once: median, 90%, 99%")
    async with on_stand_in() as (router, worker):
        for count, rate in ((0, 0), (STREAMS, TARGET_RATE)):
            await router.open_streams(request(CHAT, ENDLESS), count)
            async with flowing(router, worker, rate):
                for route in ROUTES:
                    waits = await router.ask_in_turn(request(route, 1), 200, STEP_SECONDS, SECONDS)
                    cuts = statistics.quantiles(waits, n=100, method="inclusive")
                    figures = " ".join(f"{1000 * cuts[percent - 1]:5.1f}" for percent in (50, 90, 99))
                    print(f"{route:20} beside {count:5,} streams at {rate:6,} tokens/s: {figures} of {len(waits)}")


async def long_prompt() -> None:
    count, rounds = 50, 5
    print(f"{count} streams get a token every {1000 * STEP_SECONDS:.0f} ms while a prompt arrives.", end=" ")
    print(f"Their longest gap in ms: median of {rounds} prompts, and worst")
    async with on_stand_in() as (router, worker):
        ids = worker.tokenizer.encode(PROSE).ids[:LONG_PROMPT_TOKENS]
        assert len(ids) == LONG_PROMPT_TOKENS
        text = worker.tokenizer.decode(ids)
        turns = [{"role": "user", "content": text[at : at + 400]} for at in range(0, len(text), 400)]
        prompts = {
            "a short one, for comparison": request(CHAT, 1),
            f"{len(ids):,} tokens as text": request(COMPLETIONS, 1, text),
            "the same as token ids": request(COMPLETIONS, 1, prompt=ids),
            "the same as one message": request(CHAT, 1, text),
            f"the same as {len(turns):,} messages": request(CHAT, 1, messages=turns),
        }
        await router.open_streams(request(CHAT, ENDLESS), count)
        async with flowing(router, worker, round(count / STEP_SECONDS)):
            await asyncio.sleep(0.2)
            for name, asked in prompts.items():
                gaps, waits = [], []
                for _ in range(rounds):
                    router.tally.longest_gap = 0
                    waits += await router.ask_in_turn(asked, 1)
                    await asyncio.sleep(max(0.05, 0.4 - waits[-1]))
                    gaps.append(1000 * router.tally.longest_gap)
                figures = f"{statistics.median(gaps):5.1f} {max(gaps):5.1f}"
                print(f"{name:28}{figures}; its own first token after {1000 * statistics.median(waits):3.0f} ms")


async def flat() -> None:
    requests, rate = 500, 10_000
    for route in ROUTES:
        async with on_stand_in() as (router, worker):
            idle = router.process.memory_info().rss
            for count in (STREAMS // 10, STREAMS):
                label = f"{route:20} {count:5,} streams"
                await router.open_streams(request(route, ENDLESS), count - len(router.connections))
                with router.measuring(label):
                    async with flowing(router, worker, rate):
                        await asyncio.sleep(SECONDS)
                memory, cpu = (router.process.memory_info().rss - idle) / count, cpu_seconds(router.process)
                await router.ask_in_turn(request(route, 1), requests)
                cpu = (cpu_seconds(router.process) - cpu) / requests
                print(f"{label}: {memory / 1024:.0f} KiB a stream, {1e6 * cpu:.0f} CPU us for one more request")


def write_tiny_model(folder: Path) -> None:
    source = find_model(DEFAULT_MODEL, with_weights=False)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    (folder / "config.json").write_text(json.dumps(read_json(source / "config.json") | TINY))


async def real_worker() -> None:
    tokens = 32
    print(f"{STREAMS:,} requests for {tokens} tokens at once, on a real decode worker with a dummy model of one layer")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        flags = ["--load-format=dummy", f"--max-num-seqs={STREAMS}", "--max-num-batched-tokens=8192", "--threads=1"]
        with (
            role("decode", folder, *flags, "--max-model-len=512") as (worker, port),
            role("router", f"--workers=127.0.0.1:{port}") as started,
        ):
            router = Router(*started)
            await router.wait_ready()
            for route in ROUTES:
                before, cpu = router.tally.tokens, cpu_seconds(worker)
                with router.measuring(f"{route:20}"):
                    await router.open_streams(request(route, tokens, temperature=0, ignore_eos=True), STREAMS)
                    await asyncio.gather(*(connection.ended for connection in router.connections))
                assert router.tally.tokens - before == STREAMS * tokens
                print(f"{'':22}the worker: {1e6 * (cpu_seconds(worker) - cpu) / STREAMS / tokens:.0f} CPU us a token")
                await router.hang_up()


def main() -> None:
    cases = {case.__name__: case for case in (streams, first_token, long_prompt, flat, lookups, real_worker)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    names = parser.parse_args().cases
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"{unknown[0]} is no case")
    allow_many_connections()
    print(__doc__.split("\n\n")[-1])
    for name in names:
        print(f"== {name}", flush=True)
        if running := cases[name]():
            uvloop.run(running)


if __name__ == "__main__":
    main()
