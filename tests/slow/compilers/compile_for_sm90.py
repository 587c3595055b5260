"""Drive `GpuKernels` with every launch compiled for an H100 instead of run, and print the kernels as JSON.

A program of its own, since a process that has imported Triton for the interpreter cannot compile. Going through
the real launches gives the constants and the alignments that a server would compile with.

    python -m tests.slow.compilers.compile_for_sm90 "DTYPE HEADS KV_HEADS HEAD_DIM PAGE_SIZE [WINDOW]" ...

With a window, the layers are those of a Gemma 3. "DTYPE deepseek" is one of 8 ranks of DeepSeek V3.2 under
HiSparse. It also launches what it would without HiSparse, and V3's dense attention.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.engine.kernels import RouterWeights, StepLimits
from baton.engine.kernels.gpu import rowwise
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.experts import route
from baton.engine.kernels.gpu.finding import find_in_pool
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.hisparse.sizes import Sizes
from baton.engine.kv.layout import PageLayout, layout_for
from baton.engine.loading.config import Kv
from baton.engine.runner.batch import Span, make_batch
from benchmarks.gpu.cases import GEMMA_4B, LLAMA_8B, random_parameters, sampling_work
from benchmarks.gpu.deepseek_cases import QWEN_30B
from benchmarks.gpu.sparse_cases import DEEPSEEK_V32_RANK


def compile_launches(capability=90):
    """Returns a dict that fills with the distinct kernels that launches ask for."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.run = compile_only
    # No value is read here, and a CPU is slow at 16-bit products.
    torch.bmm = lambda a, b, out=None: a.new_empty(*a.shape[:2], b.shape[2]) if out is None else out
    triton.runtime.cache.triton_key = lambda: triton.__version__  # it would hash all of Triton, to name the cache
    return compiled


