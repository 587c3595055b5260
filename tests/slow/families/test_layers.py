"""Families whose layers differ from each other, on the CPU's kernels, against transformers."""

import copy
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from baton.engine.cores import CoreShare
from baton.engine.loading.quantizing import QuantizingWeights
from baton.engine.models import read_config
from baton.engine.runner.batch import Span
from tests.support.checkpoints import (
    FAMILIES,
    LAYERED,
    TINY,
    make_checkpoint,
    random_prompt,
    reference_logprobs,
    reference_model,
    save_checkpoint,
)
from tests.support.models.forward import cleared_frames, load, logprobs_after_chunks, page_table, run, scattered_pages
from tests.support.models.published import edit_config, edit_weights, worst_error
from tests.support.models.threads import WideEngine

pytestmark = pytest.mark.slow

TOKENS = random_prompt(150)
ENDS = [1, 2, 3, 4, 15, 16, 17, 31, 33, 48, 100, 128, 129, 130, 150]
RECURRENT = ["qwen3_5", "nemotron_h"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family=family))


def assert_close(engine, folder, atol=2e-4):
    expected = reference_logprobs(folder, TOKENS)[np.array(ENDS) - 1]
    torch.testing.assert_close(logprobs_after_chunks(engine, TOKENS, ENDS), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("family", LAYERED)
def test_each_number_of_ranks_matches_transformers(checkpoint, family):
    sizes = read_config(checkpoint(family) / "config.json").tp_sizes
    assert sizes == ([1, 2] if family.startswith("gemma4") else [1, 2, 6])
    for tp_size in sizes:
        assert_close(WideEngine(checkpoint(family), tp_size), checkpoint(family))


@pytest.mark.parametrize("family", LAYERED)
def test_parameters_are_those_of_transformers_matrices(checkpoint, family):
    named = dict(reference_model(checkpoint(family)).named_parameters())
    count = sum(t.numel() for name, t in named.items() if t.dim() > 1 and "conv" not in name and "bias" not in name)
    # Gemma 4 has a second copy of the keys' projection for the values of its two full layers.
    count += 2 * named["model.layers.1.self_attn.k_proj.weight"].numel() if family.startswith("gemma4") else 0
    assert read_config(checkpoint(family) / "config.json").parameters == count


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 7, "tie_word_embeddings": True}),
        ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "n_group": 2}),
        ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma4", {"sliding_window": 4096}),
        ("mixtral", {"sliding_window": 20}),
    ],
)
def test_other_configs_match_transformers(tmp_path, family, changes):
    folder = make_checkpoint(tmp_path, family=family, **changes)
    assert_close(WideEngine(folder, 2, block_size=4), folder)


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize("block_size", [4, 16, 64])
def test_a_token_has_the_same_bits_in_any_chunks_and_on_any_threads(checkpoint, family, block_size):
    engine = load(checkpoint(family), block_size=block_size)
    assert_close(engine, checkpoint(family))
    one_by_one = logprobs_after_chunks(engine, TOKENS, range(1, 151))[np.array(ENDS) - 1]
    threaded = load(checkpoint(family), CoreShare(3), block_size=block_size)
    assert torch.equal(logprobs_after_chunks(threaded, TOKENS, ENDS), one_by_one)


@pytest.mark.parametrize("family", RECURRENT)
def test_rejected_tokens_leave_the_state_exact(checkpoint, family):
    engine = load(checkpoint(family))
    expected = logprobs_after_chunks(engine, TOKENS, range(1, 61))
    pages, frames = page_table(engine.layout, scattered_pages(engine), 100, 32), cleared_frames(engine)
    for position in range(60):
        guesses = random_prompt((position // 16 + 2) * 16 - 2 - position, position)
        result = run(engine, [Span([TOKENS[position], *guesses], position, pages, 1 + len(guesses), frames=frames)])
        assert torch.equal(result[0], expected[position])


WIDE_HEADS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "initializer_range": 0.08}
"""With these sizes, a CPU's bfloat16 unit takes the products and attention."""


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_5", {}), ("gpt_oss", {"num_experts_per_tok": 5}), ("gemma4", {"global_head_dim": 64})],
)
def test_bfloat16_and_fp8_kv_stay_near(tmp_path, family, changes):
    folder = make_checkpoint(tmp_path, family=family, **WIDE_HEADS | changes)
    expected = reference_logprobs(folder, TOKENS)[np.array(ENDS) - 1]
    with torch.no_grad():
        theirs = copy.deepcopy(reference_model(folder)).bfloat16()(torch.tensor([TOKENS])).logits[0].float()
    rounding = (theirs.log_softmax(-1)[np.array(ENDS) - 1] - expected).abs().mean()
    # FP8 has 4 bits fewer than bfloat16.
    for settings, limit in (({"dtype": "bfloat16"}, 1.5), ({"kv_cache_dtype": "fp8"}, 16)):
        error = (logprobs_after_chunks(load(folder, **settings), TOKENS, ENDS) - expected).abs().mean()
        assert 0 < error < limit * rounding


def test_gpt_oss_in_mxfp4_matches_what_transformers_unpacks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    twin = make_checkpoint(tmp_path / "twin", family="gpt_oss", hidden_size=64, intermediate_size=96)
    folder, packed, wide = shutil.copytree(twin, tmp_path / "packed"), {}, {}
    for name, stack in load_file(twin / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = stack.shape
            blocks = packed[f"{name}_blocks"] = torch.randint(
                256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
            )
            scales = packed[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_weights(twin, lambda stored: stored | wide)
    edit_weights(folder, lambda stored: {name: stored[name] for name in stored.keys() - wide.keys()} | packed)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    for tp_size in (1, 2, 6):
        assert_close(WideEngine(folder, tp_size), twin)


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "gemma4_moe", "nemotron_h", "minimax_m2"])
def test_packed_weights_give_what_their_widened_twins_do(checkpoint, family, monkeypatch):
    packed = logprobs_after_chunks(WideEngine(checkpoint(family), 2, quantization="int4"), TOKENS, ENDS)
    blocks = QuantizingWeights.blocks
    monkeypatch.setattr(QuantizingWeights, "blocks", lambda *args, **kwargs: iter(blocks(*args, **kwargs)))
    widened = logprobs_after_chunks(load(checkpoint(family), quantization="int4"), TOKENS, ENDS)
    torch.testing.assert_close(packed, widened, atol=1e-3, rtol=0)
    assert not torch.allclose(packed, reference_logprobs(checkpoint(family), TOKENS)[np.array(ENDS) - 1], atol=1e-2)


QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 3, 3]}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("Qwen3VLForConditionalGeneration", MROPE, QWEN_VISION),
        ("Qwen3VLMoeForConditionalGeneration", MROPE | FAMILIES["qwen3_moe"][1], QWEN_VISION),
        ("Qwen3_5ForConditionalGeneration", FAMILIES["qwen3_5"][1], QWEN_VISION),
        ("Qwen3_5MoeForConditionalGeneration", FAMILIES["qwen3_5_moe"][1], QWEN_VISION),
        ("Gemma4ForConditionalGeneration", FAMILIES["gemma4_moe"][1], VISION | {"num_key_value_heads": 1}),
        ("Kimi_K25ForConditionalGeneration", FAMILIES["deepseek_v3"][1], VISION),
    ],
)
def test_the_text_half_of_a_model_that_takes_images(tmp_path, name, text, vision):
    import transformers

    architecture = getattr(transformers, name)
    torch.manual_seed(0)
    config = architecture.config_class(text_config=TINY | text, vision_config=dict(vision))
    assert worst_error(save_checkpoint(architecture(config), tmp_path)) < 2e-4
