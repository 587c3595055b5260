"""Checkpoints that each format's own library has written, against transformers on their widened twins."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from baton.engine.kernels.cpu.packed.matrix import PackedMatrix
from baton.engine.models import read_config
from baton.protocol.errors import StartupError
from tests.slow.quantized.write import FORMATS, OF_OTHER_FAMILIES
from tests.support.checkpoints import assert_matches_transformers, reference_logprobs
from tests.support.models.forward import load, logprobs_after_chunks
from tests.support.models.published import TOKENS, edit_config, edit_weights
from tests.support.models.threads import WideEngine
from tests.support.needs import lacking

HANDED_OFF = ["fp8-block", "compressed-fp8-dynamic", "compressed-w8a8", "compressed-w4a16", "compressed-mxfp4"]
HANDED_OFF += ["awq", "gptq-activation-order", "modelopt-fp8", "modelopt-nvfp4"]
DOWN = "model.layers.0.mlp.experts.1.down_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    libraries, folder = Path(sys.prefix, "quantizers"), tmp_path_factory.mktemp("written")
    if not libraries.exists():
        lacking("the libraries that write checkpoints are not installed: run `make test-quantized`")
    paths = os.pathsep.join([str(Path(__file__).parents[3]), str(libraries)])
    command = [sys.executable, "-m", "tests.slow.quantized.write", str(folder)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("kind", [*FORMATS, *OF_OTHER_FAMILIES])
def test_logprobs_match_on_one_rank_and_on_two(written, kind):
    expected = reference_logprobs(written / f"{kind}-twin", TOKENS)[-2:]
    for tp_size in (1, 2):
        result = logprobs_after_chunks(WideEngine(written / kind, tp_size), TOKENS, [69, 70])
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_projection_stays_packed_in_the_memory_that_was_planned(written, kind, monkeypatch):
    made, make = [], PackedMatrix.__init__
    monkeypatch.setattr(PackedMatrix, "__init__", lambda matrix, *args: made.append(matrix) or make(matrix, *args))
    load(written / kind)
    config = read_config(written / kind / "config.json")
    planned = config.weight_bytes(1, wide_bytes=0)
    # These rows are so short that their factors, and scales in float32, make a difference.
    assert len(made) == 4 * config.layers and planned <= sum(each._memory.nbytes for each in made) < 1.2 * planned


@pytest.mark.parametrize("kind", HANDED_OFF)
def test_a_hand_off_from_one_rank_to_two_matches(written, roles, kind):
    sizes = (1, 2) if HANDED_OFF.index(kind) % 3 else (2, 1)
    prefill = roles.worker("prefill-0", written / kind, prefill_tp=sizes[0])
    api = roles.router(prefill, roles.worker("decode-0", written / kind, decode_tp=sizes[1])).api
    assert_matches_transformers(written / f"{kind}-twin", TOKENS, result := api.complete(TOKENS))
    assert result.headers["x-baton-prefill"] == "prefill-0"


def test_modelopts_own_file_is_enough(written, tmp_path):
    folder = shutil.copytree(written / "modelopt-nvfp4", tmp_path / "model")
    in_both = read_config(folder / "config.json").quantization
    assert read_config(edit_config(folder, dropped=["quantization_config"])).quantization == in_both
    expected = reference_logprobs(written / "modelopt-nvfp4-twin", TOKENS)[-1:]
    torch.testing.assert_close(logprobs_after_chunks(load(folder), TOKENS, [70]), expected, atol=1e-4, rtol=0)


def test_gptqs_second_format_stores_zero_points_as_they_are(written, tmp_path):
    folder = shutil.copytree(written / "gptq-activation-order", tmp_path / "model")
    first = logprobs_after_chunks(load(folder), TOKENS, [70])
    edit_weights(folder, lambda stored: {k: v + 0x11111111 if "qzeros" in k else v for k, v in stored.items()})
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"}
    edit_config(folder, quantization_config=config)
    assert torch.equal(logprobs_after_chunks(load(folder), TOKENS, [70]), first)


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("qzeros", None, "no tensor .*qzeros"),
        ("qzeros", lambda zeros: zeros[:1], r"qzeros is I32 \[1, 16\]"),
        ("scales", lambda scales: scales[:1], r"scales is F16 \[1, 128\].* int4 in groups of 64"),
        ("qweight", lambda codes: codes[:8], r"qweight is I32 \[8, 128\]"),
        ("g_idx", lambda groups: groups + 1, "g_idx names a group that has no scale"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(written, tmp_path, name, edit, named):
    def edited(stored):
        tensor = stored.pop(f"{DOWN}.{name}")
        return stored | ({f"{DOWN}.{name}": edit(tensor)} if edit else {})

    edit_weights(folder := shutil.copytree(written / "gptq-activation-order", tmp_path / "model"), edited)
    with pytest.raises(StartupError, match=named):
        load(folder)
