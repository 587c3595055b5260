"""The router's logic on the simulated clock, where times are exact."""

from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.scenes import PROMPT, connection_between, counter, held


def states(cluster):
    return {worker["id"]: worker["state"] for worker in cluster["router-0"].dispatcher.view()["workers"]}


def midway(cluster, **options):
    stream = cluster.ask(PROMPT, max_tokens=60, **options)
    cluster.run_until(lambda: len(stream.tokens) == 10)
    return stream, cluster[stream.decoded_by]


def test_a_killed_workers_stream_moves_within_a_second():
    cluster = SimulatedCluster(decode=2)
    stream, worker = midway(cluster)
    worker.kill()
    cluster.run_until(lambda: stream.decoded_by != worker.name, seconds=1)
    cluster.finish()
    assert stream.finished


def test_a_move_is_told_once_a_token_has_come_and_names_no_worker_that_gave_none():
    cluster = SimulatedCluster(decode=3)
    stream, first = midway(cluster)
    first.kill()
    cluster.run_until(lambda: stream.generation.attempts == 2)
    cluster[stream.generation.member.status.id].kill()
    cluster.finish()
    assert [(move.kind, move.origin, move.target) for move in stream.told_moves] == [
        ("failover", first.name, stream.decoded_by)
    ]


def test_a_frozen_workers_stream_moves_within_five_seconds_and_the_worker_cleans_up_when_it_wakes():
    cluster = SimulatedCluster(decode=2)
    stream, worker = midway(cluster)
    worker.pause(20)
    cluster.run_until(lambda: stream.decoded_by != worker.name, seconds=5)
    cluster.world.run(20)
    assert stream.finished and worker.clean and states(cluster)[worker.name] == "ready"


def test_a_two_second_cut_moves_nothing():
    cluster = SimulatedCluster(decode=2)
    stream, worker = midway(cluster)
    connection_between(cluster, "router-0", worker.name).hold(2)
    cluster.finish()
    assert stream.finished and cluster["router-0"].dispatcher.counters["failovers"] == 0


def test_streams_and_new_requests_wait_for_the_only_worker_to_restart():
    cluster = SimulatedCluster()
    stream, worker = midway(cluster)
    worker.kill()
    cluster.world.run(10)
    newcomer = cluster.ask(PROMPT)
    cluster.restart(worker.name)
    cluster.finish()
    assert stream.finished and newcomer.finished


def test_with_nowhere_to_go_a_stream_fails_and_new_requests_are_refused_at_once():
    cluster = SimulatedCluster(router_settings={"failover_timeout": 3})
    stream, worker = midway(cluster)
    worker.kill()
    cluster.run_until(lambda: stream.ended, seconds=4)
    cluster.world.run(0.5)
    assert (stream.failure.status, cluster.ask(PROMPT).failure.status) == (503, 503)


def test_a_stream_that_outlasts_many_workers_but_progresses_is_not_taken_for_poison():
    cluster = SimulatedCluster(decode=2)
    stream = cluster.ask(PROMPT, max_tokens=60)
    for kill in range(1, 6):
        cluster.run_until(lambda kill=kill: len(stream.tokens) >= 10 * kill)
        cluster.restart(stream.decoded_by)
    cluster.finish()
    assert stream.finished


def test_work_goes_to_the_workers_with_the_least():
    cluster = SimulatedCluster(prefill=2, decode=2, step_seconds=0.1)
    long = cluster.ask(PROMPT * 3, max_tokens=30)
    cluster.world.run(0.3)
    short = [cluster.ask(PROMPT[start : start + 5]) for start in (1, 2, 3)]
    cluster.finish()
    assert {(stream.decoded_by, *stream.prefilled_by) for stream in short} == {("decode-1", "prefill-1")}
    assert (long.decoded_by, long.prefilled_by) == ("decode-0", ["prefill-0"])


def test_a_request_goes_only_to_a_worker_that_it_fits():
    cluster = SimulatedCluster(decode=2, pages={"decode-0": 8})
    streams = [cluster.ask(PROMPT, max_tokens=20) for _ in range(3)]
    cluster.finish()
    assert {stream.decoded_by for stream in streams} == {"decode-1"}


def test_one_tenants_flood_neither_refuses_nor_starves_another():
    cluster = SimulatedCluster(slots=2, queue=20)
    flood = [cluster.ask(PROMPT, tenant="loud") for _ in range(30)]
    assert [stream.failure and stream.failure.status for stream in flood] == [None] * 22 + [429] * 8
    cluster.world.run(0.1)
    quiet = cluster.ask(PROMPT, tenant="quiet")
    cluster.run_until(lambda: quiet.finished)
    assert sum(stream.finished for stream in flood) <= 4


