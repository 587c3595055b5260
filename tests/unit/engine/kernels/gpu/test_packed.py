"""Quantized weights and FP8 pages on the GPU kernels."""

import numpy as np
import pytest
import torch

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kv.layout import layout_for
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import load_model, read_config
from baton.engine.runner.batch import Span, make_batch
from benchmarks.gpu.packed_cases import PackedCase
from benchmarks.packed_weights import FORMS
from tests.support.checkpoints import make_checkpoint, random_prompt
from tests.support.models import forward
from tests.support.models.fp8 import give_kv_scales

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 3), (torch.bfloat16, 3), (torch.float16, 70)])
def test_a_product_is_that_with_the_widened_weights(device, kind, dtype, rows):
    case = PackedCase(device, kind, dtype)
    assert case.linear_error(rows, 70, 250) < case.limit


@pytest.mark.parametrize("kind", ["fp8 in blocks", "int4 in activation order", "nvfp4"])
@pytest.mark.parametrize("rows", [2, 30])
def test_so_are_the_experts(device, kind, rows):
    case = PackedCase(device, kind, torch.float16)
    assert case.experts_error(rows, 128, 64) < case.limit


@pytest.mark.parametrize(
    ("family", "quantization", "sizes"),
    [
        ("llama", "int4", {"tie_word_embeddings": True, "attention_bias": True}),
        ("deepseek_v3", "int8", {"first_k_dense_replace": 1}),
        ("deepseek_v32", "fp8", {"first_k_dense_replace": 1, "index_topk": 40}),
    ],
)
def test_a_quantized_model_with_scaled_fp8_pages_gives_the_cpus_logprobs(tmp_path, device, family, quantization, sizes):
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = give_kv_scales(make_checkpoint(tmp_path, family=family, **heads | sizes), 0.37, 0.011)
    tokens, ends = random_prompt(68), [66, 68]
    on_cpu = forward.load(folder, quantization=quantization, kv_cache_dtype="fp8")
    expected = forward.logprobs_after_chunks(on_cpu, tokens, ends)

    config, limits = read_config(folder / "config.json", quantization), StepLimits(66, 1, 80)
    kernels = GpuKernels(device, layout_for(config, limits.context, 16, torch.float32, False, fp8=True), limits)
    model = load_model(config, SafetensorsWeights(folder), kernels, limits.context)
    run, pages = kernels.compile(model.forward, kernels.allocate_pool(5).fill_(255)), np.arange(5, dtype=np.int32)
    for start, end, own in zip([0, 66], ends, expected, strict=True):
        logprobs = run(make_batch([Span(tokens[start:end], start, pages, 1)], 16))[0].log_softmax(-1)
        # A number that lies between two codes may be rounded either way.
        torch.testing.assert_close(logprobs.cpu(), own, atol=5e-3, rtol=0)
