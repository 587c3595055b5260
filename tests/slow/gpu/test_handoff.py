"""Hand-offs between pools on GPUs, through the whole server. Every scene also requires that no event loop waits."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from baton.transport.movers import segment
from tests.slow.gpu.server import GPUS, SIMULATED, serve
from tests.support.api import wait_for
from tests.support.checkpoints import assert_matches_transformers, random_prompt

pytestmark = pytest.mark.slow
simulated_only = pytest.mark.skipif(not SIMULATED, reason="it needs the simulated card's counts or switches")
two_gpus = pytest.mark.skipif(
    not SIMULATED and not (GPUS > 1 and torch.cuda.can_device_access_peer(0, 1)),
    reason="two ranks need two GPUs with peer access",
)

PAGE, PAGE_BYTES = 16, 12288
SHORT, LONG = random_prompt(PAGE + 4), random_prompt(6 * PAGE + 4)
"""Two pages and seven."""
IN_ONE_STEP = {"max_num_batched_tokens": 112, "max_num_seqs": 1}
WINDOW = 4
"""One peer's share of zmq's staging, in chunks."""


@pytest.fixture(scope="module")
def ipc(tiny, tmp_path_factory):
    with serve(tiny, tmp_path_factory.mktemp("ipc"), transport="auto", **IN_ONE_STEP) as server:
        if pair(server)["transport"] != "cuda-ipc" and not SIMULATED:
            pytest.skip(pair(server)["passed_over"])
        yield server


@pytest.fixture(scope="module")
def fallen_back(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fallback")
    (folder / "no-peer-access").touch()
    with serve(tiny, folder, transport="auto", kv_cache_tokens=128, host_cache_tokens=512, **IN_ONE_STEP) as server:
        yield server


def pair(server):
    (only,) = server.api.worker("decode-0")["pairs"]
    return only


def assert_handed_off(server, model, prompt, **fields):
    result = server.api.complete(prompt, max_tokens=2, **fields)
    assert result.headers["x-baton-prefill"] == "prefill-0"
    assert_matches_transformers(model, prompt, result)


def loop_work(log, worker):
    """How many kernels and copies a worker's loop queued."""
    return [len(log.events(kind, worker=worker, thread="MainThread")) for kind in ("launch", "upload", "download")]


