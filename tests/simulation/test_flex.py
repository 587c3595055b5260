"""Flex workers, and placement by prediction, on workers whose steps have a known cost."""

from collections import Counter
from itertools import pairwise

import pytest
from msgspec.structs import asdict, replace

from baton.flex.role import YieldingPageServer
from baton.protocol.costs import Costs
from baton.protocol.messages import LOCAL
from baton.router.fleet.placement import Placement
from tests.simulation.simulator.cache_scenes import served, text, total
from tests.simulation.simulator.cluster import SimulatedCluster, Stream
from tests.simulation.simulator.goodput import arrivals, goodput
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.scenes import counter
from tests.simulation.simulator.world import Connection, Process

COSTS = Costs(step=0.02, stream=0.004, context=0.00001, token=0.002, pair=0.000004)


@pytest.fixture(autouse=True)
def timed(monkeypatch):
    """Links are quick, ticks are as frequent as a real process's, and each stream notes when its tokens come."""
    on_output = Stream.on_output

    def noting_the_time(stream, output, decode_id):
        stream.__dict__.setdefault("times", []).append(noting_the_time.world.now)
        on_output(stream, output, decode_id)

    def delay(connection):
        noting_the_time.world = connection.world
        return 0.0005

    monkeypatch.setattr(Stream, "on_output", noting_the_time)
    monkeypatch.setattr(Connection, "delay", delay)
    monkeypatch.setattr(Process, "tick_seconds", 0.05)


def flex(count, ttft=None, itl=None, **settings):
    usual = {"prefill": 0, "decode": 0, "pages": 1500, "slots": 32, "step_tokens": 128, "max_model_len": 2000}
    targets = {"target_ttft": ttft, "target_itl": itl}
    return SimulatedCluster(flex=count, router_settings=targets, **usual | {"costs": COSTS} | settings)


def streaming(cluster, count, max_tokens=300, first_seed=100, **options):
    streams = []
    for seed in range(first_seed, first_seed + count):
        streams.append(cluster.ask(text(6, seed), max_tokens=max_tokens, **options))
        cluster.run_until(lambda: len(streams[-1].tokens) > 3)
    return streams


def streaming_on(cluster, names, max_tokens):
    def next_named(placement, decoders, likely):
        return [each for each in decoders if each.status.id == names[len(streams)]]

    streams = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "_candidates", next_named)
        for seed in range(len(names)):
            streams += streaming(cluster, 1, max_tokens, first_seed=100 + seed)
    return streams


def longest_gap(streams):
    return max(after - before for stream in streams for before, after in pairwise(stream.times))


def test_a_worker_learns_what_its_steps_cost():
    cluster = flex(1, itl=300)
    streaming(cluster, 6)
    for seed, length in enumerate((40, 900, 300)):
        cluster.ask(text(length, seed), max_tokens=200)
    cluster.finish()
    learned = asdict(cluster["flex-0"].status.costs)
    for term in ("step", "stream", "context", "token", "pair"):
        assert learned[term] == pytest.approx(getattr(COSTS, term), rel=0.15), term


@pytest.mark.parametrize(("itl", "gap"), [(100, 0.1), (250, 0.25), (None, 4 * 0.024)])
def test_a_long_prompt_fills_the_gap_of_running_streams_but_does_not_pass_it(itl, gap):
    cluster = flex(1, itl=itl)
    streams = streaming(cluster, 3)
    prompt = cluster.ask(text(1200), max_tokens=1)
    cluster.run_until(lambda: prompt.finished)
    assert 0.6 * gap < longest_gap(streams) <= gap


def test_with_no_stream_a_prompt_goes_in_whole_steps():
    cluster = flex(1, itl=50)
    served(cluster, text(1200))
    assert max(step.input.prompt_tokens for step in cluster["flex-0"].steps_run) == 128


def test_a_prompt_still_ends_if_the_streams_alone_miss_the_target():
    cluster = flex(1, itl=1)
    streams = streaming(cluster, 4, max_tokens=1000)
    prompt = cluster.ask(text(100), max_tokens=1)
    cluster.run_until(lambda: prompt.finished)
    assert not any(stream.ended for stream in streams) and longest_gap(streams) < 0.06


