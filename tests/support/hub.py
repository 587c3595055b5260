"""A mock hub on loopback. Each download is a process, since the hub's client reads its address once."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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

    def run(self, *arguments, under=()):
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        self.requests.clear()
        done = subprocess.run([*under, sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip() or done.stderr

    def find(self, *arguments, under=()):
        """Return the model's folder, or the refusal."""
        return self.run("-c", FIND, repr(arguments), under=under)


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


@contextmanager
def serving(files, home):
    with Hub(files, home) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