def test_choices_are_admitted_all_or_none_by_a_worker_that_two_routers_share():
    cluster = SimulatedCluster(routers=2, slots=2, queue=3)
    first = cluster.ask(PROMPT, n=3)
    cluster.world.run(0.1)
    second = cluster.ask(PROMPT, router="router-1", n=3)
    cluster.finish()
    assert all(stream.finished for stream in first) and all(stream.failure.status == 429 for stream in second)
    assert counter(cluster["decode-0"], "receivers_created") == 2


def test_a_drain_hands_back_the_queue_at_once_and_lets_running_streams_finish():
    cluster = SimulatedCluster(decode=2, slots=1, drain_timeout=10)
    running, worker = midway(cluster)
    queued = [cluster.ask(PROMPT, max_tokens=60) for _ in range(4)]
    cluster.run_until(lambda: held(worker, "queue_places"))
    worker.do(worker.handler.drain)
    cluster.run_until(lambda: not held(worker, "queue_places"), seconds=0.3)
    cluster.run_until(lambda: not worker.alive)
    cluster.restart(worker.name)
    cluster.finish()
    assert all(stream.finished for stream in [running, *queued]) and counter(worker, "tokens_generated") == 60
    assert not any(stream.told_moves for stream in queued), "what never began has not moved"


def test_an_unlisted_worker_finishes_its_streams_and_gets_no_more():
    cluster = SimulatedCluster(prefill=0, decode=2)
    stream, worker = midway(cluster)
    cluster["router-0"].dispatcher.fleet.set_addresses(["decode-1"])
    assert (worker.name, states(cluster)) == ("decode-0", {"decode-0": "leaving", "decode-1": "ready"})
    cluster.finish()
    cluster.world.run(0.3)
    assert (stream.decoded_by, states(cluster)) == ("decode-0", {"decode-1": "ready"})


def poisoned(cluster, strike):
    """Have `strike` called with each decode worker that starts a step on a prompt of sevens."""

    def watch():
        for worker in [p for p in cluster.processes.values() if p.name.startswith("decode")]:
            if not worker.alive:
                cluster.restart(worker.name)
            elif worker.step and any(sequence.tokens[0] == 7 for sequence in worker.step.sequences):
                strike(worker)
        cluster.world.after(0.005, watch)

    watch()
    return cluster.ask([7] * 30, tenant="poisoner")


def test_a_request_that_kills_workers_takes_no_other_along():
    cluster = SimulatedCluster(prefill=0)
    poison = poisoned(cluster, lambda worker: worker.kill())
    others = [cluster.ask(PROMPT, seed=seed) for seed in range(6)]
    cluster.finish()
    assert poison.failure.code == "workers_lost" and all(stream.finished for stream in others)


def test_a_request_that_makes_workers_stuck_is_not_retried_for_ever():
    cluster = SimulatedCluster(prefill=0, decode=6, step_timeout=1, step_seconds=1000)
    stream = cluster.ask(PROMPT)
    cluster.run_until(lambda: stream.failure)
    assert (stream.failure.code, list(states(cluster).values()).count("stuck")) == ("workers_lost", 3)


def test_choices_that_wait_for_a_restarting_worker_stay_together():
    cluster = SimulatedCluster(slots=8, queue=-2)
    cluster["decode-0"].kill()
    cluster.world.run(0.5)
    streams = cluster.ask(PROMPT, n=8, max_tokens=2)
    cluster.restart("decode-0")
    cluster.finish()
    decode = cluster["decode-0"]
    assert all(stream.finished for stream in streams)
    assert counter(decode, "receivers_created") + counter(decode, "local_prefills") == 1


def test_a_prefill_worker_that_is_no_longer_listed_gets_no_more_work():
    cluster = SimulatedCluster(step_seconds={"prefill": 1})
    early = cluster.ask(PROMPT)
    cluster.run_until(lambda: cluster["prefill-0"].step)
    cluster["router-0"].dispatcher.fleet.set_addresses(["decode-0"])
    cluster.world.run(0.3)
    late = cluster.ask(PROMPT)
    cluster.finish()
    assert (early.prefilled_by, late.prefilled_by) == (["prefill-0"], ["local"])
