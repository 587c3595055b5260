"""Fitting an engine to the machine: its device, dtype, step limits and pool size."""

import re
import sys
from dataclasses import replace

import torch

from baton.engine.host_memory import address_space_left, memory_of_rank
from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.plan import EXPANDED_KEYS, position_table_shape
from baton.engine.kv.layout import PageLayout, layout_for
from baton.engine.kv.tables import Tables
from baton.engine.loading.config import ModelConfig
from baton.engine.models.recurrent import shares_of
from baton.engine.settings import EngineSettings
from baton.protocol.errors import StartupError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GIB = 1 << 30
_DEFAULT_CPU_POOL_BYTES = 4 * _GIB
_BUSY_STRIDE = 1024
_HOST_POOLS = 4
"""By default, HiSparse's host pool is this many times the size of the device's.

With many more, DeepSeek's index keys no longer fit on the device.
"""
_GPU_RESERVE_BYTES = 2 * _GIB
"""GPU memory that is set aside for the CUDA context, graphs and the allocator's slack."""


def choose_device(settings: EngineSettings) -> torch.device:
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return torch.device("cpu")
    named = re.fullmatch(r"cuda:(\d+)", settings.device)
    index = int(named[1]) if named else settings.place % max(gpus, 1)
    if index >= gpus:
        raise StartupError(
            f"--device {settings.device} was asked for, but torch {torch.__version__} sees {gpus} GPUs; "
            "use --device cpu, or check the driver and that torch is a CUDA build"
        )
    return torch.device("cuda", index)


def require_gpus(settings: EngineSettings, ranks: int) -> None:
    """Raise unless this host has a GPU for each of a worker's ranks, before any chooses one."""
    if ranks == 1 or settings.device == "cpu":
        return
    first = int(settings.device.partition(":")[2] or 0)
    gpus = torch.cuda.device_count()
    if 0 < gpus < first + ranks:
        raise StartupError(
            f"a worker's {ranks} ranks need a GPU each from cuda:{first} on, but this host has {gpus}; "
            "use fewer ranks, an earlier --device, or --nnodes"
        )


def cuda_version(device: torch.device) -> str | None:
    """CUDA's major version on a GPU, which decides the build of Mooncake."""
    return str(torch.version.cuda).partition(".")[0] if device.type == "cuda" else None


def choose_dtype(settings: EngineSettings, config: ModelConfig) -> torch.dtype:
    return _DTYPES.get(config.dtype if settings.dtype == "auto" else settings.dtype, torch.float32)


def choose_limits(
    settings: EngineSettings, config: ModelConfig, device: torch.device
) -> StepLimits:
    context = settings.max_model_len or config.context
    if context > config.context:
        raise StartupError(
            f"--max-model-len {context} is more than the model's {config.context} positions; lower it"
        )
    tokens, sequences = (8192, 256) if device.type == "cuda" else (256, 64)
    sequences = settings.max_num_seqs or sequences
    return StepLimits(settings.max_num_batched_tokens or max(tokens, sequences), sequences, context)


def choose_layout(
    settings: EngineSettings, config: ModelConfig, context: int, device: torch.device, tp_size: int
) -> PageLayout:
    return layout_for(
        config,
        context,
        settings.block_size,
        choose_dtype(settings, config),
        keys_transposed=device.type == "cpu",
        tp_size=tp_size,
        fp8=settings.kv_cache_dtype != "auto",
    )


