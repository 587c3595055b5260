"""FP8 checkpoints, against transformers on the weights that they stand for."""

import shutil

import pytest
import torch

from baton.engine.loading import weights
from baton.engine.loading.weights import SafetensorsWeights
from baton.protocol.errors import StartupError
from tests.support.checkpoints import reference_logprobs
from tests.support.models import forward
from tests.support.models.fp8 import quantization_config, quantize_checkpoint
from tests.support.models.published import TOKENS, edit_config, edit_weights
from tests.support.models.threads import WideEngine

BLOCK = (16, 32)
"""It divides no matrix, and no rank's part of one."""
WEIGHT = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def twins(deepseek_v3, tmp_path_factory):
    """A DeepSeek in FP8, and the same in float32."""
    root = tmp_path_factory.mktemp("fp8")
    plain = shutil.copytree(deepseek_v3, root / "plain")
    return quantize_checkpoint(plain, root / "fp8", BLOCK, left_alone=["q_a_proj", "experts.3.up_proj"]), plain


@pytest.fixture
def copy(twins, tmp_path):
    return shutil.copytree(twins[0], tmp_path / "model")


def digests(folder, width, monkeypatch):
    """An engine, and what its ranks made of the weights."""
    opened = []
    monkeypatch.setattr(forward, "SafetensorsWeights", lambda path: opened.append(w := SafetensorsWeights(path)) or w)
    return WideEngine(folder, width), {own.digest() for own in opened}


@pytest.mark.parametrize(("width", "elements"), [(1, 1 << 19), (2, 600), (3, 1 << 19)])
def test_logprobs_match_and_the_digest_is_one_at_any_width(twins, width, elements, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_ELEMENTS", elements)
    _, alone = digests(twins[0], 1, monkeypatch)
    engine, together = digests(twins[0], width, monkeypatch)
    result = forward.logprobs_after_chunks(engine, TOKENS, [69, 70])
    torch.testing.assert_close(result, reference_logprobs(twins[1], TOKENS)[-2:], atol=1e-4, rtol=0)
    assert together == alone


def test_the_digest_covers_the_scales(twins, copy, monkeypatch):
    edit_weights(copy, lambda stored: stored | {f"{WEIGHT}_scale_inv": 2 * stored[f"{WEIGHT}_scale_inv"]})
    assert digests(copy, 1, monkeypatch)[1] != digests(twins[0], 1, monkeypatch)[1]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda stored: {k: v for k, v in stored.items() if k != f"{WEIGHT}_scale_inv"}, "or a tensor of scales"),
        (lambda stored: stored | {WEIGHT: stored[WEIGHT].view(torch.float8_e5m2)}, "is F8_E5M2"),
        (lambda stored: stored | {WEIGHT: stored[WEIGHT].bfloat16()}, "is BF16 .* and its weight_scale_inv"),
    ],
)
def test_weights_that_do_not_fit_their_scales_are_refused(copy, edit, named):
    edit_weights(copy, edit)
    with pytest.raises(StartupError, match=named):
        forward.load(copy)


@pytest.mark.parametrize(("given", "named"), [(None, "is F8_E4M3"), (quantization_config((32, 16)), "scale_inv is")])
def test_a_config_that_does_not_fit_the_scales_is_refused(copy, given, named):
    with pytest.raises(StartupError, match=named):
        forward.load(edit_config(copy, quantization_config=given).parent)
