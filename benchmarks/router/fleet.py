"""What a router costs with very many workers.

python -m benchmarks.router.fleet [WORKERS]

It starts a `baton router` with default flags. Half of its workers are prefill and half decode. They are stand-ins with
no model, all in one other process, with real links, real pairs and an idle worker's pace of statuses.
"""

import asyncio
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from multiprocessing.connection import Connection

import uvloop
from msgspec.structs import replace

from baton.cluster import get_json
from baton.engine.hub import find_model
from baton.engine.loading.config import read_json
from baton.protocol.messages import (
    LOCAL,
    Describe,
    Hello,
    Introduce,
    Message,
    ModelCard,
    Output,
    Outputs,
    Pair,
    Status,
    Submit,
)
from baton.protocol.requests import Prompt, Request, Sampling, Token
from baton.router.fleet.dispatch import Dispatcher
from baton.router.fleet.generation import Submission
from baton.router.settings import RouterSettings
from baton.transport.links.clock import TICK_SECONDS
from baton.transport.links.link import Link, Payload
from baton.transport.links.listener import allow_many_connections, local_address, open_listener
from baton.transport.links.zmq_network import ZmqNetwork
from baton.transport.settings import LinkSettings
from baton.worker.settings import DEFAULT_MODEL
from baton.worker.worker import SAME_STATUS_SECONDS
from benchmarks.router.__main__ import COMPLETIONS, Router, cpu_seconds, request, role
from benchmarks.router.flood import verdict
from benchmarks.router.stand_in import card_of, idle_status

IDLE_SECONDS = 10
REQUESTS = 500
PROMPT_TOKENS = 1000
COUNTERS = dict.fromkeys((f"a_counter_of_a_worker_{number}" for number in range(30)), 0)
"""A real worker reports about this many."""


class Worker:
    """It pairs with whoever it is told of, and answers each request with one token."""

    def __init__(self, status: Status, card: ModelCard) -> None:
        self._status = status
        self._card = card
        self._link: Link | None = None

    def report(self) -> None:
        if self._link is not None:
            self._link.send(self._status)

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Hello):
            self._link = link
            self.report()
        elif isinstance(message, Describe):
            link.send(self._card)
        elif isinstance(message, Introduce):
            pairs = tuple(Pair(each, True, transport="zmq") for each in message.prefill)
            self._status = replace(self._status, pairs=pairs)
            self.report()
        elif isinstance(message, Submit):
            for asked in message.requests:
                link.send(Outputs([asked.id], [Output(asked.id, Token(100), "length", LOCAL)]))

    def on_lost(self, link: Link, reason: str) -> None:
        self._link = None


async def serve_crowd(size: int, pipe: Connection) -> None:
    model = find_model(DEFAULT_MODEL, with_weights=False)
    vocab_size = read_json(model / "config.json")["vocab_size"]
    card = card_of(model, vocab_size)
    # A network with hundreds of links would tick them in turns, and a real worker has only a few.
    networks = [ZmqNetwork(LinkSettings(), time.monotonic) for _ in range(size // 100 + 1)]
    workers, addresses = [], []
    for number in range(size):
        status = idle_status(f"{number:016x}", card, vocab_size)
        status = replace(status, role=("decode", "prefill")[number % 2], counters=COUNTERS)
        workers.append(Worker(status, card))
        listener = open_listener("127.0.0.1", 0)
        addresses.append(local_address(listener))
        networks[number // 100].listen(listener, workers[-1])
    pipe.send(",".join(addresses))
    ticks, started = round(SAME_STATUS_SECONDS / TICK_SECONDS), time.monotonic()
    for number in count():
        for network in networks:
            network.tick()
        for worker in workers[number % ticks :: ticks]:
            worker.report()
        await asyncio.sleep(started + number * TICK_SECONDS - time.monotonic())


def run_crowd(size: int, pipe: Connection) -> None:
    uvloop.run(serve_crowd(size, pipe))


@contextmanager
def crowd(size: int) -> Iterator[str]:
    """Start the workers' process, and give their addresses."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=run_crowd, args=(size, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def count_ready(port: int) -> int:
    """Count the workers that are ready, and that have their pairs if they decode."""
    workers = get_json(f"http://127.0.0.1:{port}/cluster", None, 60)["workers"]
    return sum(each["state"] == "ready" and (each["role"] == "prefill" or bool(each["pairs"])) for each in workers)


async def time_placement(addresses: list[str]) -> float:
    """Return the median milliseconds that a dispatcher takes to admit, place and send a new prompt."""
    with closing(ZmqNetwork(LinkSettings(), time.monotonic)) as network:
        dispatcher = Dispatcher(RouterSettings(), network, time.monotonic)
        dispatcher.fleet.set_addresses(addresses)
        times: list[float] = []
        while len(times) < REQUESTS:
            await asyncio.sleep(TICK_SECONDS / 5)
            network.tick()
            dispatcher.tick()
            version = next(iter(dispatcher.fleet.versions), None)
            if version and version.is_ready and len(version.roster.prefillers) == len(addresses) // 2:
                prompt = Prompt(random.choices(range(1000), k=PROMPT_TOKENS))
                asked = Request(str(len(times)), prompt, Sampling(max_tokens=1))
                started = time.perf_counter()
                placed = dispatcher.submit(Submission("stand-in", version), [asked], [lambda *_: None])
                times.append(time.perf_counter() - started)
                assert isinstance(placed, list) and placed[0].member, placed
    return 1000 * statistics.median(times)


async def main(size: int) -> bool:
    allow_many_connections()
    with crowd(size) as addresses:
        started = time.monotonic()
        with role("router", f"--workers={addresses}") as (process, port):
            router = Router(process, port)
            await router.wait_ready()
            print(f"it had answered its first requests after {time.monotonic() - started:.1f} s")
            while count_ready(port) < size:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            ready = time.monotonic() - started
            await asyncio.sleep(2)
            before = cpu_seconds(process)
            await asyncio.sleep(IDLE_SECONDS)
            idle = (cpu_seconds(process) - before) / IDLE_SECONDS
            waits = await router.ask_in_turn(request(COMPLETIONS, 1), REQUESTS)
            wait, memory = 1000 * statistics.median(waits), process.memory_info().rss >> 20
            print(f"it has {memory} MiB, and a whole short request takes {wait:.1f} ms")
            none_lost = count_ready(port) == size
        placing = await time_placement(addresses.split(","))
    verdicts = [
        verdict(f"all {size:,} workers are ready and paired after {ready:.1f} s", ready < 10),
        verdict(f"it idles at {idle:.2f} of a core", idle < 0.2),
        verdict("no worker is lost or silent", none_lost),
        verdict(f"a prompt of {PROMPT_TOKENS:,} tokens is placed in {placing:.2f} ms", placing < 2),
    ]
    return all(verdicts)


if __name__ == "__main__":
    print(__doc__.split("\n\n")[-1])
    raise SystemExit(not uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 2000)))
