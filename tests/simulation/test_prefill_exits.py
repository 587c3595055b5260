from dataclasses import replace

import pytest

from baton.protocol.ledger import Ledger
from baton.protocol.messages import Cancel, Grant
from baton.protocol.requests import Prompt, Request, Sampling
from baton.router.fleet.generation import Submission
from baton.transport.handoff.sender import Sender
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.scenes import PROMPT, Caller, connection_between, counter, held
from tests.simulation.simulator.worker import FINGERPRINT


def grant(tokens=PROMPT, fingerprint=FINGERPRINT, transport="zmq"):
    return Grant("h", Prompt(tokens), fingerprint, True, transport)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (grant([]), "empty"),
        (grant([1]), "no KV"),
        (grant([1, 999]), "token id 999"),
        (grant([1] * 130), "pool holds 128"),
        (grant(fingerprint=replace(FINGERPRINT, weights="other")), "weights"),
        (grant(transport="pigeon"), "transport"),
    ],
)
def test_an_invalid_grant_is_retired_at_the_door_and_builds_no_sender(bad, named):
    cluster = SimulatedCluster()
    prefill, caller = cluster["prefill-0"], Caller(cluster, "prefill-0")
    caller.send(bad)
    (answer,) = caller.heard
    assert isinstance(answer, Cancel) and named in answer.reason
    assert (counter(prefill, "senders_created"), prefill.steps_run, prefill.clean) == (0, [], True)


def test_a_request_that_has_not_passed_the_door_cannot_build_a_sender():
    handoffs = SimulatedCluster()["prefill-0"].handoffs
    with pytest.raises(TypeError, match="door"):
        Sender(handoffs, Prompt(PROMPT), Ledger().open(), None, grant(), print)
    assert not handoffs.live


@pytest.mark.parametrize("chunk", [1, 4], ids=["a middle chunk", "the final chunk"])
def test_an_abort_during_a_chunk_frees_its_pages_when_the_step_ends_and_sends_nothing_more(chunk):
    cluster = SimulatedCluster(step_seconds=1, step_tokens=8)
    prefill, stream = cluster["prefill-0"], cluster.ask(PROMPT)
    cluster.run_until(lambda: prefill.step and len(prefill.steps_run) == chunk - 1)
    sent = counter(prefill, "kv_bytes_sent")
    stream.abort()
    cluster.run_until(lambda: not held(prefill, "requests"))
    assert prefill.step is not None and held(prefill, "pages") == 8
    cluster.run_until(lambda: len(prefill.steps_run) == chunk)
    assert prefill.clean
    cluster.world.run(5)
    assert (counter(prefill, "kv_bytes_sent"), len(prefill.steps_run), stream.tokens) == (sent, chunk, [])


def test_an_abort_between_chunks_frees_its_pages_at_once():
    cluster = SimulatedCluster(step_seconds=1, step_tokens=8)
    prefill, running, waiting = cluster["prefill-0"], cluster.ask(PROMPT), cluster.ask(PROMPT[::-1])
    cluster.run_until(lambda: prefill.step and held(prefill, "pages") == 16)
    step = prefill.step
    waiting.abort()
    cluster.run_until(lambda: held(prefill, "pages") == 8)
    assert prefill.step is step
    cluster.finish()
    assert running.finished


def test_the_local_release_completes_when_the_senders_abort_raises_and_the_worker_then_leaves():
    cluster = SimulatedCluster(step_seconds=1)
    prefill, stream = cluster["prefill-0"], cluster.ask(PROMPT)
    cluster.run_until(lambda: prefill.step)
    (sender,) = prefill.handoffs.live.values()
    sender.link.send = lambda *_: 1 / 0
    prefill.step.sequences[0].account.close()
    del sender.link.send
    assert prefill.ledger.failed_releases == 1
    assert not prefill.handoffs.live and not held(prefill, "requests") and held(prefill, "pages")
    prefill.expects_failed_release = True
    prefill.do(prefill._complete)
    assert prefill.clean and not prefill.alive
    cluster.finish()
    assert stream.finished


def test_pages_are_sent_while_later_chunks_compute():
    cluster = SimulatedCluster(step_seconds=1, step_tokens=8)
    prefill, _ = cluster["prefill-0"], cluster.ask(PROMPT)
    cluster.run_until(lambda: counter(cluster["decode-0"], "kv_bytes_received"))
    assert len(prefill.steps_run) == 1 and prefill.step is not None


def test_source_pages_stay_pinned_until_their_bytes_have_left():
    cluster = SimulatedCluster(step_seconds=0.2, step_tokens=64)
    prefill, _ = cluster["prefill-0"], cluster.ask(PROMPT)
    cluster.run_until(lambda: prefill.step)
    connection_between(cluster, "decode-0", "prefill-0").hold(1.5)
    sequence = prefill.step.sequences[0]
    cluster.run_until(lambda: prefill.steps_run)
    sequence.account.close()
    cluster.world.run(0.5)
    assert held(prefill, "pages") == 8
    cluster.finish()


def test_a_frozen_decode_worker_leaves_room_for_the_others():
    cluster = SimulatedCluster(decode=2, pages={"prefill": 16, "decode": 200}, slots=8)
    prefill, frozen = cluster["prefill-0"], cluster["decode-0"]
    first = [Request(str(i), Prompt(PROMPT[i:] + PROMPT[:i]), Sampling()) for i in range(6)]
    outputs = []
    dispatcher = cluster["router-0"].dispatcher
    dispatcher.submit(
        Submission("stand-in", *dispatcher.fleet.versions), first, [lambda *output: outputs.append(output)] * 6
    )
    cluster.run_until(lambda: held(prefill, "requests"))
    assert held(frozen, "requests")
    frozen.pause(100)
    cluster.world.run(0.5)
    second = cluster.ask(PROMPT, cache_salt="new")
    cluster.run_until(lambda: second.finished)
    assert second.prefilled_by == ["prefill-0"] and held(prefill, "requests") == 6 and not outputs
