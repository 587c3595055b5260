"""The disk tier in the simulator. `tests/unit/engine/kv/test_disk.py` has real files."""

import random

import pytest

from tests.simulation.simulator.cache_scenes import served, text, total
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.scenes import counter, held


def restart_all(cluster):
    cluster.world.run(1)
    for name in cluster.processes:
        cluster.restart(name)
    cluster.world.run(2)


def restarted(**settings):
    """A new cluster, whose disk has a prompt of 40 tokens."""
    cluster = SimulatedCluster(**{"disk": "shared", "pages": 60} | settings)
    served(cluster, text(41))
    restart_all(cluster)
    return cluster, cluster.disks[0]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_prompt_and_its_reply_outlive_every_process(model, on_device):
    cluster = SimulatedCluster(model=model, disk="shared", pages=60, on_device=on_device, cache_read_timeout=1)
    reply = served(cluster, text(21), max_tokens=20)
    restart_all(cluster)
    assert served(cluster, text(21) + reply.tokens + text(9, seed=1), max_tokens=5).cached_tokens == 40
    assert total(cluster, "tokens_from_computed") == 10
    cluster.flush()


@pytest.mark.parametrize("model", ["full", "mixed"])
@pytest.mark.parametrize(("writer", "reader"), [(1, 2), (2, 1), (4, 2), (2, 8), (8, 1)])
def test_workers_with_any_numbers_of_ranks_share_entries_and_do_not_write_them_twice(model, writer, reader):
    cluster = SimulatedCluster(model=model, prefill=0, disk="shared", pages=60, tp_size=writer, kv_heads=4)
    served(cluster, text(41))
    cluster.makers["decode-0"].keywords["tp_size"] = reader
    restart_all(cluster)
    stored = set(cluster.disks[0].contents)
    assert served(cluster, text(41)).cached_tokens == total(cluster, "tokens_from_disk") == 40
    cluster.world.run(1)
    assert set(cluster.disks[0].contents) == stored


def test_a_running_worker_finds_what_another_has_written_since():
    cluster = SimulatedCluster(prefill=0, decode=2, disk="shared")
    writer = cluster[served(cluster, text(41)).decoded_by]
    cluster.world.run(1)
    writer.kill()
    cluster.world.run(1)
    assert served(cluster, text(41)).cached_tokens == 40


def test_another_tenant_salt_or_model_finds_nothing():
    cluster, _ = restarted(prefill=0)
    for other in ({"tenant": "b"}, {"cache_salt": "t"}):
        assert served(cluster, text(41), **other).cached_tokens == 0
    cluster.makers["decode-0"].keywords["weights"] = "other"
    restart_all(cluster)
    assert served(cluster, text(41)).cached_tokens == 0


def test_an_abandoned_prompt_or_reply_is_not_written():
    cluster = SimulatedCluster(prefill=0, disk="shared", pages=60)
    in_its_prompt = cluster.ask(text(41), max_tokens=100)
    cluster.run_until(lambda: cluster["decode-0"].steps_run)
    in_its_prompt.abort()
    in_its_reply = cluster.ask(text(5, seed=1), max_tokens=100)
    cluster.run_until(lambda: len(in_its_reply.tokens) > 20)
    in_its_reply.abort()
    cluster.finish()
    cluster.world.run(1)
    assert len(cluster.disks[0].contents) == 1  # The second prompt's one block.


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("fault", ["altered", "torn", "swapped", "unreadable", "deleted"])
def test_a_bad_entry_costs_only_computing_and_is_then_replaced(fault, tp_size):
    cluster, files = restarted(prefill=0, tp_size=tp_size, kv_heads=2)
    last = max(files.contents)  # With two ranks, this is the follower's.
    if fault == "altered":
        files.contents[last] = files.contents[last][:-1] + bytes([files.contents[last][-1] ^ 1])
    elif fault == "torn":
        files.contents[last] = files.contents[last][:-3]
    elif fault == "swapped":
        files.shuffle(random.Random(0))
    elif fault == "unreadable":
        files.broken_until = cluster.world.now + 1
    else:
        files.clear()
    assert served(cluster, text(41), max_tokens=3).cached_tokens == 0
    assert total(cluster, "disk_errors") == (fault != "deleted")
    restart_all(cluster)
    assert served(cluster, text(41), max_tokens=3).cached_tokens == 40


