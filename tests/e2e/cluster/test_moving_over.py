"""What an operator brings from vLLM or SGLang: a launch line, a certificate, and a proxy's path."""

import os
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import time

import httpx
import pytest

import baton
from baton.cli.lifeline import spawn
from baton.protocol.errors import StartupError
from baton.router.http.root_path import RootPath
from tests.support.api import PATIENCE, wait_for
from tests.support.roles import free_port

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}


@pytest.mark.parametrize(
    "line",
    [
        "{model} --trust-remote-code --dtype float --max_model_len 0.5k --api-key one two --enable-auto-tool-choice",
        "--model-path {model} --tp 1 --dp 2 --context-length 500 --api-key two --mem-fraction-static 0.8 --dtype float",
    ],
    ids=["vllm", "sglang"],
)
def test_a_launch_line_serves_a_chat(tiny, tmp_path, line):
    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-m", "baton", "serve", *shlex.split(line.format(model=tiny)), "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_for(lambda: "is ready" in log.read_text() or process.poll() is not None, "the server")
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}/v1", headers={"x-api-key": "two"}, trust_env=False
            ) as client:
                assert client.post("/chat/completions", json=CHAT).json()["usage"]["completion_tokens"] == 4
                assert client.get("/models").json()["data"][0]["max_model_len"] == 500
        finally:
            process.terminate()
    assert log.read_text().count("--trust-remote-code: ignored") == line.count("--trust-remote-code")


@pytest.fixture
def certificate(tmp_path):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out chain -subj /CN=llm -addext subjectAltName=DNS:localhost"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    return {"ssl_certfile": tmp_path / "chain", "ssl_keyfile": tmp_path / "key"}


def test_https_serves_a_stream_while_silent_clients_fill_the_cap(tiny, certificate):
    with baton.Cluster(tiny, flex=1, dtype="float32", max_connections=8, **certificate) as cluster:
        port = int(cluster.url.rpartition(":")[2])
        silent = [socket.create_connection(("127.0.0.1", port), PATIENCE) for _ in range(20)]
        trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
        reply = httpx.post(
            f"https://localhost:{port}/v1/chat/completions", json=CHAT | {"stream": True}, verify=trust, trust_env=False
        )
        assert reply.text.endswith("data: [DONE]\n\n") and cluster.status()["in_flight"] == 0
        silent[0].setblocking(False)
        assert silent[0].recv(1) == b"", "a handshake that never came has given way"
        for each in silent:
            each.close()


def test_a_displaced_https_client_frees_its_file_without_a_goodbye_and_a_large_reply_is_whole(roles, certificate):
    router = roles.router(
        roles.worker("decode-0"), ready=False, max_connections=8, http_timeout_keep_alive=600, **certificate
    )
    trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
    address = ("127.0.0.1", router.port)
    mute = []
    for _ in range(12):
        mute.append(trust.wrap_socket(socket.create_connection(address, 20), server_hostname="localhost"))
        mute[-1].sendall(b"GET /live HTTP/1.1\r\n\r\n")
        assert mute[-1].recv(4096).startswith(b"HTTP/1.1 200")
    with socket.socket(fileno=mute[0].detach()) as raw:
        raw.settimeout(20)  # TLS alone would wait for 30 s.
        while raw.recv(4096):
            pass
    with httpx.Client(base_url=f"https://localhost:{router.port}", verify=trust, trust_env=False) as client:
        wait_for(lambda: client.get("/health").is_success, "the worker")
        assert len(client.post("/tokenize", json={"prompt": "x" * 300_000}).json()["tokens"]) >= 300_000
    for each in mute:
        each.close()


def test_a_root_path_that_hides_a_route_is_refused():
    with pytest.raises(StartupError, match="cannot start with /v1"):
        RootPath(None, "/v1/llm", ["/health", "/v1/models"])


def test_a_certificate_without_its_key_is_refused_at_once(certificate):
    with pytest.raises(baton.ClusterError, match="a PEM certificate and its key"):
        baton.Cluster("/no/model", ssl_certfile=certificate["ssl_certfile"]).start()


def test_under_a_root_path_every_check_still_holds(roles, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[team]\nkey = "team-key"\n')
    http = roles.router(roles.worker("decode-0"), key="team-key", api_key_file=keys, root_path="/llm/").api.http
    for root in ("", "/llm"):
        assert http.post(f"{root}/v1/chat/completions", json=CHAT).status_code == 200
        assert http.post(f"{root}/flush_cache").status_code == 403
        assert http.get(f"{root}/health", headers={"authorization": ""}).status_code == 200
        assert "/llm/openapi.json" in http.get(f"{root}/docs").text
        assert http.get(f"{root}/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert http.post("/llm/llm/flush_cache").status_code == 404
    assert http.get("/llm").headers["location"] == "/llm/"


def test_the_servers_defaults_for_the_template_and_for_sampling_give_way_to_a_requests(roles):
    worker = roles.worker("decode-0", override_generation_config='{"max_new_tokens": 3}')
    template = "{{ messages[0].content }}{{ tail }}"
    http = roles.router(worker, chat_template=template, default_chat_template_kwargs='{"tail": "abc"}').api.http

    def usage(**fields):
        counts = http.post("/v1/chat/completions", json=CHAT | fields).json()["usage"]
        return counts["prompt_tokens"], counts["completion_tokens"]

    assert [usage(max_tokens=None), usage(chat_template_kwargs={"tail": ""})] == [(8, 3), (5, 4)]


@pytest.mark.parametrize("delay", [0.005, 0.02, 0.05])
def test_ctrl_c_that_meets_a_restarting_child_prints_no_traceback(delay):
    process, lifeline = spawn(["router", "--port=0", "--workers=127.0.0.1:1"], os.environ, stderr=subprocess.PIPE)
    time.sleep(delay)
    process.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" not in process.communicate(timeout=PATIENCE)[1] and process.returncode in (0, 130)
    lifeline.close()
