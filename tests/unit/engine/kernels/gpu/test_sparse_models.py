"""Sparse models on the GPU kernels, step by step beside the CPU's, and against transformers."""

import numpy as np
import pytest
import torch

from baton.engine.cores import CoreShare
from baton.engine.kernels import StepLimits
from baton.engine.kernels.cpu.backend import CpuKernels
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.kv.layout import layout_for
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import load_model, read_config
from baton.engine.runner.batch import BufferLease, Span, make_batch, scratch_rows
from tests.support.checkpoints import VOCAB_SIZE, make_checkpoint, random_prompt, reference_logprobs

pytestmark = pytest.mark.slow
PAGE_SIZE, TOP_K, LIMITS = 4, 4, StepLimits(64, 4, 32)
SMALL = {"num_attention_heads": 1, "num_key_value_heads": 1, "index_topk": TOP_K, "first_k_dense_replace": 2}
LAYERS = {
    "deepseek_v32": {"num_hidden_layers": 1},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2},
}
PAGES = np.random.default_rng(0).permutation(24).astype(np.int32).reshape(3, 8)
TEXTS = [random_prompt(LIMITS.context, seed) for seed in range(3)]


class Backend:
    def __init__(self, folder, kernels, layout, sizes):
        model = load_model(read_config(folder / "config.json"), SafetensorsWeights(folder), kernels, LIMITS.context)
        self.pool, self.buffers = kernels.allocate_pool(PAGES.size + 1).fill_(torch.nan), None
        if sizes:
            self.pool = self.pool.cpu().pin_memory() if self.pool.is_cuda else self.pool
            self.buffers = DeviceBuffers(sizes, layout, self.pool, kernels.device)
            for tensor in (self.buffers.latents, self.buffers.index_keys):
                tensor.fill_(torch.nan)
            for tensor in (self.buffers.held, self.buffers.order):
                tensor.fill_(1)
        self.run = kernels.compile(model.forward, self.pool, self.buffers)
        kernels.warm_up()

    def step(self, lease, *advances):
        """Each is (sequence, start, tokens)."""
        spans, scratch = [], 0
        for index, start, tokens in advances:
            room = BufferLease(index, lease, scratch) if self.buffers else None
            spans.append(Span(tokens, start, PAGES[index], len(tokens), room))
            scratch += scratch_rows(start, len(tokens), TOP_K)
        batch = make_batch(spans, PAGE_SIZE)
        if self.buffers:
            self.buffers.prepare(batch)
        return self.run(batch)[:, :VOCAB_SIZE].log_softmax(-1).cpu()

    def state(self):
        return [getattr(self.buffers, name).tolist() for name in ("held", "order", "tally") if self.buffers]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("deepseek_v32", None), ("deepseek_v32", Sizes(TOP_K, 3, 4, 64)), ("glm_moe_dsa", Sizes(TOP_K, 3, 7, 64, True))],
    ids=["plain", "hisparse-host-keys", "hisparse-device-keys"],
)
def test_prefill_drafts_and_padded_decode_match_the_cpu_and_transformers(tmp_path, device, monkeypatch, family, sizes):
    folder = make_checkpoint(tmp_path, family=family, **SMALL, **LAYERS[family])
    layout = layout_for(read_config(folder / "config.json"), LIMITS.context, PAGE_SIZE, torch.float32, False)
    cpu = Backend(folder, CpuKernels(layout, LIMITS, CoreShare(1)), layout, sizes)
    gpu = Backend(folder, GpuKernels(device, layout, LIMITS), layout, sizes)
    assert gpu.pool.isnan().all() and gpu.state() == cpu.state()  # warming up wrote nothing
    assert not sizes or (gpu.buffers.latents.isnan().all() and gpu.buffers.index_keys.isnan().all())
    cpu.step(0, *((index, 0, TEXTS[index][:18]) for index in (0, 1)))
    gpu.pool.copy_(cpu.pool)  # as a hand-off does
    if sizes:
        cpu.buffers.tally.zero_()
    expected = [reference_logprobs(folder, text) for text in TEXTS]

    def step(*spans, rejected=()):
        """Each is (sequence, start, end). The last also has a draft that is `rejected`."""
        advances = [(index, start, TEXTS[index][start:end]) for index, start, end in spans]
        advances[-1][2].extend(rejected)
        logprobs, wanted = gpu.step(1, *advances), torch.cat([expected[i][start:end] for i, start, end in spans])
        torch.testing.assert_close(logprobs[: len(wanted)], wanted, atol=1e-3, rtol=0)
        torch.testing.assert_close(logprobs, cpu.step(1, *advances), atol=1e-3, rtol=0)
        torch.testing.assert_close(gpu.pool.cpu(), cpu.pool, atol=1e-3, rtol=0, equal_nan=True)
        assert gpu.state() == cpu.state()

    step((2, 0, 5), (1, 18, 19), (0, 18, 19), rejected=[5, 6])
    monkeypatch.delattr(type(gpu.run), "without_graphs")
    step((0, 19, 20), (2, 5, 6), (1, 19, 20))  # the padding's room is sequence 0's
    step((0, 19, 20))  # again, so the buffer must forget
