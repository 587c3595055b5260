"""Each role on a host of its own, found by name, through a partition that heals."""

import os
import socket
import sys

import pytest

from tests.api import Api, wait_for
from tests.checkpoints import random_prompt
from tests.guards import ROOT
from tests.lan import POSSIBLE, WHY_NOT, Lan

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not POSSIBLE, reason=WHY_NOT)]

HOSTS = ["router", "prefill-0", "decode-0", "decode-1"]
PACED = "import sys; from tests.roles import run_paced; run_paced(sys.argv[1:], 0.01)"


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
    lan.start(host, [sys.executable, "-c", PACED, *arguments], environment, cwd=ROOT, pass_fds=descriptors)


@pytest.mark.parametrize("transport", ["auto", "mooncake"])
def test_workers_found_by_name_serve_through_a_partition_that_heals(lan, tiny, reference, transport):
    publish(lan, "prefill-0", "decode-0")
    for host in HOSTS[1:]:
        flags = ["--host=0.0.0.0", f"--worker-id={host}", "--dtype=float32", "--threads=1", "--kv-cache-tokens=4096"]
        start(lan, host, host.split("-")[0], str(tiny), f"--transport={transport}", *flags)
    # The router's API is a loopback socket made out here; its links to the workers start inside its namespace.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--workers=prefill:8100,decode:8200", "--discovery-interval=0.3", f"--listener-fd={listener.fileno()}"]
        start(lan, "router", "router", *flags, descriptors=[listener.fileno()])
        api = Api(f"http://127.0.0.1:{listener.getsockname()[1]}")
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
    pairs = {(r.headers["x-baton-prefill"], r.headers["x-baton-decode"]) for r in map(api.complete, [prompt] * 4)}
    assert pairs == {("prefill-0", "decode-0"), ("prefill-0", "decode-1")}
    publish(lan, "prefill-0", "decode-1")
    wait_for(lambda: api.worker("decode-0") is None, "the unlisted worker to go")
