from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.steps import graph_sizes
from baton.engine.kv.layout import PageLayout, layout_for
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import load_model, read_config
from baton.engine.ranks import ALONE
from baton.engine.runner.batch import Span, make_batch
from baton.protocol.errors import StartupError
from tests.support.checkpoints import VOCAB_SIZE, make_checkpoint, random_prompt, reference_logprobs
from tests.support.models.forward import page_table
from tests.support.models.fp8 import quantize_checkpoint
from tests.support.models.threads import on_every_rank

# Warming up attends to a page that was never written, and the interpreter remarks on the NaN.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]
PAGE_SIZE, PAGES_EACH, SEQUENCES = 4, 18, 4


class Served:
    """Sequences that advance through a model on the GPU kernels, each step checked against transformers."""

    def __init__(
        self, folder, device, dtype=torch.float32, longest_span=72, sequences=SEQUENCES, ranks=ALONE, reference=None
    ):
        config = read_config(folder / "config.json")
        limits = StepLimits(72, sequences, PAGES_EACH * PAGE_SIZE)
        layout = layout_for(config, limits.context, PAGE_SIZE, dtype, False, ranks.shard.tp_size)
        kernels = GpuKernels(device, layout, limits, ranks)
        model = load_model(config, SafetensorsWeights(folder), kernels, limits.context)
        self.pool = kernels.allocate_pool(SEQUENCES * PAGES_EACH * layout.tables).fill_(torch.nan)
        self.run = kernels.compile(model.forward, self.pool)
        kernels.warm_up()
        shares = np.random.default_rng(0).permutation(len(self.pool)).astype(np.int32).reshape(SEQUENCES, -1)
        self.tables = [page_table(layout, share, limits.context, longest_span) for share in shares]
        self.prompts = [random_prompt(limits.context, seed) for seed in range(SEQUENCES)]
        self.expected = [reference_logprobs(reference or folder, prompt) for prompt in self.prompts]
        self.computed, self.ranks = [0] * SEQUENCES, ranks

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
            if not self.ranks.shard.rank:
                logprobs = logits[:, :VOCAB_SIZE].log_softmax(-1).cpu()
                torch.testing.assert_close(logprobs, torch.stack(expected), atol=1e-3, rtol=0)
        else:
            assert logits is None
        # Neither warming up nor padding has written anything.
        written = {
            (page, position % PAGE_SIZE)
            for table, computed in zip(self.tables, self.computed, strict=True)
            for position in range(computed)
            for page in table[position // PAGE_SIZE]
        }
        assert int((~self.pool.isnan()).sum()) == len(written) * self.pool[0, :, :, :, 0].numel()


def test_chunked_prefill_then_decode_matches_transformers(tiny, device, monkeypatch):
    served = Served(tiny, device)
    served.step((0, 3, False), (1, 1, False))
    served.step((0, 65, True), (2, 1, True), (1, 5, False))
    served.step((1, 1, False))
    monkeypatch.delattr(type(served.run), "without_graphs")
    served.step((0, 1, True), (1, 1, True), (2, 1, True), (3, 1, True))
    served.step((2, 1, True), (0, 1, False), (1, 1, True))  # padded, over what the last step left in the buffer
    served.step((3, 1, True))


def test_gemma_matches_transformers_ten_windows_on(tmp_path, device, monkeypatch):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2, "sliding_window": 3}
    folder = make_checkpoint(tmp_path, family="gemma3", layer_types=["sliding_attention", "full_attention"], **sizes)
    Served(folder, device, sequences=1).step((0, 65, True))  # a long span, in tiles
    served = Served(folder, device, longest_span=16)
    served.step((0, 16, False), (1, 1, True))
    served.step((0, 15, True), (2, 3, False))
    monkeypatch.delattr(type(served.run), "without_graphs")
    served.step((2, 1, True), (0, 1, True), (1, 1, True))  # padded


def test_qwen3_moe_matches_transformers(tmp_path, device):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    Served(make_checkpoint(tmp_path, family="qwen3_moe", **sizes), device, sequences=1).step((0, 3, True))


def test_two_ranks_of_an_fp8_deepseek_match_transformers(tmp_path, device, ranks_as_threads):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    plain = make_checkpoint(tmp_path / "plain", family="deepseek_v3", hidden_size=32, num_experts_per_tok=2, **sizes)
    folder = quantize_checkpoint(plain, tmp_path / "fp8", (16, 16))
    reference_logprobs(plain, [0])  # transformers cannot load on two threads at once

    def serve(ranks):
        served = Served(folder, device, sequences=2, ranks=ranks, reference=plain)
        served.step((0, 2, True), (1, 1, False))
        served.step((0, 65, True), (1, 2, True))
        served.step((1, 1, True), (0, 1, True))

    on_every_rank(2, serve)


def test_gemma_is_refused_in_float16(gemma3, device):
    with pytest.raises(StartupError, match="overflow float16"):
        Served(gemma3, device, torch.float16)


def test_biases_and_tied_embeddings(tmp_path, device):
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_hidden_layers": 1}
    Served(make_checkpoint(tmp_path, **options), device).step((0, 3, True))


@pytest.mark.parametrize(
    ("tokens", "sequences", "largest"), [(8192, 256, 320), (8192, 1, 65), (20, 100, 20), (8192, 4096, 512)]
)
def test_graphs_cover_every_batch_with_little_padding(tokens, sequences, largest):
    sizes = graph_sizes(StepLimits(tokens, sequences, 64))
    assert (sizes[0], sizes[-1]) == (1, largest)
    assert all(0 < gap <= 32 for gap in np.diff(sizes))


def test_a_step_beyond_the_longest_grid_is_refused(device):
    layout = PageLayout(8, 1, 16, 16, torch.float32, False)
    GpuKernels(device, layout, StepLimits(65536, 256, 64))
    with pytest.raises(StartupError, match="lower --max-num-batched-tokens to 6"):
        GpuKernels(device, layout, StepLimits(65536, 1024, 64))
