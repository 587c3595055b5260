"""What every transport must do in a real cluster, and how one is chosen."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from baton.protocol.errors import StartupError
from baton.transport.movers import choice, mooncake_engine
from baton.transport.settings import TransportSettings
from tests.support import faults
from tests.support.api import wait_for
from tests.support.checkpoints import random_prompt
from tests.support.roles import free_port

pytestmark = pytest.mark.slow

PROMPT = random_prompt(161)
SEEDED = {"temperature": 1, "seed": 0, "frequency_penalty": 0.5, "max_tokens": 200}


@pytest.fixture(params=["zmq", "shm", "mooncake"])
def transport(request, roles):
    roles.flags |= {"transport": request.param, "mooncake_protocol": "tcp" if request.param == "mooncake" else None}
    return request.param


def test_a_pair_gives_the_reference_and_says_what_it_uses(roles, reference, transport):
    decode = roles.worker("decode-0", host="::1")
    api = roles.router(roles.worker("prefill-0", host="::1", max_num_batched_tokens=40), decode).api
    assert api.total("senders_created") == api.total("kv_bytes_received") == 0
    with ThreadPoolExecutor(4) as pool:
        prompts = [random_prompt(length) for length in (2, 16, 17, 18, 41, 200, 333, 64)]
        for prompt, result in zip(prompts, pool.map(api.complete, prompts), strict=True):
            result.assert_matches(reference.complete(prompt))
            assert result.headers["x-baton-prefill"] == "prefill-0"
    api.assert_clean()
    assert [worker["transport"] for worker in api.view()["workers"]] == [transport] * 2
    assert f"pages from prefill-0 move by {transport} ({api.worker('decode-0')['transports'][transport]})" in decode.log
    if transport == "mooncake":
        listening = {
            each.laddr.port for each in psutil.Process(decode.pid).net_connections() if each.status == "LISTEN"
        }
        assert [15000 <= port <= 15999 for port in listening - {decode.port}] == [True, True]
        assert api.worker("decode-0")["transports"] == {"mooncake": "tcp"} and "no authentication" in decode.log


def test_a_transfer_held_past_every_timeout_and_then_let_go_harms_no_one(roles, reference, transport, tmp_path):
    prefill = roles.worker("prefill-0", max_num_batched_tokens=80, step_seconds=0.05)
    flags = {"kv_cache_tokens": 480, "peer_timeout": 1, "handoff_timeout": 1, "step_seconds": 0.005}
    decode = roles.worker("decode-0", fault=partial(faults.signal_the_sender, plan := tmp_path / "plan"), **flags)
    api = roles.router(prefill, decode).api
    plan.write_text(json.dumps({"pid": prefill.pid, "signal": "SIGSTOP", "page": 0}))
    with api.send_without_reading(PROMPT, max_tokens=300):
        wait_for(lambda: not plan.exists())
    wait_for(lambda: "cannot reach" in decode.log and api.worker("decode-0")["pages"]["used"] == 0)
    quarantined = api.worker("decode-0")["pages"]["quarantined"]
    assert quarantined == (5 if transport == "mooncake" else 0)
    with ThreadPoolExecutor(3) as pool:
        prompts = [random_prompt(100, seed) for seed in range(3)]
        others = [pool.submit(api.complete, prompt, **SEEDED) for prompt in prompts]
        wait_for(lambda: api.worker("decode-0")["pages"]["used"] >= 21, "the others to take the pages")
        assert api.worker("decode-0")["pages"]["quarantined"] == quarantined
        prefill.signal(signal.SIGCONT)
        for prompt, other in zip(prompts, others, strict=True):
            other.result().assert_matches(reference.complete(prompt, **SEEDED))
    api.wait_ready("prefill-0", "decode-0")
    api.assert_clean()
    assert "dropping connection" not in decode.log  # so Mooncake's reads ended by landing


def test_a_flipped_bit_or_a_reused_source_page_is_fetched_again(roles, reference, transport, tmp_path):
    prefill = roles.worker("prefill-0", fault=partial(faults.damage_a_page, plan := tmp_path / "plan"))
    api = roles.router(prefill, roles.worker("decode-0")).api
    for failures, damage in enumerate(["flip", "reuse"], 1):
        plan.write_text(damage)
        result = api.complete(PROMPT)
        result.assert_matches(reference.complete(PROMPT))
        assert (result.headers["x-baton-prefill"], api.total("checksum_failures")) == ("prefill-0", failures)
    api.assert_clean()


def test_a_sender_killed_at_any_point_and_restarted_at_its_address_is_used_again(roles, reference, transport, tmp_path):
    prefill = roles.worker("prefill-0", max_num_batched_tokens=16, step_seconds=0.02)
    decode = roles.worker("decode-0", fault=partial(faults.signal_the_sender, plan := tmp_path / "plan"))
    api = roles.router(prefill, decode).api
    for page in (0, 5, 9):
        plan.write_text(json.dumps({"pid": prefill.pid, "signal": "SIGKILL", "page": page}))
        api.complete(PROMPT).assert_matches(reference.complete(PROMPT))
        assert prefill.exit_code() == -signal.SIGKILL
        prefill.start()
        api.wait_state("prefill-0", "ready", pid=prefill.pid)
    assert api.complete(PROMPT).headers["x-baton-prefill"] == "prefill-0"
    api.assert_clean()
    # A dead sender's pool is freed only once every receiver has let go of it. One segment holds the weights, and
    # one is decode's own staging.
    assert Path(f"/proc/{decode.pid}/maps").read_text().count("/SYSV") == 1 + 2 * (transport == "shm")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_prefill_worker_stops_no_stream_and_its_prompts_go_elsewhere(roles, reference, transport, blow):
    prefills = [roles.worker(f"prefill-{index}") for index in range(2)]
    api = roles.router(*prefills, roles.worker("decode-0", step_seconds=0.01)).api
    with api.stream(PROMPT, **SEEDED) as running, ThreadPoolExecutor(1) as pool:
        running.read(5)
        for prefill in prefills:
            prefill.hold_steps()
        wait_for(lambda: not any(api.worker(prefill.name)["held"]["requests"] for prefill in prefills))
        caught = pool.submit(api.complete, random_prompt(90))
        victim = wait_for(lambda: next((p for p in prefills if api.worker(p.name)["held"]["requests"]), None))
        victim.signal(blow)
        (survivor,) = set(prefills) - {victim}
        running.read().assert_matches(reference.complete(PROMPT, **SEEDED))  # while no prefill can finish
        survivor.release_steps()
        caught.result().assert_matches(reference.complete(random_prompt(90)))
    assert caught.result().headers["x-baton-prefill"] == survivor.name
    assert {api.complete(PROMPT).headers["x-baton-prefill"] for _ in range(4)} == {survivor.name}
    victim.kill()
    survivor.kill()
    assert api.complete(PROMPT).headers["x-baton-prefill"] == "local"
    api.assert_clean()


def unpaired(roles, prefill_flags, decode_flags=()):
    workers = roles.worker("prefill-0", **prefill_flags), roles.worker("decode-0", **dict(decode_flags))
    api = roles.router(*workers, ready=False).api
    (pair,) = wait_for(lambda: [p for p in (api.worker("decode-0") or {}).get("pairs", []) if p["error"]])
    assert api.wait_state("prefill-0", "unpaired")["error"]
    assert (api.complete(PROMPT).headers["x-baton-prefill"], api.total("receivers_created")) == ("local", 0)
    return pair["error"]


def test_a_wrong_advertised_address_leaves_the_pair_unready_and_says_why(roles, transport):
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot reach {address}: nothing accepts" in unpaired(roles, {"advertise_address": address})


@pytest.mark.mooncake
def test_a_pair_whose_links_work_but_whose_pages_cannot_move_is_not_ready(roles):
    roles.flags["transport"] = "mooncake"
    # Decode's Mooncake speaks only IPv4.
    assert "cannot reach Mooncake at [::1]:15" in unpaired(roles, {"mooncake_host": "::1"})


def test_workers_with_no_transport_in_common_say_so(roles):
    assert "shm: the sender does not offer it (it has --transport zmq)" in unpaired(
        roles, {"transport": "zmq"}, {"transport": "shm"}
    )


def test_cuda_ipc_on_a_cpu_is_a_clear_error():
    with pytest.raises(StartupError, match="cuda-ipc cannot be used: it needs a GPU"):
        choice.MoverChoice(TransportSettings("cuda-ipc"), True, "127.0.0.1")


def test_auto_takes_the_best_that_each_pair_shares_and_says_why_not_better(roles, reference):
    expected = {
        "prefill-near": (None, "shm", None),
        "prefill-far": (faults.hide_shared_memory, "zmq", "shm: the workers are on different hosts"),
        "prefill-small": (faults.refuse_shared_memory, "zmq", "kernel.shmmax"),
    }
    decode = roles.worker("decode-0")
    api = roles.router(decode, *(roles.worker(name, fault=fault) for name, (fault, *_) in expected.items())).api
    for pair in api.worker("decode-0")["pairs"]:
        _, transport, reason = expected[pair["prefill"]]
        assert pair["transport"] == api.worker(pair["prefill"])["transport"] == transport
        assert (
            reason in pair["passed_over"] and pair["passed_over"] in decode.log if reason else not pair["passed_over"]
        )
    results = [api.complete(PROMPT) for _ in range(6)]
    assert {result.headers["x-baton-prefill"] for result in results} == set(expected)
    for result in results:
        result.assert_matches(reference.complete(PROMPT))


@pytest.mark.parametrize(
    ("cards", "host", "reason"),
    [([], "0.0.0.0", "no RDMA card"), (["mlx5_0"], "127.0.0.1", "loopback"), (["mlx5_0"], "0.0.0.0", None)],
)
def test_auto_starts_mooncake_only_with_a_card_and_beyond_loopback(monkeypatch, cards, host, reason):
    started = []
    monkeypatch.setattr(choice, "rdma_cards", lambda: cards)
    monkeypatch.setattr(choice, "MooncakeEngine", lambda *_: started.append(1) or type("Engine", (), {"detail": ""}))
    unusable = choice.MoverChoice(TransportSettings(), False, host)._movers.unusable
    assert (not started and reason in unusable["mooncake"]) if reason else (started and not unusable)


@pytest.mark.parametrize(
    ("cards", "settings", "named"),
    [
        ([], {"mooncake_protocol": "rdma"}, "there is no RDMA card"),
        (["mlx5_0"], {"mooncake_devices": ("mlx5_9",)}, "names mlx5_9, but the live RDMA cards are mlx5_0"),
        # The card is in /sys but Mooncake cannot use it. Left to itself, Mooncake would go on over TCP.
        (["absent_0"], {"mooncake_protocol": "rdma"}, "did not start on rdma on absent_0 .*No available RNIC"),
        ([], {"transport": "auto", "mooncake_protocol": "rdma"}, "need --transport mooncake"),
    ],
)
@pytest.mark.mooncake
def test_asking_for_rdma_never_gives_tcp(monkeypatch, cards, settings, named):
    monkeypatch.setattr(mooncake_engine, "rdma_cards", lambda: cards)
    monkeypatch.setenv("MC_FORCE_TCP", "0")
    with pytest.raises(StartupError, match=named):
        choice.MoverChoice(TransportSettings(**{"transport": "mooncake"} | settings), True, "127.0.0.1")


@pytest.mark.parametrize(
    ("cuda", "wheel"), [(None, "engine-non-cuda>="), ("12", "engine>="), ("13", "engine-cuda13>=")]
)
def test_without_mooncake_the_message_gives_the_install_command(monkeypatch, cuda, wheel):
    if cuda is None:  # with a GPU, the build that is installed here is as good as none
        monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartupError, match=f"pip install 'mooncake-transfer-{wheel}"):
        choice.MoverChoice(TransportSettings("mooncake"), True, "127.0.0.1", cuda)
