"""Moving running streams. The simulator checks every token, and that none is made on both sides."""

import pytest

from baton.protocol.messages import Cancel, Chunk, Grant, Want
from baton.protocol.requests import Prompt
from baton.router.fleet.migrations import _Stage
from tests.simulation.simulator.cache_scenes import text, total
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.scenes import Caller, connection_between, counter, held
from tests.simulation.simulator.worker import FINGERPRINT
from tests.simulation.simulator.world import Connection
from tests.simulation.test_peer_reads import TRANSPORTS


def streaming(count=3, seed=0, sampling=None, **settings):
    """A cluster whose streams are all on decode-0."""
    usual = {"decode": 2, "pages": 150, "slots": 8, "step_seconds": 0.05, "drain_timeout": 60, "cache_read_timeout": 1}
    cluster = SimulatedCluster(seed, **usual | settings)
    cluster["decode-1"].kill()
    cluster.world.run(1)
    options = {"max_tokens": 150} | (sampling or {})
    streams = [cluster.ask(text(21 + each, seed=each), seed=each, **options) for each in range(count)]
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    cluster.restart("decode-1")
    cluster.run_until(lambda: len(cluster["router-0"].dispatcher.fleet.members) == len(cluster.workers))
    return cluster, streams


def drain(cluster):
    cluster["decode-0"].do(cluster["decode-0"].handler.drain)


def moves(cluster):
    counters = cluster["router-0"].dispatcher.counters
    return counters["migrations"], counters["failovers"]


def assert_all_migrate(cluster, streams):
    computed = total(cluster, "tokens_from_computed")
    drain(cluster)
    cluster.finish()
    assert all(stream.finished and stream.decoded_by == "decode-1" for stream in streams)
    assert moves(cluster) == (len(streams), 0) and counter(cluster["decode-1"], "migrations_in") == len(streams)
    # Each stream's newest token had been through no worker yet. A late mask has it run again.
    again = total(cluster, "tokens_from_computed") - computed - len(streams)
    assert again == 0 or (streams[0].request.sampling.grammar and again <= 2 * len(streams))
    assert not cluster["decode-0"].alive
    cluster.flush()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("overlap_from", [1, 32])
@pytest.mark.parametrize("seed", range(3))
def test_a_draining_workers_streams_move_and_nothing_is_computed_again(model, overlap_from, seed):
    assert_all_migrate(*streaming(6, seed, model=model, overlap_from=overlap_from, pages=300))


@pytest.mark.parametrize(("transport", "on_device"), TRANSPORTS)
@pytest.mark.parametrize("tp_sizes", [(1, 1), (2, 1), (1, 4)], ids=str)
def test_streams_move_by_any_transport_between_any_ranks(transport, on_device, tp_sizes):
    tp_size = dict(zip(("decode-0", "decode-1"), tp_sizes, strict=True))
    settings = {"transports": transport, "on_device": on_device, "tp_size": tp_size, "kv_heads": 2}
    assert_all_migrate(*streaming(model="mixed", **settings))


@pytest.mark.parametrize("model", ["full", "mixed"])
@pytest.mark.parametrize(
    "settings",
    [
        {"caching": False},
        {"max_checkpoints": 0},
        {"checksums": False},
        {"prefill": 0},
        {"guesses_right": 0.3},
        {"sampling": {"grammar": "0.04"}},
    ],
    ids=str,
)
def test_streams_move_with_every_feature(model, settings):
    assert_all_migrate(*streaming(model=model, **settings))


def test_a_stream_goes_on_while_its_bulk_moves_and_only_the_rest_moves_in_the_pause():
    cluster, (stream,) = streaming(1, transports="mooncake", cache_read_timeout=4)
    cluster.run_until(lambda: len(stream.tokens) > 60)
    drain(cluster)
    target = cluster["decode-1"]
    cluster.run_until(lambda: target.handoffs.live)
    cluster.world.reads_held_until, before = cluster.world.now + 1, len(stream.tokens)
    cluster.run_until(lambda: counter(target, "reads_done"))
    bulk = counter(target, "kv_bytes_received")
    assert len(stream.tokens) > before + 10 and stream.decoded_by == "decode-0"
    cluster.finish()
    assert 0 < counter(target, "kv_bytes_received") - bulk < bulk / 2


