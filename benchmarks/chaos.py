"""Kill, drain and freeze workers under load, and check every answer against a run with no hand-off and no faults.

Two prefill and two decode workers run under `baton serve`. One of each is only ever frozen, so that a leak in it
would last to the end. One decode worker is always left up. Prompts share prefixes, which workers read from each other
and, with --disk, from a small folder that is now and then deleted.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil

import baton
from baton.protocol.messages import TOKEN_SOURCES

Json = dict[str, Any]

NEVER_KILLED = ("prefill-1", "decode-1", "flex-1", "flex-3")
FREEZE_SECONDS = 6


@dataclass
class Answer:
    asked: float = field(default_factory=time.monotonic)
    decode: str = ""
    tokens: list[tuple[int, float]] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    usage: Json | None = None
    error: str | None = None


@dataclass(frozen=True)
class Blow:
    kind: str
    worker: str
    at: float


def make_request(seed: int) -> Json:
    pick = random.Random(seed)
    shared = random.Random(f"prefix {seed % 10}").choices(range(100, 20_000), k=pick.choice([0, 0, 32, 64]))
    return {
        "prompt": shared + [pick.randrange(100, 20_000) for _ in range(pick.randint(2, 60))],
        "max_tokens": pick.randint(1, 40),
        "seed": seed,
        "temperature": pick.choice([0, 0.8]),
        "frequency_penalty": pick.choice([0, 0.5]),
        "logprobs": 0,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def ask(url: str, request: Json) -> Answer:
    answer = Answer()
    try:
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(request).encode(), timeout=120) as reply:
            answer.decode = reply.headers["x-baton-decode"]
            for chunk in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
                answer.usage, answer.error = chunk.get("usage"), chunk.get("error")
                if answer.usage:
                    del answer.usage["prompt_tokens_details"]  # a second attempt may find what the first one cached
                for choice in chunk.get("choices", []):
                    answer.tokens += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
                    answer.arrivals.append(time.monotonic())
    except OSError as error:
        answer.error = repr(error)
    return answer


def strike(cluster: baton.Cluster, pick: random.Random, frozen: set[str]) -> Blow | None:
    ready = {w["id"]: w["pid"] for w in cluster.status()["workers"] if w["state"] == "ready" and w["id"] not in frozen}
    spare_decode = sum(not name.startswith("prefill") for name in ready) > 1
    if not (targets := [name for name in ready if spare_decode or name.startswith("prefill")]):
        return None
    name = pick.choice(targets)
    if name not in NEVER_KILLED and pick.random() < 0.8:
        kind = pick.choice(["killed", "drained"])
        os.kill(ready[name], signal.SIGKILL if kind == "killed" else signal.SIGTERM)
        return Blow(kind, name, time.monotonic())

    def thaw() -> None:
        os.kill(ready[name], signal.SIGCONT)
        frozen.remove(name)

    frozen.add(name)
    os.kill(ready[name], signal.SIGSTOP)
    threading.Timer(FREEZE_SECONDS, thaw).start()
    return Blow("frozen", name, time.monotonic())


def pauses(blows: list[Blow], answers: list[Answer]) -> dict[str, list[float]]:
    """For streams that were running on a worker when it was struck: from the blow to the end of their longest gap.

    A drained worker goes on generating, so there it is that gap itself.
    """
    found = defaultdict(list)
    for answer in answers:
        gaps = list(itertools.pairwise(answer.arrivals))
        during = [b for b in blows if b.worker == answer.decode and gaps and gaps[0][0] < b.at < gaps[-1][1] - 0.05]
        if during:
            if during[0].kind == "drained":
                found["drained"].append(max(end - start for start, end in gaps if end > during[0].at))
                continue
            _, moving = max((gap for gap in gaps if gap[0] < during[0].at + 0.05), key=lambda gap: gap[1] - gap[0])
            twice = any(during[0].at < blow.at < moving for blow in blows)
            found[during[0].kind + ", and another worker struck meanwhile" * twice].append(moving - during[0].at)
    return found


def leaked_pages(cluster: baton.Cluster) -> int:
    time.sleep(FREEZE_SECONDS + 5)
    view = cluster.status()
    assert not view["in_flight"] and sum(worker["id"] in NEVER_KILLED for worker in view["workers"]) == 2, view
    return sum(
        w["pages"]["total"] - w["pages"]["free"] - w["pages"]["cached"] + sum(w["held"].values())
        for w in view["workers"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, default=2000, help="at least this many")
    parser.add_argument("--blows", type=int, default=40, help="at least this many")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--disk", metavar="DIR", help="a folder in which to make one for the disk tier")
    parser.add_argument("--flex", action="store_true", help="four flex workers, in place of two of each role")
    options = parser.parse_args()
    flags = {"dtype": options.dtype, "kv_cache_tokens": 1024, "log_level": "error", "transport": options.transport}
    requests = [make_request(seed) for seed in range(100)]
    with baton.Cluster(options.model, prefill=0, **flags) as plain, ThreadPoolExecutor(8) as pool:
        expected = list(pool.map(lambda request: ask(plain.url, request), requests))

    answers: list[tuple[int, Answer]] = []
    blows: list[Blow] = []
    memory: list[list[int]] = []
    numbers, pick = itertools.count(), random.Random(0)
    frozen: set[str] = set()

    def enough() -> bool:
        return len(answers) >= options.requests and len(blows) >= options.blows

    def client(url: str) -> None:
        while not enough():
            index = next(numbers) % len(requests)
            answers.append((index, ask(url, requests[index])))

    folder = options.disk and tempfile.mkdtemp(dir=options.disk)
    flags |= {"disk_cache_dir": folder, "disk_cache_tokens": 2048} if folder else {}
    flags |= {"flex": 4} if options.flex else {"prefill": 2, "decode": 2}
    with baton.Cluster(options.model, local_prefill_tokens=0, **flags) as cluster:
        pids = {worker["id"]: worker["pid"] for worker in cluster.status()["workers"]}
        (router,) = [child for child in psutil.Process(cluster.pid).children() if child.pid not in pids.values()]
        spared = [name for name in NEVER_KILLED if name in pids]
        lasting = [router, *(psutil.Process(pids[name]) for name in spared)]
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, cluster.url) for _ in range(8)]
            while not any(each.done() for each in clients):
                time.sleep(pick.uniform(3, 7))
                memory.append([process.memory_info().rss >> 20 for process in lasting])
                blows += filter(None, [strike(cluster, pick, frozen)])
                if folder and pick.random() < 0.1:
                    shutil.rmtree(folder, ignore_errors=True)
                print(f"\r{len(answers)} requests, {len(blows)} blows", end="", file=sys.stderr)
        leaked, view = leaked_pages(cluster), cluster.status()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)

    assert not any(answer.error for answer in expected)
    failed = [answer.error for _, answer in answers if answer.error]
    wrong = sum(not a.error and (a.tokens, a.usage) != (expected[i].tokens, expected[i].usage) for i, a in answers)
    print(f"\n{len(answers)} requests: {wrong} wrong, {len(failed)} failed {failed[:3] or ''}; {leaked} pages leaked")
    print(f"blows: {dict(Counter(f'{blow.worker[:-2]} {blow.kind}' for blow in blows))}")
    print(f"{view['counters']['failovers']} streams failed over, and {view['counters']['migrations']} migrated")
    print(f"{sum(w['counters']['handoffs_done'] for w in view['workers']) // 2} hand-offs among those that are left")
    sources = {each: sum(w["counters"][f"tokens_from_{each}"] for w in view["workers"]) for each in TOKEN_SOURCES}
    print(f"prompt tokens on the workers that are left: {sources}")
    for kind, seconds in pauses(blows, [answer for _, answer in answers]).items():
        median, most = statistics.median(seconds), max(seconds)
        print(f"{kind}: {len(seconds)} streams moving again after {median:.2f} s (median), {most:.2f} s (most)")
    firsts = sorted(answer.arrivals[0] - answer.asked for _, answer in answers if answer.arrivals)
    print(f"for scale, a first token under this load takes {statistics.median(firsts):.2f} s (median)")
    for column, name in enumerate(("router", *spared)):
        print(f"{name} RSS in MiB at each quarter:", [memory[(len(memory) - 1) * q // 4][column] for q in range(1, 5)])
    return 1 if wrong or failed or leaked else 0


if __name__ == "__main__":
    sys.exit(main())