def dense(dtype, heads, kv_heads, head_dim, page_size, window=0):
    config = GEMMA_4B if window else LLAMA_8B
    layout = PageLayout(kv_heads, config.layers, page_size, head_dim, dtype, False, group=heads // kv_heads)
    layout = layout.holding(
        {i: Kv(kv_heads, head_dim, window * (i in config.window_layers)) for i in range(config.layers)}
    )
    kernels = GpuKernels(torch.device("cpu"), layout, StepLimits(1024, 32, 1024))
    table = kernels.matrix(1, config.hidden, [torch.zeros(1, config.hidden)])
    norm, rope = kernels.vector(torch.zeros(config.hidden)), kernels.vector(torch.zeros(512, head_dim))

    def forward(with_logits):
        """A model's kernels without its matrix products, which are not Triton's."""
        hidden = kernels.rms_norm(kernels.embed(table, 1), norm, config.norm_eps)
        qkv = hidden.new_empty(len(hidden), (heads + 2 * kv_heads) * head_dim)
        rowwise.gate(hidden.new_empty(len(hidden), 2 * config.intermediate), "gelu_tanh" if window else "silu")
        if window:
            kernels.norm_heads(qkv, torch.zeros((heads + kv_heads) * head_dim), config.norm_eps, 0)
            kernels.add_rms_norm(torch.empty_like(hidden), hidden, norm, config.norm_eps)
        for layer in range(config.layers):
            kernels.store_kv(qkv, layer, rope)
            kernels.attend(qkv, layer)
        return hidden.new_empty(len(kernels.logit_rows(hidden)), config.vocab_size)

    return kernels, layout, forward


def deepseek(dtype):
    config, sizes, indexer = DEEPSEEK_V32_RANK, DEEPSEEK_V32_RANK.latent, DEEPSEEK_V32_RANK.indexer
    layout = layout_for(config, config.context, 16, dtype, False)
    kernels = GpuKernels(torch.device("cpu"), layout, StepLimits(1024, 32, config.context))
    table, rope = kernels.matrix(1, config.hidden, [torch.zeros(1, config.hidden)]), torch.zeros(512, sizes.rotary_dim)
    router = kernels.router(config.experts, RouterWeights(torch.zeros(256, config.hidden), torch.zeros(256)))
    key_up = kernels.stack(sizes.rank, sizes.plain_dim, [[]] * config.heads)
    value_up = kernels.stack(sizes.value_dim, sizes.rank, [[]] * config.heads)
    softmax = kernels.router(QWEN_30B.experts, RouterWeights(torch.zeros(128, config.hidden)))
    # Never touched, so they cost only address space.
    stacks = kernels.stack(512, config.hidden, [[]] * 256), kernels.stack(config.hidden, 256, [[]] * 256)

    def forward(with_logits):
        hidden = kernels.embed(table, 1)

        def columns(*widths):
            return kernels.split(hidden.new_empty(len(hidden), sum(widths)), *widths)

        _, latent, key = columns(sizes.query_rank, sizes.rank, sizes.rotary_dim)
        plain, rotary = columns(config.heads * sizes.plain_dim, config.heads * sizes.rotary_dim)
        index_key, weights = columns(indexer.dim, indexer.heads)
        index_key = kernels.layer_norm(index_key, torch.zeros(indexer.dim), torch.zeros(indexer.dim), 1e-6)
        (index_queries,) = columns(indexer.heads * indexer.dim)
        for x, heads in ((key, 1), (rotary, config.heads), (index_key, 1), (index_queries, indexer.heads)):
            kernels.rotate(x, rope, heads)
        for layer in (0, 1, 16):
            kernels.store_latent(kernels.rms_norm(latent, torch.zeros(sizes.rank), 1e-6), key, layer)
            kernels.store_index_key(index_key, layer)
            choice = kernels.top_k_indices(index_queries, weights, layer)
            kernels.attend_latent(plain, rotary, key_up, value_up, layer, 0.135)
            kernels.attend_latent(plain, rotary, key_up, value_up, layer, 0.135, choice)
            find_in_pool(choice, kernels._pool, layer, kernels._plan)
        kernels.mix_experts(hidden, router, *stacks)
        route(hidden, softmax)
        return hidden.new_empty(len(kernels.logit_rows(hidden)), LLAMA_8B.vocab_size)

    return kernels, layout, forward


def serve(kernels, layout, forward):
    """Yields once the kernels are warm, then runs steps of many sizes."""
    pool = kernels.allocate_pool(2)  # a view of one page would lose its stride
    buffers = DeviceBuffers(Sizes(2048, 1, 4096, 0, True), layout, pool, pool.device) if layout.indexers else None
    run = kernels.compile(forward, pool, buffers)
    kernels.checksums(pool, [0])  # with buffers it is Numba's on a card, so `compile` leaves it out
    sampler = kernels.open_sampler(run.logits.shape[1])
    kernels.warm_up()
    sampler.sample(run.logits[:1], sampling_work(random_parameters(1)))  # as the engine warms it up
    yield
    for lengths in ([1], [1] * 3, [1] * 16, [1] * 17, [16], [129, 1, 2], [1, 1, 1, 600]):
        pages = np.zeros((layout.pages_for(607), layout.tables), np.int32)
        logits = run(make_batch([Span([0] * length, 7, pages, True) for length in lengths], layout.page_size))
        sampler.sample(logits, sampling_work(random_parameters(len(logits))))
        kernels.checksums(pool, [0] * len(lengths))


def report(compiled, shape):
    dtype, *sizes = shape.split()
    compiled.clear()
    dtype = getattr(torch, dtype)
    steps = serve(*deepseek(dtype) if sizes == ["deepseek"] else dense(dtype, *map(int, sizes)))
    next(steps)
    warm = set(compiled)
    list(steps)
    return [
        {
            "name": kernel.name,
            "warm": key in warm,
            "shared_bytes": kernel.metadata.shared,
            "cubin_bytes": len(kernel.asm["cubin"]),
            "uses": [word for word in ("wgmma", "mma.sync", ".tf32", "cp.async") if word in kernel.asm["ptx"]],
        }
        for key, kernel in compiled.items()
    ]


if __name__ == "__main__":
    launched = compile_launches()
    print(json.dumps({shape: report(launched, shape) for shape in sys.argv[1:]}))
