"""Llama 3, the Qwens and DeepSeek V3, in the forms in which they are published."""

import shutil
from dataclasses import fields, replace

import pytest
import torch

from baton.engine.kv.layout import layout_for
from baton.engine.loading.config import Experts, Latent
from baton.engine.models import read_config
from baton.protocol.errors import StartupError
from tests.support.checkpoints import LLAMA3_ROPE, YARN, make_checkpoint, reference_logprobs, reference_model
from tests.support.models.forward import load, logprobs_after_chunks
from tests.support.models.published import TOKENS, config_of, edit_config, edit_weights, logprobs, worst_error
from tests.support.models.threads import ThreadRank, WideEngine

FAMILIES = ["llama3", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"]
DEEPSEEK = {"model_type": "deepseek_v3"}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def old_spelling(rope, **more):
    scaling = {key.removeprefix("rope_"): value for key, value in (rope | more).items() if key != "rope_theta"}
    return {"rope_parameters": None, "rope_theta": rope["rope_theta"], "rope_scaling": scaling}


@pytest.mark.parametrize("tp_size", [1, 2, 6])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers_with_one_sum_for_each_half_of_a_layer(checkpoint, family, tp_size, monkeypatch):
    folder, ends, sums, add = checkpoint(family), [1, 33, 34, 35, 70], [], ThreadRank.sum
    monkeypatch.setattr(ThreadRank, "sum", lambda ranks, rows: (sums.append(ranks.shard.rank), add(ranks, rows)))
    result = logprobs_after_chunks(WideEngine(folder, tp_size), TOKENS, ends)
    torch.testing.assert_close(result, reference_logprobs(folder, TOKENS)[[end - 1 for end in ends]], atol=1e-4, rtol=0)
    assert sums.count(0) == (tp_size > 1) * len(ends) * (1 + 2 * read_config(folder / "config.json").layers)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", old_spelling(LLAMA3_ROPE)),
        ("qwen2", old_spelling(YARN)),
        ("qwen2", WINDOW),
        ("qwen2", WINDOW | {"use_sliding_window": False}),
        ("qwen3", WINDOW | {"max_window_layers": 0}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 8, "truncate": False}}),
        ("qwen3_moe", WINDOW | {"norm_topk_prob": False}),
        ("deepseek_v3", old_spelling(YARN, beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0)),
        ("deepseek_v3", {"rope_parameters": YARN, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_parameters": None, "n_group": 1, "topk_group": 1, "rms_norm_eps": 0.1}),
    ],
)
def test_other_configs_match_transformers(checkpoint, tmp_path, family, changes):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    edit_config(folder, ["layer_types"], **changes)
    assert worst_error(folder) < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        {"family": "qwen3", "attention_bias": True, "tie_word_embeddings": True},
        {"family": "qwen3_moe", "num_hidden_layers": 4, "decoder_sparse_step": 2, "num_experts_per_tok": 7},
        {"family": "deepseek_v3", "q_lora_rank": None, "attention_bias": True, "first_k_dense_replace": 0},
        {"family": "deepseek_v3", "attention_bias": True, "kv_lora_rank": 118, "v_head_dim": 64, "n_shared_experts": 1},
    ],
)
def test_other_shapes_match_transformers_on_two_ranks(tmp_path, config):
    folder = make_checkpoint(tmp_path, **config)
    result = logprobs_after_chunks(WideEngine(folder, 2, block_size=2), TOKENS, [69, 70])
    torch.testing.assert_close(result, reference_logprobs(folder, TOKENS)[-2:], atol=1e-4, rtol=0)


def test_a_published_deepseeks_code_and_extra_layer_are_ignored(deepseek_v3, tmp_path):
    folder = shutil.copytree(deepseek_v3, tmp_path / "model")
    (folder / "modeling_deepseek.py").write_text("raise SystemExit('the checkpoint ran')")
    auto_map = {"AutoConfig": "modeling_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"}
    edit_config(folder, ["head_dim", "rope_interleave"], auto_map=auto_map, scoring_func="sigmoid", moe_layer_freq=1)
    edit_weights(folder, lambda stored: stored | {"model.layers.3.eh_proj.weight": torch.full((72, 144), torch.nan)})
    assert torch.equal(logprobs(folder), logprobs(deepseek_v3))


