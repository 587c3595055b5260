"""`helm test` must fail when KV does not move, as scripted routers show. test_running.py has it pass on a real one."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.e2e.deploy.tools import CHART


@pytest.fixture
def check(monkeypatch):
    def against(*flags, status=200, paired=True, prefill="prefill-0"):
        decode = {"id": "decode-0", "state": "ready", "error": None, "pairs": [{"ready": paired}]}
        replies = {
            "/cluster": {"workers": [decode | {"counters": {"kv_bytes_received": 4096}}]},
            "/v1/models": {"data": [{"id": "model", "max_model_len": 2048}]},
            "/v1/completions": {"usage": {"completion_tokens": 4}},
        }

        class Router(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("content-length", 0)))
                self.send_response(status)
                self.send_header("x-baton-prefill", prefill)
                self.send_header("x-baton-decode", "decode-0")
                self.end_headers()
                self.wfile.write(json.dumps(replies[self.path]).encode())

            do_POST = do_GET

        with HTTPServer(("127.0.0.1", 0), Router) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            monkeypatch.setattr("sys.argv", ["check", f"http://127.0.0.1:{server.server_port}", "--wait=0", *flags])
            try:
                runpy.run_path(str(CHART / "files/check_handoff.py"), run_name="__main__")
            finally:
                server.shutdown()

    return against


@pytest.mark.parametrize(
    ("router", "complaint"),
    [
        ({}, "decode-0 counts no KV from prefill-0"),
        ({"prefill": "local"}, "decode-0 computed the prompt itself"),
        ({"paired": False}, "no prefill worker is paired"),
        ({"status": 401}, "/cluster answered 401"),
        ({"status": 503}, "/cluster answered 503"),
    ],
)
def test_it_fails_and_says_why(check, router, complaint):
    with pytest.raises(SystemExit, match=f"^FAILED: {complaint}"):
        check(**router)


def test_with_no_prefill_workers_a_reply_is_enough(check, capsys):
    check("--no-prefill-workers", paired=False, prefill="local")
    assert capsys.readouterr().out == "OK: decode-0 answered, with no hand-off to check\n"


def test_every_model_of_the_release_must_answer(check, capsys):
    with pytest.raises(SystemExit, match=r"^FAILED: no worker serves other"):
        check("--model-without-prefill=model", "--model-without-prefill=other")
    assert capsys.readouterr().out.startswith("OK: decode-0 answered")
