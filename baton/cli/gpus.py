"""The GPUs that `baton serve` would give its workers: whether they work, and who shares them."""

import logging
from collections import Counter
from itertools import product

import torch

from baton.cli.commands import ServeCommand
from baton.cli.settings import LaunchSettings
from baton.engine import capacity, preflight
from baton.engine.hub import find_config, find_model
from baton.engine.loading.config import ModelConfig
from baton.engine.models import read_config
from baton.protocol.errors import StartupError
from baton.protocol.ranks import Shard
from baton.worker.draft_model import DraftPlan

log = logging.getLogger(__name__)


class GpuPlan:
    """Owns the list of each worker's GPUs. Making one raises if any of them cannot be used."""

    def __init__(self, settings: ServeCommand) -> None:
        self._settings = settings
        self.gpus: dict[str, list[int]] = {}
        """Each worker's GPUs, by its name. This is empty if the workers run on the CPU."""
        for worker in settings.workers():
            capacity.require_gpus(worker.engine, worker.tp_size)
            for rank in range(worker.tp_size):
                device = capacity.choose_device(worker.engine.for_rank(Shard(rank, worker.tp_size)))
                if device.type == "cuda":
                    self.gpus.setdefault(worker.name, []).append(device.index)
        self._users = Counter(gpu for gpus in self.gpus.values() for gpu in gpus)
        if self._users:
            preflight.check_gpus(sorted(self._users))

    def __str__(self) -> str:
        return ", ".join(f"{name} on {_spelled(gpus)}" for name, gpus in self.gpus.items())

    @property
    def shares_the_only_gpu(self) -> bool:
        """Whether this is the ordinary start on one card, with a worker of each role."""
        is_usual = self._settings.launch.workers == LaunchSettings().workers
        return torch.cuda.device_count() == 1 and is_usual

    def sharing_advice(self, config: ModelConfig) -> str | None:
        """Return what it costs that workers share GPUs, and the cure. None means that none do."""
        if max(self._users.values(), default=0) < 2:
            return None
        if self.shares_the_only_gpu:
            return (
                "prefill and decode take turns on the one GPU, each with its own copy of the weights; "
                "--flex 1 keeps one copy, which leaves more room for KV"
            )
        cure = f"use {self._split(config)}"
        if ":" in self._settings.engine.device:
            cure += " --device cuda, as every worker starts at a GPU that --device names"
        return (
            f"workers share GPUs ({self}), so each has only a part of the memory, "
            f"and prompts slow the streams; for GPUs of their own, {cure}"
        )

    def _split(self, config: ModelConfig) -> str:
        """Return the flags nearest to those given with which no two workers share a GPU."""
        gpus = torch.cuda.device_count()
        ranks = self._settings.ranks
        given = self._settings.launch.workers
        sizes = config.tp_sizes
        if given["flex"]:
            tp_size = max(size for size in sizes if size <= min(gpus, ranks.tp_size("flex")))
            return f"--flex {gpus // tp_size} --tensor-parallel-size {tp_size} and no other workers"
        prefill, decode = _at_most(given["prefill"], given["decode"], gpus)
        for_prefill = [size for size in sizes if size <= ranks.tp_size("prefill")]
        for_decode = [size for size in sizes if size <= ranks.tp_size("decode")]

        def used(split: tuple[int, int]) -> int:
            return prefill * split[0] + decode * split[1]

        fitting = [split for split in product(for_prefill, for_decode) if used(split) <= gpus]
        # The narrower role decides whether the model fits. Decode gets any odd share, for its KV.
        prefill_tp, decode_tp = max(fitting, key=lambda split: (min(split), used(split), split[1]))
        flags = []
        if (prefill, decode) != (given["prefill"], given["decode"]):
            flags.append(f"--prefill {prefill} --decode {decode}")
        if prefill:
            flags.append(f"--prefill-tp {prefill_tp}")
        flags.append(f"--decode-tp {decode_tp}")
        return " ".join(flags)

    def why_one_copy(self, config: ModelConfig) -> str | None:
        """Return why to start one flex worker, if no workers were asked for and two do not fit."""
        settings = self._settings
        ranks = settings.ranks
        has_chosen = settings.launch != LaunchSettings() or ranks.prefill_tp or ranks.decode_tp
        if has_chosen or max(self._users.values(), default=0) < 2:
            return None
        tp_size = ranks.tensor_parallel_size
        if tp_size > 1 and 2 * tp_size > torch.cuda.device_count():
            lack = f"--tensor-parallel-size {tp_size} leaves no GPUs"
        elif tp_size == 1 and not _has_room(settings, config):
            lack = "the GPU has no room"
        else:
            return None
        return f"{lack} for a second copy of the model, so one flex worker takes both roles"


def _has_room(settings: ServeCommand, config: ModelConfig) -> bool:
    """Whether the decode worker would have a pool, and in it any --max-model-len that was given."""
    engine, worker = settings.workers()[0].engine, settings.worker
    device = capacity.choose_device(engine)
    limits = capacity.choose_limits(engine, config, device)
    layout = capacity.choose_layout(engine, config, limits.context, device, 1)
    for_draft = 0
    if worker.speculative_model:
        draft = read_config(find_config(worker.speculative_model))
        for_draft = DraftPlan(draft, worker, engine, device).bytes
    try:
        pages = capacity.choose_pool_pages(engine, config, layout, limits, device, 1, for_draft)
    except StartupError:
        return False
    tables = capacity.choose_tables(layout, limits, only_prompts=True)
    is_asked_for = engine.max_model_len and not engine.kv_cache_tokens
    return not is_asked_for or tables.longest(pages, limits.context) >= limits.context


def check_for_launcher(settings: ServeCommand) -> str | None:
    """Raise if the workers could not use their GPUs, and log it if they would share them.

    Return the reason if the launcher is to start one flex worker instead.
    """
    plan = GpuPlan(settings)
    worker = settings.worker
    folder = find_model(worker.model, with_weights=False, revision=worker.revision)
    config = read_config(folder / "config.json", settings.engine.quantization)
    if reason := plan.why_one_copy(config):
        return reason
    advice = plan.sharing_advice(config)
    advice = advice or preflight.unseen_gpu(settings.engine)
    if advice:
        log.log(logging.INFO if plan.shares_the_only_gpu else logging.WARNING, "%s", advice)
    return None


def _at_most(prefill: int, decode: int, workers: int) -> tuple[int, int]:
    """Drop workers from the more numerous role until only so many are left."""
    while prefill + decode > workers:
        if prefill >= decode:
            prefill -= 1
        else:
            decode -= 1
    return prefill, decode


def _spelled(gpus: list[int]) -> str:
    return "cuda:" + ",".join(map(str, gpus))
