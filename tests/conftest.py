import pytest

from tests.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))