@pytest.mark.parametrize("transport", ["zmq", "mooncake"])
@pytest.mark.parametrize("stage", ["bulk", *_Stage, "rest"], ids=str)
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("side", ["decode-0", "decode-1"])
def test_if_either_side_is_lost_on_the_way_the_stream_goes_on(side, fault, stage, transport):
    cluster, (stream,) = streaming(1, transports=transport)
    migrations, target = cluster["router-0"].dispatcher._migrations._of, cluster["decode-1"]
    drain(cluster)
    if stage in ("bulk", "rest"):
        cluster.run_until(lambda: target.handoffs.live and bool(target.scheduler.running) == (stage == "rest"))
    else:
        cluster.run_until(lambda: any(each.stage is stage for each in migrations.values()))
    cluster[side].kill() if fault == "kill" else cluster[side].pause(6)
    cluster.world.run(6)
    cluster.finish()
    assert stream.finished and not migrations


@pytest.mark.parametrize("stage", _Stage)
def test_a_client_that_leaves_on_the_way_frees_both_sides(stage):
    cluster, (stream,) = streaming(1)
    migrations = cluster["router-0"].dispatcher._migrations._of
    drain(cluster)
    cluster.run_until(lambda: any(each.stage is stage for each in migrations.values()))
    cluster["router-0"].do(stream.abort)
    cluster.run_until(lambda: not cluster["decode-0"].alive and cluster["decode-1"].clean, seconds=2)


def test_a_worker_whose_address_has_gone_still_hands_its_pages_over():
    """As in Kubernetes, where a pod leaves its Service's DNS name when it starts to stop."""
    cluster, (stream,) = streaming(1, caching=False, cache_read_timeout=2)
    dispatcher = cluster["router-0"].dispatcher
    dispatcher.fleet.set_addresses(["prefill-0", "decode-1"])
    drain(cluster)
    cluster.run_until(lambda: any(each.stage is _Stage.RELEASING for each in dispatcher._migrations._of.values()))
    connection_between(cluster, "decode-1", "decode-0").hold(1)
    cluster.finish()
    assert stream.finished and counter(cluster["decode-1"], "migrations_in") == 1


def test_a_stream_that_no_peer_has_room_for_stays_until_one_has():
    cluster, streams = streaming(2, slots={"decode-0": 4, "decode-1": 1})
    drain(cluster)
    cluster.run_until(lambda: moves(cluster) == (1, 0))
    cluster.world.run(2)
    moved, stayed = sorted(streams, key=lambda stream: stream.decoded_by, reverse=True)
    assert (moved.decoded_by, stayed.decoded_by) == ("decode-1", "decode-0")
    cluster["router-0"].do(moved.abort)
    cluster.finish()
    assert stayed.finished and moves(cluster) == (2, 0)


@pytest.mark.parametrize(
    "scarce", [{"slots": {"decode-0": 4, "decode-1": 1}}, {"pages": {"decode-0": 150, "decode-1": 45}}]
)
def test_a_newcomer_does_not_take_the_room_that_a_stream_was_promised(scarce):
    cluster, (stream,) = streaming(1, **scarce)
    drain(cluster)
    cluster.run_until(lambda: held(cluster["decode-1"], "migrations"))
    newcomer = cluster.ask(text(160, seed=7), max_tokens=15, tenant="b")
    cluster.run_until(lambda: stream.decoded_by == "decode-1")
    assert not newcomer.tokens and counter(cluster["decode-1"], "migrations_in") == 1
    cluster.finish()
    assert newcomer.finished


def test_a_tenant_that_displaces_a_stream_before_its_first_token_here_gets_its_slot(monkeypatch):
    monkeypatch.setattr(Connection, "delay", lambda _: 0.002)
    cluster, streams = streaming(2, slots={"decode-0": 4, "decode-1": 2}, prefill=0)
    target = cluster["decode-1"]
    target.step_seconds = 0.3  # The newcomer comes during the streams' first step.
    drain(cluster)
    cluster.run_until(lambda: len(target.scheduler.running) == 2)
    newcomer = cluster.ask(text(5, seed=7), max_tokens=2, tenant="b")
    cluster.world.run(2.5)
    assert newcomer.finished and counter(target, "preemptions") == 1
    target.step_seconds = 0.05
    cluster.finish()
    assert all(stream.finished for stream in streams)


