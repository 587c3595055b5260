import os

import pytest
from hypothesis import settings

import baton
from tests.api import Api
from tests.checkpoints import make_checkpoint
from tests.roles import Roles

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("BATON_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    """The tiny model in full precision with no hand-off: what every other arrangement must reproduce."""
    with baton.Cluster(tiny, prefill=0, dtype="float32") as cluster:
        yield Api(cluster.url)


@pytest.fixture
def roles(tiny, tmp_path):
    with Roles(tiny, tmp_path) as started:
        yield started
