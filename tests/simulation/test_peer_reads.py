"""Reading another worker's cache. The simulator checks every token as it arrives."""

import pytest

from baton.protocol.messages import Cancel, Chunk, Grant, Want
from baton.protocol.requests import Prompt
from tests.simulation.simulator.cache_scenes import forget, push_out, served, text, total, whole
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS, PAGE_SIZE
from tests.simulation.simulator.planted import workers_wait_on_each_other
from tests.simulation.simulator.scenes import Caller, connection_between, counter, held
from tests.simulation.simulator.worker import FINGERPRINT
from tests.simulation.simulator.world import Violation

TRANSPORTS = [("zmq", False), ("shm", False), ("mooncake", False), ("zmq", True), ("shm", True), ("cuda-ipc", True)]


def after_a_reply(seed=0, **settings):
    """A cluster in which only decode has a reply, and the next turn's prompt."""
    cluster = SimulatedCluster(seed, **{"pages": 60, "cache_read_timeout": 1} | settings)
    first = served(cluster, text(13), max_tokens=20)
    return cluster, text(13) + first.tokens + text(7, seed=1)


def prompt_tokens(cluster):
    return {source: total(cluster, f"tokens_from_{source}") for source in ("pool", "host", "peer", "computed")}


@pytest.mark.parametrize("model", MODELS)
def test_each_of_ten_turns_computes_little_more_than_its_own_tokens_and_says_so(model):
    cluster, history = SimulatedCluster(model=model, prefill=2, decode=2, pages=80, cache_read_timeout=1), []
    for turn in range(10):
        before, history = prompt_tokens(cluster), history + text(6, seed=turn)
        stream = served(cluster, history, max_tokens=9)
        gained = {source: tokens - before[source] for source, tokens in prompt_tokens(cluster).items()}
        assert stream.prefilled_by != ["local"] and sum(gained.values()) == len(history)
        assert gained["computed"] == len(history) - stream.cached_tokens <= 6 + PAGE_SIZE
        assert (gained["peer"] > 0) == (turn > 0)
        history += stream.tokens
    cluster.flush()


@pytest.mark.parametrize("model", ["full", "mixed"])
@pytest.mark.parametrize(("transport", "on_device"), TRANSPORTS)
@pytest.mark.parametrize("tp_sizes", [(1, 1), (2, 1), (1, 2), (4, 2)], ids=str)
def test_a_reply_goes_back_by_any_transport_between_any_ranks(model, transport, on_device, tp_sizes):
    tp_size = dict(zip(("prefill", "decode"), tp_sizes, strict=True))
    cluster, turn = after_a_reply(model=model, transports=transport, on_device=on_device, tp_size=tp_size, kv_heads=2)
    assert served(cluster, turn, max_tokens=5).cached_tokens == 32
    cluster.flush()


@pytest.mark.parametrize("model", MODELS)
def test_prefill_reads_from_prefill_and_from_its_host_tier(model):
    cluster = SimulatedCluster(model=model, prefill=2, pages=30, host_pages={"prefill": (900,)}, cache_read_timeout=1)
    holder = cluster[served(cluster, text(21)).prefilled_by[0]]
    holder.kv.allocator.evict_ahead(holder.pool.total)
    forget(cluster, "decode-0")
    assert not holder.index.in_pool
    # The holder takes no prompts, since its engine is busy, but it still answers reads.
    holder.handler.core.health.step_started = -100
    cluster.world.run(0.5)
    again = cluster.ask(text(20) + text(9, seed=1), max_tokens=3)
    cluster.run_until(lambda: again.finished)
    assert again.prefilled_by != [holder.name] and again.cached_tokens == total(cluster, "tokens_from_peer") == 20


def test_a_decode_worker_reads_a_continuation_that_it_will_compute_itself():
    cluster = SimulatedCluster(decode=2, pages=60, slots=1, local_prefill_tokens=12, cache_read_timeout=1)
    first = served(cluster, text(13), max_tokens=20)
    holder = cluster[first.decoded_by]
    holder.handler.core.health.step_started = -100
    cluster.world.run(0.5)
    turn = cluster.ask(text(13) + first.tokens + text(7, seed=1), max_tokens=3)
    cluster.run_until(lambda: turn.finished)
    assert (turn.prefilled_by, turn.cached_tokens) == (["local"], 32) and turn.decoded_by != holder.name


