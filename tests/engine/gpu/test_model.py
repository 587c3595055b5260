from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from engine.batch import Span, make_batch
from engine.config import read_config
from engine.kernels import StepLimits
from engine.kernels.gpu.backend import GpuKernels
from engine.kernels.gpu.graphs import graph_sizes
from engine.layout import PageLayout
from engine.models.llama import Llama
from engine.weights import SafetensorsWeights
from tests.checkpoints import make_checkpoint, random_prompt, reference_logprobs

# Warming up attends to a page that was never written, and the interpreter remarks on the NaN.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]
PAGE_SIZE, PAGES_EACH, SEQUENCES = 4, 12, 4


class Served:
    """Sequences that advance through a Llama on the GPU kernels, each step checked against transformers."""

    def __init__(self, folder, device):
        config = read_config(folder / "config.json")
        limits = StepLimits(48, SEQUENCES, PAGES_EACH * PAGE_SIZE)
        layout = PageLayout(config.kv_heads, config.layers, PAGE_SIZE, config.head_dim, torch.float32, False)
        kernels = GpuKernels(device, layout, limits)
        model = Llama(config, SafetensorsWeights(folder), kernels, limits.context)
        self.pool = kernels.allocate_pool(SEQUENCES * PAGES_EACH).fill_(torch.nan)
        self.run = kernels.compile(model.forward, self.pool)
        self.tables = np.random.default_rng(0).permutation(len(self.pool)).astype(np.int32).reshape(SEQUENCES, -1)
        self.prompts = [random_prompt(limits.context, seed) for seed in range(SEQUENCES)]
        self.expected = [reference_logprobs(folder, prompt) for prompt in self.prompts]
        self.computed = [0] * SEQUENCES

    def step(self, *advances):
        """Each is (sequence, tokens, whether it wants logits)."""
        spans, expected = [], []
        for index, count, wanted in advances:
            start, end = self.computed[index], self.computed[index] + count
            spans.append(Span(self.prompts[index][start:end], start, self.tables[index], wanted))
            expected += [self.expected[index][end - 1]] if wanted else []
            self.computed[index] = end
        with ThreadPoolExecutor(1) as thread:
            logits = thread.submit(self.run, make_batch(spans, PAGE_SIZE)).result()
        if expected:
            torch.testing.assert_close(logits.log_softmax(-1).cpu(), torch.stack(expected), atol=1e-3, rtol=0)
        else:
            assert logits is None
        # Neither warming up nor padding has written anything.
        assert int((~self.pool.isnan()).sum()) == sum(self.computed) * self.pool[0, :, :, :, 0].numel()


def test_chunked_prefill_then_decode_matches_transformers(tiny, device, monkeypatch):
    served = Served(tiny, device)
    served.step((0, 3, False), (1, 1, False))
    served.step((0, 34, True), (2, 1, True), (1, 5, False))
    served.step((1, 1, False))
    monkeypatch.delattr(type(served.run), "without_graphs")
    served.step((0, 1, True), (1, 1, True), (2, 1, True), (3, 1, True))
    served.step((2, 1, True), (0, 1, False), (1, 1, True))  # padded, over what the last step left in the buffer
    served.step((3, 1, True))


def test_biases_and_tied_embeddings(tmp_path, device):
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_hidden_layers": 1}
    Served(make_checkpoint(tmp_path, **options), device).step((0, 3, True))


@pytest.mark.parametrize(
    ("tokens", "sequences", "largest"), [(8192, 256, 256), (8192, 1, 1), (20, 100, 20), (8192, 4096, 512)]
)
def test_graphs_cover_every_batch_with_little_padding(tokens, sequences, largest):
    sizes = graph_sizes(StepLimits(tokens, sequences, 64))
    assert (sizes[0], sizes[-1]) == (1, largest)
    assert all(0 < gap <= 32 for gap in np.diff(sizes))
