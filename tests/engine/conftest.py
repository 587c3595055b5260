import pytest

from tests.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def gemma3(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gemma3"), family="gemma3")


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mistral"), family="mistral")
