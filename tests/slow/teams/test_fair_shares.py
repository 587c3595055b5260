"""Shares, priorities and the caps on peers. Each stream checks its own text, so preemption changes none."""

import random

import pytest

from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import VOCAB_SIZE
from tests.simulation.simulator.scenes import counter, held

STEP = 0.2


def exact_cluster(**settings):
    """Steps take exactly `STEP`, beside which the network's delays are small."""
    cluster = SimulatedCluster(step_seconds=STEP, **settings)
    for process in cluster.processes.values():
        process.duration = lambda step: STEP
    for connection in cluster.world.connections:
        connection.delay = lambda: 0.0001
    return cluster


def ask(cluster, length, **options):
    """Send a prompt that shares nothing with any other."""
    pick = random.Random(len(cluster.streams))
    return cluster.ask([pick.randrange(VOCAB_SIZE) for _ in range(length)], **options)


def first_token_seconds(cluster, length, **options):
    start = cluster.world.now
    stream = ask(cluster, length, max_tokens=1, **options)
    cluster.run_until(lambda: stream.finished)
    return cluster.world.now - start


@pytest.mark.parametrize("grammar", [None, "0.01"])
def test_one_request_with_64_choices_makes_room_for_another_tenant(grammar):
    cluster = exact_cluster(slots=64, step_tokens=128, pages=400)
    choices = ask(cluster, 5, n=64, max_tokens=16, tenant="loud", grammar=grammar)
    cluster.run_until(lambda: all(choice.tokens for choice in choices))
    assert first_token_seconds(cluster, 5, tenant="quiet") < 7 * STEP
    cluster.finish()
    assert all(choice.finished for choice in choices) and counter(cluster["decode-0"], "preemptions") == 1


@pytest.mark.parametrize("length", [6, 40])
@pytest.mark.parametrize(
    ("flood_length", "flood_tokens", "settings"),
    [
        (4, 60, {"pages": 100}),
        (30, 30, {"pages": {"prefill": 100, "decode": 30}}),
        (60, 1, {"pages": {"prefill": 62, "decode": 100}}),
        (60, 1, {"pages": 100, "slots": {"prefill": 2, "decode": 4}}),
        (180, 1, {"pages": {"prefill": 70, "decode": 200}}),
        (60, 1, {"pages": 100, "prefill": 0}),
    ],
    ids=["decode's slots", "decode's pages", "prefill's pages", "prefill's slots", "one long prompt", "local prefill"],
)
def test_a_flood_at_most_doubles_another_tenants_first_token_plus_two_steps_of_each_worker(
    flood_length, flood_tokens, settings, length
):
    cluster = exact_cluster(**settings)
    idle = first_token_seconds(cluster, length, tenant="quiet")
    for _ in range(40):
        ask(cluster, flood_length, max_tokens=flood_tokens, tenant="loud")
    workers = len(cluster.processes) - 1
    for pause in (2.1, 2.7):
        cluster.world.run(pause)
        assert first_token_seconds(cluster, length, tenant="quiet") <= 2 * idle + 2 * workers * STEP


@pytest.mark.parametrize(
    ("length", "max_tokens", "settings"),
    [
        (3, 12, {"slots": 8, "step_tokens": 16, "pages": 100}),
        (24, 1, {"slots": 8, "pages": 100}),
        (24, 1, {"slots": 8, "pages": 100, "prefill": 0}),
        (5, 4, {"slots": 32, "step_tokens": 64, "pages": {"prefill": 100, "decode": 37}}),
    ],
    ids=["decode's slots", "prefill's tokens", "local prefill", "decode's pages"],
)
def test_backlogged_tenants_get_tokens_in_proportion_to_their_weights(length, max_tokens, settings):
    cluster = exact_cluster(**settings)
    light = [ask(cluster, length, max_tokens=max_tokens, tenant="light") for _ in range(90)]
    heavy = [ask(cluster, length, max_tokens=max_tokens, tenant="heavy", weight=3) for _ in range(90)]

    def tokens_once_finished(count):
        cluster.run_until(lambda: heavy[count].finished, seconds=200)
        return [sum(len(stream.tokens) for stream in streams) for streams in (light, heavy)]

    before, after = tokens_once_finished(12), tokens_once_finished(72)
    assert (after[1] - before[1]) / (after[0] - before[0]) == pytest.approx(3, rel=0.1)


def test_a_tenant_takes_its_share_once_and_an_idle_tenants_share_is_anyones():
    cluster = exact_cluster(slots=8, pages=200)
    decode = cluster["decode-0"]
    light = ask(cluster, 3, n=8, max_tokens=40, tenant="light")
    cluster.run_until(lambda: all(stream.tokens for stream in light))
    ask(cluster, 3, n=8, max_tokens=30, tenant="heavy", weight=3)
    cluster.world.run(20 * STEP)
    assert sorted(each.prompt.tenant for each in decode.scheduler.running) == ["heavy"] * 6 + ["light"] * 2
    cluster.finish()
    assert counter(decode, "preemptions") == 6


