"""Workers that die, freeze, stall and restart: real processes and real signals."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support import faults
from tests.support.api import wait_for
from tests.support.checkpoints import random_prompt
from tests.support.roles import POISON, free_port

pytestmark = pytest.mark.slow

PROMPT = random_prompt(70)
SEEDED = {"temperature": 1, "seed": 0, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "max_tokens": 300}
PACE = 0.01
SIGNALS = pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])


@contextmanager
def load(apis, reference, clients=4):
    """Clients that ask without a pause and check each answer, through whichever of `apis` is listed at the time."""
    requests = [{"prompt": random_prompt(20 + 9 * i), **SEEDED, "max_tokens": 40, "seed": i} for i in range(clients)]
    stop, served = threading.Event(), []

    def client(request):
        expected = reference.complete(**request)
        while not stop.is_set():
            with apis[len(served) % len(apis)].stream(**request) as stream:
                stream.read().assert_matches(expected)
            served.append(request)

    def more(count=clients):
        enough = len(served) + count
        wait_for(lambda: len(served) >= enough or any(future.done() for future in running), "more requests")

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, request) for request in requests]
        try:
            more()
            yield more
            more()
        finally:
            stop.set()
    for future in running:
        future.result()


@SIGNALS
def test_a_lost_decode_workers_stream_resumes_with_no_token_repeated_or_lost(roles, reference, blow):
    workers = {name: roles.worker(name, step_seconds=PACE) for name in ("decode-0", "decode-1")}
    api = roles.router(roles.worker("prefill-0"), *workers.values()).api
    # A stop string near the end, and characters that span tokens, must also survive the move.
    request = SEEDED | {"stop": reference.complete(PROMPT, **SEEDED).text[-8:-2]}
    with api.stream(PROMPT, **request) as stream:
        victim = workers[stream.read(20).headers["x-baton-decode"]]
        victim.signal(blow)
        stream.read().assert_matches(reference.complete(PROMPT, **request))
    assert (stream.result.finish_reason, api.view()["counters"]["failovers"]) == ("stop", 1)
    if blow == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
        api.wait_ready("prefill-0", *workers)
    api.assert_clean()


def test_choices_bound_by_a_schema_go_on_as_they_would_have_through_a_failover_and_a_preemption(roles, reference):
    workers = [roles.worker(f"decode-{index}", step_seconds=PACE, kv_cache_tokens=400) for index in range(2)]
    api = roles.router(roles.worker("prefill-0"), *workers).api
    schema = {"type": "array", "items": {"enum": ["é😀", "two", 3, None]}, "minItems": 25, "maxItems": 25}
    body = api.body(PROMPT, **SEEDED, n=3, echo=True, guided_json=schema)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(api.http.post, "/v1/completions", json=body)
        wait_for(lambda: api.total("tokens_generated") > 20)
        busy, spare = sorted(workers, key=lambda worker: -api.worker(worker.name)["counters"]["tokens_generated"])
        busy.kill()
        result, expected = reply.result().json(), reference.http.post("/v1/completions", json=body).json()
    assert (result["choices"], result["usage"]) == (expected["choices"], expected["usage"])
    assert {choice["finish_reason"] for choice in result["choices"]} == {"stop"}
    api.assert_clean()
    assert api.view()["counters"]["failovers"] == 3 and api.worker(spare.name)["counters"]["preemptions"]


def test_a_worker_whose_release_raises_hands_its_streams_back_and_exits(roles, reference, tmp_path):
    plan, port = tmp_path / "plan", free_port()
    decode = roles.worker("decode-0", step_seconds=PACE, fault=partial(faults.fail_to_abandon_a_transfer, plan))
    api = roles.router(roles.worker("prefill-0"), decode, f"127.0.0.1:{port}", ready=False, max_failovers=0).api
    api.wait_ready("prefill-0", "decode-0")
    with api.stream(PROMPT, **SEEDED) as stream, ThreadPoolExecutor(1) as pool:
        stream.read(5)
        plan.touch()
        striking = pool.submit(api.complete, PROMPT)
        assert decode.exit_code() == 1 and "a release failed" in decode.log
        # With no failover allowed, only work that was handed back can go on.
        roles.worker("decode-1", port=port)
        stream.read().assert_matches(reference.complete(PROMPT, **SEEDED))
        striking.result().assert_matches(reference.complete(PROMPT))
    api.assert_clean()
    roles.started.remove(decode)  # Its log rightly has a traceback.


def test_a_streamed_response_with_nowhere_to_go_makes_the_client_raise(roles):
    decode = roles.worker("decode-0", step_seconds=PACE)
    client = openai.OpenAI(base_url=roles.router(decode, failover_timeout=0).api.url + "/v1", api_key="none")
    events = client.responses.create(input="Hello", stream=True, extra_body={"ignore_eos": True})
    decode.kill()
    seen = []
    with pytest.raises(openai.APIError, match="No decode worker"):
        seen.extend(event.type for event in events)
    assert seen[-1] == "response.failed"


def test_with_nowhere_to_go_a_stream_ends_in_an_error_event(roles):
    decode = roles.worker("decode-0", step_seconds=PACE)
    api = roles.router(decode, failover_timeout=1).api
    with api.stream(PROMPT, **SEEDED) as stream:
        stream.read(5)
        decode.kill()
        assert (stream.read().error["code"], stream.result.finish_reason) == ("unavailable", None)
    assert (api.http.get("/health").status_code, api.http.get("/live").status_code) == (503, 200)
    wait_for(lambda: api.post(PROMPT).headers["retry-after"])


def test_roles_start_in_any_order_and_restart_at_the_same_address(roles, reference):
    ports = {name: free_port() for name in ("prefill-0", "decode-0")}
    api = roles.router(*(f"127.0.0.1:{port}" for port in ports.values()), ready=False).api
    assert [api.http.get(path).status_code for path in ("/live", "/health", "/v1/models")] == [200, 503, 503]
    assert "nothing accepts connections" in api.view()["unreachable"][0]["error"]
    workers = [roles.worker(name, port=port, step_seconds=PACE) for name, port in ports.items()]
    api.wait_ready(*ports)
    with api.stream(PROMPT, **SEEDED) as stream:
        for count, worker in enumerate(workers, 1):
            stream.read(10 * count)
            worker.kill()
            worker.start()
            api.wait_state(worker.name, "ready", pid=worker.pid)
        stream.read().assert_matches(reference.complete(PROMPT, **SEEDED))
    assert api.complete(PROMPT).headers["x-baton-prefill"] == "prefill-0"
    api.assert_clean()


def test_an_address_that_comes_back_in_another_role_is_known_by_its_new_one(roles):
    first = roles.worker("prefill-0", host="::1")
    second = roles.worker("decode-0", host="::1")
    api = roles.router(first, second, host="::1").api
    assert api.complete(PROMPT).headers["x-baton-prefill"] == "prefill-0"
    first.kill()
    roles.worker("decode-1", host="::1", port=first.port)
    api.wait_ready("decode-0", "decode-1")
    second.kill()
    api.wait_ready("decode-1")
    assert api.complete(PROMPT).headers["x-baton-decode"] == "decode-1"


def test_an_advertised_address_that_leads_to_another_worker_leaves_the_pair_unready(roles):
    decode = roles.worker("decode-0")
    api = roles.router(decode, roles.worker("prefill-0", advertise_address=decode.address), ready=False).api
    wait_for(lambda: f"{decode.address} leads to another worker" in api.wait_state("prefill-0", "unpaired")["error"])
    assert (api.complete(PROMPT).headers["x-baton-prefill"], api.total("receivers_created")) == ("local", 0)


def test_a_stuck_engine_is_not_ready_and_a_busy_one_is(roles, reference):
    decode = roles.worker("decode-0", step_timeout=7)
    api = roles.router(decode).api
    decode.hold_steps()
    with ThreadPoolExecutor(1) as pool:
        waiting, states = pool.submit(api.complete, PROMPT), set()
        # The step outlasts both the silence and the peer timeouts, and only its own makes the worker unready.
        wait_for(lambda: states.add(api.worker("decode-0")["state"]) or "stuck" in states)
        assert (states, api.http.get("/health").status_code) == ({"ready", "stuck"}, 503)
        decode.release_steps()
        waiting.result().assert_matches(reference.complete(PROMPT))
    api.assert_clean()


def test_an_engine_that_stays_stuck_exits(roles):
    decode = roles.worker("decode-0", step_timeout=0.5)
    api = roles.router(decode).api
    decode.hold_steps()
    with api.send_without_reading(PROMPT):
        assert decode.exit_code() == 1


def test_a_poisonous_request_kills_a_bounded_number_of_workers(roles, reference):
    workers = [roles.worker(f"decode-{index}") for index in range(4)]
    api = roles.router(*workers).api
    reply = api.post(POISON)
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "workers_lost")
    api.complete(PROMPT).assert_matches(reference.complete(PROMPT))
    assert len(api.view()["workers"]) == 1


def test_a_rolling_restart_of_every_process_fails_no_request(roles, reference):
    workers = [roles.worker(f"{role}-{i}", step_seconds=0.003) for role in ("prefill", "decode") for i in range(2)]
    routers = [roles.router(*workers) for _ in range(2)]
    balanced = [router.api for router in routers]
    with load(balanced, reference) as more:
        for process in workers + routers:
            process.signal(signal.SIGTERM)
            if process in routers:
                # As a load balancer would: stop sending once the probe fails.
                wait_for(lambda process=process: process.api.http.get("/health").status_code == 503)
                balanced[routers.index(process)] = routers[1 - routers.index(process)].api
            assert process.exit_code() == 0
            process.start()
            for router in routers:
                router.api.wait_ready(*(worker.name for worker in workers))
            balanced[:] = [router.api for router in routers]
            more()
    routers[0].api.assert_clean()


def test_a_stream_that_outlasts_a_drain_is_moved(roles, reference):
    workers = {name: roles.worker(name, step_seconds=PACE, drain_timeout=0) for name in ("decode-0", "decode-1")}
    api = roles.router(*workers.values(), max_failovers=0).api
    with api.stream(PROMPT, **SEEDED) as stream:
        leaving = workers[stream.read(5).headers["x-baton-decode"]]
        leaving.signal(signal.SIGTERM)
        stream.read().assert_matches(reference.complete(PROMPT, **SEEDED))
    assert (leaving.exit_code(), api.view()["counters"]["failovers"]) == (0, 1)


def test_a_routers_requests_end_on_the_workers_when_it_dies(roles):
    workers = [roles.worker("prefill-0"), roles.worker("decode-0", step_seconds=PACE)]
    doomed, other = roles.router(*workers), roles.router(*workers)
    with pytest.raises(httpx.TransportError), doomed.api.stream(PROMPT, max_tokens=900) as stream:
        stream.read(5)
        doomed.kill()
        stream.read()
    other.api.assert_clean()
    assert other.api.total("tokens_generated") < 900


def test_a_burst_far_over_capacity_is_served_or_told_to_retry(roles, reference):
    workers = [roles.worker(name, kv_cache_tokens=80) for name in ("prefill-0", "decode-0")]
    apis = [roles.router(*workers).api for _ in range(2)]
    workers[0].hold_steps()
    with ThreadPoolExecutor(50) as pool:
        replies = [pool.submit(apis[index % 2].post, PROMPT) for index in range(50)]
        # The refusals come while nothing can finish.
        wait_for(lambda: sum(reply.done() for reply in replies) == 33, "the refusals")
        workers[0].release_steps()
        outcomes = Counter((reply.result().status_code, reply.result().headers.get("retry-after")) for reply in replies)
    assert outcomes == {(200, None): 17, (429, "1"): 33}
    assert apis[0].total("receivers_created") == 17
    apis[1].complete(PROMPT).assert_matches(reference.complete(PROMPT))
    apis[0].assert_clean()


def test_time_in_a_queue_is_not_mistaken_for_a_dead_peer(roles):
    prefill = roles.worker("prefill-0", step_seconds=0.1, max_num_batched_tokens=16, handoff_timeout=1.5)
    api = roles.router(prefill, roles.worker("decode-0", max_num_seqs=6, handoff_timeout=1.5)).api
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(api.complete, [PROMPT] * 12))
    assert ({result.headers["x-baton-prefill"] for result in results}, api.total("handoffs_failed")) == (
        {"prefill-0"},
        0,
    )


def test_floods_of_invalid_and_cancelled_requests_leave_the_workers_in_use(roles, reference):
    workers = [roles.worker("prefill-0"), roles.worker("decode-0")]
    api = roles.router(*workers).api
    with load([api], reference, clients=2):
        for _ in range(300):
            assert api.post([10**6]).status_code == 400
            api.send_without_reading(PROMPT, n=2, max_tokens=500).close()
    api.assert_clean()
    assert (api.total("local_prefills"), api.view()["counters"]["failovers"]) == (0, 0)


def test_descriptors_threads_and_shared_memory_level_off_over_thousands_of_requests_and_fifty_restarts(roles):
    steady = [roles.worker("prefill-0"), roles.worker("decode-0")]
    restarting = [roles.worker("prefill-1"), roles.worker("decode-1")]
    router = roles.router(*steady, *restarting)
    api, watched = router.api, [psutil.Process(process.pid) for process in (router, *steady)]

    def churn(restarts):
        for _ in range(restarts // 2):
            with ThreadPoolExecutor(4) as pool:
                replies = pool.map(lambda _: api.post(PROMPT[:20], max_tokens=2).status_code, range(80))
                for worker in restarting:
                    worker.kill()
                    worker.start()
                assert set(replies) == {200}
            for worker in restarting:
                api.wait_state(worker.name, "ready", pid=worker.pid)
        api.wait_ready(*(worker.name for worker in steady + restarting))
        api.assert_clean()
        shared = Path("/proc/sysvipc/shm").read_text().splitlines()
        return [(process.num_fds(), process.num_threads(), len(shared)) for process in watched]

    for before, after in zip(churn(6), churn(44), strict=True):
        assert after[0] <= before[0] + 4 and after[1] <= before[1] + 1 and after[2] <= before[2]
