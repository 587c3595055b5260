"""The default of --local-prefill-tokens, on workers whose steps have a known cost."""

import pytest

from tests.simulation.simulator.cache_scenes import served, text
from tests.simulation.simulator.cluster import SimulatedCluster


def among_a_stream(token_seconds, local_prefill_tokens="adaptive"):
    """A step takes 40 ms, and each prompt token adds `token_seconds`. Decode has timed some continuations."""
    settings = {"pages": 1500, "slots": 16, "step_tokens": 512, "max_model_len": 3000}
    cluster = SimulatedCluster(local_prefill_tokens=local_prefill_tokens, **settings)
    cluster["decode-0"].duration = lambda step: 0.04 + token_seconds * step.input.prompt_tokens
    served(cluster, text(401))
    stream = cluster.ask(text(2, seed=1), max_tokens=900)
    cluster.run_until(lambda: len(stream.tokens) > 30)
    for length in (15, 25, 45):
        continued(cluster, length)
    return cluster


def continued(cluster, length, cached=400):
    stream = cluster.ask(text(400)[:cached] + text(length, seed=length + cached), max_tokens=1)
    cluster.run_until(lambda: stream.finished)
    return stream.prefilled_by[0]


@pytest.mark.parametrize(("token_seconds", "longest"), [(0.002, 64), (0.0005, 160)])
def test_a_continuation_stays_if_a_few_steps_that_streams_do_not_notice_can_take_it(token_seconds, longest):
    cluster = among_a_stream(token_seconds)
    decode = cluster["decode-0"]
    steps = len(decode.steps_run)
    assert (continued(cluster, longest - 8), continued(cluster, longest + 8)) == ("local", "prefill-0")
    largest_chunk = max(step.input.prompt_tokens for step in decode.steps_run[steps:])
    assert largest_chunk == pytest.approx(longest / 4, abs=1)


def test_a_new_prompt_stays_only_if_one_such_step_can_take_it():
    cluster = among_a_stream(0.0005)
    assert (continued(cluster, 36, cached=0), continued(cluster, 44, cached=0)) == ("local", "prefill-0")


def test_what_the_next_steps_have_no_room_for_goes_to_prefill():
    cluster = among_a_stream(0.002)
    cluster["decode-0"].pause(0.3)
    streams = [cluster.ask(text(400) + text(30, seed), max_tokens=1) for seed in range(100, 104)]
    cluster.run_until(lambda: all(stream.finished for stream in streams))
    assert [stream.prefilled_by[0] for stream in streams] == ["local"] * 2 + ["prefill-0"] * 2


def test_a_given_value_rules_whatever_the_steps_cost():
    cluster = among_a_stream(0.0001, local_prefill_tokens=16)
    assert (continued(cluster, 16), continued(cluster, 17)) == ("local", "prefill-0")
    cluster = among_a_stream(0.01, local_prefill_tokens=100)
    assert continued(cluster, 100) == "local"
    assert max(step.input.prompt_tokens for step in cluster["decode-0"].steps_run) == 100
