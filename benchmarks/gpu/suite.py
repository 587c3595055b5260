"""The checks and the timings that gpu_check.py prints."""

import gc
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import torch
import triton
import triton.testing
from torch.nn.functional import scaled_dot_product_attention

from baton.engine import capacity
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.experts import route
from baton.engine.kernels.gpu.steps import ForwardRunner
from baton.engine.kv.layout import PageLayout, layout_for
from baton.engine.kv.store import pinned_pool
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.weights import DummyWeights
from baton.engine.models import load_model
from baton.engine.runner.batch import Batch, Indices, Span, make_batch
from benchmarks.gpu import cases
from benchmarks.gpu.cases import TOLERANCES, PagedCase, row_error
from benchmarks.gpu.check import report
from benchmarks.gpu.deepseek_cases import ExpertCase, LatentCase, plain_deepseek_logits
from benchmarks.gpu.layered_cases import LayeredCase
from benchmarks.gpu.packed_cases import PackedCase
from benchmarks.gpu.scales import Scale
from benchmarks.gpu.sparse_cases import HiSparseCase, SparseCase, decoded_logits
from benchmarks.gpu.store_cases import StoreCase

_STORE_PAGES = 12
_DEEPSEEK_TOLERANCE = 1e-4
"""For a whole model in float32, whose sums are formed in another order than the plain one's."""


