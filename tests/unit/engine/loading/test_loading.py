import shutil

import pytest

from baton.engine.hub import find_model
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.protocol.errors import StartupError
from tests.support.checkpoints import make_checkpoint
from tests.support.models.forward import load
from tests.support.models.published import edit_config


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq is not supported"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope is not supported"),
        ({"hidden_act": "gelu"}, "gelu is not supported"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers must be"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be"),
        ({"num_key_value_heads": 4}, "must divide"),
    ],
)
def test_a_config_that_cannot_be_run_exactly_is_refused_by_name(copy, changes, named):
    with pytest.raises(StartupError, match=named):
        find_model(str(edit_config(copy, **changes).parent))


def test_both_spellings_of_a_config_read_alike(copy):
    new = read_config(edit_config(copy, rope_parameters={"rope_type": "default", "rope_theta": 5e5}, dtype="float16"))
    old = read_config(edit_config(copy, rope_parameters=None, rope_theta=5e5, dtype=None, torch_dtype="float16"))
    assert new == old
    assert (old.rope.theta, old.dtype) == (5e5, "float16")


@pytest.mark.parametrize("missing", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(copy, missing):
    (copy / missing).unlink()
    with pytest.raises(StartupError, match=f"has no {missing.removeprefix('model')}"):
        find_model(str(copy))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(make_checkpoint(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        find_model(str(tmp_path))


def test_truncated_weights_are_refused(copy):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match="cannot read"):
        SafetensorsWeights(copy)


@pytest.mark.parametrize(
    ("changes", "named"), [({"intermediate_size": 64}, "gate_proj.weight is"), ({"num_hidden_layers": 3}, "no tensor")]
)
def test_weights_that_do_not_fit_the_config_are_refused(copy, changes, named):
    with pytest.raises(StartupError, match=named):
        load(edit_config(copy, **changes).parent)


def test_the_digest_follows_the_values_and_not_the_sharding(tiny, tmp_path):
    def digest(folder):
        weights = SafetensorsWeights(folder)
        weights.get("model.norm.weight", 72)
        return weights.digest()

    assert digest(tiny) == digest(make_checkpoint(tmp_path / "sharded", shard_size="100KB"))
    assert digest(tiny) != digest(make_checkpoint(tmp_path / "other", seed=1))
