"""deploy/compose.yaml in real containers. `python -m tests.slow.containers` builds the image and runs this."""

import json
import os
import secrets
import shutil
import subprocess

import pytest

from tests.e2e.deploy.test_running import chat_through_a_handoff, models  # noqa: F401
from tests.e2e.deploy.tools import DEPLOY, tool
from tests.e2e.deploy.with_engine import MACHINE_NETWORK
from tests.support.api import Api, wait_for
from tests.support.checkpoints import random_prompt
from tests.support.lan import inside

pytestmark = pytest.mark.timeout(1800)

ROLES = ("router", "prefill", "decode")


class Stack:
    def __init__(self, folder, models):  # noqa: F811
        self._folder = shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(".env"))
        self._name = f"baton-test-{secrets.token_hex(4)}"
        settings = {"MODEL": "/models/tiny", "MODELS_DIR": models, "THREADS": 1, "DTYPE": "float32"}
        settings |= {"DISK_CACHE_DIR": "/disk-cache", "PUBLISH_PORT": 0, "KV_CACHE_TOKENS": 4096}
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

        def ready():
            cluster = self.compose("exec", "-T", "router", "curl", "-s", "http://127.0.0.1:8000/cluster", check=False)
            return cluster.count('"state":"ready"') == 1 + decode

        for _ in range(600):  # A first start compiles the kernels.
            if ready():
                break
        api.wait_ready(*(worker["id"] for worker in api.view()["workers"]))
        return api


@pytest.fixture(scope="module")
def stack(models, tmp_path_factory):  # noqa: F811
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
    prompt, request = random_prompt(100), {"temperature": 1, "seed": 3, "max_tokens": 900}
    expected = api.complete(prompt, **request)
    containers = stack.compose("ps", "--quiet", "decode").split()
    logs = {each: stack.engine("logs", each) for each in containers}
    with api.stream(prompt, **request) as stream:
        worker = stream.read(1).headers["x-baton-decode"]
        stack.engine("kill", next(each for each in containers if f"{worker} " in logs[each]))
        stream.read().assert_matches(expected)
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
