"""One key's first token while another floods, and the tokens that two backlogged keys get.

python -m benchmarks.fairness [--model MODEL] [--max-num-seqs N]
"""

import argparse
import asyncio
import itertools
import re
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import baton
from baton.bench.client import Client, Reply
from baton.bench.workload import Request

WEIGHTS = {"flood": 1, "quiet": 1, "heavy": 3}
KEYS = {name: secrets.token_hex(16) for name in WEIGHTS}
FLOODS = {"long replies": Request(24, 64, [(0, 24)]), "long prompts": Request(128, 2, [(0, 128)])}
PROBE = Request(64, 1, [(0, 64)])
SETTLE_SECONDS, PROBE_SECONDS, SHARE_SECONDS = 6, 15, 30


class Key:
    """One key's client, with every reply that it has had."""

    def __init__(self, client: Client, name: str) -> None:
        self.client = replace(client, api_key=KEYS[name])
        self.replies: list[Reply] = []

    async def ask(self, session, request: Request) -> Reply:
        reply = Reply(time.perf_counter(), request.output_length, request.input_length)
        self.replies.append(reply)
        await self.client.stream(session, self.client.body(request, secrets.token_hex(8)), reply, time.perf_counter)
        if reply.status == 429:
            await asyncio.sleep(1)
        elif reply.error:
            raise RuntimeError(reply.error)
        return reply

    async def first_tokens(self, seconds: float) -> list[float]:
        """Send probes one at a time, with pauses of several lengths so as not to fall in with the steps."""
        waits, end, pauses = [], time.perf_counter() + seconds, itertools.cycle([0.05, 0.31, 0.17, 0.43])
        async with self.client.session() as session:
            while time.perf_counter() < end:
                reply = await self.ask(session, PROBE)
                waits.append(reply.arrivals[0] - reply.due)
                await asyncio.sleep(next(pauses))
        return waits

    @asynccontextmanager
    async def backlog(self, request: Request, count: int):
        """Open `count` requests over a few seconds, and keep that many open."""

        async def keep_asking(delay: float) -> None:
            await asyncio.sleep(delay)
            while True:
                await self.ask(session, request)

        async with self.client.session() as session, asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking(SETTLE_SECONDS / 2 * index / count)) for index in range(count)]
            await asyncio.sleep(SETTLE_SECONDS)
            yield
            for task in tasks:
                task.cancel()

    def tokens_since(self, start: float) -> int:
        return sum(at >= start for reply in self.replies for at in reply.arrivals)


async def work_done(client: Client) -> dict[str, tuple[float, int]]:
    """By role, the seconds that its one worker has spent in steps, and how many those were."""
    async with client.session() as session:
        metrics = await (await session.get(f"{client.url}/metrics")).text()
        view = await (await session.get(f"{client.url}/cluster")).json()
    busy = dict(re.findall(r'busy_seconds_total{.*role="(\w+)".*} (\S+)', metrics))
    return {each["role"]: (float(busy[each["role"]]), each["counters"]["steps"]) for each in view["workers"]}


def mean_steps(before: dict, after: dict) -> dict[str, float]:
    return {role: (busy - before[role][0]) / max(1, steps - before[role][1]) for role, (busy, steps) in after.items()}


def verdict(line: str, met: bool) -> bool:
    print(f"  {line}: {'met' if met else 'MISSED'}", flush=True)
    return met


async def measure(url: str, slots: int) -> bool:
    client = await Client(url, "/v1/completions", timeout=600, api_key=KEYS["quiet"]).adapted(ignore_eos=True)
    flood, quiet, heavy = (Key(client, name) for name in WEIGHTS)
    idle = statistics.median(await quiet.first_tokens(5))
    print(f"idle: first token {1e3 * idle:.0f} ms")
    verdicts = []
    for name, request in FLOODS.items():
        print(f"{name}: {10 * slots} open requests of {request.input_length} + {request.output_length} tokens")
        async with flood.backlog(request, 10 * slots):
            before = await work_done(client)
            waits = await quiet.first_tokens(PROBE_SECONDS)
            steps = mean_steps(before, await work_done(client))
            print("  a step:", ", ".join(f"{role} {1e3 * seconds:.0f} ms" for role, seconds in steps.items()))
            bound = 2 * idle + 2 * sum(steps.values())
            figures = f"median {1e3 * statistics.median(waits):.0f} ms, worst of {len(waits)} {1e3 * max(waits):.0f} ms"
            verdicts.append(verdict(f"first token {figures}, bound {1e3 * bound:.0f} ms", max(waits) <= bound))

            async with heavy.backlog(request, 2 * slots):
                start = time.perf_counter()
                await asyncio.sleep(SHARE_SECONDS)
                few, many = flood.tokens_since(start), heavy.tokens_since(start)
            ratio = many / max(1, few)
            verdicts.append(verdict(f"weights 1 and 3: {few} and {many} tokens, {ratio:.2f}", 2.7 <= ratio <= 3.3))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-num-seqs", type=int, default=64, help="a flood is ten times this many requests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder, "keys.toml")
        tables = (f'[{name}]\nkey = "{KEYS[name]}"\nweight = {weight}\n' for name, weight in WEIGHTS.items())
        key_file.write_text("".join(tables))
        flags = {"threads": 1, "max_num_seqs": options.max_num_seqs, "api_key_file": key_file}
        with baton.Cluster(options.model, **flags) as cluster:
            return 0 if asyncio.run(measure(cluster.url, options.max_num_seqs)) else 1


if __name__ == "__main__":
    sys.exit(main())
