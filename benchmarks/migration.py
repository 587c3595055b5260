"""SIGTERM to a decode worker in mid-stream: what its clients see, and what is computed again.

    python -m benchmarks.migration [MODEL]

Two decode workers run under `baton serve`. One is frozen while the streams start, so that the other has all of them.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import baton
from tests.support.api import Api, Result, wait_for

NEW_TOKENS = 300


def follow(api: Api, prompt: list[int], arrivals: list[float]) -> Result:
    with api.stream(prompt, max_tokens=NEW_TOKENS, temperature=0.8, seed=1, cache_salt=None) as stream:
        while stream.result.finish_reason is None and stream.result.error is None:
            stream.read(len(stream.result.ids) + 1)
            arrivals.append(time.monotonic())
        return stream.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2000, help="in each prompt")
    parser.add_argument("--transport", default="auto")
    options = parser.parse_args()
    prompts = [[random.randrange(100, 20_000) for _ in range(options.tokens)] for _ in range(options.streams)]
    arrivals: list[list[float]] = [[] for _ in prompts]
    flags = {"decode": 2, "transport": options.transport, "peer_timeout": 600, "log_level": "warning"}
    with baton.Cluster(options.model, **flags) as cluster, ThreadPoolExecutor(options.streams) as pool:
        api = Api(cluster.url)
        source, target = (api.worker(name)["pid"] for name in ("decode-0", "decode-1"))
        os.kill(target, signal.SIGSTOP)
        api.wait_state("decode-1", "silent")
        # This also caches the prompts, so that the streams below start together.
        expected = list(pool.map(follow, [api] * len(prompts), prompts, ([] for _ in prompts)))
        streams = [pool.submit(follow, api, prompt, times) for prompt, times in zip(prompts, arrivals, strict=True)]
        wait_for(lambda: all(arrivals))
        os.kill(target, signal.SIGCONT)
        api.wait_state("decode-1", "ready")
        wait_for(lambda: all(len(times) > 100 for times in arrivals))

        def computed() -> int:
            return sum(api.worker(name)["counters"]["tokens_from_computed"] for name in ("prefill-0", "decode-1"))

        before, struck = computed(), time.monotonic()
        os.kill(source, signal.SIGTERM)
        wait_for(lambda: api.view()["counters"]["migrations"] + api.view()["counters"]["failovers"] >= len(prompts))
        moved = time.monotonic() - struck
        results = [stream.result() for stream in streams]
        api.assert_clean()
        # Each stream's newest token has been through no worker yet, and is the target's first.
        again, migrations = computed() - before - len(prompts), api.view()["counters"]["migrations"]

    gaps = [(end, end - start) for times in arrivals for start, end in pairwise(times)]
    usual = statistics.median(gap for end, gap in gaps if end < struck)
    longest = max(gap for end, gap in gaps if end > struck)
    changed = sum(ours.ids != theirs.ids for ours, theirs in zip(results, expected, strict=True))
    print(f"{migrations} streams migrated in {moved:.2f} s")
    print(f"{again} tokens were computed again, and {changed} texts changed")
    print(f"usual gap {1000 * usual:.0f} ms; longest {1000 * longest:.0f} ms, or {longest / usual:.1f} times that")
    return 1 if changed or again else 0


if __name__ == "__main__":
    sys.exit(main())
