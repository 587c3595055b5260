"""Staging for the caches in the simulator, where every token of every stream is checked as it arrives."""

import random

from baton.protocol.costs import Costs
from tests.simulation.simulator.model import PAGE_BYTES, PAGE_SIZE, VOCAB_SIZE
from tests.simulation.simulator.scenes import counter

STEADY = Costs(step=0.02, stream=0.002, context=0.00001, token=0.002, pair=0.000002)
"""Step costs with no noise, for tests of where requests go."""


def text(length, seed=0):
    pick = random.Random(seed)
    return [pick.randrange(1, VOCAB_SIZE) for _ in range(length)]


def whole(tokens):
    return tokens // PAGE_SIZE * PAGE_SIZE


def served(cluster, prompt, **options):
    stream = cluster.ask(prompt, **{"max_tokens": 1} | options)
    cluster.finish()
    assert stream.finished
    return stream


def forget(cluster, name):
    cluster[name].kv.cache.flush()
    cluster.world.run(0.5)


def push_out(cluster):
    """Fill each pool with other prompts."""
    for seed in range(1000, 1010):
        served(cluster, text(33, seed))


def pages_moved(cluster):
    return counter(cluster["decode-0"], "kv_bytes_received") // PAGE_BYTES


def total(cluster, name):
    return sum(counter(worker, name) for worker in cluster.processes.values() if hasattr(worker, "scheduler"))
