"""Compile the attention and expert kernels for a card, with its defaults, and print what came of them as JSON.

    python -m tests.slow.compilers.compile_for_card CAPABILITY "DTYPE MODEL [PARAMETER=VALUE]" ...

MODEL is a key of `MODELS`. A launch parameter that is given replaces every kernel's default.
"""

import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from baton.engine.kernels import RouterWeights, StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.experts import most_small_rows
from baton.engine.kernels.gpu.launch_configs import Card
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kernels.gpu.plan import SHORT_SPAN
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.kv.layout import layout_for
from baton.engine.runner.batch import Span, make_batch
from benchmarks.gpu.cases import GEMMA_4B, LLAMA_8B
from benchmarks.gpu.deepseek_cases import DEEPSEEK_RANK, QWEN_30B
from benchmarks.gpu.layered_cases import PUBLISHED, LayeredCase
from benchmarks.gpu.sparse_cases import DEEPSEEK_V32_RANK
from benchmarks.packed_weights import random_weight
from tests.slow.compilers.compile_for_sm90 import compile_launches
from tests.slow.compilers.machine_code import describe

ROWS = SHORT_SPAN + 2


def bound_kernels(config, dtype, table, fp8=False):
    """On a step of a short and a long span."""
    layout = layout_for(config, config.context, 16, dtype, False, fp8=fp8)
    kernels = GpuKernels(torch.device("cpu"), layout, StepLimits(ROWS, 2, 4096), launch_table=table)
    pages = np.zeros((8, layout.tables), np.int32)
    batch = make_batch([Span([0] * count, 7, pages, True) for count in (1, ROWS - 1)], layout.page_size)
    kernels.bind(kernels.allocate_pool(2), kernels.planner.upload(batch))
    return kernels


def paged(config, dtype, table, fp8=False):
    kernels = bound_kernels(config, dtype, table, fp8)
    qkv = torch.empty(ROWS, (config.heads + 2 * config.kv_heads) * config.head_dim, dtype=dtype)
    for layer in range(config.layers):
        kernels.attend(qkv, layer)


def latent(config, dtype, table, fp8=False):
    kernels, sizes, heads = bound_kernels(config, dtype, table, fp8), config.latent, config.heads
    zeros = partial(torch.zeros, dtype=dtype)
    widths = heads * sizes.plain_dim, heads * sizes.rotary_dim
    queries = kernels.split(zeros(ROWS, sum(widths)), *widths)
    ups = zeros(heads, sizes.rank, sizes.plain_dim), zeros(heads, sizes.value_dim, sizes.rank)
    indices = None
    if indexer := config.indexer:
        indices = kernels.top_k_indices(zeros(ROWS, indexer.heads * indexer.dim), zeros(ROWS, indexer.heads), 0)
    kernels.attend_latent(*queries, *ups, 0, 0.135, indices)
    if indexer:
        pool = kernels._pool
        buffers = DeviceBuffers(Sizes(indexer.top_k, 1, 4096, 0, True), kernels._layout, pool, pool.device)
        kernels.bind(pool, kernels._plan, buffers)
        kernels.attend_latent(*queries, *ups, 0, 0.135, indices)


def experts(config, dtype, table):
    kernels, sizes, hidden = bound_kernels(config, dtype, table), config.experts, config.hidden
    router = kernels.router(
        sizes, RouterWeights(torch.zeros(sizes.count, hidden), torch.zeros(sizes.count) if sizes.sigmoid else None)
    )
    # Never touched, so they cost only address space.
    gate_up = kernels.stack(2 * sizes.intermediate, hidden, [[]] * sizes.count)
    down = kernels.stack(hidden, sizes.intermediate, [[]] * sizes.count)
    for rows in (1, most_small_rows(sizes) + 1):
        kernels.mix_experts(torch.zeros(rows, hidden, dtype=dtype), router, gate_up, down)


def packed(dtype, table):
    kernels = bound_kernels(LLAMA_8B, dtype, table)
    for kind in ("fp8 in blocks", "int4 with zero points", "nvfp4"):
        matrix = kernels.matrix(256, 4096, random_weight(kind, 256, 4096))
        for rows in (1, ROWS):
            kernels.linear(torch.zeros(rows, 4096, dtype=dtype), matrix)
    router = kernels.router(QWEN_30B.experts, RouterWeights(torch.zeros(128, 256)))
    stacks = [kernels.stack(n, 256, [random_weight("fp8 by channel", 8, 256)] * 128) for n in (512, 256)]
    kernels.mix_experts(torch.zeros(1, 256, dtype=dtype), router, *stacks)


def layered(config, dtype, table):
    """The card check's own case. No kernel runs, so its errors mean nothing."""
    config = replace(config, experts=config.experts and replace(config.experts, count=config.experts.chosen))
    LayeredCase(torch.device("cpu"), config, dtype, [1, ROWS], table=table).errors()


MODELS = {
    **{config.family: partial(layered, config) for config in PUBLISHED},
    "packed": packed,
    "llama_fp8_kv": partial(paged, LLAMA_8B, fp8=True),
    "latent_fp8_kv": partial(latent, DEEPSEEK_RANK, fp8=True),
    "llama": partial(paged, LLAMA_8B),
    "small_qwen": partial(paged, replace(LLAMA_8B, heads=14, kv_heads=2, head_dim=64)),
    "gemma": partial(paged, GEMMA_4B),
    "latent": partial(latent, DEEPSEEK_RANK),
    "sparse": partial(latent, DEEPSEEK_V32_RANK),
    "deepseek_experts": partial(experts, DEEPSEEK_RANK),
    "qwen_experts": partial(experts, QWEN_30B),
}


def changed_defaults(card, changes):
    class Table(LaunchTable):
        def __getitem__(self, problem):
            return problem.default._replace(**{name: int(value) for name, value in changes})

    return Table(card)


def report(compiled, card, build):
    dtype, model, *changes = build.split()
    compiled.clear()
    MODELS[model](getattr(torch, dtype), changed_defaults(card, [change.split("=") for change in changes]))
    return [describe(kernel) for kernel in compiled.values()]


if __name__ == "__main__":
    target = Card("compiler", int(sys.argv[1]))
    launched = compile_launches(target.capability)
    print(json.dumps({build: report(launched, target, build) for build in sys.argv[2:]}))
