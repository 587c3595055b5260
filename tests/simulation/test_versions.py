"""Several models behind one router, and versions of one model, on the simulated clock."""

from collections import Counter
from dataclasses import replace

import pytest

from baton.engine.kv.hisparse.sizes import Sizes
from baton.router.fleet import placement, version
from tests.simulation.simulator.cache_scenes import STEADY
from tests.simulation.simulator.cluster import Router, SimulatedCluster
from tests.simulation.simulator.rollouts import roll
from tests.simulation.simulator.scenes import PROMPT
from tests.simulation.simulator.worker import FINGERPRINT
from tests.simulation.simulator.world import Connection


def view(router):
    facts = ("models", "version", "state", "error")
    return {worker["id"]: [worker[fact] for fact in facts] for worker in router.dispatcher.view()["workers"]}


def drain(worker):
    worker.do(worker.handler.drain)


def test_a_name_chooses_the_model_and_no_name_gets_the_first_that_is_ready():
    names = {"decode-0": "b", "decode-1": "a", "prefill-0": "b"}
    cluster = SimulatedCluster(decode=2, model_name=names, router_settings={"failover_timeout": 3})
    streams = [cluster.ask(PROMPT, model=model) for model in ("a", "b", None, "c")]
    cluster.finish()
    assert [(each.decoded_by, each.prefilled_by) for each in streams[:3]] == [
        ("decode-1", ["local"]),
        ("decode-0", ["prefill-0"]),
        ("decode-1", ["local"]),
    ]
    assert streams[3].failure.status == 404 and "'a', 'b'" in streams[3].failure.message
    cluster["decode-1"].kill()
    cluster.world.run(0.5)
    unnamed, named = cluster.ask(PROMPT), cluster.ask(PROMPT, model="a")
    cluster.finish()
    assert (unnamed.decoded_by, named.failure.status) == ("decode-0", 503)
    cluster.world.run(1)
    assert cluster.ask(PROMPT, model="a").failure.status == 404


def test_two_routers_agree_whatever_order_they_meet_the_workers_in():
    other = replace(FINGERPRINT, template="other")
    fingerprints = {"decode-1": other, "prefill-1": other, "prefill-3": replace(FINGERPRINT, rope="other")}
    cluster = SimulatedCluster(prefill=4, decode=3, routers=0, fingerprint=fingerprints, model_name={"decode-2": "b"})
    cluster.makers["prefill-2"].keywords["model_name"] = "c"
    cluster.restart("prefill-2")
    routers = [Router(cluster.world, name, [], "full") for name in ("router-0", "router-1")]
    names = list(cluster.makers)
    for count in range(1, len(names) + 1):
        routers[0].dispatcher.fleet.set_addresses(names[:count])
        routers[1].dispatcher.fleet.set_addresses(names[-count:])
        cluster.world.run(0.5)
    seen = view(routers[0])
    assert seen == view(routers[1])
    assert {name for name, facts in seen.items() if facts[2] != "ready"} == {"prefill-2", "prefill-3"}
    assert "its name is c, not" in seen["prefill-2"][3] and seen["prefill-3"][3].endswith("its rope is other, not none")
    assert seen["decode-0"][1] == seen["prefill-0"][1] != seen["decode-1"][1] == seen["prefill-1"][1]
    paired = {name: len(cluster[name].status.pairs) for name in names if name.startswith("decode")}
    assert paired == {"decode-0": 1, "decode-1": 1, "decode-2": 0}


def test_versions_get_requests_in_proportion_to_their_room():
    cluster = SimulatedCluster(prefill=0, decode=3, weights={"decode-2": "new"}, pages={"decode": 16, "decode-0": 32})
    streams = []
    for _ in range(40):
        streams.append(cluster.ask([1, 2], max_tokens=1))
        cluster.world.run(0.4)
    assert Counter(stream.weights for stream in streams if stream.finished) == {"none": 30, "new": 10}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 3, 0, 1), (2, 0, 3, 1)])
def test_a_roll_to_other_weights_fails_no_request_and_keeps_none_waiting(order, monkeypatch):
    monkeypatch.setattr(Connection, "delay", lambda _: 0.001)  # A slow link would keep some waiting by itself.
    cluster = SimulatedCluster(prefill=2, decode=2, routers=2, slots=8, pages=200, step_tokens=32, drain_timeout=0.3)
    workers = [name for name in cluster.makers if not name.startswith("router")]
    roll(cluster, [workers[index] for index in order], "new", gap=1)
    waits = Counter()
    for turn in range(100):
        before = {stream: len(stream.tokens) for stream in cluster.streams if not stream.ended}
        cluster.ask(PROMPT, router=f"router-{turn % 2}", max_tokens=60, seed=turn)
        cluster.world.run(0.2)
        for stream, tokens in before.items():
            waits[stream] = waits[stream] + 0.2 if len(stream.tokens) == tokens and not stream.ended else 0
            assert waits[stream] < 2
    cluster.finish()
    assert all(stream.finished for stream in cluster.streams)
    assert [cluster.streams[0].weights, cluster.streams[-1].weights] == ["none", "new"]


def test_the_last_worker_of_a_version_finishes_its_streams_while_the_next_version_takes_new_ones():
    cluster = SimulatedCluster(prefill=0, decode=2, weights={"decode-1": "new"}, slots=1, drain_timeout=0.1)
    old = [each for each in (cluster.ask(PROMPT, max_tokens=60) for _ in range(4)) if each.weights == "none"]
    cluster.run_until(lambda: old[0].tokens)
    drain(cluster["decode-0"])
    # The router has not heard of the drain yet, so one of these goes to the old version first.
    racing = [cluster.ask(PROMPT) for _ in range(4)]
    cluster.finish()
    assert [(each.finished, each.decoded_by) for each in old] == [(True, "decode-0")] * 2
    assert all(each.finished and each.decoded_by == "decode-1" for each in racing)
    assert any(each.moves for each in racing) and not cluster["decode-0"].alive


