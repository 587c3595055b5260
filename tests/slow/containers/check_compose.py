"""deploy/compose.yaml in real containers. `python -m tests.slow.containers` builds the image and runs this."""

import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.e2e.deploy.test_running import chat_through_a_handoff
from tests.e2e.deploy.tools import DEPLOY, tool
from tests.e2e.deploy.with_engine import MACHINE_NETWORK
from tests.support.api import Api, wait_for
from tests.support.checkpoints import make_checkpoint, random_prompt
from tests.support.lan import inside

pytestmark = pytest.mark.timeout(600)

ROLES = ("router", "prefill", "decode")
CONTEXT = 16384
"""A reply of this length takes many times as long as an engine needs to kill a container."""


class Stack:
    def __init__(self, folder, models):
        self._folder = shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(".env"))
        self._name = f"baton-test-{secrets.token_hex(4)}"
        settings = {"MODEL": "/models/tiny", "MODELS_DIR": models, "THREADS": 1, "DTYPE": "float32"}
        settings |= {"DISK_CACHE_DIR": "/disk-cache", "PUBLISH_PORT": 0, "KV_CACHE_TOKENS": 2 * CONTEXT}
        (self._folder / ".env").write_text("".join(f"BATON_{name}={value}\n" for name, value in settings.items()))
        service = {"image": os.environ["TEST_IMAGE"]}
        if "CONTAINERS_CONF" in os.environ:
            service["logging"] = {"driver": "k8s-file"}  # podman has no `local` driver
        services = dict.fromkeys(("secret", *ROLES), service)
        (self._folder / "compose.override.yaml").write_text(json.dumps({"services": services}))

    def compose(self, *arguments, check=True):
        command = [*tool("docker-compose"), f"--project-name={self._name}", *arguments]
        done = subprocess.run(command, cwd=self._folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout + done.stderr * (not check)

    def engine(self, *arguments):
        name = "podman" if "CONTAINERS_CONF" in os.environ else "docker"
        return subprocess.check_output([name, *arguments], stderr=subprocess.STDOUT, text=True)

    def up(self, decode=1):
        """Return the API, once every worker is ready and paired."""
        self.compose("up", "--detach", "--no-build", "--no-recreate", f"--scale=decode={decode}")
        api = Api(f"http://{self.compose('port', 'router', '8000').strip()}")

        ready = []
        while len(ready) != 1 + decode:  # A first start compiles the kernels, which may outlast `wait_for`.
            time.sleep(0.2)
            with suppress(httpx.TransportError):
                ready = [worker["id"] for worker in api.view()["workers"] if worker["state"] == "ready"]
        api.wait_ready(*ready)
        return api


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    make_checkpoint(models / "tiny", max_position_embeddings=CONTEXT)
    for path in [models, *models.rglob("*")]:
        path.chmod(0o755)  # The containers' user is not this one.
    stack = Stack(tmp_path_factory.mktemp("stack"), models)
    with inside(MACHINE_NETWORK):
        yield stack
        print(stack.compose("logs", "--no-color", check=False))
        stack.compose("down", "--volumes", "--timeout=5")


def test_a_chat_goes_through_a_handoff(stack):
    chat_through_a_handoff(stack.up())


@pytest.mark.parametrize("role", ROLES)
def test_a_role_is_not_root_cannot_write_its_root_and_passes_its_health_check(stack, role):
    stack.up()
    assert stack.compose("exec", "-T", role, "id", "-u").strip() == "10001"
    mounts = [line.split() for line in stack.compose("exec", "-T", role, "cat", "/proc/mounts").splitlines()]
    assert [options.split(",")[0] for _, path, _, options, *_ in mounts if path == "/"] == ["ro"]
    health_check = json.loads(stack.compose("config", "--format=json"))["services"][role]["healthcheck"]["test"]
    stack.compose("exec", "-T", role, *health_check[1:])


def test_an_added_container_is_picked_up_and_takes_over_the_stream_of_a_killed_one(stack):
    api = stack.up(decode=2)
    prompt, request = random_prompt(100), {"temperature": 1, "seed": 3, "max_tokens": CONTEXT - 100}
    containers = stack.compose("ps", "--quiet", "decode").split()
    by_host = {stack.engine("exec", each, "hostname", "-i").strip(): each for each in containers}
    by_worker = {worker["id"]: by_host.get(worker["address"].partition(":")[0]) for worker in api.view()["workers"]}
    with api.stream(prompt, **request) as stream:
        stack.engine("kill", by_worker[stream.read(1).headers["x-baton-decode"]])
        moved = stream.read()
    moved.assert_matches(api.complete(prompt, **request))
    assert api.view()["counters"]["failovers"] == 1


def test_the_disk_cache_outlives_down_and_up(stack):
    api, prompt = stack.up(), random_prompt(500, seed=1)
    written = api.total("disk_pages_saved")
    first = api.complete(prompt, cache_salt="kept")
    wait_for(lambda: api.total("disk_pages_saved") >= written + 31, "the pages to be written")
    stack.compose("down", "--timeout=5")
    again = stack.up().complete(prompt, cache_salt="kept")
    again.assert_matches(first)
    assert (first.cached_tokens, again.cached_tokens) == (0, 496)
