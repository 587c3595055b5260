import pytest

from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def sizable(tmp_path_factory):
    """A Llama whose matrices fill more than one block of memory, and hardly anything else does."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "initializer_range": 0.03}
    return make_checkpoint(tmp_path_factory.mktemp("sizable"), num_attention_heads=8, head_dim=64, **sizes)
