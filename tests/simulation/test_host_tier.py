"""The tiers below the pool."""

import pytest

from tests.simulation.simulator.cache_scenes import forget, pages_moved, push_out, served, text, total
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.scenes import counter, held

ROLES = ["prefill-0", "decode-0"]


def evicted(model="full", on="decode-0", host_pages=(500,), **settings):
    """A cluster that has `text(21)` in one worker's host tier, and nowhere else."""
    cluster = SimulatedCluster(model=model, pages=24, host_pages={on: host_pages}, **settings)
    served(cluster, text(21))
    push_out(cluster)
    forget(cluster, next(name for name in ROLES if name != on))
    return cluster


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("on", ROLES)
def test_evicted_pages_come_back_and_a_flush_takes_them(model, on):
    cluster = evicted(model, on)
    assert served(cluster, [*text(20), 1, 2, 3], max_tokens=9).cached_tokens == 20
    assert counter(cluster[on], "host_pages_loaded") and cluster[on].status.cache["host_pages"]
    cluster.flush()


def test_a_slow_load_holds_up_neither_the_transfer_nor_any_step():
    cluster = evicted(step_seconds=0.01)
    decode, other = cluster["decode-0"], cluster.ask(text(2, seed=1), max_tokens=40)
    cluster.run_until(lambda: other.tokens)
    decode.copier.seconds, before = 20, pages_moved(cluster)
    cluster.run_until(lambda: not decode.index.leaving)
    loading = cluster.ask(text(20) + text(9, seed=2), max_tokens=2)
    cluster.run_until(lambda: held(decode, "host_pages"))
    cluster.run_until(lambda: other.finished and pages_moved(cluster) == before + 2)
    assert held(decode, "host_pages") and not loading.tokens
    decode.copier.seconds = 0.02
    cluster.world.run(60)
    cluster.finish()
    # Prefill's read of the same pages was overdue, so it computed them.
    assert loading.finished and loading.cached_tokens == 0


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("on", ROLES)
@pytest.mark.parametrize("fault", ["corrupt", "failed"])
def test_a_bad_load_is_counted_and_computed_again(model, on, fault):
    cluster = evicted(model, on)
    (tier,), load = cluster[on].hosts, cluster[on].engine.write
    if fault == "corrupt":
        tier._bytes[:] = bytes(byte ^ 1 for byte in tier._bytes)
    else:

        def failing(*copy):
            cluster[on].engine.write = load
            raise ValueError("the device is gone")

        cluster[on].engine.write = failing
    assert served(cluster, [*text(20), 1, 2, 3], max_tokens=9).cached_tokens < 20
    assert counter(cluster[on], "cache_loads_failed") >= 1


@pytest.mark.parametrize("on", ROLES)
def test_pages_that_a_load_is_filling_outlast_their_aborted_request(on):
    cluster = evicted(on=on)
    worker, stream = cluster[on], cluster.ask([*text(20), 1, 2, 3])
    load = worker.index.tiers[0].load

    def slowly(items):
        worker.copier.seconds = 20
        return load(items)

    worker.index.tiers[0].load = slowly
    cluster.run_until(lambda: held(worker, "host_pages"))
    stream.abort()
    cluster.run_until(lambda: not held(worker, "requests"))
    assert held(worker, "pages")
    cluster.run_until(lambda: worker.clean)


def test_a_stream_waits_for_pages_that_are_being_saved_and_is_not_preempted():
    cluster = SimulatedCluster(prefill=0, pages=24, host_pages=(500,))
    served(cluster, text(89))
    stream = cluster.ask(text(2, seed=1), max_tokens=40)
    cluster.run_until(lambda: stream.tokens)
    cluster["decode-0"].copier.seconds = 10
    cluster.ask(text(81, seed=2), max_tokens=1)
    cluster.run_until(lambda: stream.finished)
    assert total(cluster, "preemptions") == 0


def test_a_full_host_tier_drops_its_oldest():
    cluster = evicted(host_pages=(6,))
    assert cluster["decode-0"].status.cache["host_pages"] == 6
    assert served(cluster, text(21)).cached_tokens == 0


def test_a_second_tier_serves_what_the_first_has_dropped():
    cluster = evicted(host_pages=(6, 500))
    assert served(cluster, text(21)).cached_tokens == 20
    assert [tier.counters["host_pages_loaded"] for tier in cluster["decode-0"].index.tiers] == [0, 5]
    assert total(cluster, "cache_loads_failed") == 0
