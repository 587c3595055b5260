"""Inputs for the GPU kernels and plain torch's answers to them, for gpu_check.py and the tests alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import gelu, linear, rms_norm, silu

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kernels.gpu.sampler import GpuSampler
from baton.engine.kernels.sampling import Penalties, SamplingParameters, SamplingWork
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import ModelConfig, Rope
from baton.engine.loading.weights import Weights
from baton.engine.models.rope import rope_table
from baton.engine.runner.batch import Span, make_batch

LLAMA_8B = ModelConfig(128256, 4096, 14336, 32, 32, 8, 128, 131072, Rope("llama3", 5e5, 8, 1, 4, 8192), 1e-5)
GEMMA_4B = ModelConfig(
    *(262208, 2560, 10240, 34, 8, 4, 256, 131072, Rope("linear", 1e6, 8)),
    tied_embeddings=True,
    family="gemma3",
    window=1024,
    window_layers=tuple(layer for layer in range(34) if layer % 6 != 5),
    window_rope=Rope("default", 1e4),
    score_divisor=256,
)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""Of `row_error`, for one kernel. TF32 would give about 3e-4."""


def row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst row's relative error. NaN, if there is one, so test it with `<`."""
    return float(((got.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)).max())


def rotated(x: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    """RoPE on [tokens, heads, head_dim], given those tokens' rows of the table."""
    (first, second), (cos, sin) = x.chunk(2, -1), rope[:, None].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int) -> torch.Tensor:
    """Causal attention on [tokens, heads, head_dim], where the queries are those of the last tokens."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * keys.shape[2] ** -0.5
    positions = torch.arange(len(keys), device=keys.device)
    ages = positions[-len(queries) :, None] - positions
    unseen = (ages < 0) | (ages >= (window or len(keys)))
    return torch.einsum("hgqk,khd->qhgd", scores.masked_fill(unseen, -torch.inf).softmax(-1), values).flatten(1)


class PagedCase:
    """Spans, given as (start, tokens), over shuffled pages of a pool that is NaN but for the KV that they see.

    That KV is in the last layer of the last table.
    """

    def __init__(
        self, device: torch.device, layout: PageLayout, heads: int, spans: Sequence[tuple[int, int]], skip: int = 0
    ) -> None:
        """The pool begins with `skip` more pages, which are never touched."""
        layout = replace(layout, places={}, group=heads // layout.kv_heads)
        self.layout, self.heads, self.layer = layout, heads, layout.tables * layout.layers - 1
        counts = [layout.pages_for(start + tokens) for start, tokens in spans]
        shuffled = skip + 1 + np.random.default_rng(0).permutation(sum(counts) * layout.tables).astype(np.int32)
        tables = np.split(shuffled.reshape(-1, layout.tables), np.cumsum(counts)[:-1])
        self.spans = [Span([0] * n, start, pages, True) for (start, n), pages in zip(spans, tables, strict=True)]
        self.batch = make_batch(self.spans, layout.page_size)
        rows, context = len(self.batch.tokens), max(map(sum, spans))
        self._limits = StepLimits(rows, len(spans), context)
        self.kernels = GpuKernels(device, layout, self._limits)
        self.pool = self.kernels.allocate_pool(skip + 1 + len(shuffled))
        self.used_pool = self.pool[skip:].fill_(torch.nan)
        self.kernels.bind(self.pool, self.kernels.planner.upload(self.batch))
        self.rope = self.kernels.vector(rope_table(LLAMA_8B.rope, layout.head_dim, context))

        generator = torch.Generator(device).manual_seed(0)
        options = {"generator": generator, "device": device, "dtype": layout.dtype}
        parts = layout.shape[2]
        self.qkv = torch.randn(rows, (heads + parts * layout.kv_heads) * layout.head_dim, **options)
        for span in self.spans:
            shape = (len(self._places(span)[0]), layout.kv_heads, parts, layout.head_dim)
            self.pool[self._places(span)] = torch.randn(shape, **options)

    def use(self, table: LaunchTable) -> None:
        """Launches with these parameters from now on."""
        self.kernels = GpuKernels(self.pool.device, self.layout, self._limits, launch_table=table)
        self.kernels.bind(self.pool, self.kernels.planner.upload(self.batch))

    def attend(self) -> torch.Tensor:
        return self.kernels.attend(self.qkv, self.layer)

    def context(self, span: Span) -> tuple[torch.Tensor, ...]:
        """A span's keys and values from the first that it sees, as [tokens, kv_heads, head_dim]."""
        return self.pool[self._places(span)].unbind(2)

    def parts(self) -> tuple[torch.Tensor, ...]:
        """The queries, keys and values in `qkv`, as [rows, heads, head_dim]."""
        by_head = self.qkv.unflatten(1, (-1, self.layout.head_dim))
        return by_head.split([self.heads, self.layout.kv_heads, self.layout.kv_heads], 1)

    def attention_error(self) -> float:
        queries = self.parts()[0].double().split([len(span.tokens) for span in self.spans])
        expected = [
            attention(own, *(part.double() for part in self.context(span)), self.layout.window)
            for own, span in zip(queries, self.spans, strict=True)
        ]
        return row_error(self.attend(), torch.cat(expected))

    def write_error(self) -> float:
        """Infinite if anything else in the pool changed. This uses the case up."""
        queries, keys, values = (part.to(torch.float64) for part in self.parts())
        rope = self.rope[self.batch.positions.tolist()]
        expected = torch.cat([rotated(queries, rope), rotated(keys, rope), values], 1)
        self.used_pool.fill_(torch.nan)
        self.kernels.store_kv(self.qkv, self.layer, self.rope)
        if self.numbers_in_pool() != keys.numel() + values.numel():
            return torch.inf
        written = torch.cat([torch.cat(self.context(span), 1)[-len(span.tokens) :] for span in self.spans])
        return row_error(torch.cat([self.parts()[0], written], 1), expected)

    def numbers_in_pool(self) -> int:
        return sum(int((~pages.isnan()).sum()) for pages in self.used_pool.split(64))

    def _places(self, span: Span) -> tuple[torch.Tensor, slice, int, slice, torch.Tensor]:
        first = max(0, span.start + 1 - self.layout.window) if self.layout.window else 0
        positions = torch.arange(first, span.start + len(span.tokens))
        pages = torch.from_numpy(span.pages).long()[positions // self.layout.page_size, -1]
        return pages, slice(None), self.layout.layers - 1, slice(None), positions % self.layout.page_size


def plain_logits(
    config: ModelConfig, weights: Weights, tokens: list[int], rows: slice, dtype: torch.dtype
) -> torch.Tensor:
    """A Llama or a Gemma 3 without biases, pages or Triton. It holds one matrix at a time."""
    gemma = config.family == "gemma3"

    def project(x: torch.Tensor, name: str, outputs: int) -> torch.Tensor:
        return linear(x, weights.get(f"{name}.weight", outputs, x.shape[1]).to(dtype))

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = weights.get(f"{name}.weight", x.shape[-1]) + gemma
        return rms_norm(x.float(), weight.shape, weight, config.norm_eps).to(dtype)

    sizes = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    hidden = weights.get("model.embed_tokens.weight", config.vocab_size, config.hidden)[tokens].to(dtype)
    hidden *= torch.tensor(config.hidden**0.5 if gemma else 1, dtype=dtype)
    for index in range(config.layers):
        layer, window = f"model.layers.{index}", config.window * (index in config.window_layers)
        rope = rope_table(config.rope_of(index), config.head_dim, len(tokens)).to(hidden.device)
        x = norm(hidden, f"{layer}.input_layernorm")
        q, k, v = (
            project(x, f"{layer}.self_attn.{name}_proj", heads * config.head_dim).unflatten(1, (heads, -1))
            for name, heads in sizes.items()
        )
        if gemma:
            q = norm(q, f"{layer}.self_attn.q_norm") * (config.head_dim / config.score_divisor) ** 0.5
            k = norm(k, f"{layer}.self_attn.k_norm")
        attended = attention(rotated(q, rope), rotated(k, rope), v, window)
        x = project(attended, f"{layer}.self_attn.o_proj", config.hidden)
        hidden += norm(x, f"{layer}.post_attention_layernorm") if gemma else x
        x = norm(hidden, f"{layer}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm")
        gate, up = (project(x, f"{layer}.mlp.{name}_proj", config.intermediate) for name in ("gate", "up"))
        gate = gelu(gate, approximate="tanh") if gemma else silu(gate)
        x = project(gate * up, f"{layer}.mlp.down_proj", config.hidden)
        hidden += norm(x, f"{layer}.post_feedforward_layernorm") if gemma else x
    head = "model.embed_tokens" if config.tied_embeddings else "lm_head"
    return project(norm(hidden[rows], "model.norm"), head, config.vocab_size).float()


def random_parameters(rows: int) -> SamplingParameters:
    """Each setting on in about half of the rows."""
    generator = np.random.default_rng(rows)
    return SamplingParameters(
        temperature=generator.choice(np.array([0, 0.5, 1, 1, 2], np.float32), rows),
        top_k=generator.choice(np.array([0, 0, 3, 40], np.int32), rows),
        top_p=generator.choice(np.array([1, 1, 0.3, 0.9], np.float32), rows),
        min_p=generator.choice(np.array([0, 0, 0.01, 0.2], np.float32), rows),
        keys=generator.integers(2**64, size=rows, dtype=np.uint64),
    )


def random_penalties(rows: int, longest_draft: int) -> Penalties:
    """For every row, last first, with counts in two slots."""
    random = np.random.default_rng(rows)
    return Penalties(
        rows=np.arange(rows)[::-1].copy(),
        slots=random.integers(0, 2, rows),
        repetition=random.uniform(0.5, 2, rows).astype(np.float32),
        frequency=random.uniform(-2, 2, rows),
        presence=random.uniform(-2, 2, rows),
        drafts=random.integers(-1, 4, (rows, longest_draft), np.int32),
    )


def sampling_work(parameters: SamplingParameters, **more: object) -> SamplingWork:
    return SamplingWork(np.zeros(0, np.intp), 0, None, None, None, {}, parameters)._replace(**more)


def sampled_on(device: torch.device, logits: torch.Tensor, work: SamplingWork) -> list[int]:
    own = logits.to(device, copy=True)
    sampled = torch.zeros(len(logits), dtype=torch.int32, device=device)
    GpuSampler(own, sampled, 1).sample(own, work)
    return sampled.tolist()


def expected_sample(logits: torch.Tensor, parameters: SamplingParameters, row: int) -> int:
    """`SamplingParameters` by its definition, with a sort."""
    temperature, top_k, top_p, min_p, key = (column[row].item() for column in parameters)
    scores = logits[row].double().cpu().numpy()
    if temperature == 0:
        return int(scores.argmax())
    weights = np.exp((scores - scores.max()) / temperature)
    ranked = np.sort(weights)[::-1]
    ranked = ranked[ranked >= ranked[top_k - 1]]
    sums = ranked.cumsum()
    floor = max(min_p, ranked[np.searchsorted(sums, top_p * sums[-1])])
    noise = np.arange(len(scores), dtype=np.uint32)
    for half in (key & 0xFFFFFFFF, key >> 32):
        noise ^= half
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            noise = (noise ^ (noise >> shift)) * factor
    return int((weights * (weights >= floor) / -np.log(((noise >> 9) + 0.5) / 2**23)).argmax())


def expected_checksums(page: memoryview, heads: int) -> bytes:
    """One page's `Kernels.checksums` by their definition."""
    words = np.frombuffer(page, np.uint64).reshape(heads, -1)
    keyed = words ^ (np.arange(1, words.shape[1] + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15)
    return bytes(((keyed & 0xFFFFFFFF) * (keyed >> 32) + ((words << 32) | (words >> 32))).sum(1).data)
