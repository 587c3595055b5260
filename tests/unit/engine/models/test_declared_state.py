"""What the families with unlike layers declare, the pages that come of it, and what their configs may not say."""

import itertools
from dataclasses import replace

import pytest
import torch

from baton.engine.kv.layout import layout_for
from baton.engine.loading.config import Kv, Recurrence
from baton.engine.models import read_config
from baton.engine.models.families import every_family
from baton.protocol.errors import StartupError
from tests.support.models.pages import wasted_share
from tests.support.models.published import config_of

QWEN = {"model_type": "qwen3_5_text"}
GEMMA = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
GEMMA_26B = GEMMA | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
GEMMA_26B["attention_k_eq_v"] = True
NEMOTRON = {"model_type": "nemotron_h"}
NANO = NEMOTRON | {"hybrid_override_pattern": "MEMEM*E" * 6, "num_key_value_heads": 2, "mamba_num_heads": 64}
MINIMAX = {"model_type": "minimax_m2"}
OTHERS = [{"model_type": name} for name in ("qwen3_5_moe_text", "qwen3_next", "gpt_oss", "mixtral")]


def layout_of(config, **options):
    return layout_for(config, config.context, options.pop("page_size", 16), torch.bfloat16, False, **options)


@pytest.mark.parametrize("raw", [QWEN, GEMMA, GEMMA_26B, NEMOTRON, NANO, MINIMAX, *OTHERS])
def test_absent_keys_get_transformers_defaults(tmp_path, raw):
    from transformers import AutoConfig

    bare = config_of(tmp_path, raw)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "hidden_size" in (tmp_path / "config.json").read_text()
    assert read_config(tmp_path / "config.json") == bare


@pytest.mark.parametrize("raw", [QWEN, GEMMA_26B, NANO, *OTHERS])
@pytest.mark.parametrize("fp8", [False, True])
def test_pages_waste_little(tmp_path, raw, fp8):
    config = config_of(tmp_path, raw)
    assert 0 <= wasted_share(config, layout_of(config, fp8=fp8)) < 0.05


def test_layers_declare_their_own_state(tmp_path):
    nano, gemma = config_of(tmp_path, NANO), config_of(tmp_path, GEMMA_26B)
    assert list(map(nano.state_of, (0, 1, 5))) == [(Recurrence(8, 64, 128, 64, 4),), (), (Kv(2, 128),)]
    assert list(map(gemma.state_of, (4, 5))) == [(Kv(8, 256, 512),), (Kv(2, 512),)]


def test_no_two_heads_share_a_slot(tmp_path):
    layout = layout_of(config_of(tmp_path, GEMMA_26B))
    slots = [
        divmod(place.table * place.slots + place.layer + head, place.slots)
        for place in map(layout.place, range(30))
        for head in range(place.heads)
    ]
    assert len(set(slots)) == 5 + 25 * 4 and (layout.tables, max(slots)[0], layout.spare_slots) == (11, 10, {})


def test_a_frame_is_the_same_on_any_ranks_and_its_arrays_do_not_overlap(tmp_path):
    config = config_of(tmp_path, NANO)
    (frame,) = {layout_of(config, tp_size=size).frame for size in (1, 2, 8)}
    starts = sorted(
        (start, start + size)
        for layer in frame.layers
        for start, size in zip(frame.place(layer), frame._sizes, strict=True)
    )
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(starts))
    assert starts[-1][1] <= frame.pages * frame.page_floats
    assert frame.place(frame.layers[-1]).tail_values < frame.snapshot_pages * frame.page_floats


def test_sizes_that_a_model_cannot_take_are_refused_with_those_that_it_can(tmp_path):
    with pytest.raises(StartupError, match=r"size of 4 .* choose one of 1, 2$"):
        layout_of(config_of(tmp_path, GEMMA_26B), tp_size=4)
    for page_size in (2, 128):
        with pytest.raises(StartupError, match=f"--block-size {page_size} does not suit"):
            layout_of(config_of(tmp_path, QWEN), page_size=page_size)


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        (QWEN | {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        (QWEN | {"layer_types": ["sliding_attention"] * 32}, "sliding_attention is not supported"),
        (QWEN | {"full_attention_interval": 64}, "no attention is not supported"),
        (QWEN | {"linear_num_key_heads": 2}, "2 recurrent key heads with num_key_value_heads 4"),
        (QWEN | {"linear_num_value_heads": 24}, "must divide linear_num_value_heads"),
        (QWEN | {"partial_rotary_factor": 2}, "at most 1"),
        ({"model_type": "qwen3", "partial_rotary_factor": 0.5}, "partial or interleaved is not supported"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "linear_attention is not supported"),
        ({"model_type": "qwen3", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config is not supported"),
        ({"model_type": "gemma4_text"}, "hidden_size_per_layer_input 256 is not supported"),
        (GEMMA | {"num_kv_shared_layers": 4}, "num_kv_shared_layers 4 is not supported"),
        (GEMMA | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention all is not supported"),
        (GEMMA | {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config is not supported"),
        (GEMMA | {"attn_logit_softcapping": 50}, "attn_logit_softcapping is not supported"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit 5 is not supported"),
        (MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type per_head is not supported"),
        (MINIMAX | {"attn_type_list": [1, 0]}, "attn_type_list 0 is not supported"),
        (NEMOTRON | {"moe_latent_size": 1024}, "moe_latent_size 1024 is not supported"),
        (NEMOTRON | {"mamba_dt_limit": [0.1, 5]}, r"time_step_limit \[0.1, 5.0\] is not supported"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X"}, "layer type X is not supported"),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(tmp_path, raw, named):
    with pytest.raises(StartupError, match=named):
        config_of(tmp_path, raw)


def test_the_fingerprint_tells_apart_whatever_computes_differently(tmp_path):
    nano, gemma = config_of(tmp_path, NANO), config_of(tmp_path, GEMMA_26B)
    configs = [nano, gemma, replace(gemma, window_kv=(4, 512)), config_of(tmp_path, NANO | {"use_conv_bias": False})]
    configs += [
        config_of(tmp_path, NANO | {"conv_kernel": 3}),
        config_of(tmp_path, GEMMA_26B | {"final_logit_softcapping": 9}),
    ]
    configs.append(config_of(tmp_path, NANO | {"hybrid_override_pattern": "MEME*ME" * 6}))
    assert len({config.architecture for config in configs}) == len(configs)


def test_no_name_belongs_to_two_families():
    names = [name for family in every_family() for name in {family.name, *family.model_types, *family.architectures}]
    assert len(names) == len(set(names))