def test_after_a_decode_workers_death_the_prompt_is_not_computed_again():
    cluster = SimulatedCluster(prefill=2, decode=2, pages=60, cache_read_timeout=1)
    stream = cluster.ask(text(41), max_tokens=30)
    cluster.run_until(lambda: len(stream.tokens) > 5)
    # The prefill worker that has the prompt cannot be asked to compute, so another reads from it.
    cluster[stream.prefilled_by[0]].handler.core.health.step_started = -100
    cluster.world.run(0.3)
    cluster[stream.decoded_by].kill()
    cluster.run_until(lambda: stream.finished)
    assert len(set(stream.prefilled_by)) == 2 and counter(cluster[stream.prefilled_by[1]], "tokens_from_peer") == 40


@pytest.mark.parametrize("transport", ["zmq", "mooncake"])
@pytest.mark.parametrize("fault", ["frozen", "dead", "evicted", "held", "damaged"])
def test_a_bad_holder_costs_a_short_deadline_and_then_the_tokens_are_computed(fault, transport):
    cluster = SimulatedCluster(prefill=2, pages=60, transports=transport)
    holder = cluster[served(cluster, text(41)).prefilled_by[0]]
    (reader,) = (worker for worker in cluster.workers if worker.name not in (holder.name, "decode-0"))
    forget(cluster, "decode-0")
    holder.handler.core.health.step_started = -100
    cluster.world.run(0.5)
    stream = cluster.ask(text(40) + text(3, seed=1), max_tokens=1)
    cluster.run_until(lambda: held(reader, "handoff_slots") == 2)  # Its own hand-off, and the read.
    if fault == "frozen":
        holder.pause(30)
    elif fault == "dead":
        holder.kill()
    elif fault == "evicted":
        holder.kv.cache.flush()
    elif fault == "held":
        connection_between(cluster, reader.name, holder.name).hold(30)
    else:

        def flip(frame, payload):
            if payload:
                payload[0][0] ^= 1
                cluster.world.tamper = None

        cluster.world.tamper = flip
    cluster.run_until(lambda: stream.finished, seconds=1.8)
    assert (stream.prefilled_by, stream.cached_tokens) == ([reader.name], 0)
    assert counter(cluster["decode-0"], "handoffs_failed") == 0
    if fault == "damaged":
        assert not holder.index.in_pool, "the damage may be in the holder's pool"
    holder.handler.core.health.step_started = None
    cluster.world.run(30)
    cluster.finish()


def test_a_holder_behind_a_firewall_holds_up_one_request_and_is_named_in_the_log_once(caplog):
    cluster = SimulatedCluster(pages=200)
    prefill, dial, waits = cluster["prefill-0"], cluster["prefill-0"].dial, []

    def dial_into_the_void(address, handler):
        link = dial(address, handler)
        prefill.links[link].connection.hold(1000)
        return link

    prefill.dial = dial_into_the_void
    for seed in range(4):
        reply = served(cluster, text(5, seed), max_tokens=20)
        waits.append(served(cluster, text(5, seed) + reply.tokens + text(3)).timeline.transfer)
    assert [wait >= 0.5 for wait in waits] == [True, False, False, False]
    assert caplog.text.count("cannot read from the worker at decode-0") == 1


def test_a_holder_that_is_slower_than_computing_is_passed_over_until_it_may_have_recovered():
    cluster = SimulatedCluster(pages=200, transports="mooncake", step_seconds=0.002)

    def is_read(seed, reads_take):
        reply = served(cluster, text(5, seed), max_tokens=20)
        reads = counter(cluster["prefill-0"], "receivers_created")
        cluster.world.reads_held_until = cluster.world.now + reads_take
        served(cluster, text(5, seed) + reply.tokens + text(3))
        return counter(cluster["prefill-0"], "receivers_created") > reads

    assert is_read(0, reads_take=0) and is_read(1, reads_take=0)
    slow = [is_read(seed, reads_take=0.45) for seed in range(2, 8)]
    assert slow[:2] == [True, True] and not slow[-1]
    cluster.world.run(31)
    assert is_read(8, reads_take=0)


def test_requests_that_lack_the_same_blocks_share_one_read():
    cluster, turn = after_a_reply()
    streams = [cluster.ask(turn + text(2, seed), max_tokens=1) for seed in range(3)]
    cluster.finish()
    assert counter(cluster["prefill-0"], "receivers_created") == 1
    assert min(stream.cached_tokens for stream in streams) == 32


def test_a_burst_of_turns_is_not_capped_by_pages_that_decode_holds_for_them_anyway():
    cluster = SimulatedCluster(pages=170, slots=8, transports="mooncake", cache_read_timeout=2)
    turns = [text(9, seed) + served(cluster, text(9, seed), max_tokens=80).tokens + text(7) for seed in range(6)]
    cluster.world.reads_held_until = cluster.world.now + 1
    streams = [cluster.ask(turn, max_tokens=1) for turn in turns]
    cluster.finish()
    assert [stream.cached_tokens for stream in streams] == [88] * 6


