"""Each role on a host of its own, found by name, through a partition that heals."""

import os
import socket
import sys

import pytest

from tests.slow.guards import ROOT
from tests.support.api import PATIENCE, Api, wait_for
from tests.support.checkpoints import random_prompt
from tests.support.lan import POSSIBLE, WHY_NOT, Lan

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not POSSIBLE, reason=WHY_NOT)]

HOSTS = ["router", "prefill-0", "decode-0", "decode-1"]
PACED = "import sys; from tests.support.roles import run_paced; run_paced(sys.argv[1:], 0.01)"


@pytest.fixture
def lan(tmp_path):
    with Lan(tmp_path) as made:
        for host in HOSTS:
            made.add(host)
        yield made


def publish(lan, *hosts):
    """Make the names "prefill" and "decode" stand for these hosts."""
    lan.publish({host: [host.split("-")[0]] for host in hosts})


def start(lan, host, *arguments, descriptors=()):
    environment = os.environ | {"BATON_CLUSTER_SECRET": "the same on every host"}
    return lan.start(host, [sys.executable, "-c", PACED, *arguments], environment, cwd=ROOT, pass_fds=descriptors)


def start_router(lan):
    """Its API is a loopback socket made out here; its links to the workers start inside its namespace."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--workers=prefill:8100,decode:8200", "--discovery-interval=0.3", f"--listener-fd={listener.fileno()}"]
        start(lan, "router", "router", *flags, descriptors=[listener.fileno()])
        return Api(f"http://127.0.0.1:{listener.getsockname()[1]}")


@pytest.mark.parametrize("transport", ["auto", "mooncake"])
def test_workers_found_by_name_serve_through_a_partition_that_heals(lan, tiny, reference, transport):
    publish(lan, "prefill-0", "decode-0")
    for host in HOSTS[1:]:
        flags = ["--host=0.0.0.0", f"--worker-id={host}", "--dtype=float32", "--threads=1", "--kv-cache-tokens=4096"]
        start(lan, host, host.split("-")[0], str(tiny), f"--transport={transport}", *flags)
    api = start_router(lan)
    api.wait_ready("prefill-0", "decode-0")
    assert api.worker("decode-0")["transport"] == transport.replace("auto", "zmq")
    publish(lan, *HOSTS[1:])
    api.wait_ready(*HOSTS[1:])

    prompt, request = random_prompt(100), {"temperature": 1, "seed": 3, "max_tokens": 300}
    with api.stream(prompt, **request) as stream:
        cut_off = stream.read(1).headers["x-baton-decode"]
        lan.connect(cut_off, False)
        stream.read().assert_matches(reference.complete(prompt, **request))
    assert api.view()["counters"]["failovers"] == 1
    lan.connect("prefill-0", False)
    alone = api.complete(prompt)
    alone.assert_matches(reference.complete(prompt))
    assert alone.headers["x-baton-prefill"] == "local"

    for host in (cut_off, "prefill-0"):
        lan.connect(host, True)
    api.wait_ready(*HOSTS[1:])
    api.assert_clean()
    publish(lan, "prefill-0", cut_off)
    (unlisted,) = {"decode-0", "decode-1"} - {cut_off}
    wait_for(lambda: api.worker(unlisted) is None, "the unlisted worker to go")
    headers = api.complete(random_prompt(100, seed=1)).headers
    assert (headers["x-baton-prefill"], headers["x-baton-decode"]) == ("prefill-0", cut_off)


def test_workers_whose_ranks_span_two_hosts_answer_correctly_and_drain(lan, tiny, reference):
    lan.publish({"prefill-0": ["prefill"], "decode-0": ["decode"]})
    # Each worker's second rank is on the other's first host.
    nodes = [
        ("prefill", 1, "decode-0"),
        ("decode", 1, "prefill-0"),
        ("prefill", 0, "prefill-0"),
        ("decode", 0, "decode-0"),
    ]
    processes = []
    for role, node, host in nodes:
        flags = ["--host=0.0.0.0", f"--worker-id={role}-0", "--dtype=float32", "--threads=1", "--kv-cache-tokens=4096"]
        flags += ["--tensor-parallel-size=2", "--nnodes=2", f"--node-rank={node}", f"--master-addr={role}"]
        processes.append(start(lan, host, role, str(tiny), *flags))
    api = start_router(lan)
    api.wait_ready("prefill-0", "decode-0")
    prompt = random_prompt(100)
    with api.stream(prompt, max_tokens=50) as stream:
        assert stream.read(1).headers["x-baton-prefill"] == "prefill-0"
        for process in processes:
            process.terminate()
        result, expected = stream.read(), reference.complete(prompt, max_tokens=50)
    assert result.ids == expected.ids and result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert [process.wait(PATIENCE) for process in processes] == [0] * 4
