"""Each role on a host of its own, found by name, through a partition that heals."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.api import Api, wait_for
from tests.checkpoints import random_prompt
from tests.guards import ROOT

_POSSIBLE = sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not _POSSIBLE, reason="network namespaces need root and iproute2")]

HOSTS = ["router", "prefill-0", "decode-0", "decode-1"]
PACED = "import sys; from tests.roles import run_paced; run_paced(sys.argv[1:], 0.01)"


class Lan:
    """Namespaces on a bridge that is itself in a namespace, so nothing here can reach the machine's network."""

    def __init__(self, folder):
        self._prefix = f"baton-{os.getpid()}-"
        self._hosts_file = folder / "hosts"
        self._made, self._processes = [], []

    def build(self):
        for host in ["switch", *HOSTS]:
            subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
            self._made.append(host)
        self._ip("switch", "link add lan up type bridge")
        for number, host in enumerate(HOSTS, 1):
            self._ip("switch", f"link add {host} up master lan type veth peer eth0 netns {self._prefix}{host}")
            self._ip(host, f"address add 10.77.0.{number}/24 dev eth0")
            self._ip(host, "link set eth0 up")

    def publish(self, *hosts):
        """Make the names "prefill" and "decode" stand for these hosts."""
        with self._hosts_file.open("a+") as file:
            file.truncate(0)
            file.write("".join(f"10.77.0.{HOSTS.index(host) + 1} {host.split('-')[0]}\n" for host in hosts))

    def start(self, host, *arguments, descriptors=()):
        # `ip netns exec` gives the command its own mounts, so the machine's /etc/hosts is not touched.
        own_hosts = ["unshare", "--ipc", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._hosts_file]
        command = ["ip", "netns", "exec", self._prefix + host, *own_hosts, sys.executable, "-c", PACED, *arguments]
        environment = os.environ | {"BATON_CLUSTER_SECRET": "the same on every host", "RESOLV_MULTI": "on"}
        self._processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=descriptors))

    def connect(self, host, connected):
        self._ip("switch", f"link set {host} {'master lan' if connected else 'nomaster'}")

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for host in self._made:
            subprocess.run(["ip", "netns", "delete", self._prefix + host], check=True)

    def _ip(self, host, command):
        subprocess.run(["ip", "-n", self._prefix + host, *command.split()], check=True)


@pytest.fixture
def lan(tmp_path):
    made = Lan(tmp_path)
    try:
        made.build()
        yield made
    finally:
        made.close()


@pytest.mark.parametrize("transport", ["auto", "mooncake"])
def test_workers_found_by_name_serve_through_a_partition_that_heals(lan, tiny, reference, transport):
    lan.publish("prefill-0", "decode-0")
    for host in HOSTS[1:]:
        flags = ["--host=0.0.0.0", f"--worker-id={host}", "--dtype=float32", "--threads=1", "--kv-cache-tokens=4096"]
        lan.start(host, host.split("-")[0], str(tiny), f"--transport={transport}", *flags)
    # The router's API is a loopback socket made out here; its links to the workers start inside its namespace.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--workers=prefill:8100,decode:8200", "--discovery-interval=0.3", f"--listener-fd={listener.fileno()}"]
        lan.start("router", "router", *flags, descriptors=[listener.fileno()])
        api = Api(f"http://127.0.0.1:{listener.getsockname()[1]}")
    api.wait_ready("prefill-0", "decode-0")
    assert api.worker("decode-0")["transport"] == transport.replace("auto", "zmq")
    lan.publish(*HOSTS[1:])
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
    lan.publish("prefill-0", "decode-1")
    wait_for(lambda: api.worker("decode-0") is None, "the unlisted worker to go")