def test_a_flush_during_a_read_leaves_nothing():
    cluster, turn = after_a_reply()
    stream = cluster.ask(turn, max_tokens=1)
    cluster.run_until(lambda: held(cluster["prefill-0"], "borrowed_pages"))
    cluster["prefill-0"].kv.cache.flush()
    cluster.finish()
    assert stream.finished and not cluster["prefill-0"].index.in_pool


def read(number, tokens, **prompt):
    return Grant(str(number), Prompt([*tokens, 0], **prompt), FINGERPRINT, True, "zmq", want=Want.CACHED)


@pytest.mark.parametrize("other", [{"tenant": "b"}, {"cache_salt": "t"}], ids=str)
def test_a_read_gets_nothing_of_another_tenant_or_salt(other):
    cluster, own = SimulatedCluster(prefill=0), {"tenant": "a", "cache_salt": "s"}
    served(cluster, text(21), **own)
    caller = Caller(cluster, "decode-0")
    caller.send(read(0, text(20), **own | other))
    caller.send(read(1, text(20), **own))
    assert [type(message) for message in caller.heard[:2]] == [Cancel, Chunk]
    assert caller.heard[1].cached_tokens == 20


def test_a_reader_that_never_finishes_pins_at_most_half_of_the_pool_and_only_briefly():
    cluster = SimulatedCluster(prefill=0, pages=40, cache_read_timeout=5)
    for seed in range(4):
        served(cluster, text(33, seed))
    caller, holder = Caller(cluster, "decode-0"), cluster["decode-0"]
    for seed in range(4):
        caller.send(read(seed, text(32, seed)))
    assert [each.cached_tokens for each in caller.heard if isinstance(each, Chunk)] == [32, 32, 16]
    assert held(holder, "borrowed_pages") == 20
    other = cluster.ask(text(30, seed=9), max_tokens=20)
    cluster.run_until(lambda: other.finished, seconds=2)
    cluster.finish()
    assert counter(holder, "reads_failed") == 3


def test_a_stream_waits_for_pages_that_a_reader_has_and_is_not_preempted():
    cluster = SimulatedCluster(prefill=0, pages=16, cache_read_timeout=2)
    served(cluster, text(33))
    streams = [cluster.ask(text(2, seed), max_tokens=28) for seed in (1, 2)]
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    Caller(cluster, "decode-0").send(read(0, text(32)))
    assert held(cluster["decode-0"], "borrowed_pages") == 8
    cluster.finish()
    assert counter(cluster["decode-0"], "preemptions") == 0


def finish_a_read_that_closes_a_cycle():
    """Decode waits for prefill's hand-off, and prefill for decode's cache. No deadline could break the cycle."""
    cluster, turn = after_a_reply(pages=12, slots=1, cache_read_timeout=1000, handoff_timeout=1000)
    stream = cluster.ask(turn, max_tokens=2)
    cluster.run_until(lambda: stream.finished, seconds=5)
    return stream


def test_two_workers_that_want_each_others_pages_do_not_wait_on_each_other(monkeypatch):
    assert finish_a_read_that_closes_a_cycle().cached_tokens == 32
    monkeypatch.setattr("tests.simulation.simulator.invariants._check_reads", lambda worker: None)
    with workers_wait_on_each_other(), pytest.raises(Violation, match="still waiting"):
        finish_a_read_that_closes_a_cycle()


def test_what_only_decode_had_is_not_reported_as_cached_if_prefill_computed_it():
    cluster, turn = after_a_reply(caching={"prefill": False, "decode": True})
    assert served(cluster, turn).cached_tokens == 0
    assert counter(cluster["decode-0"], "cached_tokens") == 32


def test_a_prompt_that_a_lost_worker_had_computed_is_not_reported_as_cached():
    cluster = SimulatedCluster(decode=2, pages=60)
    served(cluster, text(9))
    stream = cluster.ask(text(8) + text(33, seed=1), max_tokens=2)
    cluster.run_until(lambda: len(cluster["prefill-0"].index.in_pool) == 10)
    cluster[stream.generation.member.status.id].kill()
    cluster.finish()
    assert stream.finished and stream.cached_tokens == 8


def test_sources_are_counted_by_tier():
    cluster = SimulatedCluster(prefill=0, pages=14, host_pages=(200,))
    served(cluster, text(21))
    push_out(cluster)
    for source in ("host", "pool"):
        before = prompt_tokens(cluster)
        served(cluster, text(21))
        assert prompt_tokens(cluster)[source] - before[source] == whole(21)