def test_a_newcomer_waits_rather_than_make_running_streams_miss_but_not_for_another_tenant():
    cluster = flex(1, itl=60)
    first = streaming(cluster, 4, tenant="a")
    flood = [cluster.ask(text(6, seed), max_tokens=300, tenant="a") for seed in range(20)]
    cluster.world.run(2)
    assert 0 < sum(bool(stream.tokens) for stream in flood) < 5 and longest_gap(first) <= 0.06
    other = cluster.ask(text(6, 50), max_tokens=2, tenant="b")
    cluster.run_until(lambda: other.finished, seconds=1)
    cluster.finish()


def test_with_no_stated_gap_no_newcomer_waits():
    cluster = flex(1)
    streams = [cluster.ask(text(6, seed), max_tokens=300) for seed in range(30)]
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    assert not any(stream.ended for stream in streams)


def test_a_held_newcomer_keeps_no_stream_from_resuming():
    cluster = flex(2, ttft=60_000, itl=60)
    streams = streaming(cluster, 10, max_tokens=1500)
    flood = [cluster.ask(text(6, seed), max_tokens=300) for seed in range(10)]
    cluster.world.run(1)
    assert not all(stream.tokens for stream in flood)
    lost, survivor = cluster.workers
    lost.kill()
    cluster.world.run(1)
    waiting = list(survivor.scheduler.waiting)
    assert cluster["router-0"].dispatcher.counters["failovers"] > 5 and len(survivor.scheduler.running) >= len(streams)
    assert not any(sequence.generated for sequence in waiting)


def test_a_stream_that_has_lost_its_worker_avoids_one_that_has_just_gone_quiet():
    cluster = flex(3, ttft=60_000, itl=1000)
    stream, *_ = streaming_on(cluster, ["flex-0", "flex-1", "flex-1"], max_tokens=300)
    cluster["flex-1"].pause(2.5)
    cluster.world.run(1)
    cluster["flex-0"].kill()
    cluster.world.run(1)
    assert stream.decoded_by == "flex-2"


def test_a_growing_stream_never_preempts_a_prompt_that_is_being_sent():
    cluster = flex(1, itl=60, decode=1, pages={"flex": 100, "decode": 500})
    streams = streaming_on(cluster, ["flex-0"] * 2, max_tokens=150)
    prompt = cluster.ask(text(180), max_tokens=2)
    cluster.run_until(lambda: total(cluster, "kv_bytes_sent"))
    cluster["decode-0"].pause(3.5)
    cluster.finish()
    assert total(cluster, "preemptions") and not total(cluster, "handoffs_failed")
    assert all(stream.finished for stream in [*streams, prompt]) and prompt.prefilled_by == ["flex-0"]


def test_paced_prompts_keep_their_priorities():
    cluster = flex(1, itl=100)
    streaming(cluster, 2, max_tokens=1000)
    ordinary = [cluster.ask(text(200, seed), max_tokens=1) for seed in range(10)]
    urgent = cluster.ask(text(200, 50), max_tokens=1, priority=-1)
    cluster.run_until(lambda: urgent.finished)
    assert sum(prompt.finished for prompt in ordinary) <= 1


def test_a_decode_worker_that_is_turned_away_tries_every_other_and_then_spares_its_streams():
    cluster = flex(3, decode=1, slots={"flex": 1, "decode": 8}, local_prefill_tokens="adaptive")
    streams = streaming_on(cluster, ["flex-0", "flex-1", "flex-2", "decode-0"], max_tokens=1000)
    prompt = cluster.ask(text(600), max_tokens=1)
    cluster.run_until(lambda: prompt.finished)
    assert [counter(cluster[f"flex-{index}"], "prompts_turned_away") for index in range(3)] == [1, 1, 1]
    assert not total(cluster, "handoffs_failed")
    assert prompt.prefilled_by == [LOCAL] and longest_gap(streams) < 0.1


