"""Each kind of delay shows in its own stage. The clock is the simulator's."""

import pytest

from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.scenes import PROMPT, counter

OTHER = PROMPT[::-1]


def longest_stage(cluster, stream):
    asked = cluster.world.now
    cluster.run_until(lambda: stream.tokens)
    stages = vars(stream.timeline)
    assert stream.timeline.total == pytest.approx(cluster.world.now - asked, abs=0.05)
    cluster.finish()
    return max(stages, key=stages.get)


@pytest.mark.parametrize(
    ("settings", "stage"),
    [
        ({"slots": 1}, "queue"),
        ({"pages": {"decode": 17}}, "page_wait"),
    ],
)
def test_waiting_behind_a_stream_is_put_down_to_what_was_lacking(settings, stage):
    cluster = SimulatedCluster(**settings)
    first = cluster.ask(OTHER, max_tokens=38)
    cluster.run_until(lambda: len(first.tokens) > 8)
    assert longest_stage(cluster, cluster.ask(PROMPT)) == stage


@pytest.mark.parametrize(("pages", "stage"), [(64, "queue"), (16, "page_wait")])
def test_a_wait_on_the_prefill_worker_is_not_called_transfer(pages, stage):
    cluster = SimulatedCluster(decode=3, step_seconds={"prefill": 0.2}, pages={"prefill": pages}, step_tokens=40)
    cluster["prefill-0"].step_seconds = 2
    for first in (40, 41):
        cluster.ask([first, *OTHER[1:]])
    cluster.run_until(lambda: cluster["prefill-0"].step)
    cluster["prefill-0"].step_seconds = 0.01
    cluster.world.run(0.1)
    assert longest_stage(cluster, cluster.ask(PROMPT)) == stage


@pytest.mark.parametrize("prefill", [0, 1])
def test_computing_the_prompt_is_prefill_wherever_it_runs(prefill):
    cluster = SimulatedCluster(prefill=prefill, step_tokens=4)
    assert longest_stage(cluster, cluster.ask(PROMPT)) == "prefill"


def test_a_slow_read_is_transfer():
    cluster = SimulatedCluster(transports="mooncake")
    cluster.world.reads_held_until = cluster.world.now + 1
    assert longest_stage(cluster, cluster.ask(PROMPT)) == "transfer"


def test_each_transfer_is_listed_even_one_that_failed():
    cluster = SimulatedCluster(prefill=2, step_tokens=2)
    stream = cluster.ask(PROMPT)
    cluster.run_until(lambda: any(cluster[name].step for name in ("prefill-0", "prefill-1")))
    cluster["prefill-0" if cluster["prefill-0"].step else "prefill-1"].kill()
    cluster.finish()
    failed, done = stream.transfers
    assert [(each.source, each.has_failed) for each in stream.transfers] == [("hand-off", True), ("hand-off", False)]
    assert 0 <= failed.start < failed.end <= done.start < done.end <= stream.timeline.total


def test_a_client_that_leaves_is_no_failed_handoff():
    cluster = SimulatedCluster(step_tokens=2)
    stream = cluster.ask(PROMPT)
    cluster.run_until(lambda: cluster["prefill-0"].step)
    stream.abort()
    cluster.finish()
    for worker in (cluster["prefill-0"], cluster["decode-0"]):
        assert [counter(worker, f"handoffs_{outcome}") for outcome in ("done", "failed", "abandoned")] == [0, 0, 1]