@pytest.mark.parametrize("when", ["before the lookup", "during the load", "during a write"])
@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_disk_that_hangs_holds_up_no_stream_and_keeps_no_page(when, tp_size):
    cluster, files = restarted(prefill=0, tp_size=tp_size, kv_heads=2)
    # With a prompt of one token, the worker has yet to learn what computing costs, as after any restart.
    worker, other = cluster["decode-0"], cluster.ask(text(1, seed=1), max_tokens=150)
    cluster.world.run(0.3)
    stream = cluster.ask(text(41, seed=3 if when == "during a write" else 0), max_tokens=3)
    if when != "before the lookup":
        cluster.run_until(lambda: held(worker, "fetches"))
    files.hangs_until = cluster.world.now + 100
    cluster.run_until(lambda: stream.finished, seconds=1.5)
    cluster.run_until(lambda: other.finished, seconds=5)
    cluster.finish()
    assert stream.cached_tokens == 0 and cluster.world.now < files.hangs_until


def test_a_follower_that_lacks_the_last_block_costs_only_that_block_which_is_written_again():
    cluster, files = restarted(prefill=0, tp_size=2, kv_heads=2)
    last = min((path for path in files.contents if "/1-2/" in path), key=files._used_at.get)
    del files.contents[last]
    assert served(cluster, text(41)).cached_tokens == 36
    cluster.run_until(lambda: last in files.contents)


def test_a_request_that_was_handed_back_from_a_queue_still_reports_its_hit():
    cluster, _ = restarted(prefill=0, decode=2, slots=1)
    ahead = [cluster.ask(text(3, seed), max_tokens=50) for seed in (1, 2)]
    cluster.run_until(lambda: all(each.tokens for each in ahead))
    stream = cluster.ask(text(41), max_tokens=1)
    cluster[stream.generation.member.status.id].handler.drain()
    cluster.finish()
    assert (stream.generation.attempts, stream.cached_tokens) == (2, 40)


def test_a_full_disk_is_reported_and_written_to_again_later(caplog):
    cluster = SimulatedCluster(prefill=0, disk="shared", pages=60)
    (files,) = cluster.disks
    files.full_until = cluster.world.now + 3
    served(cluster, text(41))
    cluster.world.run(10)
    assert not files.contents and "No space left on device" in caplog.text
    assert served(cluster, text(41)).cached_tokens == 40
    cluster.world.run(1)
    assert len(files.contents) == 10


def test_a_prefix_that_is_hit_in_the_pool_counts_as_used_on_disk_and_loses_its_end_first():
    cluster = SimulatedCluster(prefill=0, disk="shared", pages=200)
    (files,) = cluster.disks
    for seed in (0, 1, 0):
        served(cluster, text(41, seed))
        cluster.world.run(1)
    files.limit = files.used
    served(cluster, text(17, seed=2))
    restart_all(cluster)
    files.limit *= 2
    assert [served(cluster, text(41, seed)).cached_tokens for seed in (0, 1)] == [40, 24]


def test_a_draining_worker_writes_its_last_replies_before_it_exits():
    cluster = SimulatedCluster(prefill=0, disk="shared", pages=60)
    worker, stream = cluster["decode-0"], cluster.ask(text(5), max_tokens=36)
    cluster.run_until(lambda: len(stream.tokens) == 30)
    cluster.disks[0].hangs_until = cluster.world.now + 3
    worker.do(worker.handler.drain)
    cluster.run_until(lambda: not worker.alive)
    assert len(cluster.disks[0].contents) == 10


def test_a_flush_during_writes_leaves_nothing_and_one_that_cannot_delete_says_so():
    cluster = SimulatedCluster(disk="shared", pages=60)
    cluster.ask(text(41), max_tokens=1)
    cluster.run_until(lambda: counter(cluster["decode-0"], "disk_pages_saved") or cluster.disks[0].contents)
    cluster.flush()

    def refuse():
        raise OSError(30, "Read-only file system")

    cluster.disks[0].clear = refuse
    member = cluster["router-0"].dispatcher.fleet.members[0]
    cluster.run_until(member.flush_cache())
    assert member.flush_error == "Read-only file system"