class Suite:
    def __init__(self, device: torch.device, scale: Scale) -> None:
        self._device, self._scale, self._config = device, scale, scale.config
        self._on_gpu = device.type == "cuda"
        self._layout = self._layout_of(scale.config, scale.dtype)

    def check_dense(self) -> None:
        report.attempt(self._check_store)
        report.attempt(self._check_sample)
        for dtype in TOLERANCES:
            report.attempt(self._check_paged_kernels, self._config, dtype)
            report.attempt(self._check_paged_kernels, self._scale.gemma, dtype)
        report.attempt(self._check_model, self._config, self._scale.dtype)
        report.attempt(self._check_model, self._scale.gemma, self._scale.gemma_dtype)
        for kind in self._scale.packed_forms:
            report.attempt(self._check_packed, kind)
        for config in self._scale.layered:
            report.attempt(self._check_layered, config)

    def check_deepseek(self) -> None:
        for dtype in TOLERANCES:
            report.attempt(self._check_paged_kernels, self._scale.deepseek, dtype)
            report.attempt(self._check_experts, dtype)
        # In float32, since rounding would sway some token's choice of experts.
        report.attempt(self._check_model, self._scale.deepseek, torch.float32)
        for dtype in self._scale.sparse_dtypes:
            report.attempt(self._check_sparse_kernels, dtype)
        report.attempt(self._check_hisparse_model)

    def time_kernels(self) -> None:
        self._bandwidth = self._measure_bandwidth()
        for tokens in self._scale.prefills:
            report.attempt(self._time_attention, 1, 0, tokens)
        for sequences, context in self._scale.decodes:
            report.attempt(self._time_attention, sequences, context - 1, 1)
        report.attempt(self._time_window)
        report.attempt(self._time_latents)
        for step in self._scale.sparse_steps:
            report.attempt(self._time_sparse, *step)
        report.attempt(self._time_experts)
        for config in self._scale.layered:
            if config.recurrence:
                report.attempt(self._time_recurrence, config)
        for kind in self._scale.packed_forms:
            report.attempt(self._time_packed, kind)
        report.attempt(self._time_kv_write)
        report.attempt(self._time_store)
        report.attempt(self._time_model)

    def _check_paged_kernels(self, config: ModelConfig, dtype: torch.dtype) -> None:
        layout = self._layout_of(config, dtype)
        kind = f"{'latent' if config.latent else 'window' if config.window else 'full'}, {dtype}"
        skip = self._scale.skipped_elements * dtype.itemsize // layout.page_bytes
        make = LatentCase if config.latent else PagedCase
        case = make(self._device, layout, config.heads, self._scale.checked_spans, skip)
        self._check(f"prefill and decode attention, {kind}", case.attention_error(), TOLERANCES[dtype])
        self._check(f"RoPE and KV write, {kind}", case.write_error(), TOLERANCES[dtype])

    def _check_sparse_kernels(self, dtype: torch.dtype) -> None:
        skipped = self._scale.skipped_elements * (dtype == self._scale.dtype)  # once, since it is pinned too
        case = self._sparse_case(dtype, self._scale.checked_sparse_spans, skipped)
        choice, limit = case.top_k_indices(), TOLERANCES[dtype]
        self._check(f"index keys' norm and RoPE, {dtype}", case.index_key_error(), limit)
        self._check(f"choice (wrong rows), {dtype}", case.wrong_choices(choice), 1)
        self._check(f"sparse attention, {dtype}", case.chosen_attention_error(choice), limit)
        for keys in ("host", "device"):
            host = HiSparseCase(case, 2 * case.layout.top_k, keys == "device")
            errors, wrong = [], 0
            for _ in range(1 + self._scale.repeats // 3):  # on a card, enough for the buffers to overflow
                case.ask_anew()
                error, as_defined = host.step(choice := case.top_k_indices())
                errors, wrong = [*errors, error], wrong + case.wrong_choices(choice) + (not as_defined)
            self._check(f"HiSparse attention, {keys} keys, {dtype}", np.max(errors), limit)
            self._check(f"HiSparse choice and LRU, {keys} keys, {dtype}", wrong, 1)

    def _check_hisparse_model(self) -> None:
        config = self._scale.sparse
        layout = self._layout_of(config, self._scale.dtype)
        prompt, steps = 2 * layout.top_k - 1, self._scale.repeats
        pages = layout.pages_for(prompt + steps)
        self._host_pool = pinned_pool(pages, layout, self._device)  # the driver keeps its address
        plain, hisparse = (
            decoded_logits(config, layout, self._device, prompt, steps, pool) for pool in (None, self._host_pool)
        )
        self._check("logits with HiSparse and without (mismatch)", not torch.equal(plain, hisparse), 1)

    def _check_experts(self, dtype: torch.dtype) -> None:
        for config in (self._scale.qwen_moe, self._scale.deepseek):
            error = ExpertCase(self._device, config, dtype).error(self._scale.checked_expert_rows)
            self._check(f"{config.family} experts, {dtype}", error, TOLERANCES[dtype])

    def _check_packed(self, kind: str) -> None:
        case, hidden = PackedCase(self._device, kind, self._scale.dtype), self._config.hidden
        for rows in (1, self._scale.checked_expert_rows):
            self._check(f"{kind} weights, {rows} rows", case.linear_error(rows, hidden, hidden), case.limit)
            self._check(f"{kind} experts, {rows} rows", case.experts_error(rows, hidden, 256), case.limit)

    def _check_layered(self, config: ModelConfig) -> None:
        dtype = self._scale.dtype
        for name, error in LayeredCase(self._device, config, dtype, self._scale.layered_ends).errors().items():
            self._check(f"{config.family} {name}, {dtype}", error, TOLERANCES[dtype])

    def _time_recurrence(self, config: ModelConfig) -> None:
        sizes = config.recurrence
        assert sizes
        for sequences, start, tokens in ((1, 0, self._scale.prefills[-1]), (self._scale.decodes[-1][0], 8, 1)):
            case = LayeredCase(self._device, config, self._scale.dtype, [start + tokens], sequences)
            case.bind(start, start + tokens)
            weights, rows = case.kernels.recurrent_weights(case.recurrent_parameters()), sequences * tokens
            qkv, steps = case.rows(sizes.channels, rows), case.rows(sizes.value_heads, rows)
            betas = steps if weights.skip is None else None
            seconds = self._kernel_seconds(partial(case.kernels.recur, qkv, steps, betas, 0, weights))
            _report(f"{config.family} recurrence, {sequences} x {tokens}", seconds, f"{rows / seconds:.0f} tokens/s")

    def _check_sample(self) -> None:
        rows, generator = 4 * self._scale.repeats, torch.Generator().manual_seed(0)
        logits = 4 * torch.randn(rows, self._config.vocab_size, generator=generator).to(self._device)
        parameters = cases.random_parameters(rows)
        tokens = cases.sampled_on(self._device, logits, cases.sampling_work(parameters))
        wrong = sum(token != cases.expected_sample(logits, parameters, row) for row, token in enumerate(tokens))
        self._check("draw (wrong tokens)", wrong, 1)

    def _check_store(self) -> None:
        with closing(StoreCase(self._device, self._layout, _STORE_PAGES)) as case:
            for name, passed in case.checks():
                report.check(name, passed)

    def _check_model(self, config: ModelConfig, dtype: torch.dtype) -> None:
        """Three sequences take a prompt in two chunks, up to different lengths, and then decode two tokens each."""
        length, weights = self._scale.checked_prompt + 2 * config.window, DummyWeights(self._device)
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=length).tolist()
        plain_logits = plain_deepseek_logits if config.latent else cases.plain_logits
        exact, rounded = (
            plain_logits(config, weights, tokens, slice(length - 5, None), precision)
            for precision in (torch.float32, dtype)
        )
        # 16 bits cost torch's own kernels this much, too.
        limit = max(2 * row_error(rounded, exact), _DEEPSEEK_TOLERANCE if config.latent else TOLERANCES[torch.float32])
        layout, name = self._layout_of(config, dtype), f"{config.family} logits"
        run, pool = self._load(config, layout)
        tables = self._tables(pool, 3, length, layout.tables)

        def error(starts: list[int], ends: list[int]) -> float:
            spans = [Span(tokens[a:b], a, pages, True) for a, b, pages in zip(starts, ends, tables, strict=True)]
            logits = run(make_batch(spans, self._layout.page_size))
            return row_error(logits, exact[[end - 1 - length for end in ends]])

        half, ends = length // 2 - 1, [length - 4, length - 3, length - 2]
        with ThreadPoolExecutor(1) as thread:  # as in a worker, steps run on another thread than the loading did
            first_chunks = [Span(tokens[:half], 0, pages, False) for pages in tables]
            thread.submit(run, make_batch(first_chunks, self._layout.page_size)).result()
            self._check(f"{name}, chunked prefill", thread.submit(error, [half] * 3, ends).result(), limit)
            for step in (1, 2):
                starts, ends = ends, [end + 1 for end in ends]
                self._check(f"{name}, decode step {step}", thread.submit(error, starts, ends).result(), limit)

    def _measure_bandwidth(self) -> float:
        source = torch.rand(self._scale.moved_pages * self._layout.page_bytes, device=self._device)
        target = torch.empty_like(source)
        seconds = self._kernel_seconds(lambda: target.copy_(source))
        _report("copy on the device, read + written", seconds, f"{2 * source.nbytes / seconds / 1e9:.0f} GB/s")
        return 2 * source.nbytes / seconds

    def _time_attention(self, sequences: int, start: int, tokens: int) -> None:
        case = self._case([(start, tokens)] * sequences)
        # torch gets the same numbers, but contiguous and not in pages.
        queries = case.parts()[0].unflatten(0, (sequences, tokens))
        keys, values = map(torch.stack, zip(*map(case.context, case.spans), strict=True))
        q, k, v = (part.transpose(1, 2).contiguous() for part in (queries, keys, values))
        theirs = self._kernel_seconds(
            lambda: scaled_dot_product_attention(q, k, v, is_causal=not start, enable_gqa=True)
        )
        ours = self._kernel_seconds(lambda: case.kernels.attend(case.qkv, case.layer))
        if start:
            name, rate = f"decode attention, {sequences} x {start + 1}", self._share(k.nbytes + v.nbytes, ours)
        else:
            name, rate = f"prefill attention, {tokens}", f"{2 * tokens * q.numel() / ours / 1e12:.0f} TFLOP/s"
        report.figure(name, ours / theirs, "x torch", f"{1e3 * ours:.3f} ms against {1e3 * theirs:.3f} ms; {rate}")

    def _time_window(self) -> None:
        """Past the window, a longer context should cost no more."""
        config = self._scale.gemma
        layout = self._layout_of(config, self._scale.gemma_dtype)
        for kind, tokens in (("prefill", self._scale.prefills[0]), ("decode", 1)):
            for start in (config.window, 16 * config.window):
                case = PagedCase(self._device, layout, config.heads, [(start, tokens)])
                seconds = self._kernel_seconds(partial(case.kernels.attend, case.qkv, case.layer))
                _report(f"window {kind}, {tokens} after {start}", seconds, f"{tokens / seconds:.0f} tokens/s")

    def _time_latents(self) -> None:
        config = self._scale.deepseek
        layout, tokens = self._layout_of(config, self._scale.dtype), self._scale.prefills[-1]
        seconds = self._kernel_seconds(LatentCase(self._device, layout, config.heads, [(0, tokens)]).attend)
        _report(f"latent prefill attention, {tokens}", seconds, f"{tokens / seconds:.0f} tokens/s")
        for sequences, context in self._scale.decodes:
            case = LatentCase(self._device, layout, config.heads, [(context - 1, 1)] * sequences)
            seconds, read = (
                self._kernel_seconds(case.attend),
                sequences * context * layout.head_dim * case.pool.itemsize,
            )
            _report(f"latent decode attention, {sequences} x {context}", seconds, self._share(read, seconds))

    def _time_sparse(self, sequences: int, start: int, tokens: int) -> None:
        case = self._sparse_case(self._scale.dtype, [(start, tokens)] * sequences)
        layout, size, choice = case.layout, f"{sequences} x {tokens} after {start}", case.top_k_indices()
        key_bytes, latent_bytes = sum(keys.nbytes for keys in case.index_keys), layout.head_dim * layout.dtype.itemsize
        chosen_bytes = int(np.minimum(case.batch.positions + 1, layout.top_k).sum()) * latent_bytes

        def measure(name: str, work: Callable[[], object], read: int) -> None:
            seconds = self._kernel_seconds(work)
            _report(f"{name}, {size}", seconds, f"{len(choice) / seconds:.0f} tokens/s; {self._share(read, seconds)}")

        measure("choice", case.top_k_indices, key_bytes)
        measure("sparse attention", partial(case.attend_to, choice), chosen_bytes)
        host = HiSparseCase(case, 2 * layout.top_k, False)
        measure("choice, host keys", case.top_k_indices, key_bytes)
        measure("HiSparse, cold", partial(host.attend_cold, choice), chosen_bytes)
        measure("HiSparse, warm", partial(case.attend_to, choice), chosen_bytes)

    def _time_experts(self) -> None:
        case = ExpertCase(self._device, self._scale.qwen_moe, self._scale.dtype)
        for rows in (1, *self._scale.prefills):
            x = case.rows(rows)
            read = len(route(x, case.router)[0].unique()) * (case.gate_up[0].nbytes + case.down[0].nbytes)
            seconds = self._kernel_seconds(partial(case.mix, x))
            _report(f"experts, {rows}", seconds, f"{rows / seconds:.0f} tokens/s; {self._share(read, seconds)}")

    def _time_packed(self, kind: str) -> None:
        case, shape = (
            PackedCase(self._device, kind, self._scale.dtype),
            (self._config.intermediate, self._config.hidden),
        )
        matrix, wide = case.matrix(*shape), case.rows(*shape)
        for rows in (1, self._scale.prefills[-1]):
            x = case.rows(rows, shape[1])
            ours = self._kernel_seconds(partial(case.kernels.linear, x, matrix))
            theirs = self._kernel_seconds(partial(torch.nn.functional.linear, x, wide))
            detail = f"{1e3 * ours:.3f} ms against {1e3 * theirs:.3f} ms"
            report.figure(f"{kind} weights, {rows} rows", ours / theirs, "x 16 bits", detail)

    def _time_kv_write(self) -> None:
        tokens = self._scale.moved_pages * self._layout.page_size
        case = self._case([(0, tokens)])
        seconds = self._kernel_seconds(lambda: case.kernels.store_kv(case.qkv, case.layer, case.rope))
        _report(f"RoPE and KV write, {tokens}", seconds, self._share(2 * case.qkv.nbytes, seconds))

    def _time_store(self) -> None:
        count = self._scale.moved_pages
        with closing(StoreCase(self._device, self._layout, count)) as case:
            store, region = case.store, case.region
            starts = {"checksum": partial(store.start_checksums, case.places)}
            for name, pages in case.orders.items():
                starts[f"to the host, {name}"] = partial(region.copy_from_pool, pages, case.places)
                starts[f"from the host, {name}"] = partial(region.copy_to_pool, case.places, pages, case.whole)
            for name, start in starts.items():
                seconds = self._wall_seconds(lambda start=start: start().result())
                _report(f"{name}, {count} pages", seconds, f"{count * store.page_bytes / seconds / 1e9:.1f} GB/s")

    def _time_model(self) -> None:
        run, pool = self._load(self._config, self._layout)
        pool.normal_()
        for tokens in self._scale.prefills:
            batch = self._batch(pool, 1, 0, tokens)
            seconds = self._wall_seconds(partial(run, batch))
            _report(f"prefill step, {tokens}", seconds, f"{tokens / seconds:.0f} tokens/s")
        # A step reads every matrix but the embedding.
        weight_bytes = (self._config.parameters - self._config.vocab_size * self._config.hidden) * pool.itemsize
        for sequences, context in self._scale.decodes:
            name, pages = f"decode step, {sequences} x {context}", sequences * self._layout.pages_for(context)
            if pages > len(pool):
                print(f"  {name}: left out, as this card's pool is too small")
                continue
            batch = self._batch(pool, sequences, context - 1, 1)
            for way, step in (("graph", run), ("no graph", run.without_graphs)):
                seconds = self._wall_seconds(partial(step, batch))
                share = self._share(weight_bytes + pages * self._layout.page_bytes, seconds)
                _report(f"{name}, {way}", seconds, f"{sequences / seconds:.0f} tokens/s; {share}")

    def _load(self, config: ModelConfig, layout: PageLayout) -> tuple[ForwardRunner, torch.Tensor]:
        """What `Engine` does, which would choose the CPU's kernels for the interpreter."""
        gc.collect()  # the pool is sized from free memory, so every earlier one must be gone
        torch.cuda.empty_cache()
        settings, device = self._scale.settings, self._device
        began, limits = time.perf_counter(), capacity.choose_limits(settings, config, device)
        pages = capacity.choose_pool_pages(settings, config, layout, limits, device)
        kernels = GpuKernels(device, layout, limits)
        model = load_model(config, DummyWeights(device), kernels, limits.context)
        pool = kernels.allocate_pool(pages).fill_(torch.nan)
        run = kernels.compile(model.forward, pool)
        kernels.warm_up()
        print(f"  (loaded in {time.perf_counter() - began:.1f} s, with a pool of {pages * layout.page_size} tokens)")
        return run, pool

    def _layout_of(self, config: ModelConfig, dtype: torch.dtype) -> PageLayout:
        return layout_for(config, config.context, self._scale.settings.block_size, dtype, False)

    def _case(self, spans: list[tuple[int, int]]) -> PagedCase:
        return PagedCase(self._device, self._layout, self._config.heads, spans)

    def _sparse_case(self, dtype: torch.dtype, spans: list[tuple[int, int]], skipped_elements: int = 0) -> SparseCase:
        config = self._scale.sparse
        layout = self._layout_of(config, dtype)
        skip = skipped_elements * dtype.itemsize // layout.page_bytes
        return SparseCase(self._device, layout, config.heads, config.indexer.heads, spans, skip)

    def _tables(self, pool: torch.Tensor, sequences: int, tokens: int, tables: int = 1) -> list[Indices]:
        shuffled = np.random.default_rng(0).permutation(len(pool)).astype(np.int32)
        return np.split(shuffled[: sequences * self._layout.pages_for(tokens) * tables].reshape(-1, tables), sequences)

    def _batch(self, pool: torch.Tensor, sequences: int, start: int, tokens: int) -> Batch:
        ids = np.random.default_rng(0).integers(self._config.vocab_size, size=(sequences, tokens)).tolist()
        tables = self._tables(pool, sequences, start + tokens)
        spans = [Span(own, start, pages, True) for own, pages in zip(ids, tables, strict=True)]
        return make_batch(spans, self._layout.page_size)

    def _check(self, name: str, error: float, limit: float) -> None:
        report.check_error(name, error, limit)

    def _share(self, moved_bytes: int, seconds: float) -> str:
        return f"{moved_bytes / seconds / 1e9:.0f} GB/s, {moved_bytes / seconds / self._bandwidth:.0%} of the copy"

    def _kernel_seconds(self, work: Callable[[], object]) -> float:
        """By the card's own clock, with its cache emptied before each run."""
        if not self._on_gpu:
            return self._wall_seconds(work)
        return float(triton.testing.do_bench(work, return_mode="median")) / 1e3

    def _wall_seconds(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + self._scale.repeats):
            self._synchronize()
            began = time.perf_counter()
            work()
            self._synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)


def _report(name: str, seconds: float, rate: str) -> None:
    report.figure(name, 1e3 * seconds, "ms", rate, headline=False)
