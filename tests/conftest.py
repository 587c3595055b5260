import os
from contextlib import suppress

import pytest
from hypothesis import settings

import baton
from baton.flags import DEFAULT_MODEL
from engine.hub import find_model
from protocol.errors import StartupError
from tests.api import Api
from tests.checkpoints import make_checkpoint
from tests.isolation import leave_the_network
from tests.roles import Roles

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("BATON_")]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    """The files that mostly wait go first, so that the others fill the cores beside them."""
    items.sort(key=lambda item: item.path.parent.name not in ("processes", "deploy"))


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
def reference(tiny):
    """The tiny model in full precision with no hand-off: what every other arrangement must reproduce."""
    with baton.Cluster(tiny, prefill=0, dtype="float32") as cluster:
        yield Api(cluster.url)


@pytest.fixture
def roles(tiny, tmp_path):
    with Roles(tiny, tmp_path) as started:
        yield started
