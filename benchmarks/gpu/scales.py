"""The sizes at which gpu_suite.py checks and times: those for a card, and those for Triton's interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from baton.engine.loading.config import Indexer, Latent, ModelConfig
from baton.engine.settings import EngineSettings
from benchmarks.gpu.cases import GEMMA_4B, LLAMA_8B
from benchmarks.gpu.deepseek_cases import DEEPSEEK_RANK, QWEN_30B, with_experts
from benchmarks.gpu.layered_cases import PUBLISHED, shrunk
from benchmarks.gpu.sparse_cases import DEEPSEEK_V32_RANK


@dataclass(frozen=True)
class Scale:
    config: ModelConfig
    dtype: torch.dtype
    gemma: ModelConfig
    gemma_dtype: torch.dtype
    deepseek: ModelConfig
    qwen_moe: ModelConfig
    sparse: ModelConfig
    sparse_dtypes: list[torch.dtype]
    layered: Sequence[ModelConfig]
    layered_ends: list[int]
    """Their sequences go through the kernels in chunks that end here."""
    settings: EngineSettings
    checked_spans: list[tuple[int, int]]
    """(start, tokens)"""
    checked_sparse_spans: list[tuple[int, int]]
    checked_prompt: int
    checked_expert_rows: int
    packed_forms: list[str]
    skipped_elements: int
    """How far into the pool the checked pages lie."""
    prefills: list[int]
    decodes: list[tuple[int, int]]
    """(sequences, context)"""
    sparse_steps: list[tuple[int, int, int]]
    """(sequences, start, tokens)"""
    moved_pages: int
    repeats: int


FULL = Scale(
    config=LLAMA_8B,
    dtype=torch.bfloat16,
    # Few layers, or random weights would let rounding grow until any result passed.
    gemma=replace(GEMMA_4B, layers=5, window_layers=(0, 2, 3), score_divisor=1024),
    gemma_dtype=torch.bfloat16,
    deepseek=with_experts(replace(DEEPSEEK_RANK, layers=2), layers=(1,)),
    qwen_moe=QWEN_30B,
    sparse=replace(
        DEEPSEEK_V32_RANK, layers=2, experts=None, indexer=replace(DEEPSEEK_V32_RANK.indexer, layers=(0, 1))
    ),
    sparse_dtypes=[torch.float32, torch.float16, torch.bfloat16],
    layered=PUBLISHED,
    layered_ends=[1, 5, 16, 17, 700, 701, 1200, 1203],
    settings=EngineSettings(max_model_len=32768),
    checked_spans=[(0, 1), (8999, 1), (0, 700), (1000, 1), (1501, 300), (5, 2)],
    checked_sparse_spans=[(0, 1), (163_839, 1), (1800, 700), (9000, 1), (30_000, 4), (5, 2)],
    checked_prompt=600,
    checked_expert_rows=1100,
    packed_forms=["fp8 by channel", "fp8 in blocks", "int4 with zero points", "nvfp4"],
    skipped_elements=2**31,
    prefills=[512, 2048, 8192],
    decodes=[(1, 1024), (1, 32768), (32, 4096), (256, 512)],
    sparse_steps=[(1, 163_839, 1), (32, 32_767, 1), (256, 8191, 1), (32, 32_764, 4), (1, 0, 8192), (1, 155_648, 8192)],
    moved_pages=128,
    repeats=10,
)
_TINY_SIZES = {"vocab_size": 300, "hidden": 32, "intermediate": 48, "heads": 2, "kv_heads": 1, "head_dim": 16}
_TINY_EXPERTS = {"count": 4, "chosen": 2, "intermediate": 8, "layers": (0,)}
TINY = Scale(
    config=replace(LLAMA_8B, layers=1, **_TINY_SIZES),
    dtype=torch.float16,
    gemma=replace(GEMMA_4B, layers=2, window=2, window_layers=(0,), score_divisor=20, **_TINY_SIZES),
    gemma_dtype=torch.float32,
    deepseek=with_experts(
        replace(DEEPSEEK_RANK, layers=1, latent=Latent(12, 8, 6, 4, 6, True), **_TINY_SIZES | {"heads": 1}),
        groups=2,
        open_groups=1,
        **_TINY_EXPERTS,
    ),
    qwen_moe=with_experts(replace(QWEN_30B, **_TINY_SIZES), **_TINY_EXPERTS),
    sparse=replace(
        DEEPSEEK_V32_RANK,
        layers=1,
        experts=None,
        latent=Latent(12, 8, 6, 4, 6, True),
        indexer=Indexer(3, 8, 2, False, (0,)),
        **_TINY_SIZES | {"heads": 1},
    ),
    sparse_dtypes=[torch.bfloat16],
    layered=list(map(shrunk, PUBLISHED)),
    layered_ends=[17, 18],
    settings=EngineSettings(max_model_len=64, max_num_seqs=4, kv_cache_tokens=128),
    checked_spans=[(20, 1), (3, 5), (1, 65)],
    checked_sparse_spans=[(20, 2)],
    checked_prompt=8,
    checked_expert_rows=2,
    packed_forms=["int8 by channel"],
    skipped_elements=0,
    prefills=[4],
    decodes=[(2, 20)],
    sparse_steps=[(1, 9, 1)],
    moved_pages=2,
    repeats=1,
)
