"""What it costs to trace every request of the `chat` workload.

    python -m benchmarks.tracing [--rounds N] [--grpc]

A traced cluster and a plain one take turns. Their speeds differ mostly by noise, so the routers' CPU time is given too.
"""

import argparse
import asyncio
import statistics
import time

import psutil

import baton
from baton.bench.client import Client
from baton.bench.figures import summarize
from baton.bench.load import Load, send
from baton.bench.workload import of_shape
from tests.support.collectors import over_grpc, over_http, spans_in

REQUESTS = 24
EXPORT_SECONDS = 5
"""The SDK sends a batch this often."""


def router_seconds(cluster: baton.Cluster) -> float:
    (router,) = (each for each in psutil.Process(cluster.pid).children() if "router" in each.cmdline())
    return sum(router.cpu_times()[:2])


def chat(cluster: baton.Cluster, salt: str) -> float:
    """Return the output tokens a second."""
    client = asyncio.run(Client(cluster.url, "/v1/completions", 600).adapted(ignore_eos=True))
    requests = of_shape(REQUESTS, [(256, 128, 1)], prefix=0, spread=0, seed=0)
    replies, load = [], Load(max_concurrency=8)
    asyncio.run(send(client, requests, load, 0, salt, replies, lambda: None))
    return summarize(load, replies, {}, [50]).output_throughput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--grpc", action="store_true")
    options = parser.parse_args()
    exports = []
    collector = over_grpc if options.grpc else over_http
    with collector(exports) as url, baton.Cluster(otlp_traces_endpoint=url) as traced, baton.Cluster() as plain:
        for cluster in (traced, plain):
            chat(cluster, "warm-up")
        before = router_seconds(traced) - router_seconds(plain)
        ratios, started = [], time.monotonic()
        for turn in range(options.rounds):
            speeds = {cluster: chat(cluster, str(turn)) for cluster in (traced, plain)[:: 1 if turn % 2 else -1]}
            ratios.append(speeds[traced] / speeds[plain])
        seconds = (time.monotonic() - started) / 2
        time.sleep(EXPORT_SECONDS)
        added = router_seconds(traced) - router_seconds(plain) - before
    print(f"{len(spans_in(exports))} spans were collected")
    print(f"traced over plain, tokens/s: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")
    each = 1000 * added / (REQUESTS * options.rounds)
    print(f"the router's added CPU time: {each:.2f} ms a request, or {added / seconds:.2%} of a core")


if __name__ == "__main__":
    main()