@pytest.mark.parametrize("model", ["full", "mixed"])
@pytest.mark.parametrize("blow", ["kill", "drain"])
def test_if_the_target_goes_after_the_stop_another_worker_reads_the_sources_cache(model, blow, monkeypatch):
    monkeypatch.setattr(Connection, "delay", lambda _: 0.002)
    cluster, (stream,) = streaming(1, model=model, decode=3, prefill=0)
    cluster.run_until(lambda: len(stream.tokens) > 60)
    source, migrations = cluster[stream.decoded_by], cluster["router-0"].dispatcher._migrations._of
    source.do(source.handler.drain)
    cluster.run_until(lambda: any(each.stage is _Stage.RELEASING for each in migrations.values()))
    target = cluster[migrations[stream.generation].target.status.id]
    target.kill() if blow == "kill" else target.do(target.handler.drain)
    cluster.finish()
    assert stream.finished and counter(cluster[stream.decoded_by], "tokens_from_computed") <= 4


def test_a_stream_that_is_handed_back_when_time_is_up_is_still_read_from_the_cache():
    cluster, (stream,) = streaming(1, drain_timeout=0, prefill=0)
    cluster.run_until(lambda: len(stream.tokens) > 30)
    drain(cluster)
    cluster.finish()
    assert stream.finished and counter(cluster["decode-1"], "tokens_from_computed") <= 4


@pytest.mark.parametrize("model", ["full", "recurrent"])
def test_a_worker_that_would_preempt_moves_a_stream_to_a_peer_with_room(model):
    cluster, streams = streaming(2, model=model, pages={"decode-0": 60, "decode-1": 200}, step_seconds=0.1)
    cluster.finish()
    assert sorted(stream.decoded_by for stream in streams) == ["decode-0", "decode-1"]
    assert moves(cluster) == (1, 0) and total(cluster, "preemptions") == 0


def test_with_no_room_anywhere_a_stream_is_preempted_and_does_not_go_back_and_forth():
    cluster = SimulatedCluster(decode=2, pages=60, slots=8)
    streams = [cluster.ask(text(21, seed), max_tokens=150) for seed in range(6)]
    cluster.finish()
    assert all(stream.finished for stream in streams)
    assert total(cluster, "preemptions") > 0 and moves(cluster)[0] <= len(streams)


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        ({}, Chunk),
        ({"tenant": "b"}, Cancel),
        ({"cache_salt": "t"}, Cancel),
        ({"tokens": text(9, seed=5)}, Cancel),
        ({"want": Want.REST}, Cancel),
    ],
    ids=str,
)
def test_a_streams_pages_go_only_to_a_read_of_its_own_tenant_and_tokens(change, answer):
    cluster, (stream,) = streaming(1, caching=False, step_seconds=2)
    fields = {"tokens": text(21) + stream.tokens, "want": Want.BULK} | change
    want, caller = fields.pop("want"), Caller(cluster, "decode-0")
    caller.send(Grant("h", Prompt(**fields), FINGERPRINT, True, "zmq", want=want, stream=stream.generation.attempt_id))
    assert type(caller.heard[0]) is answer
    cluster.world.run(2)
    assert held(cluster["decode-0"], "borrowed_pages") == 0


def test_streams_that_ask_one_after_another_move_in_full_waves():
    cluster, streams = streaming(8, pages=400)
    target = cluster["decode-1"]
    drain(cluster)
    cluster.run_until(lambda: moves(cluster)[0] > 0)
    bulks = counter(target, "receivers_created") - counter(target, "migrations_in")
    assert bulks == 4 and held(target, "migrations") == 8
    cluster.finish()
    assert all(stream.finished for stream in streams) and moves(cluster) == (8, 0)