def test_experts_may_be_stored_stacked_and_counted_under_either_key(checkpoint, tmp_path):
    published = checkpoint("qwen3_moe")
    folder, in_memory = shutil.copytree(published, tmp_path / "model"), reference_model(published).state_dict()
    assert in_memory["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    edit_weights(folder, lambda _: in_memory)
    for key in ("num_experts", "num_local_experts"):
        edit_config(folder, ["num_experts", "num_local_experts"], **{key: 7})
        assert torch.equal(logprobs(folder), logprobs(published))


def test_an_expert_that_is_not_chosen_is_not_computed(deepseek_v3, tmp_path):
    def shun(stored):
        stored["model.layers.1.mlp.gate.e_score_correction_bias"][4] = -9
        return stored

    folder = shutil.copytree(deepseek_v3, tmp_path / "model")
    edit_weights(folder, shun)
    expected = logprobs(folder)
    edit_weights(folder, lambda stored: {k: v * torch.nan if "1.mlp.experts.4." in k else v for k, v in stored.items()})
    assert torch.equal(logprobs(folder), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_rows_that_are_not_numbers_choose_experts_that_exist_and_stay_nan(checkpoint, tmp_path, family):
    folder, name = shutil.copytree(checkpoint(family), tmp_path / "model"), "model.embed_tokens.weight"
    edit_weights(folder, lambda stored: stored | {name: stored[name] * torch.nan})
    assert logprobs(folder).isnan().all()


def test_a_page_holds_each_latent_once_at_any_tp_size_and_its_tail_can_be_cleared(deepseek_v3):
    config, engine = read_config(deepseek_v3 / "config.json"), load(deepseek_v3)
    assert (engine.layout.page_bytes, engine.layout.name) == (3 * 16 * (42 + 10) * 4, "latents=42+10")
    assert layout_for(config, 2048, 16, torch.float32, True, 6) == engine.layout
    engine.store.clear_tail(5, 3)
    page = engine._pool[5, 0, :, 0]
    assert page[:, :3].isnan().all() and not page[:, 3:].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_those_of_transformers_matrices(checkpoint, family):
    matrices = [tensor for tensor in reference_model(checkpoint(family)).parameters() if tensor.dim() > 1]
    assert read_config(checkpoint(family) / "config.json").parameters == sum(map(torch.numel, matrices))


def test_yarn_extends_a_context_that_qwens_config_leaves_short(tmp_path):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert config_of(tmp_path, {"model_type": "qwen2", "rope_scaling": rope}).context == 131072


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        ({"architectures": ["DeepseekV2ForCausalLM"]}, "DeepseekV2ForCausalLM is not supported"),
        ({"model_type": "qwen2_moe"}, "qwen2_moe is not supported"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {}}, "dual_chunk_attention_config is not supported"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok must be at most"),
        ({"model_type": "qwen3", "rope_parameters": YARN | {"factor": 0}}, "factor must be a positive"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func softmax is not supported"),
        (DEEPSEEK | {"topk_method": "greedy"}, "topk_method greedy is not supported"),
        (DEEPSEEK | {"moe_layer_freq": 2}, "moe_layer_freq 2 is not supported"),
        (DEEPSEEK | {"n_group": 7}, "n_group must"),
        (DEEPSEEK | {"n_group": 128, "topk_group": 3}, "n_group must"),
        (DEEPSEEK | {"kv_lora_rank": 511}, "multiple of 4"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(tmp_path, raw, named):
    with pytest.raises(StartupError, match=named):
        config_of(tmp_path, raw)


def test_the_fingerprint_tells_apart_whatever_computes_differently(deepseek_v3):
    config = read_config(deepseek_v3 / "config.json")
    others = [replace(config, score_divisor=24)]
    for name, kind in (("latent", Latent), ("experts", Experts)):
        for field in fields(kind):
            other = replace(getattr(config, name), **{field.name: (2,) if field.name == "layers" else -1})
            others.append(replace(config, **{name: other}))
    assert all(other.architecture != config.architecture for other in others)
    assert all(str(replace(config.rope, **{field.name: -1})) != str(config.rope) for field in fields(config.rope))
