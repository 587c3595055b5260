"""A waiting stream gets its 200 once it is accepted, so no refusal may follow that."""

import pytest

from tests.simulation.simulator.chaos import simulate
from tests.simulation.simulator.cluster import Router, SimulatedCluster
from tests.simulation.simulator.model import StandInGuide
from tests.simulation.simulator.scenes import PROMPT, connection_between, counter


@pytest.fixture(autouse=True)
def every_request_is_a_stream(monkeypatch):
    monkeypatch.setattr(Router, "streamed", True)


def busy(**settings):
    """A cluster whose decode worker has one slot, which is taken for a minute."""
    cluster = SimulatedCluster(prefill=0, slots=1, step_seconds=1, **settings)
    running = cluster.ask(PROMPT, max_tokens=60)
    cluster.run_until(lambda: running.tokens)
    return cluster


def is_ever_accepted(cluster, stream):
    cluster.run_until(lambda: stream.ended or stream.generation.accepted, seconds=100)
    return stream.generation.accepted


def test_acceptance_breaks_no_invariant_under_faults():
    assert sum(simulate(seed)["finished"] for seed in range(8))


def test_every_queued_choice_is_accepted_long_before_its_first_token():
    cluster = busy()
    streams = cluster.ask(PROMPT, n=3, grammar="0.1", max_tokens=2)
    cluster.run_until(lambda: all(stream.generation.accepted for stream in streams), seconds=1)
    assert not any(stream.tokens for stream in streams)
    cluster.finish()


def test_a_request_that_the_worker_is_slow_to_refuse_is_never_accepted():
    cluster = busy(routers=2, queue=0)
    connection_between(cluster, "router-1", "decode-0").hold(1.5)
    stream = cluster.ask(PROMPT, router="router-1")
    assert not is_ever_accepted(cluster, stream) and stream.failure.status == 429


def test_a_grammar_that_fails_only_on_the_worker_is_refused_from_the_queue_and_never_accepted(monkeypatch):
    monkeypatch.setattr(StandInGuide, "error", property(lambda guide: "no such token" if guide._ready else None))
    cluster = busy()
    stream = cluster.ask(PROMPT, grammar="5")
    assert not is_ever_accepted(cluster, stream) and stream.failure.code == "invalid_grammar"
    assert not cluster.streams[0].finished
    cluster.finish()


def test_a_request_whose_worker_is_lost_is_no_longer_accepted_until_another_has_it():
    cluster = busy()
    stream = cluster.ask(PROMPT)
    assert is_ever_accepted(cluster, stream)
    cluster["decode-0"].kill()
    cluster.world.run(1)
    assert not stream.generation.accepted
    cluster.restart("decode-0")
    assert is_ever_accepted(cluster, stream)


def test_a_request_that_needs_quarantined_pages_is_never_accepted():
    cluster = SimulatedCluster(transports="mooncake", step_seconds={"prefill": 1})
    cluster.world.reads_held_until = 100
    whole_pool = PROMPT * 4 + PROMPT[:6]
    first = cluster.ask(whole_pool, max_tokens=1)
    cluster.run_until(lambda: counter(cluster["decode-0"], "handoffs_failed"))
    first.abort()
    stream = cluster.ask(whole_pool, max_tokens=1)
    assert not is_ever_accepted(cluster, stream) and stream.failure.status == 503
