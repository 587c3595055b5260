"""A compose project on a Docker engine, with the same methods as `Namespaces`."""

import copy
import json
import os
import secrets
import subprocess
from contextlib import contextmanager

from tests.e2e.deploy.tools import docker_can, tool
from tests.slow.guards import ROOT
from tests.support.lan import OWN_NETWORK, inside

# Opened while tests are collected, before pytest leaves it. A build needs it, and published ports are on its loopback.
MACHINE_NETWORK = open(OWN_NETWORK)  # noqa: SIM115


def engine_is_here():
    """Only one on this machine will do, since the test mounts its folders."""
    with inside(MACHINE_NETWORK):
        return os.environ.get("DOCKER_HOST", "unix:").startswith("unix:") and docker_can("info")


class Engine:
    def __init__(self, folder, published):
        """`published` gives the port of each service that the test will call."""
        self._file = folder / "compose.json"
        self._published = published
        self._name = f"baton-test-{secrets.token_hex(4)}"
        self._services = {}

    def up(self, project):
        self._services = project["services"]
        self._file.write_text(json.dumps(self.own_copy(project)))
        self._compose("up", "--wait", "--no-recreate")

    def own_copy(self, project):
        """With no name or port that the developer's own cluster might have."""
        project = copy.deepcopy(project) | {"name": self._name}
        for thing in (*project.get("volumes", {}).values(), *project.get("networks", {}).values()):
            thing.pop("name", None)
        for name, service in project["services"].items():
            service.pop("image", None)
            service["build"] |= {"context": str(ROOT), "dockerfile": "deploy/Dockerfile"}
            if name in self._published:
                service["ports"] = [{"host_ip": "127.0.0.1", "target": self._published[name]}]
        return project

    def run(self, name, *more, fails=False):
        return self._compose("run", "--rm", "-T", name, *self._services[name]["command"], *more, fails=fails, both=True)

    def fetch(self, name, url):
        return self._compose("exec", "-T", "--index=1", name, "curl", "-fsS", "--noproxy", "*", url)

    @contextmanager
    def url(self, name, port):
        with inside(MACHINE_NETWORK):
            yield f"http://{self._compose('port', name, str(port)).strip()}"

    def logs(self):
        return self._compose("logs", "--no-color") if self._file.exists() else ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._file.exists():
            self._compose("--profile=*", "down", "--volumes", "--rmi=local", "--timeout=5")

    def _compose(self, *arguments, fails=False, both=False):
        command = [*tool("docker-compose"), f"--project-name={self._name}", f"--file={self._file}", *arguments]
        with inside(MACHINE_NETWORK):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr * both