@pytest.mark.parametrize("ttft", [1000, None])
def test_a_prompt_that_is_late_anyway_gives_way_but_only_to_a_stated_target(ttft):
    cluster = flex(1, ttft=ttft)
    served(cluster, text(400, seed=9), max_tokens=30)
    hopeless = cluster.ask(text(1500), max_tokens=1)
    cluster.ask(text(1500, seed=1), max_tokens=1)
    cluster.world.run(1)
    short = cluster.ask(text(50, seed=2), max_tokens=1)
    cluster.finish()
    assert (short.times[0] < hopeless.times[0]) == bool(ttft)
    pace = short.generation.times
    assert pace.promise.predicted_first_token == pytest.approx(pace.first_token, rel=0.1, abs=0.5)


def test_a_late_prompt_does_not_give_way_for_ever():
    cluster = flex(1, ttft=1500)
    served(cluster, text(400, seed=9), max_tokens=30)
    hopeless = cluster.ask(text(1500), max_tokens=1)
    for seed in range(1, 100):  # These alone keep the worker busy.
        cluster.ask(text(128, seed), max_tokens=1)
        cluster.world.run(0.3)
    assert hopeless.finished


@pytest.mark.parametrize("model", MODELS)
def test_streams_gather_and_prompts_go_to_the_workers_that_this_leaves_free(model):
    cluster = flex(3, ttft=5000, itl=200, model=model)
    streams = streaming(cluster, 5)
    prompts = [cluster.ask(text(300, seed), max_tokens=20) for seed in range(2)]
    cluster.finish()
    (decoder,) = {stream.decoded_by for stream in streams + prompts}
    assert {prompt.prefilled_by[0] for prompt in prompts} == {"flex-0", "flex-1", "flex-2"} - {decoder}


def test_streams_take_a_second_worker_only_once_the_first_is_near_the_target():
    cluster = flex(4, ttft=5000, itl=100)
    streams = streaming(cluster, 14)
    assert len({stream.decoded_by for stream in streams[:6]}) == 1
    assert len({stream.decoded_by for stream in streams}) == 2 and longest_gap(streams) <= 0.1


def test_decode_workers_get_the_streams_and_flex_workers_help_with_prompts():
    cluster = flex(1, ttft=5000, itl=200, prefill=1, decode=1)
    streams = [cluster.ask(text(300, seed), max_tokens=20) for seed in range(4)]
    cluster.finish()
    assert {stream.decoded_by for stream in streams} == {"decode-0"}
    assert Counter(stream.prefilled_by[0] for stream in streams) == {"prefill-0": 2, "flex-0": 2}


def test_a_conversation_stays_where_its_kv_is():
    cluster = flex(3)
    first = served(cluster, text(200), max_tokens=30)
    streaming(cluster, 2)
    turn = served(cluster, text(200) + first.tokens + text(9, seed=1))
    assert (turn.decoded_by, turn.prefilled_by, turn.cached_tokens) == (first.decoded_by, [LOCAL], 228)


def test_a_worker_that_has_prompts_gives_up_its_few_streams_once_and_smoothly(monkeypatch):
    cluster = flex(2, ttft=60_000, itl=300)
    with monkeypatch.context() as patch:
        patch.setattr(Placement, "_gathering_decoder", lambda *_: None)
        streams = streaming(cluster, 5, max_tokens=600)
    cluster.world.run(2)
    assert len({stream.decoded_by for stream in streams}) == 2, "nothing moves while there is no need"
    cluster.ask(text(1500), max_tokens=1)
    cluster.world.run(3)
    assert len({stream.decoded_by for stream in streams}) == 1
    for seed in range(1, 6):
        cluster.ask(text(500, seed), max_tokens=1)
    cluster.finish()
    assert cluster["router-0"].dispatcher.counters["migrations"] <= 2 and longest_gap(streams) <= 0.3


def crossed(monkeypatch, **settings):
    """Each of two routers has a worker fill up with requests whose prompts the other is to compute."""
    cluster = flex(2, routers=2, handoff_timeout=1000, **settings)

    def across(placement, demand, account, decoders, prefillers, likely):
        placed = choose(placement, demand, account, [decoders[placement is mine]], {}, likely)
        return placed._replace(prefill=[*(prefillers.keys() - {placed.decoder.status.incarnation}), LOCAL])

    choose, mine = Placement.choose, cluster["router-0"].dispatcher._placement
    monkeypatch.setattr(Placement, "choose", across)
    for worker in cluster.workers:
        worker.pause(0.1)  # So that each has all of its own requests before the other asks for anything.
    streams = [cluster.ask(text(30, seed), f"router-{seed % 2}", max_tokens=2) for seed in range(4)]
    return cluster.world.run(5, lambda: all(stream.finished for stream in streams)), cluster


