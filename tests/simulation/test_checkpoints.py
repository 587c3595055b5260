"""Sliding windows and recurrent states: their memory, their transfer and their checkpoints."""

import pytest

from tests.simulation.simulator.cache_scenes import pages_moved, push_out, served, text
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import PAGE_SIZE
from tests.simulation.simulator.scenes import held

pytestmark = pytest.mark.parametrize("model", ["hybrid", "window", "recurrent", "mixed"])


def checkpoints(worker):
    return worker.status.cache["checkpoints"]


def holds(worker):
    return held(worker, "pages") + held(worker, "recurrent_pages")


def test_such_layers_hold_and_move_no_more_for_a_longer_prompt(model):
    def cost(blocks):
        cluster, most = SimulatedCluster(model=model, pages=100, caching=False), {}
        stream = cluster.ask(text(blocks * PAGE_SIZE + 2), max_tokens=2)

        def note():
            most.update({n: max(most.get(n, 0), holds(cluster[n])) for n in ("prefill-0", "decode-0")})
            return stream.finished

        cluster.run_until(note)
        return [pages - blocks * cluster["decode-0"].tables.full for pages in (*most.values(), pages_moved(cluster))]

    assert cost(10) == cost(40)


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize(("common", "resumed_at"), [(19, 0), (20, 20), (39, 20), (55, 40), (68, 68)])
def test_a_prompt_that_diverges_resumes_from_the_last_checkpoint_before(model, prefill, common, resumed_at):
    cluster = SimulatedCluster(model=model, prefill=prefill, pages=100, checkpoint_interval=5)
    served(cluster, text(70))
    assert served(cluster, [*text(common), 0, *text(9, seed=1)], max_tokens=9).cached_tokens == resumed_at


def test_a_common_system_prompt_gets_a_checkpoint_and_its_full_pages_move_once(model):
    cluster, hits, moved = SimulatedCluster(model=model, pages=300, checkpoint_interval=100), [], []
    for seed in range(1, 5):
        before = pages_moved(cluster)
        hits.append(served(cluster, [*text(120), seed, *text(28, seed)], max_tokens=5).cached_tokens)
        moved.append(pages_moved(cluster) - before)
    assert hits == [0, 0, 120, 120]
    assert moved[1:] == [moved[0] - 30 * cluster["decode-0"].tables.full] * 3


def test_prompts_stop_waiting_for_one_another_if_no_checkpoint_can_be_kept(model):
    cluster = SimulatedCluster(model=model, prefill=0, pages=200, slots=8, step_tokens=64)
    cluster["decode-0"].kv.cache._checkpoints.take = lambda *_: None
    for _ in range(6):
        cluster.ask(text(41), max_tokens=1)
    cluster.finish()
    assert max(len(step.sequences) for step in cluster["decode-0"].steps_run) >= 5


def test_checkpoints_stay_within_their_budget_and_the_newest_remain(model):
    cluster = SimulatedCluster(model=model, prefill=0, pages=200, max_checkpoints=3)
    for seed in range(4):
        served(cluster, text(41, seed))
        assert checkpoints(cluster["decode-0"]) == 3
    assert [served(cluster, text(41, seed)).cached_tokens for seed in (3, 0)] == [40, 0]


@pytest.mark.parametrize("host_pages", [(), (12,)])
def test_checkpoints_go_with_their_prompt_and_their_number_levels_off(model, host_pages):
    cluster = SimulatedCluster(model=model, pages=24, host_pages=host_pages)
    served(cluster, text(30))
    workers = [cluster["prefill-0"], cluster["decode-0"]]
    keys = [set(worker.index.every_name()) for worker in workers]
    assert all(map(checkpoints, workers))
    for seed in range(1, 30):
        served(cluster, text(30, seed))
    push_out(cluster)
    for worker, own in zip(workers, keys, strict=True):
        assert own.isdisjoint(worker.index.every_name())
        assert (
            0
            < checkpoints(worker)
            <= (worker.pool.total + sum(host_pages)) // (worker.tables.windowed + worker.tables.snapshot)
        )
    cluster.flush()
