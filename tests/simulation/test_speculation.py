"""Speculation in the simulator, where every token is checked as it arrives."""

import pytest

from tests.simulation.simulator.cache_scenes import served, text
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.model import MODELS
from tests.simulation.simulator.scenes import counter


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("grammar", [None, "0.001"])
def test_drafts_save_steps_and_leave_only_right_kv_in_the_window_and_the_cache(model, grammar):
    cluster = SimulatedCluster(model=model, pages=60, guesses_right=0.8)
    decode, turn = cluster["decode-0"], served(cluster, text(10), max_tokens=100, grammar=grammar)
    accepted = counter(decode, "draft_tokens_accepted")
    assert len(decode.steps_run) == 100 - accepted < 60 and accepted < counter(decode, "draft_tokens")
    assert served(cluster, text(10) + turn.tokens + [1], max_tokens=20).cached_tokens == 108


def test_a_stream_whose_drafts_are_wrong_soon_only_probes_and_takes_up_drafting_when_they_come_right():
    cluster = SimulatedCluster(pages=60, guesses_right=0)
    decode, stream = cluster["decode-0"], cluster.ask(text(4), max_tokens=190)
    cluster.run_until(lambda: len(stream.tokens) >= 80)
    assert counter(decode, "draft_tokens") < 20
    decode.drafter.chance = 1
    cluster.finish()
    assert len(decode.steps_run) < 140


def test_choices_share_one_prefill_though_the_first_ends_in_its_first_step():
    cluster = SimulatedCluster(prefill=0, caching=False, guesses_right=1)
    cluster.ask(text(20), n=4, max_tokens=3)
    cluster.finish()
    assert counter(cluster["decode-0"], "local_prefills") == 1


def test_a_large_batch_gets_no_drafts():
    cluster = SimulatedCluster(prefill=0, pages=200, slots=16, step_tokens=64, guesses_right=1)
    for seed in range(16):
        cluster.ask(text(2, seed), max_tokens=20)
    cluster.finish()
    steps = cluster["decode-0"].steps_run
    assert {len(span.tokens) for step in steps[2:] if len(step.spans) > 12 for span in step.spans} == {1}


def guessed(worker):
    return [len(guess) for step in worker.steps_run for guess in step.output.guesses.values()]


@pytest.mark.parametrize("model", MODELS)
def test_a_draft_model_catches_up_on_a_long_prompt_while_another_stream_keeps_its_guesses(model):
    cluster = SimulatedCluster(model=model, pages=80, guesses_right=1, draft_pages=80)
    decode, early = cluster["decode-0"], cluster.ask(text(3), max_tokens=140)
    cluster.run_until(lambda: early.tokens)
    late = cluster.ask(text(60, 1), max_tokens=80)
    cluster.finish()
    planned = [step.input.draft_spans for step in decode.steps_run]
    catching_up = [spans for spans in planned if any(not span.guesses for span in spans)]
    assert max(sum(len(span.tokens) for span in spans) for spans in planned) == 6
    assert len(catching_up) >= 9 and all(any(span.guesses for span in spans) for spans in catching_up)
    assert sum(late.request.prompt.tokens == each.prompt.tokens for s in decode.steps_run for each in s.sequences) < 50


def test_a_draft_model_that_is_wrong_is_soon_hardly_run():
    cluster = SimulatedCluster(pages=60, guesses_right=0, draft_pages=60)
    served(cluster, text(4), max_tokens=140)
    assert 0 < sum(guessed(cluster["decode-0"])) < 45


@pytest.mark.parametrize(("prompt", "reply", "draft_pages"), [(100, 5, 60), (100, 90, 10), (151, 40, 60)])
def test_a_draft_model_leaves_alone_a_short_reply_and_what_it_has_no_room_for(prompt, reply, draft_pages):
    cluster = SimulatedCluster(pages=60, guesses_right=1, draft_pages=draft_pages)
    served(cluster, text(prompt), max_tokens=reply)
    assert not any(step.input.draft_spans for step in cluster["decode-0"].steps_run)


def test_a_preempted_stream_gives_its_draft_pages_back_and_gets_guesses_again():
    cluster = SimulatedCluster(pages={"prefill": 60, "decode": 30}, guesses_right=1, draft_pages=80)
    decode, streams = cluster["decode-0"], [cluster.ask(text(4, seed), max_tokens=110) for seed in range(2)]
    cluster.run_until(lambda: counter(decode, "preemptions"))
    (running,) = decode.scheduler.running
    assert list(decode.model_drafter._states) == [running]
    assert decode.ledger.held["draft_pages"] == decode.model_drafter._states[running].pages.size
    cluster.run_until(lambda: streams[0].ended)
    before = len(guessed(decode))
    cluster.finish()
    assert counter(decode, "preemptions") and len(guessed(decode)) > before
