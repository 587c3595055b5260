"""What the caches save, and what they hold.

python -m benchmarks.caches [warm] [restart] [crowded] [local] [memory] [--model MODEL]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from threading import Event

import psutil

import baton
from tests.support.api import Api, wait_for
from tests.support.checkpoints import make_checkpoint

WARM_TOKENS = 2048
ROUNDS = 5
ENTRIES = 100_000
STREAMS = 4


def fresh(length: int, vocabulary: int = 40_000) -> list[int]:
    return [random.randrange(3, vocabulary) for _ in range(length)]


def first_token(api: Api, prompt: list[int]) -> tuple[float, int]:
    """Seconds, and cached tokens."""
    started = time.monotonic()
    with api.stream(prompt, max_tokens=1, cache_salt=None) as stream:
        stream.read(1)
        seconds = time.monotonic() - started
        return seconds, stream.read().cached_tokens


def warm(model: str | None) -> None:
    """Each pool holds one prompt, so a second prompt sends the first to the host tier."""
    rounds = []
    with baton.Cluster(model, kv_cache_tokens=WARM_TOKENS + 32, host_cache_tokens=4 * WARM_TOKENS) as cluster:
        api = Api(cluster.url)
        for _ in range(ROUNDS):
            prompt = fresh(WARM_TOKENS)
            cold, in_pool = first_token(api, prompt), first_token(api, prompt)
            first_token(api, fresh(WARM_TOKENS))
            loaded = api.total("host_pages_loaded")
            rounds.append((cold, in_pool, first_token(api, prompt)))
            wait_for(lambda loaded=loaded: api.total("host_pages_loaded") >= loaded + WARM_TOKENS // 16 - 3)
    for index, name in enumerate(("cold", "in the pool", "in the host tier")):
        seconds = statistics.median(each[index][0] for each in rounds)
        ratio = statistics.median(each[0][0] / each[index][0] for each in rounds)
        print(f"{name:17} {1000 * seconds:6.0f} ms, {ratio:5.1f} times sooner; {rounds[-1][index][1]} cached tokens")


def restart(model: str | None) -> None:
    """Every process is restarted between a cold prompt and its repeat. Each is its cluster's first request."""
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            prompt, timings = fresh(WARM_TOKENS), []
            for _ in range(3):
                with baton.Cluster(model, disk_cache_dir=folder) as cluster:
                    if len(timings) == 2:
                        leave_the_page_cache(Path(folder))
                    timings.append(first_token(Api(cluster.url), prompt))
                    time.sleep(1)
            rounds.append(timings)
    for index, name in enumerate(("cold", "on disk, and in the system's page cache", "only on disk")):
        seconds = statistics.median(each[index][0] for each in rounds)
        ratios = sorted(round(each[0][0] / each[index][0], 1) for each in rounds)
        print(f"{name:40} {1000 * seconds:6.0f} ms, {ratios} times sooner; {rounds[-1][index][1]} cached tokens")


def leave_the_page_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def crowded(model: str | None) -> None:
    """A start, and a first prompt, with an empty folder and a full one. Its entries have real sizes, but are sparse."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:

        def start(folder: str) -> tuple[float, float]:
            started = time.monotonic()
            with baton.Cluster(model, disk_cache_dir=folder, disk_cache_tokens=32 * ENTRIES) as cluster:
                timings = time.monotonic() - started, first_token(Api(cluster.url), fresh(256))[0]
                wait_for(lambda: any(map(Path.is_file, Path(folder).glob("*/*/*/*/*"))))
                return timings

        start(full)
        real = next(Path(full).glob("*/*/*/*/*"))
        for name in (os.urandom(32).hex() for _ in range(ENTRIES)):
            (real.parents[1] / name[:2]).mkdir(exist_ok=True)
            with (real.parents[1] / name[:2] / name).open("wb") as file:
                file.truncate(real.stat().st_size)
        rounds = [(start(empty), start(full)) for _ in range(ROUNDS)]
    for index, name in enumerate(("an empty folder", f"{ENTRIES:,} entries")):
        ready, first = (statistics.median(each[index][part] for each in rounds) for part in (0, 1))
        print(f"{name:16} ready after {ready:.2f} s; a first token then takes {1000 * first:.0f} ms")


def local(model: str | None) -> None:
    """Short continuations of 256 cached tokens arrive among streams. Prefill computes them, or decode itself."""
    choices = {"a hand-off": 0, "one step on decode": 999, "the default": None}
    with ExitStack() as stack:
        clusters = [stack.enter_context(baton.Cluster(model, local_prefill_tokens=n)) for n in choices.values()]
        print(f"uncached tokens; then for {', '.join(choices)}: first token, longest gap, usual gap (ms)")
        for length in (8, 16, 32, 64, 128):
            cells = [among_streams(Api(cluster.url), length) for cluster in clusters]
            print(f"{length:4}", *("   " + " ".join(f"{1000 * each:5.0f}" for each in cell) for cell in cells))


def among_streams(api: Api, length: int) -> tuple[float, float, float]:
    first_token(api, (history := fresh(256)) + fresh(1))
    done, arrivals, visits = Event(), [[] for _ in range(STREAMS)], []

    def follow(times: list[float]) -> None:
        with api.stream(fresh(128), max_tokens=4000) as stream:
            while not done.is_set():
                stream.read(len(times) + 1)
                times.append(time.monotonic())

    with ThreadPoolExecutor(STREAMS) as pool:
        followers = [pool.submit(follow, times) for times in arrivals]
        wait_for(lambda: all(len(times) > 5 for times in arrivals))
        for _ in range(2 * ROUNDS + 1):
            time.sleep(random.uniform(0.2, 0.3))
            visits.append((time.monotonic(), first_token(api, history + fresh(length))[0]))
        time.sleep(0.1)
        done.set()
        for follower in followers:
            follower.result()
    gaps = [(start, end) for times in arrivals for start, end in pairwise(times)]
    longest = [max(end - start for start, end in gaps if end > at and start < at + took) for at, took in visits]
    usual = statistics.median(end - start for start, end in gaps)
    return statistics.median(took for _, took in visits), statistics.median(longest), usual


def memory(model: str | None) -> None:
    """5,000 distinct prompts, a third of them abandoned. Without a model, a tiny Gemma, which has checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        served = model or make_checkpoint(Path(folder), family="gemma3")
        with baton.Cluster(served, kv_cache_tokens=4096, host_cache_tokens=16384) as cluster:
            api = Api(cluster.url)

            def ask(number: int) -> None:
                prompt = fresh(random.randint(20, 300), 256)
                if number % 3:
                    api.complete(prompt)
                else:
                    with api.send_without_reading(prompt, stream=True, max_tokens=500):
                        time.sleep(random.uniform(0, 0.08))

            def show(label: str) -> None:
                api.assert_clean()
                sizes = [child.memory_info().rss >> 20 for child in psutil.Process(cluster.pid).children()]
                tiers = {w["id"]: (w["pages"]["cached"], *w["cache"].values()) for w in api.view()["workers"]}
                print(f"{label:8} MiB of each process {sizes}; cached, host, host total, checkpoints {tiers}")

            with ThreadPoolExecutor(8) as pool:
                for thousand in range(1, 6):
                    list(pool.map(ask, range(1000)))
                    show(f"{thousand},000")
            api.http.post("/flush_cache").raise_for_status()
            show("flushed")


def main() -> None:
    parts = {part.__name__: part for part in (warm, restart, crowded, local, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.model)


if __name__ == "__main__":
    main()
