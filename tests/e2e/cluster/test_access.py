"""Who gets in: API keys at the router, and the cluster secret at the workers."""

import pytest
import zmq

from baton.protocol import wire
from baton.protocol.messages import Goodbye, Hello, Status
from baton.transport.links.secret import ClusterKeys
from baton.transport.links.zmq_network import MAX_ACCEPTED_FRAME_BYTES
from tests.support.api import PATIENCE, Api, wait_for
from tests.support.checkpoints import random_prompt
from tests.support.roles import Roles

pytestmark = pytest.mark.slow

SECRET, KEYS = "a secret of some length", ("sk-first-key", "sk-second-key")


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    with Roles(tiny, tmp_path_factory.mktemp("guarded")) as roles:
        workers = [roles.worker(name, cluster_secret=SECRET, log_level="debug") for name in ("prefill-0", "decode-0")]
        router = roles.router(*workers, cluster_secret=SECRET, api_key=",".join(KEYS), key=KEYS[0], log_level="debug")
        yield router, *workers


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 1000 * PATIENCE
        yield socket


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", KEYS[0], f"Basic {KEYS[0]}", f"Bearer {KEYS[0]}x"])
def test_every_route_but_the_probes_needs_a_key(guarded, header):
    http, headers = Api(guarded[0].api.url).http, {"authorization": header.strip()} if header else {}
    for path in ("/v1/models", "/v1/completions", "/v1/chat/completions", "/cluster", "/health/../cluster", "/other"):
        for method in ("GET", "POST"):
            reply = http.request(method, path, headers=headers)
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert http.get("/live", headers=headers).status_code == 200
    wait_for(lambda: http.get("/health", headers=headers).status_code == 200, "/health to answer without a key")


def test_each_key_is_served_and_no_log_or_view_holds_a_key_a_secret_or_a_prompt(guarded):
    for key in KEYS:
        assert Api(guarded[0].api.url, key).complete("a private prompt").headers["x-baton-prefill"] == "prefill-0"
    written = "".join(role.log for role in guarded) + str(guarded[0].api.view())
    assert not [private for private in (*KEYS, SECRET, "private prompt") if private in written]


@pytest.mark.parametrize("secret", [None, "another secret of some length"])
def test_a_router_without_the_secret_is_kept_out_and_told_why(guarded, roles, secret):
    api = roles.router(guarded[2], ready=False, cluster_secret=secret).api
    wait_for(lambda: "--cluster-secret" in api.view()["unreachable"][0]["error"])
    assert (api.view()["workers"], api.post([5, 6]).status_code) == ([], 503)


def test_knowing_a_workers_public_key_is_not_enough(guarded, dealer):
    api, before = guarded[0].api, guarded[0].api.worker("prefill-0")["counters"]["handshakes_refused"]
    ClusterKeys(SECRET).secure_dialer(dealer)
    dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
    dealer.connect(f"tcp://{guarded[1].address}")
    dealer.send(wire.encode(0, Hello()))
    wait_for(lambda: dealer.poll(0) or api.worker("prefill-0")["counters"]["handshakes_refused"] > before)
    assert not dealer.poll(0)


@pytest.mark.parametrize(
    "frames",
    [
        lambda: [b""],
        lambda: [b"\x01" * 100],
        lambda: [wire.encode(1, Hello()), b"stray"],
        lambda: [wire.encode(1, Goodbye("x" * MAX_ACCEPTED_FRAME_BYTES))],
    ],
    ids=["empty", "garbage", "stray part", "oversized"],
)
@pytest.mark.parametrize("worker", [1, 2], ids=["prefill", "decode"])
def test_a_bad_frame_is_dropped_and_counted_and_the_worker_lives(guarded, dealer, frames, worker):
    api, before = guarded[0].api, guarded[0].api.total("frames_dropped")
    ClusterKeys(SECRET).secure_dialer(dealer)
    dealer.connect(f"tcp://{guarded[worker].address}")
    dealer.send(wire.encode(0, Hello()))
    assert isinstance(wire.decode(dealer.recv())[1], Status)
    dealer.send_multipart(frames())
    wait_for(lambda: api.total("frames_dropped") == before + 1)
    assert api.complete(random_prompt(40)).headers["x-baton-prefill"] == "prefill-0"
