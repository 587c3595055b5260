"""`baton doctor`: asks of this machine what `baton serve` would, by the same flags and code."""

import os
import platform
import resource
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from baton.cli.commands import ServeCommand
from baton.cli.gpus import GpuPlan
from baton.engine import capacity, preflight
from baton.engine.cores import usable_cores
from baton.engine.host_memory import available_host_memory
from baton.engine.hub import find_config
from baton.engine.kv.hisparse.sizes import choose_sizes
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.tensor_files import stored_tensors
from baton.engine.loading.weight_files import MissingWeights
from baton.engine.models import read_config
from baton.protocol.address import join_address
from baton.protocol.errors import StartupError
from baton.protocol.messages import GENERATING_ROLES
from baton.protocol.ranks import Shard
from baton.router.chat.chat_format import chat_formats, template_sources
from baton.transport.links.listener import open_listener
from baton.transport.movers import MoverError, segment
from baton.transport.movers.mooncake_engine import chosen_cards, gpu_registration, load_library
from baton.worker.card import TextFiles
from baton.worker.draft_model import DraftPlan
from baton.worker.lower_tiers import open_folder
from baton.worker.model_files import WorkerFiles, find_without_weights

_GIB = 1 << 30


class _Advice(Exception):
    """`baton serve` would run, but could run better."""


