"""What is made of a checkpoint's word on its quantization, before any weights are there."""

import json
import shutil

import pytest
import torch

from baton.cli.options import parse
from baton.engine.models import read_config
from baton.engine.quantization.grouping import pack_columns
from baton.engine.quantization.packed import Form
from baton.protocol.errors import StartupError
from baton.worker.model_files import find_files
from tests.support.models.published import config_of, edit_config

W4A16 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(weights=W4A16, **keys):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | keys


@pytest.fixture
def without_weights(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def start(folder, *flags):
    command = parse(["serve", str(folder), *flags])
    return find_files(command.worker, command.engine)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3-bit int weights"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down.*": {"bits": 2}}}, "2-bit"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "not a regular expression"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq with version GEMV"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "fmt e5m2"),
        (BLOCK_FP8 | {"weight_block_size": [128, 0]}, "weight_block_size must be"),
        (compressed(format="marlin-24"), "format marlin-24"),
        (compressed(format="dense"), "format dense"),
        (compressed(W4A16 | {"num_bits": 6}), "6-bit"),
        (compressed(transform_config={"config_groups": {"R4": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({"quant_algo": "NVFP4_SVD"}, "quant_algo NVFP4_SVD"),
        ("fp8", "not a valid config"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(without_weights, quantization, named):
    with pytest.raises(StartupError, match=named):
        start(edit_config(without_weights, quantization_config=quantization).parent)


def test_a_file_beside_the_config_is_read_before_the_weights_are_looked_for(without_weights):
    beside = without_weights / "hf_quant_config.json"
    beside.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}), "utf-8-sig")
    assert str(read_config(without_weights / "config.json").quantization) == "fp8 (modelopt)"
    beside.write_text(json.dumps({"quantization": {"quant_algo": "IQ2_XS"}}))
    with pytest.raises(StartupError, match="IQ2_XS is not supported"):
        start(without_weights)


def test_the_flag_may_repeat_what_a_checkpoint_is_but_not_change_it(without_weights):
    config = edit_config(without_weights, quantization_config=BLOCK_FP8)
    assert read_config(config, "fp8") == read_config(config)
    with pytest.raises(StartupError, match="--quantization int4 is for a 16-bit checkpoint, and this one is fp8"):
        start(without_weights, "--quantization=int4")


def test_deepseek_v3_in_fp8_is_planned_at_under_720_gb_on_eight_ranks(tmp_path):
    config = config_of(tmp_path, {"model_type": "deepseek_v3", "quantization_config": BLOCK_FP8})
    assert 671e9 < config.parameters < 8 * config.weight_bytes(8, 2) < 720e9


@pytest.mark.parametrize(
    "wide", ["re:.*self_attn.*", "model.layers.*.self_attn", "model.language_model.layers.0.self_attn*", "o_proj"]
)
def test_each_spelling_of_what_is_left_wide_is_planned_for(tmp_path, wide):
    raw = {"model_type": "qwen3", "quantization_config": compressed(ignore=[wide, "mlp.gate"])}
    quantization = config_of(tmp_path, raw).quantization
    assert quantization.scheme_of("model.layers.0.self_attn.o_proj") is None
    assert quantization.scheme_of("model.layers.0.mlp.gate_proj").values == "int4"


@pytest.mark.parametrize(("group", "tp_size"), [(128, 1), (128, 2), (128, 8), (32, 8)])
def test_the_plan_allows_for_activation_order_on_several_ranks(tmp_path, group, tp_size):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": True}
    (scheme,) = config_of(tmp_path, {"model_type": "qwen3", "quantization_config": gptq}).quantization.schemes
    groups = torch.randperm(4096, generator=torch.Generator().manual_seed(0)) // group
    weight = pack_columns(Form("int4", group), [], range(4096 // tp_size), groups)
    taken = weight.depth * (0.5 + 2 / weight.form.group)
    assert taken == pytest.approx(weight.inputs * scheme.bytes_per_weight(tp_size), rel=0.02)
