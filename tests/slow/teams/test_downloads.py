"""Downloads from a mock hub on loopback. Each is a process, since the hub's client reads its address once."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.checkpoints import make_checkpoint

NEW, OLD = "a" * 40, "b" * 40
FIND = """
import sys
from baton.engine.hub import find_model
from baton.protocol.errors import StartupError
try:
    print(find_model("org/model", *eval(sys.argv[1])))
except StartupError as error:
    print(error)
"""


class Hub(ThreadingHTTPServer):
    """Serves one model. `refused` maps a part of a path to the status and headers that it gets."""

    def __init__(self, files, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {NEW: files, OLD: files | {"chat_template.jinja": b"old {{ messages }}"}}
        self.refused = {}
        self.requests = []
        self.home = home

    def run(self, *arguments):
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        self.requests.clear()
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip() or done.stderr

    def find(self, *arguments):
        """Return the model's folder, or the refusal."""
        return self.run("-c", FIND, repr(arguments))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        status, headers, body = self.answer(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, path):
        for part, (status, headers) in self.server.refused.items():
            if part in path:
                return status, headers, b""
        action, _, rest = path.partition("/org/model/")[2].partition("/")
        revision, _, name = rest.partition("/")
        commit = {"main": NEW, "v1": OLD}.get(revision, revision)
        if commit not in self.server.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.server.commits[commit]
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "tree":
            listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return 200, {}, json.dumps(listed).encode()
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": ids[name]}, files[name]

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("sharded"), shard_size="200KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"chat_template.json": b"{}"}


@pytest.fixture
def hub(files, tmp_path):
    with Hub(files, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def forget_the_listing(hub):
    """Leave the cache as huggingface-hub 1.0 would, which keeps no list of a commit's files."""
    for path in hub.home.glob("hub/*/trees/*"):
        path.unlink()


def test_an_interrupted_download_fetches_only_the_rest_and_then_needs_no_hub(hub, files):
    folder = Path(hub.find())
    lost = [max(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"]
    for path in lost:
        path.resolve().unlink()
        path.unlink()
    forget_the_listing(hub)
    assert contents(hub.find()) == files
    fetched = {Path(path).name for method, path in hub.requests if method == "GET" and "/resolve/" in path}
    assert fetched == {path.name for path in lost}
    assert hub.find() == str(folder) and not hub.requests


def test_a_download_that_missed_the_template_is_not_taken_for_whole(hub):
    hub.refused["chat_template.jinja"] = (403, {})
    assert "cannot download" in hub.find(False)
    hub.refused.clear()
    forget_the_listing(hub)
    assert "chat_template.jinja" in contents(hub.find(False))


@pytest.mark.parametrize(
    ("part", "code"), [("config.json", {}), ("/api/", {}), (".safetensors", {"X-Error-Code": "GatedRepo"})]
)
def test_a_refusal_gives_the_hubs_own_reason(hub, part, code):
    hub.refused[part] = (403, code | {"X-Error-Message": "Your request awaits a review"})
    assert "Your request awaits a review" in hub.find()


def test_a_revision_pins_the_model_beside_another_in_the_cache(hub):
    assert Path(hub.find()).name == NEW
    pinned = hub.find(True, "v1")
    assert contents(pinned) == hub.commits[OLD]
    for revision in ("v1", OLD):
        assert hub.find(True, revision) == pinned and not hub.requests


@pytest.mark.parametrize("command", ["serve", "doctor", "decode"])
def test_each_command_asks_for_its_revision(hub, command):
    flags = ["--revision=v9", "--port=0", "--device=cpu", "--transport=zmq"]
    assert "org/model has no revision v9" in hub.run("-m", "baton", command, "org/model", *flags)
