"""`--quantization`, and the one copy of the weights that a host's workers share."""

import shutil
from pathlib import Path

import psutil
import pytest
import torch

from baton.engine.cores import CoreShare
from baton.engine.loading.quantizing import QuantizingWeights
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.engine.runner.batch import Span
from tests.support.api import wait_for
from tests.support.checkpoints import assert_matches_transformers, make_checkpoint, reference_logprobs
from tests.support.models.forward import load, logprobs_after_chunks, run, scattered_pages
from tests.support.models.published import TOKENS, edit_config, edit_weights
from tests.support.models.threads import WideEngine


def quantizing(folder, form):
    config = read_config(folder / "config.json", form)
    return QuantizingWeights(SafetensorsWeights(folder), config, torch.device("cpu"))


def widened_twin(folder, form, target):
    weights = quantizing(folder, form)
    shutil.copytree(folder, target)
    edit_weights(target, lambda stored: {name: weights.get(name, *each.shape) for name, each in stored.items()})
    return target


@pytest.mark.parametrize(
    ("family", "form", "config"),
    [
        ("llama", "int4", {"tie_word_embeddings": True, "mlp_bias": True}),
        ("gemma3", "int8", {}),
        ("qwen3_moe", "fp8", {}),
        ("glm_moe_dsa", "int4", {}),
        ("deepseek_v3", "int8", {"q_lora_rank": None}),
    ],
)
def test_any_number_of_ranks_computes_with_the_same_weights(tmp_path, family, form, config):
    folder = make_checkpoint(tmp_path / "model", family=family, **config)
    expected = reference_logprobs(widened_twin(folder, form, tmp_path / "twin"), TOKENS)[-2:]
    assert (expected - reference_logprobs(folder, TOKENS)[-2:]).abs().max() > 0.01
    for tp_size in (1, 2, 6):
        result = logprobs_after_chunks(WideEngine(folder, tp_size, quantization=form), TOKENS, [69, 70])
        torch.testing.assert_close(result, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("form", "most_error"), [("int8", 0.008), ("int4", 0.115), ("fp8", 0.03)])
def test_weights_are_as_near_as_their_bits_allow_and_zeros_stay_zeros(sizable, tmp_path, form, most_error):
    name, folder = "model.layers.0.mlp.up_proj.weight", shutil.copytree(sizable, tmp_path / "model")
    edit_weights(folder, lambda stored: stored | {name: stored[name] * (torch.arange(2048) > 0)[:, None]})
    exact, rounded = (source.get(name, 2048, 512) for source in (SafetensorsWeights(folder), quantizing(folder, form)))
    assert most_error / 2 < (rounded - exact).norm() / exact.norm() < most_error and not rounded[0].any()


@pytest.mark.parametrize(("form", "usual", "spared"), [("int4", "int4", "int8"), ("int8", "int8", None)])
def test_the_down_projection_with_an_outlier_is_kept_wider(sizable, tmp_path, form, usual, spared):
    def with_outlier(stored):
        stored["model.layers.5.mlp.down_proj.weight"][3, 7] = 5
        return stored

    edit_weights(folder := shutil.copytree(sizable, tmp_path / "model"), with_outlier)
    weights = quantizing(folder, form)
    matrices = [weights.blocks(f"model.layers.{layer}.mlp.down_proj.weight", 512, 2048) for layer in range(8)]
    assert [each.form.values if hasattr(each, "form") else None for each in matrices] == [usual] * 5 + [spared] + [
        usual
    ] * 2


@pytest.mark.parametrize("form", ["int8", "int4", "fp8"])
def test_in_16_bits_a_tokens_logits_are_near_and_do_not_depend_on_chunks_mates_or_threads(tmp_path, form):
    sizes = {"hidden_size": 96, "head_dim": 32, "initializer_range": 0.08, "num_experts": 3}
    folder = make_checkpoint(tmp_path / "model", family="qwen3_moe", **sizes)
    alone = logprobs_after_chunks(load(folder, dtype="bfloat16", quantization=form), TOKENS, range(1, 71))[-1]
    engine = load(folder, CoreShare(3), dtype="bfloat16", quantization=form)
    pages = scattered_pages(engine)
    assert torch.equal(run(engine, [Span([5] * 9, 0, pages[5:], 0), Span(TOKENS, 0, pages[:5], 1)])[0], alone)
    assert (alone - reference_logprobs(widened_twin(folder, form, tmp_path / "twin"), TOKENS)[-1]).abs().max() < 0.15


def test_workers_of_different_forms_do_not_pair(roles):
    api = roles.router(roles.worker("prefill-0"), roles.worker("decode-0", quantization="int8"), ready=False).api
    api.wait_state("decode-0", "ready")
    wait_for(lambda: len({worker["version"] for worker in api.view()["workers"]} - {None}) == 2, "two versions")
    assert api.complete(TOKENS).headers["x-baton-prefill"] == "local"


def test_random_weights_take_a_checkpoints_forms(roles, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    decode = roles.worker("decode-0", folder, load_format="dummy")
    assert len(roles.router(decode).api.complete(TOKENS, max_tokens=3).ids) == 3 and "fp4 in groups of 16" in decode.log


def read_only_segments(role):
    """Return the size of each, by its id."""
    rows = [line.split() for line in Path(f"/proc/{role.pid}/maps").read_text().splitlines() if "/SYSV" in line]
    ends = {int(row[4]): [int(end, 16) for end in row[0].split("-")] for row in rows if row[1] == "r--s"}
    return {segment: end - start for segment, (start, end) in ends.items()}


def test_workers_share_one_read_only_copy_that_outlives_its_maker_and_not_the_last(roles, sizable, tmp_path):
    other = shutil.copytree(sizable, tmp_path / "other")
    edit_weights(other, lambda stored: {name: 1.01 * tensor for name, tensor in stored.items()})
    roles.flags |= {"transport": "zmq", "quantization": "int8"}
    first = roles.worker("decode-0", sizable)
    roles.router(first)
    workers = [roles.worker("decode-1", sizable), roles.worker("decode-2", other)]
    workers.append(roles.worker("decode-3", sizable, share_weights=False))
    api = roles.router(workers[0]).api
    roles.router(*workers[1:])
    shared, same, different, private = map(read_only_segments, [first, *workers])
    planned = read_config(sizable / "config.json", "int8").weight_bytes(1, 4)
    assert len(shared) > 1 and 0.98 * planned < sum(shared.values()) < 1.1 * planned
    assert same == shared and different and not different.keys() & shared.keys() and not private
    own_memory = [psutil.Process(each.pid).memory_full_info().uss for each in (workers[0], workers[2])]
    assert own_memory[1] - own_memory[0] > 0.8 * planned

    first.kill()
    assert_matches_transformers(widened_twin(sizable, "int8", tmp_path / "twin"), TOKENS, api.complete(TOKENS))
    workers[0].kill()
    left = {int(line.split()[1]) for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]}
    assert not left & shared.keys()
