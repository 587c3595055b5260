"""When requests are sent: on a schedule that no reply can delay, or whenever a client is free."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from baton.bench.client import Client, Reply, Said
from baton.bench.workload import Request


@dataclass(frozen=True)
class Load:
    """One way to pace the requests. With nothing set, they are all sent at once."""

    request_rate: float | None = None
    speed_up: float | None = None
    """If set, requests follow their trace's own times, this many times faster."""
    max_concurrency: int | None = None
    burstiness: float = 1.0

    @property
    def name(self) -> str:
        parts = []
        if self.request_rate:
            parts.append(f"{self.request_rate:g}/s")
        if self.speed_up:
            parts.append(f"trace x{self.speed_up:g}")
        if self.max_concurrency:
            parts.append(f"{self.max_concurrency} at once")
        return ", ".join(parts) or "all at once"

    def schedule(self, requests: Sequence[Request], seed: int) -> list[float] | None:
        """Return when each request is due, or None if each is due when a client is free."""
        if self.speed_up:
            return [request.seconds / self.speed_up for request in requests]
        if not self.request_rate:
            return None if self.max_concurrency else [0.0] * len(requests)
        pick = random.Random(f"{seed}/arrivals")
        waits = [pick.gammavariate(self.burstiness, 1) / request.pace for request in requests]
        times = list(accumulate(waits, initial=0.0))
        # The times are scaled so that even a short run has the rate that was asked for.
        return [at / times[-1] * len(requests) / self.request_rate for at in times[:-1]]


async def send(
    client: Client,
    requests: Sequence[Request],
    load: Load,
    seed: int,
    salt: str,
    replies: list[Reply],
    on_reply: Callable[[], object],
) -> None:
    """Add to `replies` as requests fall due, so that the caller has them even after Ctrl-C."""
    schedule = load.schedule(requests, seed)
    clients = asyncio.Semaphore(load.max_concurrency or len(requests))
    salted = f"{seed}/{salt}"
    start = time.perf_counter()

    def clock() -> float:
        return round(time.perf_counter() - start, 6)

    def expect(due: float, request: Request, said: Said) -> Reply:
        # This guess counts only if the server reports no usage.
        earlier = sum(len(text.split()) for text in said)
        replies.append(Reply(due, request.output_length, earlier + request.input_length))
        return replies[-1]

    async def converse(first: Request, body: bytes, reply: Reply) -> None:
        """Send a request, and each later turn of it as soon as the one before has ended."""
        request, said = first, []
        for turn in range(1, first.turns + 1):
            text = await client.stream(session, body, reply, clock)
            on_reply()
            if turn == first.turns or not reply.succeeded:
                break
            said += [client.text(request, salted), text]
            request = first.follow_up(turn)
            body, reply = client.body(request, salted, said), expect(clock(), request, said)
        clients.release()

    async with client.session() as session, asyncio.TaskGroup() as asking:
        for index, request in enumerate(requests):
            body = client.body(request, salted)
            await asyncio.sleep(schedule[index] - clock() if schedule else 0)
            await clients.acquire()
            due = schedule[index] if schedule else clock()
            asking.create_task(converse(request, body, expect(due, request, ())))