@pytest.mark.parametrize("lack", [{"slots": 1}, {"slots": 2}, {"pages": 10}, {"pages": 20}], ids=str)
@pytest.mark.parametrize("yields", [True, False])
def test_two_workers_that_wait_for_each_others_pages_go_on_only_because_they_yield(monkeypatch, lack, yields):
    if not yields:
        monkeypatch.setattr(YieldingPageServer, "tick", lambda server: None)
    all_finished, cluster = crossed(monkeypatch, **lack)
    assert all_finished == yields == (total(cluster, "prompts_turned_away") > 0)


def test_a_slower_prefill_worker_gets_less_work():
    slow = replace(COSTS, step=0.06, token=0.006)
    costs = {"prefill-0": slow, "prefill": COSTS, "decode": COSTS}
    cluster, streams = flex(0, prefill=2, decode=1, costs=costs, slots=64), []
    for seed in range(60):
        streams.append(cluster.ask(text(200, seed), max_tokens=2))
        cluster.world.run(0.4)
    cluster.finish()
    counts = Counter(stream.prefilled_by[0] for stream in streams)
    assert counts["prefill-1"] > 2.5 * counts["prefill-0"] > 0


@pytest.mark.parametrize(("slow_steps", "idle_seconds"), [(2, 0), (40, 31)])
def test_a_cold_start_or_a_slow_moment_does_not_keep_work_away(slow_steps, idle_seconds):
    cluster = flex(0, decode=2)
    for worker in cluster.workers:
        worker.costs = replace(COSTS, step=0.2)
    once_slow = served(cluster, text(6), max_tokens=slow_steps).decoded_by
    for worker in cluster.workers:
        worker.costs = COSTS
    cluster.world.run(idle_seconds)
    assert served(cluster, text(6, seed=1), max_tokens=100).decoded_by != once_slow
    assert served(cluster, text(6, seed=2)).decoded_by == once_slow


@pytest.mark.parametrize("slow", ["decode-0", "decode-1"])
def test_a_new_worker_is_tried_although_one_of_its_peers_is_slow(slow):
    cluster = flex(0, decode=3, costs={slow: replace(COSTS, step=0.06), "decode": COSTS})
    answered = [served(cluster, text(6, seed), max_tokens=100).decoded_by for seed in range(4)]
    assert set(answered) == {"decode-0", "decode-1", "decode-2"}


def test_the_router_counts_who_met_the_targets():
    cluster = flex(1, ttft=500, itl=100)
    served(cluster, text(10), max_tokens=5)
    served(cluster, text(900, seed=1), max_tokens=5)
    for seed, patience in ((2, 0.1), (3, 1)):  # Only the second has missed the target when its client leaves.
        leaving = cluster.ask(text(900, seed))
        cluster.world.run(patience)
        leaving.abort()
        cluster.finish()
    dispatcher = cluster["router-0"].dispatcher
    assert dispatcher.attainment.counts == {"met": 1, "missed": 2}
    assert dispatcher.view()["targets"].items() >= {"ttft_ms": 500, "requests": 3, "share_met": 1 / 3}.items()
    cluster.world.run(61)
    assert dispatcher.view()["targets"]["share_met"] is None


def test_on_a_load_that_swings_flex_beats_every_fixed_ratio():
    trace = arrivals([(10, 10, 8192, 16), (6, 30, 512, 300)])
    targets = {"ttft": 1500, "itl": 50, "routers": 2, "reply_room": 400}
    flexible = goodput(trace, flex=4, **targets)
    fixed = [goodput(trace, prefill=count, decode=4 - count, **targets).met for count in (2, 3)]
    assert flexible.met > 1.15 * max(fixed) and flexible.prediction_error < 0.35
