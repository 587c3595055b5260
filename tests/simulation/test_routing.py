"""The router's use of what workers have cached."""

import random
from collections import Counter

import pytest

from baton.protocol.costs import Costs
from baton.protocol.messages import WatchCache
from tests.simulation.simulator.cache_scenes import STEADY, served, text
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.replay import replay, shared_lru_hit_rate
from tests.simulation.simulator.scenes import Caller


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("restarted", [False, True])
def test_a_next_turn_goes_to_the_pair_that_has_it_even_from_a_new_router(model, restarted):
    cluster = SimulatedCluster(model=model, prefill=3, decode=3, pages=100, costs=STEADY)
    firsts = [served(cluster, text(41, seed)) for seed in range(3)]
    assert len({first.decoded_by for first in firsts}) == len({first.prefilled_by[0] for first in firsts}) == 3
    if restarted:
        cluster.restart("router-0")
        cluster.world.run(2)
    for seed in (2, 1, 1, 0):
        turn = served(cluster, text(41, seed) + text(2, seed=9))
        assert (turn.decoded_by, turn.prefilled_by) == (firsts[seed].decoded_by, firsts[seed].prefilled_by)
        assert turn.cached_tokens == 40


def test_a_hot_prefix_spreads_once_its_workers_have_a_queue():
    cluster = SimulatedCluster(prefill=3, decode=3, pages=300, slots=16, costs=STEADY)
    served(cluster, text(41))
    streams = [cluster.ask(text(40) + text(40, seed), max_tokens=20) for seed in range(1, 46)]
    cluster.finish()
    for loads in (Counter(s.decoded_by for s in streams), Counter(s.prefilled_by[0] for s in streams)):
        assert len(loads) == 3 and max(loads.values()) <= 1.3 * len(streams) / 3


def test_the_streams_of_a_hot_prefix_spread_though_they_share_their_pages():
    cluster, streams = (
        SimulatedCluster(decode=3, pages=2000, slots=32, costs=Costs(0.02, 0.02, 0, 0.001, 0), step_tokens=256),
        [],
    )
    for seed in range(24):
        streams.append(cluster.ask(text(80) + text(3, seed), max_tokens=110))
        cluster.world.run(0.4)
    for stream in streams:
        stream.abort()
    cluster.finish()
    assert max(Counter(stream.decoded_by for stream in streams).values()) <= 1.3 * 24 / 3


def test_a_new_router_hears_of_a_large_cache_in_several_reports(monkeypatch):
    monkeypatch.setattr("baton.worker.cache_reports._NAMES_AT_ONCE", 4)
    cluster = SimulatedCluster(prefill=0)
    served(cluster, text(41))
    (caller := Caller(cluster, "decode-0")).send(WatchCache())
    cluster.world.run(1)
    assert [len(report.stored) for report in caller.heard] == [4, 4, 2]


def conversations(count):
    """A trace in which two turns in three continue a recent conversation."""
    pick, blocks, histories, trace = random.Random(0), iter(range(1, 10**6)), [], []
    for number in range(count):
        earlier = histories.pop(-pick.randint(1, 20)) if len(histories) > 20 and pick.random() < 2 / 3 else [0]
        histories.append(ids := [*earlier, *(next(blocks) for _ in range(pick.randint(2, 8)))])
        trace.append({"timestamp": 300 * number, "input_length": 512 * len(ids), "output_length": 200, "hash_ids": ids})
    return trace


def test_on_a_trace_four_caches_hit_as_often_as_one_shared_and_routing_saves_moving_pages():
    trace = conversations(300)
    ideal = shared_lru_hit_rate(trace, 800)
    routed, in_turn = (replay(trace, 4, 800, speed_up=10, round_robin=blind) for blind in (False, True))
    assert routed.hit_rate >= 0.98 * ideal and in_turn.hit_rate >= 0.9 * ideal
    assert routed.unmoved > 1.3 * in_turn.unmoved
    assert max(routed.imbalance.values()) <= 1.3


def test_a_pool_that_recurrent_state_has_filled_counts_as_full():
    cluster = SimulatedCluster(model="recurrent", prefill=0, decode=2, pages=60, slots=8, step_seconds=1)
    long = cluster.ask(text(40), max_tokens=20)
    cluster.run_until(lambda: long.tokens)
    short = []
    for seed in range(1, 5):
        short.append(cluster.ask(text(1, seed), max_tokens=8))
        cluster.world.run(0.5)
    cluster.finish()
    # Their tokens alone would never outweigh the long one's, but three of their states do.
    assert [stream.decoded_by == long.decoded_by for stream in short] == [False, False, False, True]