def test_a_request_that_needs_most_of_the_pool_is_not_preempted_over_and_over_by_another_tenants():
    speeds = {"prefill": 0.05, "decode": 0.01}
    cluster = SimulatedCluster(pages={"prefill": 100, "decode": 14}, local_prefill_tokens=6, step_seconds=speeds)
    large = ask(cluster, 41, max_tokens=2, tenant="large")
    small = [ask(cluster, 4, max_tokens=16, tenant="small") for _ in range(20)]
    cluster.run_until(lambda: large.finished)
    assert sum(stream.finished for stream in small) <= 2


def test_prefill_preempts_only_prompts_that_it_has_not_begun_and_no_hand_off_fails():
    cluster = exact_cluster(slots={"prefill": 2, "decode": 8}, pages=100)
    first, second = (ask(cluster, 60, max_tokens=1, tenant="loud") for _ in range(2))
    cluster.world.run(2.5 * STEP)
    first_token_seconds(cluster, 6, tenant="quiet")
    assert not first.tokens
    cluster.finish()
    prefill = cluster["prefill-0"]
    assert second.finished and counter(prefill, "preemptions") == 1
    assert (counter(prefill, "senders_created"), counter(prefill, "computed_tokens")) == (3, 59 + 59 + 5)


def test_a_backlog_does_not_fill_up_the_step_that_has_a_newcomers_short_prompt():
    cluster = exact_cluster(pages=100)
    ask(cluster, 60, tenant="loud")
    cluster.world.run(1.5 * STEP)
    first_token_seconds(cluster, 3, tenant="quiet")
    cluster.world.run(STEP)
    assert [len(step.input.model.tokens) for step in cluster["prefill-0"].steps_run[:4]] == [8, 8, 2, 8]


def order_of_finishing(cluster, streams):
    order = {}

    def all_finished():
        order.update(dict.fromkeys(index for index, stream in enumerate(streams) if stream.finished))
        return len(order) == len(streams)

    cluster.run_until(all_finished)
    return list(order)


@pytest.mark.parametrize("slots", [1, 8], ids=["in decode's queue", "in prefill's steps"])
def test_a_lower_priority_goes_first_within_a_tenant(slots):
    cluster = exact_cluster(slots=slots)
    streams = [ask(cluster, 9, max_tokens=1, priority=priority) for priority in (0, 5, 0, -1, 0)]
    assert order_of_finishing(cluster, streams) == [0, 3, 2, 4, 1]


@pytest.mark.parametrize(("slots", "most_ahead"), [(1, 33), (8, 9)], ids=["in decode's queue", "in prefill's steps"])
def test_urgent_requests_that_keep_coming_do_not_hold_another_back_for_ever(slots, most_ahead):
    cluster = exact_cluster(slots=slots)
    streams = [ask(cluster, 9, max_tokens=1, priority=priority) for priority in [0, 5] + [0] * 40]
    assert order_of_finishing(cluster, streams).index(1) == most_ahead


@pytest.mark.parametrize(
    ("settings", "requests", "n"),
    [
        ({"slots": 8, "pages": 200}, 24, 1),
        ({"slots": 32, "pages": {"prefill": 200, "decode": 16}}, 24, 1),
        ({"slots": 8, "pages": 200}, 1, 8),
    ],
    ids=["slots", "pages", "forks"],
)
def test_a_slow_prefill_worker_leaves_room_on_decode_for_the_others(settings, requests, n):
    speeds = {"prefill-0": 2, "prefill-1": 0.01, "decode": 0.01}
    cluster = SimulatedCluster(prefill=2, step_seconds=speeds, step_tokens=2, **settings)
    for _ in range(requests):
        ask(cluster, 8, n=n, max_tokens=1)
    cluster.world.run(0.5)
    late = ask(cluster, 8, max_tokens=1)
    cluster.run_until(lambda: late.finished, seconds=3)
    assert late.prefilled_by == ["prefill-1"] and 0 < held(cluster["prefill-0"], "requests") <= 6


def test_the_recurrent_state_of_forks_counts_towards_what_waits_for_a_prefill_worker():
    speeds = {"prefill-0": 2, "prefill-1": 0.01, "decode": 0.01}
    cluster = SimulatedCluster(model="recurrent", prefill=2, step_seconds=speeds, step_tokens=2, slots=32, pages=48)
    ask(cluster, 8, n=12, max_tokens=1)
    cluster.world.run(0.5)
    late = ask(cluster, 8, max_tokens=1)
    cluster.run_until(lambda: late.finished, seconds=3)
    assert late.prefilled_by == ["prefill-1"]


def test_a_lone_prefill_worker_may_have_every_slot():
    cluster = exact_cluster(slots=8, pages=200)
    for _ in range(10):
        ask(cluster, 20)
    cluster.world.run(STEP / 2)
    assert held(cluster["decode-0"], "handoff_slots") == held(cluster["prefill-0"], "seats") == 8


def test_a_frozen_decode_worker_leaves_slots_on_prefill_for_the_others():
    cluster = exact_cluster(decode=2, pages=200, slots={"prefill": 4, "decode": 8})
    for _ in range(12):
        ask(cluster, 4, max_tokens=1)
    cluster.world.run(STEP / 2)
    cluster["decode-0"].pause(100)
    cluster.world.run(1.9)
    assert sum(stream.finished for stream in cluster.streams) == 6 and held(cluster["prefill-0"], "seats") == 2