def test_a_versions_last_workers_may_all_drain_at_once():
    cluster = SimulatedCluster(prefill=0, decode=2, pages=24, drain_timeout=0.1)
    streams = [cluster.ask(PROMPT, max_tokens=60, seed=seed) for seed in range(4)]
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    cluster.run_until(lambda: cluster["decode-0"].status.counters["preemptions"])
    drain(cluster["decode-0"])
    drain(cluster["decode-1"])
    cluster.finish()
    assert all(stream.finished for stream in streams)


def test_a_stream_whose_version_is_killed_fails_and_never_goes_on_with_other_weights():
    cluster = SimulatedCluster(prefill=0, slots=1, router_settings={"failover_timeout": 3})
    begun, queued = cluster.ask(PROMPT, max_tokens=60), cluster.ask(PROMPT)
    cluster.run_until(lambda: begun.tokens)
    cluster.makers["decode-0"].keywords["weights"] = "new"
    cluster.restart("decode-0")
    cluster.run_until(lambda: queued.finished, seconds=2)
    cluster.finish()
    assert (begun.failure.status, begun.weights, queued.weights) == (503, "none", "new")


def test_placement_sees_running_streams_under_hisparse():
    cluster = SimulatedCluster(prefill=0, decode=2, pages=60, hisparse=Sizes(3, 4, 6, 30), caching=False, costs=STEADY)
    long = cluster.ask(PROMPT, max_tokens=150)
    cluster.run_until(lambda: len(long.tokens) > 20)
    others = []
    for _ in range(3):
        others.append(cluster.ask([1, 2], max_tokens=1))
        cluster.world.run(0.5)
    assert not long.ended and long.decoded_by not in {stream.decoded_by for stream in others}


def test_a_large_fleet_pairs_in_windows_uses_every_worker_and_still_finds_a_cache(monkeypatch):
    monkeypatch.setattr(version, "MOST_PAIRS", 2)
    for name, few in {"LARGE_FLEET": 2, "_WEIGHED_IN_TURN": 1, "_WEIGHED_HOLDERS": 1}.items():
        monkeypatch.setattr(placement, name, few)
    monkeypatch.setattr("baton.router.fleet.holders.LARGE_FLEET", 2)
    cluster = SimulatedCluster(prefill=6, decode=6, routers=2, costs=STEADY)
    assert {len(cluster[f"decode-{index}"].status.pairs) for index in range(6)} == {2}
    assert {facts[2] for facts in view(cluster["router-1"]).values()} == {"ready"}
    streams = []
    for salt in "abcdefaaa":
        streams.append(cluster.ask(PROMPT, cache_salt=salt))
        cluster.finish()
    assert len({stream.decoded_by for stream in streams[:6]}) == 6
    assert {stream.decoded_by for stream in streams[6:]} == {streams[0].decoded_by}


def test_a_stream_goes_on_at_a_worker_that_drains_with_only_another_routers_streams(monkeypatch):
    monkeypatch.setattr(Connection, "delay", lambda _: 0.001)
    cluster = SimulatedCluster(prefill=0, decode=2, routers=2, pages=200, drain_timeout=30)
    theirs = cluster.ask(PROMPT, router="router-1", max_tokens=150)
    cluster.run_until(lambda: len(theirs.tokens) > 15)
    ours = cluster.ask(PROMPT, router="router-0", max_tokens=20, cache_salt="other")
    cluster.run_until(lambda: ours.tokens)
    assert ours.decoded_by != theirs.decoded_by
    drain(cluster[theirs.decoded_by])
    cluster.world.run(0.08)
    cluster[ours.decoded_by].kill()
    cluster.run_until(lambda: ours.ended and theirs.ended)
    assert ours.finished and theirs.finished


def test_a_draining_worker_finishes_a_stream_that_is_too_long_for_the_others():
    cluster = SimulatedCluster(prefill=0, decode=2, pages={"decode-0": 200, "decode-1": 16}, drain_timeout=0.2)
    stream = cluster.ask(PROMPT, max_tokens=150)
    cluster.run_until(lambda: stream.tokens)
    drain(cluster["decode-0"])
    cluster.finish()
    cluster.world.run(0.5)
    assert stream.finished and not cluster["decode-0"].alive


def test_a_prompt_that_never_reached_its_prefill_worker_soon_counts_against_it_no_more():
    cluster = SimulatedCluster(prefill=2, pages=200, slots=1)
    running = cluster.ask([1, 2], max_tokens=150)
    cluster.run_until(lambda: running.tokens)
    queued = cluster.ask(list(range(1, 9)) * 12)
    prefillers = [each for each in cluster["router-0"].dispatcher.fleet.members if each.status.role == "prefill"]
    assert sum(each.queued_tokens for each in prefillers) == 96
    queued.abort()
    cluster.world.run(1)
    assert not any(each.queued_tokens for each in prefillers)


@pytest.mark.parametrize("delay", [0.0, 0.03, 0.06, 0.12])
def test_a_stream_is_finished_though_the_last_worker_drains_before_it_hears_that_it_is_the_last(delay):
    cluster = SimulatedCluster(prefill=0, decode=2, pages=200, drain_timeout=0)
    stream = cluster.ask(PROMPT, max_tokens=150)
    cluster.run_until(lambda: stream.tokens)
    (other,) = {"decode-0", "decode-1"} - {stream.decoded_by}
    drain(cluster[other])
    cluster.world.run(delay)
    drain(cluster[stream.decoded_by])
    cluster.finish()
    assert stream.finished
