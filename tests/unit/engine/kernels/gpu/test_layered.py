"""The Triton kernels of families whose layers differ from each other."""

from functools import partial

import pytest
import torch

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.launch_configs import LaunchConfig, prefill_problem
from baton.engine.kernels.gpu.launch_table import LaunchTable, card_of
from baton.engine.kv.layout import layout_for
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import load_model, read_config
from baton.engine.ranks import ALONE
from baton.engine.runner.batch import Span, make_batch
from benchmarks.gpu.cases import TOLERANCES
from benchmarks.gpu.layered_cases import GEMMA4_26B, PUBLISHED, LayeredCase, shrunk
from tests.support.checkpoints import VOCAB_SIZE, make_checkpoint, random_prompt, reference_logprobs
from tests.support.models.forward import load, logprobs_after_chunks
from tests.support.models.threads import on_every_rank

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]
SMALL = {"num_attention_heads": 4, "hidden_size": 24, "intermediate_size": 20}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("config", PUBLISHED, ids=lambda config: config.family)
def test_each_kernel_matches_plain_torch(device, config, dtype):
    errors = LayeredCase(device, shrunk(config), dtype, [1, 3, 16, 17, 18, 85, 96, 97]).errors()
    assert all(error < TOLERANCES[dtype] for error in errors.values()), errors


def test_layers_with_larger_heads_take_a_tile_in_parts(device):
    config = shrunk(GEMMA4_26B)
    layout, card = layout_for(config, 200, 16, torch.float32, False), card_of(device)
    rows = {prefill_problem(card, layout).name: 16, prefill_problem(card, layout.of_table(1)).name: 64}
    table = LaunchTable(card, {name: LaunchConfig(height, 16, 4, 2) for name, height in rows.items()})
    case = LayeredCase(device, config, torch.float32, [5, 90], table=table)
    assert case.kernels._attention.tiling.tile_rows == 64
    assert all(error < TOLERANCES[torch.float32] for error in case.errors().values())


def logprobs(folder, device, steps, ranks, quantization=None):
    """Each step has spans of (sequence, start, tokens). Returns each span's last row."""
    config = read_config(folder / "config.json", quantization)
    layout = layout_for(config, 48, 8, torch.float32, False, ranks.shard.tp_size)
    kernels = GpuKernels(device, layout, StepLimits(32, 2, 48), ranks)
    model = load_model(config, SafetensorsWeights(folder), kernels, 48)
    pool = kernels.allocate_pool(2 * (6 * layout.tables + layout.frame_pages)).fill_(torch.nan)
    run = kernels.compile(model.forward, pool)
    owned = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0)).view(2, -1)
    tables, frames = owned.split([6 * layout.tables, layout.frame_pages], 1)
    pool[frames.flatten()] = 0
    tables, frames = tables.view(2, 6, -1).int().numpy(), frames.reshape(2, 2, layout.frame_pages // 2).int().numpy()
    results = []
    for step in steps:
        spans = [
            Span(tokens, start, tables[i], 1, frames=frames[i] if layout.frame else None) for i, start, tokens in step
        ]
        logits = run(make_batch(spans, 8))
        results += [] if logits is None else list(logits[:, :VOCAB_SIZE].log_softmax(-1).cpu())
    return results


@pytest.mark.parametrize(
    ("family", "changes", "tp_size"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}, 1),
        ("nemotron_h", {"hybrid_override_pattern": "ME*"}, 1),
        (
            "gemma4_moe",
            {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2, "num_key_value_heads": 4},
            1,
        ),
        ("gpt_oss", {"num_hidden_layers": 2}, 1),
        ("minimax_m2", {"num_hidden_layers": 1}, 2),
    ],
)
def test_a_model_matches_transformers_through_mixed_steps_and_a_rejected_draft(
    tmp_path, device, family, changes, tp_size, request
):
    folder = make_checkpoint(tmp_path, family=family, **SMALL | changes)
    a, b = random_prompt(40), random_prompt(40, 1)
    steps = [[(0, 0, a[:5]), (1, 0, b[:22])], [(1, 22, b[22:23] + a[:7])], [(0, 5, a[5:29]), (1, 23, b[23:24])]]
    steps.append([(1, 24, b[24:25])])
    work = partial(logprobs, folder, device, steps)
    if tp_size > 1:
        request.getfixturevalue("ranks_as_threads")
    results = on_every_rank(tp_size, work)[0] if tp_size > 1 else work(ALONE)
    of_a, of_b = reference_logprobs(folder, a), reference_logprobs(folder, b)
    del results[2]
    torch.testing.assert_close(results, [of_a[4], of_b[21], of_a[28], of_b[23], of_b[24]], atol=1e-3, rtol=0)


def test_packed_experts_with_biases_match_the_cpus(tmp_path, device):
    folder, tokens = make_checkpoint(tmp_path, family="gpt_oss", num_hidden_layers=1, **SMALL), random_prompt(9)
    expected = logprobs_after_chunks(load(folder, quantization="int8"), tokens, [9])
    torch.testing.assert_close(
        logprobs(folder, device, [[(0, 0, tokens)]], ALONE, "int8"), list(expected), atol=1e-3, rtol=0
    )
