"""Flex workers against the fixed arrangements of two workers, each with one core.

    python -m benchmarks.goodput [MODEL]

Goodput is the requests a second that meet both targets. The loads suit SmolLM2-135M on two cores.
"""

import argparse
import asyncio
from typing import NamedTuple

import baton
from baton.bench.client import Client
from baton.bench.figures import summarize
from baton.bench.load import Load, send
from baton.bench.workload import of_shape

TARGETS = {"ttft": 3000, "itl": 200}


class Phase(NamedTuple):
    prompt: int
    reply: int
    rate: float


PROMPTS, REPLIES, BOTH = Phase(1024, 16, 1.6), Phase(64, 128, 6.0), Phase(512, 128, 2.2)
SWING = [PROMPTS, REPLIES, BOTH] * 2
LOADS = {
    "prompts": [PROMPTS],
    "replies": [REPLIES],
    "both": [BOTH],
    "swing": SWING,
    "surge": [phase._replace(rate=1.6 * phase.rate) for phase in SWING],
}


def mixed(chunk):
    return {"prefill": 0, "decode": 2, "max_num_batched_tokens": chunk}


# A shared machine's speed drifts, so flex runs in the middle of its nearest rivals.
ARRANGEMENTS = {
    "0:2/96": mixed(96),
    "0:2/128": mixed(128),
    "flex": {"flex": 2},
    "0:2/192": mixed(192),
    "1:1": {"prefill": 1, "decode": 1},
}


def run(client, phases, seconds, salt):
    rate = sum(phase.rate for phase in phases) / len(phases)
    requests = of_shape(round(rate * seconds), phases, prefix=0, spread=0.3, seed=0)
    replies, load = [], Load(request_rate=rate)
    asyncio.run(send(client, requests, load, 0, salt, replies, lambda: None))
    return summarize(load, replies, TARGETS, [50, 99])


def measure(model, name, load, seconds):
    """Return how many requests met both targets, on a new cluster."""
    targets = {f"target_{latency}": ms for latency, ms in TARGETS.items()}
    with baton.Cluster(model, threads=1, **targets, **ARRANGEMENTS[name]) as cluster:
        client = asyncio.run(Client(cluster.url, "/v1/completions", 600).adapted(ignore_eos=True))
        run(client, [Phase(256, 32, 3)], 2, "warm-up")
        point = run(client, LOADS[load], seconds, load)
        error = cluster.status()["targets"]["prediction_error"]
    ttft, gap = point.latency_ms["ttft"], point.latency_ms["itl"]
    print(
        f"{name} on {load}: {point.met_targets} of {len(point.requests)} met, "
        f"{point.met_targets / seconds:.2f} a second; first token {ttft['p50']:.0f}/{ttft['p99']:.0f} ms, "
        f"gap {gap['p99']:.0f}/{gap['max']:.0f} ms, predictions off by {error:.0%}",
        flush=True,
    )
    return point.met_targets


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--seconds", type=float, default=40, help="of a steady load; the others last twice that")
    parser.add_argument("--loads", nargs="+", default=list(LOADS), choices=LOADS)
    parser.add_argument("--arrangements", nargs="+", default=list(ARRANGEMENTS), choices=ARRANGEMENTS)
    given = parser.parse_args()
    for load in given.loads:
        seconds = given.seconds * (1 if len(LOADS[load]) == 1 else 2)
        met = {name: measure(given.model, name, load, seconds) for name in given.arrangements}
        flex = met.pop("flex", None)
        if flex is not None and met:
            best = max(met, key=met.get)
            print(f"{load}: flex reaches {flex / max(1, met[best]):.2f} of {best}", flush=True)


if __name__ == "__main__":
    main()