def pages_copied(log, kind, worker):
    """The pages that crossed between the host and a GPU. Tables and checksums are far smaller than one."""
    events = log.events(kind, worker=worker, thread="MainThread")
    return sum(int(event.detail.split()[0]) // PAGE_BYTES for event in events)


def test_cuda_ipc_comes_first_and_no_page_touches_the_host(ipc, tiny):
    assert (pair(ipc)["transport"], pair(ipc)["passed_over"]) == ("cuda-ipc", None)
    with ipc.scene() as log:
        assert_handed_off(ipc, tiny, LONG)
    assert "_move" in log.details("launch", worker="decode-0")
    assert pages_copied(log, "download", "prefill-0") == pages_copied(log, "upload", "decode-0") == 0


@simulated_only
@pytest.mark.parametrize(
    ("fixture", "on_prefill", "on_decode"), [("ipc", [1, 1, 1], [2, 2, 1]), ("fallen_back", [1, 1, 2], [1, 2, 1])]
)
def test_launches_and_copies_grow_with_chunks_and_not_with_pages(request, tiny, fixture, on_prefill, on_decode):
    server = request.getfixturevalue(fixture)
    for prompt in (LONG, SHORT):
        server.api.http.post("/flush_cache").raise_for_status()  # so that nothing is evicted
        with server.scene() as log:
            assert_handed_off(server, tiny, prompt)
        assert (loop_work(log, "prefill-0"), loop_work(log, "decode-0")) == (on_prefill, on_decode)


@simulated_only
def test_a_held_copy_keeps_its_pages_from_the_next_request(ipc, tiny):
    api, log = ipc.api, ipc.log.from_now()
    with ipc.holding("decode-0"):
        with api.send_without_reading(SHORT):
            wait_for(lambda: "_move" in log.details("launch", worker="decode-0"), "the copy to be queued")
        wait_for(lambda: api.worker("decode-0")["pages"]["quarantined"] == 2, "its pages to be quarantined")
        # Decode computes a prompt of one token itself, in what would have been the first of those pages.
        assert_matches_transformers(tiny, SHORT[:1], api.complete(SHORT[:1], max_tokens=2))
        assert api.worker("decode-0")["pages"]["quarantined"] == 2
    api.assert_clean()
    assert log.events("fault") == []


def exported_segment(server):
    """The id, size and pool's offset of the segment in which the simulated card keeps prefill's pool."""
    return [int(number) for number in server.log.events("export", worker="prefill-0")[-1].detail.split()]


@simulated_only
@pytest.mark.parametrize("damage", ["a flipped bit", "reused pages"])
def test_pages_that_change_after_their_checksum_are_fetched_again(ipc, tiny, damage):
    segment_id, size, offset = exported_segment(ipc)
    log, failures = ipc.log.from_now(), ipc.api.total("checksum_failures")
    with ThreadPoolExecutor(1) as thread:
        with ipc.holding("prefill-0"):
            reply = thread.submit(assert_handed_off, ipc, tiny, SHORT)
            wait_for(lambda: log.events("download", worker="prefill-0", thread="MainThread"), "the checksums")
            pool = np.frombuffer(segment.attach(segment_id, size, writable=True), np.uint8, offset=offset)
            pages = pool.reshape(-1, PAGE_BYTES)[:-1]
            if damage == "a flipped bit":
                pages[:, 403] ^= 0x40
            else:
                pages[:] = np.roll(pages, 1, axis=0)
        reply.result()
    ipc.api.assert_clean()
    assert (ipc.api.total("checksum_failures"), log.events("fault")) == (failures + 1, [])


def segment_exists(segment_id):
    return any(line.split()[1] == str(segment_id) for line in Path("/proc/sysvipc/shm").read_text().splitlines())


@simulated_only
def test_a_killed_exporters_memory_is_freed_once_the_copy_from_it_has_ended(ipc, tiny):
    api, log = ipc.api, ipc.log.from_now()
    segment_id, *_ = exported_segment(ipc)
    decode = api.worker("decode-0")["pid"]
    with ipc.holding("decode-0"), ThreadPoolExecutor(1) as thread:
        reply = thread.submit(api.complete, SHORT, max_tokens=2)
        wait_for(lambda: "_move" in log.details("launch", worker="decode-0"), "the copy to be queued")
        os.kill(api.worker("prefill-0")["pid"], signal.SIGKILL)
        assert_matches_transformers(tiny, SHORT, reply.result())
        assert segment_exists(segment_id) and api.worker("decode-0")["pages"]["quarantined"] == 2
    wait_for(lambda: not segment_exists(segment_id), "decode to let go of the dead worker's pool")
    api.wait_ready("prefill-0", "decode-0")
    assert_handed_off(ipc, tiny, SHORT)
    api.assert_clean()
    assert (pair(ipc)["transport"], api.worker("decode-0")["pid"]) == ("cuda-ipc", decode)
    assert log.events("fault") == log.events("wait", pid=decode, thread="MainThread") == []


@simulated_only
def test_without_peer_access_pages_go_by_shared_memory_and_the_pair_says_why(fallen_back, tiny):
    assert pair(fallen_back)["transport"] == "shm"
    assert re.match(r"cuda-ipc: cuda:\d has no peer access to cuda:\d", pair(fallen_back)["passed_over"])
    with fallen_back.scene() as log:
        assert_handed_off(fallen_back, tiny, SHORT)
    assert pages_copied(log, "download", "prefill-0") == pages_copied(log, "upload", "decode-0") == 2


@simulated_only
def test_only_its_own_thread_waits_for_the_host_tier(fallen_back, tiny):
    api = fallen_back.api
    with fallen_back.scene():
        assert_handed_off(fallen_back, tiny, LONG, cache_salt="evicted")
        assert_handed_off(fallen_back, tiny, LONG)
    before = api.worker("decode-0")["counters"]["host_pages_loaded"]
    with fallen_back.scene() as log:
        assert_handed_off(fallen_back, tiny, LONG, cache_salt="evicted")
    assert api.worker("decode-0")["counters"]["host_pages_loaded"] - before >= 5
    assert log.events("wait", worker="decode-0", thread="host-tier")


def test_cuda_ipc_between_two_workers_on_one_card(tiny, tmp_path):
    flags = {"transport": "cuda-ipc", "device": f"cuda:{GPUS - 1}", "max_num_seqs": 1}
    with serve(tiny, tmp_path, **flags) as server, server.scene():
        assert_handed_off(server, tiny, SHORT)


@two_gpus
@pytest.mark.parametrize("wider", ["prefill_tp", "decode_tp"])
def test_cuda_ipc_between_one_rank_and_two(tiny, tmp_path, wider):
    with serve(tiny, tmp_path, transport="cuda-ipc", max_num_seqs=1, **{wider: 2}) as server, server.scene():
        assert_handed_off(server, tiny, SHORT)


@simulated_only
@pytest.mark.parametrize("decode_tp", [1, 2])
def test_zmq_stages_only_its_window_behind_a_slow_receiver(tiny, tmp_path, monkeypatch, decode_tp):
    monkeypatch.setenv("TEST_GPU_CHUNK_BYTES", "1")  # A chunk is then one page.
    flags = {"transport": "zmq", "decode_tp": decode_tp, **IN_ONE_STEP}
    with serve(tiny, tmp_path, **flags) as server, server.scene() as log, ThreadPoolExecutor(1) as thread:
        with server.holding("decode-0"):
            reply = thread.submit(assert_handed_off, server, tiny, LONG)
            # One rank has a window of chunks sent to it. Two ask for all seven, and the sender copies its answers out.
            sent = WINDOW if decode_tp == 1 else 2 * 7
            wait_for(lambda: pages_copied(log, "download", "prefill-0") >= sent, "prefill to stage what it may")
            wait_for(lambda: loop_work(log, "decode-0")[1] >= decode_tp * WINDOW, "decode to stage what it may")
            wait_for(lambda: server.api.total("kv_bytes_sent"), "prefill to report")
            assert pages_copied(log, "download", "prefill-0") == sent
            assert loop_work(log, "decode-0")[1] == decode_tp * WINDOW
        reply.result()
