import os
import signal
from contextlib import suppress

import pytest
from hypothesis import settings

from baton.engine.hub import find_model
from baton.protocol.errors import StartupError
from baton.worker.settings import DEFAULT_MODEL
from tests.support.checkpoints import make_checkpoint
from tests.support.isolation import leave_the_network
from tests.support.needs import require_mooncake
from tests.support.roles import Roles

_LONGEST = ("test_failures", "test_transports", "test_ranks", "test_seeds", "test_real_model", "test_serve")
_LONGEST += ("test_cpu_kernels", "test_install", "test_command", "test_conversation", "test_api")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("BATON_")]:
    del os.environ[name]

# Under nohup or `&` these are ignored, and the tests' processes would inherit that. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """The long files go first, so that the short ones fill the cores at the end."""
    order = [*_LONGEST, *(item.path.stem for item in items if item.path.parent.name in ("cluster", "deploy"))]
    items.sort(key=lambda item: order.index(item.path.stem) if item.path.stem in order else len(order))


def pytest_runtest_setup(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if item.get_closest_marker("mooncake") or any(value == "mooncake" for value in parameters if type(value) is str):
        require_mooncake()


def pytest_collection_finish(session):
    if any("real_model" in item.fixturenames for item in session.items):
        with suppress(StartupError):  # its tests will say why
            find_model(DEFAULT_MODEL)
    if not leave_the_network():
        print("\nNo network namespace could be made, so Mooncake's tests will listen on this machine's interfaces.")


@pytest.fixture(scope="session")
def real_model():
    """The folder of the default model."""
    return find_model(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def gemma3(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gemma3"), family="gemma3")


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mistral"), family="mistral")


@pytest.fixture(scope="session")
def unswayed(tmp_path_factory):
    """A DeepSeek that chooses all its experts, since rounding may sway a close choice."""
    sizes = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "num_hidden_layers": 2, "initializer_range": 0.1}
    return make_checkpoint(tmp_path_factory.mktemp("unswayed"), family="deepseek_v3", **sizes)


@pytest.fixture(scope="module")
def reference(tiny, tmp_path_factory):
    """The tiny model in full precision with no hand-off: what every other arrangement must reproduce."""
    with Roles(tiny, tmp_path_factory.mktemp("reference")) as roles:
        alone = roles.worker("decode-0", kv_cache_tokens=32768, log_level="warning")
        yield roles.router(alone).api


@pytest.fixture
def roles(tiny, tmp_path):
    with Roles(tiny, tmp_path) as started:
        yield started