def choose_tables(
    layout: PageLayout, limits: StepLimits, only_prompts: bool, many_prompts: bool = False
) -> Tables:
    """Shape the page tables.

    A window's ring is held for as long as its sequence lives, so on a worker that generates it gets
    little room beyond the window. That room also bounds a prompt's chunks, so a worker that has
    `many_prompts` too gets enough to keep a card busy.
    """
    tables = Tables(layout.page_size, layout.full_tables, layout.window_tables, layout.window)
    if layout.frame:
        tables = replace(tables, frame=layout.frame.pages, snapshot=layout.frame.snapshot_pages)
    if not layout.window_tables:
        return tables
    stride = limits.tokens if only_prompts else max(layout.page_size, layout.window // 4)
    if many_prompts:
        stride = max(stride, _BUSY_STRIDE)
    return replace(tables, stride=min(limits.tokens, stride))


def choose_pool_pages(
    settings: EngineSettings,
    config: ModelConfig,
    layout: PageLayout,
    limits: StepLimits,
    device: torch.device,
    tp_size: int = 1,
    bytes_beside: int = 0,
) -> int:
    """Size the pool before anything is loaded, so too little memory is a message, not a crash."""
    fixed = model_bytes(config, limits, layout.dtype, tp_size, on_gpu=device.type == "cuda")
    fixed += bytes_beside
    host_tier = layout.pages_for(settings.host_cache_tokens) * layout.tables * layout.page_bytes
    addresses = address_space_left()
    host = min(memory_of_rank(settings), addresses)
    if host < host_tier:
        raise StartupError(
            f"too little memory: a worker's host pages need {host_tier / _GIB:.2f} GiB, but it has {host / _GIB:.2f} "
            "GiB of the host's; lower --host-cache-tokens"
        )
    if device.type == "cuda":
        if layout.indexers:
            fixed += 4 * torch.Size(position_table_shape(limits)).numel()
        budget = _gpu_budget(settings, device)
        default = budget - fixed
    else:
        # Shared memory maps the other workers' pools too, which takes addresses but no memory.
        mappable = fixed + (addresses - host_tier - fixed) // settings.workers_here
        if settings.share_weights:
            host = memory_of_rank(settings, config.weight_bytes(tp_size, layout.dtype.itemsize))
        budget = min(host - host_tier, mappable)
        default = min(_DEFAULT_CPU_POOL_BYTES, (budget - fixed) // 2)

    def pages_of_sequence(tokens: int) -> int:
        return layout.pages_for(tokens) * layout.tables + layout.frame_pages

    if settings.kv_cache_tokens:
        pages = pages_of_sequence(settings.kv_cache_tokens)
    else:
        most = limits.sequences * pages_of_sequence(limits.context)
        pages = max(pages_of_sequence(1), min(default // layout.page_bytes, most))
    if fixed + pages * layout.page_bytes > budget:
        cure = (
            "lower --kv-cache-tokens"
            if fixed < budget
            else "use a smaller model, --quantization, a 16-bit --dtype or fewer workers"
        )
        cure += ", or lower --max-num-batched-tokens" * (device.type == "cuda" and fixed >= budget)
        cure += ", or lower --host-cache-tokens" * bool(host_tier and device.type == "cpu")
        cure += ", or raise `ulimit -v`" * (addresses < sys.maxsize)
        raise StartupError(
            f"too little memory: a worker needs {fixed / _GIB:.2f} GiB for the model and "
            f"{pages * layout.page_bytes / _GIB:.2f} GiB for its pool, but has {max(budget, 0) / _GIB:.2f} GiB on "
            f"{device}; {cure}"
        )
    return pages


def choose_host_pages(
    settings: EngineSettings,
    layout: PageLayout,
    limits: StepLimits,
    device: torch.device,
    pool_pages: int,
) -> int:
    """Size HiSparse's host pool. `choose_pool_pages` has checked that a user's size fits."""
    if settings.host_cache_tokens:
        return layout.pages_for(settings.host_cache_tokens)
    host = min(memory_of_rank(settings), address_space_left())
    spare = host // layout.page_bytes - pool_pages * (device.type == "cpu")
    wanted = max(_HOST_POOLS * pool_pages, _DEFAULT_CPU_POOL_BYTES // layout.page_bytes)
    return max(1, min(wanted, spare // 2, limits.sequences * layout.pages_for(limits.context)))


def model_bytes(
    config: ModelConfig,
    limits: StepLimits,
    dtype: torch.dtype,
    tp_size: int = 1,
    on_gpu: bool = False,
) -> int:
    """Estimate all that a rank needs beside its pool."""
    heads = config.heads // tp_size
    row = 8 * config.hidden + 6 * config.intermediate // tp_size + 4 * heads * config.head_dim
    if latent := config.latent:
        row += 3 * heads * (latent.plain_dim + latent.rotary_dim + latent.value_dim)
    if indexer := config.indexer:
        row += (indexer.heads + 3) * indexer.dim + 4 * min(indexer.top_k, limits.context)
    if experts := config.experts:
        inner = (experts.chosen + experts.shared) * experts.intermediate // tp_size
        row += 3 * experts.chosen * config.hidden + 6 * inner + experts.count
    if recurrence := config.recurrence:
        row += 4 * recurrence.channels // shares_of(config, tp_size)
    tables = {
        (config.rope_of(layer), config.rotary_dim_of(layer)) for layer in range(config.layers)
    }
    ropes = limits.context * sum(dim for _, dim in tables)
    penalty_counts = limits.sequences * config.vocab_size
    floats = (
        limits.tokens * row + 4 * limits.logit_rows * config.vocab_size + ropes + penalty_counts
    )
    numbers = 0
    if on_gpu and latent and not indexer:
        # Long spans make a piece's keys and values, and carry each row's softmax between pieces.
        numbers += EXPANDED_KEYS * (config.head_dim + heads * (latent.plain_dim + latent.value_dim))
        floats += limits.tokens * heads * (latent.value_dim + 1)
    if config.quantization:
        # A packed product takes its rows in a form of its own, and does not apply the gate.
        floats += limits.tokens * row // 2
    return config.weight_bytes(tp_size, dtype.itemsize) + numbers * dtype.itemsize + 4 * floats


def _gpu_budget(settings: EngineSettings, device: torch.device) -> int:
    sharing = settings.workers_here
    if ":" not in settings.device:
        sharing = len(range(device.index, settings.places, torch.cuda.device_count())) or 1
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * settings.gpu_memory_utilization / sharing)) - _GPU_RESERVE_BYTES
