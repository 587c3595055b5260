"""The ways in which Gemma 3 and Mistral are published."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from baton.engine.loading.config import Rope
from baton.engine.models import read_config
from baton.protocol.errors import StartupError
from tests.support.checkpoints import GEMMA3, TINY, make_checkpoint, save_checkpoint
from tests.support.models.published import TOKENS, config_of, edit_config, edit_weights, logprobs, worst_error

OLD_ROPE = {"rope_theta": 2e4, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
GEMMA = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"}
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}


@pytest.mark.parametrize(
    ("model", "dropped", "changes"),
    [
        ("gemma3", ["layer_types", "rope_parameters"], {"sliding_window_pattern": 2} | OLD_ROPE),
        ("gemma3", ["layer_types", "rope_parameters", "query_pre_attn_scalar", "tie_word_embeddings"], {}),
        ("gemma3", [], {"sliding_window": 1}),
        ("mistral", [], {"sliding_window": None, "attention_bias": True}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_other_configs_match_transformers(request, tmp_path, model, dropped, changes):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    edit_config(folder, dropped, **changes)
    assert worst_error(folder) < 1e-4


@pytest.mark.parametrize(
    "raw", [GEMMA, MISTRAL, *({"model_type": name} for name in ("qwen2", "qwen3", "qwen3_moe", "deepseek_v3"))]
)
def test_absent_keys_get_transformers_defaults(tmp_path, raw):
    from transformers import AutoConfig

    bare = config_of(tmp_path, raw)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "hidden_size" in (tmp_path / "config.json").read_text()
    assert read_config(tmp_path / "config.json") == bare


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("Gemma3ForConditionalGeneration", GEMMA3, {}),
        ("Mistral3ForConditionalGeneration", {"model_type": "mistral", "sliding_window": None}, {"head_dim": 8}),
    ],
)
def test_the_text_half_of_a_model_that_takes_images(tmp_path, name, text, vision):
    import transformers

    architecture, gemma = getattr(transformers, name), name.startswith("Gemma")
    vision |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = architecture.config_class(text_config=TINY | text, vision_config=vision, tie_word_embeddings=gemma)
    torch.manual_seed(0)
    model = architecture(config).eval()
    published = logprobs(save_checkpoint(model, tmp_path))
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, -2:].log_softmax(-1)
    assert (published - expected).abs().max() < 1e-4

    # Some versions of transformers save the names that the model has in memory.
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    edit_weights(tmp_path, lambda _: model.state_dict())
    assert torch.equal(logprobs(tmp_path), published)


def test_a_stored_head_wins_over_a_config_that_calls_it_tied(tmp_path):
    folder = make_checkpoint(tmp_path, family="gemma3", tie_word_embeddings=False, attention_bias=True)
    edit_config(folder, tie_word_embeddings=True)
    assert worst_error(folder) < 1e-4


@pytest.mark.slow
def test_on_a_cpu_gemmas_activations_may_be_too_large_for_float16(gemma3, tmp_path):
    folder, name = shutil.copytree(gemma3, tmp_path / "model"), "model.layers.3.post_feedforward_layernorm.weight"
    edit_weights(folder, lambda stored: stored | {name: torch.full_like(stored[name], 6e4)})
    assert worst_error(folder, dtype="float16") < 0.03


def wrapped(text, **outer):
    return {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text} | outer


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not supported"),
        (wrapped({"final_logit_softcapping": 30.0}), "final_logit_softcapping is not supported"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        (GEMMA | {"hidden_activation": "gelu"}, "gelu is not supported"),
        (GEMMA | {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "dynamic is not supported"),
        (GEMMA | {"rope_parameters": {"rope_type": "linear", "factor": 8}}, "for each layer type"),
        (GEMMA | {"layer_types": ["chunked_attention"] * 26}, "chunked_attention is not supported"),
        (GEMMA | {"layer_types": ["full_attention"]}, "layer_types must have"),
        (GEMMA | {"sliding_window": None}, "lacks 'sliding_window'"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window must be"),
        (wrapped({}, quantization_config={"quant_method": "hqq"}), "hqq is not supported"),
        (wrapped({"model_type": "gemma2"}), "gemma2 is not supported"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(tmp_path, raw, named):
    with pytest.raises(StartupError, match=named):
        config_of(tmp_path, raw)


def test_the_architecture_tells_apart_whatever_computes_differently(tiny, gemma3):
    config = read_config(gemma3 / "config.json")
    changes = {"family": "mistral", "window": 9, "window_layers": (0, 1, 2), "score_divisor": 9}
    changes["window_rope"] = Rope("linear", 300.0, 2.0)
    assert all(replace(config, **{key: value}).architecture != config.architecture for key, value in changes.items())
    assert read_config(tiny / "config.json").architecture == "llama 2x72x100x6x2x24x259 eps=1e-06"