class Doctor:
    """Runs the checks, and keeps what they share: the device, and the model's folder and config.

    A check returns what it found, or raises with the cure. A `StartupError` is something that would
    stop the start, and an `_Advice` is something that would not.
    """

    def __init__(self, settings: ServeCommand) -> None:
        self._listen = settings.listen
        self._worker = settings.worker
        self._transport = settings.transport
        self._plan_workers(settings)

    def _plan_workers(self, settings: ServeCommand) -> None:
        self._settings = settings
        self._tp_sizes = [worker.tp_size for worker in settings.workers()]
        """The number of ranks of each worker that would be started."""
        self._engine = replace(
            settings.engine,
            places=sum(self._tp_sizes),
            workers_here=len(self._tp_sizes),
            memory_at_launch=available_host_memory(),
        )

    def run(self) -> int:
        checks: dict[str, Callable[[], str]] = {
            "device": self._check_device,
            "vector width": self._check_vectors,
            "model": self._check_model,
            "weights": self._plan_weights,
            "files": self._check_files,
            "chats": self._check_chats,
            "placement": self._check_placement,
            "memory": self._check_memory,
            "port": self._check_port,
            "/dev/shm": self._check_shared_memory,
            "CUDA IPC": self._check_cuda_ipc,
            "RDMA": self._check_rdma,
            "Mooncake": self._check_mooncake,
        }
        if self._worker.disk_cache_dir:
            checks["disk cache"] = self._check_disk_cache
        causes: set[str] = set()
        for name, check in checks.items():
            verdict, found = _run_check(check, causes)
            print(f"{verdict:5} {name:13} {found}", flush=True)
        print(f"\n`baton serve` {'would not start' if causes else 'would run'} with these flags.")
        return 1 if causes else 0

    @cached_property
    def _gpus(self) -> GpuPlan:
        return GpuPlan(self._settings)

    @cached_property
    def _device(self) -> torch.device:
        """The first worker's device, once every worker's has passed its checks."""
        if not self._gpus.gpus:
            return torch.device("cpu")
        device = capacity.choose_device(self._engine)
        preflight.use_device(device)
        return device

    @cached_property
    def _files(self) -> WorkerFiles:
        """Weights are never downloaded."""
        return find_without_weights(self._worker, self._engine)

    @cached_property
    def _config(self) -> ModelConfig:
        """This needs no other file, so the verdict comes before anything large is fetched."""
        worker = self._worker
        config = read_config(find_config(worker.model, worker.revision), self._engine.quantization)
        return config.with_random_weights() if worker.is_dummy else config

    @cached_property
    def _text_files(self) -> TextFiles:
        return TextFiles(self._files.model.folder)

    def _check_device(self) -> str:
        if self._device.type == "cuda":
            name = torch.cuda.get_device_name(self._device)
            versions = f"CUDA {torch.version.cuda}, torch {torch.__version__}"
            return f"{torch.cuda.device_count()} x {name}, {versions}"
        found = f"{usable_cores()} CPU cores ({platform.machine()}), torch {torch.__version__}"
        warning = preflight.unseen_gpu(self._engine)
        if warning:
            raise _Advice(f"{found}: {warning}")
        return found

    def _check_placement(self) -> str:
        if self._device.type == "cpu":
            return "the busy workers split the cores"
        if reason := self._gpus.why_one_copy(self._config):
            self._plan_workers(self._settings.with_one_copy())
            return reason
        advice = self._gpus.sharing_advice(self._config)
        if advice and not self._gpus.shares_the_only_gpu:
            raise _Advice(advice)
        return advice or str(self._gpus)

    def _check_vectors(self) -> str:
        if self._device.type == "cuda":
            return "not used on a GPU"
        from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT, HAS_MATRIX_UNIT, LANES

        found = f"{LANES} floats"
        if HAS_BFLOAT16_DOT:
            found += ", with bfloat16 dot products"
        if HAS_MATRIX_UNIT:
            found += " and AMX"
        if LANES == 4 and platform.machine() == "x86_64":
            cure = "In a virtual machine, pass the host's CPU type through"
            raise _Advice(f"{found}: no AVX, so it will be slow. {cure}")
        return found

    def _check_model(self) -> str:
        config = self._config
        context = capacity.choose_limits(self._engine, config, self._device).context
        found = f"{config.parameters / 1e6:,.0f}M parameters, {context:,} positions"
        return f"{self._worker.model}: {found}, of the {config.family} family"

    def _check_files(self) -> str:
        _ = self._text_files
        if self._worker.is_dummy:
            return "the tokenizer is sound, and the weights will be random"
        try:
            stored_tensors(self._files.model.folder)
        except MissingWeights:
            if Path(self._worker.model).expanduser().is_dir():
                raise
            return "the tokenizer is sound, and a start will download the weights"
        return "the tokenizer and the weights' headers are sound"

    def _plan_weights(self) -> str:
        config, tp_size = self._config, max(self._tp_sizes)
        dtype = capacity.choose_dtype(self._engine, config)
        of_rank = config.weight_bytes(tp_size, dtype.itemsize) / 1e9
        form = config.quantization or str(dtype).removeprefix("torch.")
        found = f"{form}: {tp_size * of_rank:,.2f} GB for a worker"
        return found + f", {of_rank:,.2f} GB on each of {tp_size} ranks" * (tp_size > 1)

    def _check_chats(self) -> str:
        files = self._text_files
        router = self._settings.router
        sources = template_sources(files.chat_templates, router)
        if not sources:
            raise _Advice("the model has no chat template; to serve chats, give --chat-template")
        _, with_tools = chat_formats(sources, files.special_tokens, router)
        if with_tools.is_unreadable:
            raise _Advice(
                f"requests that could call a tool are refused, since {with_tools.summary()}"
            )
        return with_tools.summary()

    def _check_memory(self) -> str:
        settings = self._engine
        config = self._config
        device = self._device
        limits = capacity.choose_limits(settings, config, device)
        draft = self._files.draft if self._worker.speculative_model else None
        for_draft = DraftPlan(draft.config, self._worker, settings, device).bytes if draft else 0
        pools = []
        for tp_size in dict.fromkeys(self._tp_sizes):
            layout = capacity.choose_layout(settings, config, limits.context, device, tp_size)
            generates = tp_size in map(self._settings.ranks.tp_size, GENERATING_ROLES)
            beside = for_draft if generates else 0
            own = replace(settings, workers_alike=self._tp_sizes.count(tp_size))
            pages = capacity.choose_pool_pages(own, config, layout, limits, device, tp_size, beside)
            pools.append((pages, tp_size, layout))
        # The smallest pool is the one that limits a request.
        pages, tp_size, layout = min(pools, key=lambda pool: pool[0])
        tables = capacity.choose_tables(layout, limits, only_prompts=True)
        tokens = tables.longest(pages, limits.context)
        size = tp_size * pages * layout.page_bytes / _GIB
        found = f"{available_host_memory() / _GIB:.1f} GiB available on the host; "
        found += f"each worker gets a pool of {tokens:,} tokens ({size:.2f} GiB on {device})"
        flag = "--kv-cache-tokens"
        if settings.enable_hisparse:
            on_host = capacity.choose_host_pages(settings, layout, limits, device, pages)
            sizes = choose_sizes(settings, layout, limits.context, limits.sequences, pages, on_host)
            tokens = on_host * layout.page_size
            flag = "--host-cache-tokens"
            found += f", which decode makes {sizes}, for {tokens:,} tokens on the host"
        if tokens + 1 < limits.context:
            cure = f"raise {flag}, or run fewer workers"
            raise _Advice(f"{found}, so longer requests are refused; {cure}")
        return found

    def _check_port(self) -> str:
        open_listener(self._listen.host, self._listen.port).close()
        return f"{join_address(self._listen.host, self._listen.port)} is free"

    def _check_disk_cache(self) -> str:
        folder, tokens = open_folder(self._worker, Shard()), self._worker.disk_cache_tokens
        assert folder is not None
        bound = f"{tokens} tokens" if tokens else f"{folder.limit / _GIB:.1f} GiB"
        return f"{self._worker.disk_cache_dir} can be written, and will hold at most {bound}"

    def _check_shared_memory(self) -> str:
        try:
            segment.ipc_namespace()
            segment.create(1)
        except MoverError as error:
            cause = f"pages cannot move through shared memory: {error}"
            raise self._lacking("shm", cause) from None
        size = "absent"
        if os.path.isdir("/dev/shm"):
            size = f"{shutil.disk_usage('/dev/shm').free / _GIB:.2f} GiB free"
        if max(self._tp_sizes) > 1 and self._device.type == "cuda":
            cure = "in a container, allow about 1 GiB for each (--shm-size)"
            raise _Advice(f"{size}. NCCL uses it between ranks; {cure}")
        return f"{size}, which is no limit: pages move through System V segments, and those work"

    def _check_cuda_ipc(self) -> str:
        if self._device.type != "cuda":
            if self._transport.transport == "cuda-ipc":
                raise StartupError("--transport cuda-ipc needs a GPU; on a CPU, use shm")
            return "not needed on a CPU"
        for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
            for option in ("expandable_segments:True", "backend:cudaMallocAsync"):
                if option in os.environ.get(name, "").replace(" ", ""):
                    cause = f"CUDA cannot export the pool; take {option} out of {name}"
                    raise self._lacking("cuda-ipc", cause)
        return "torch's allocator allows it; a test page will show whether the cards do"

    def _check_rdma(self) -> str:
        try:
            cards = chosen_cards(self._transport)
        except MoverError as error:
            raise StartupError(str(error)) from None
        if not cards:
            cure = "load the card's driver, and give a container /dev/infiniband"
            found = "no card is in use, so pages would cross hosts by TCP"
            raise _Advice(f"{found}. If there is one, {cure}")
        found = ", ".join(cards)
        if self._device.type == "cuda":
            found += f", with GPU memory by {gpu_registration()}"
        lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if lockable != resource.RLIM_INFINITY and os.geteuid() != 0:
            cure = "run `ulimit -l unlimited`, or give a container IPC_LOCK"
            raise _Advice(f"{found}, but only {lockable >> 20} MiB may be locked for it; {cure}")
        return found

    def _check_mooncake(self) -> str:
        try:
            load_library(capacity.cuda_version(self._device))
        except MoverError as error:
            raise self._lacking("mooncake", str(error)) from None
        return "its libraries load"

    def _lacking(self, transport: str, cause: str) -> Exception:
        """Make the error for an unusable transport, which stops the start only if it was named."""
        if self._transport.transport == transport:
            return StartupError(cause)
        return _Advice(f"{cause} (only --transport {transport} needs this)")


def _run_check(check: Callable[[], str], causes: set[str]) -> tuple[str, str]:
    """Return a check's verdict and what it found. A failure's cause is added to `causes`."""
    try:
        return "ok", check()
    except _Advice as advice:
        return "note", str(advice)
    except StartupError as error:
        cause = " ".join(str(error).split())
        if cause in causes:
            return "skip", "the failure above comes first"
        causes.add(cause)
        return "FAIL", cause
