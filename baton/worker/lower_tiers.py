"""Opening a rank's cache tiers below the pool, with the threads that copy to and from them."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from baton.engine import preflight
from baton.engine.kv.cache.host_memory import HostMemory, InBackground
from baton.engine.kv.disk import entry
from baton.engine.kv.disk.folder import Folder
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.runner.engine import Engine
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.ranks import Shard
from baton.worker.settings import WorkerSettings

Wake = Callable[[], object]


def open_host_memory(engine: Engine, tokens: int, wake: Wake) -> HostMemory | None:
    slots = engine.layout.pages_for(tokens) * engine.layout.tables
    # Under HiSparse, --host-cache-tokens has sized the pool itself, so there is no host tier.
    if not slots or engine.buffers:
        return None
    return HostMemory(slots, engine.store.twin(), _new_thread(engine.device, wake, "host-tier"))


def open_folder(settings: WorkerSettings, on_this_node: Shard) -> Folder | None:
    """Open the disk tier's folder. This comes before the model loads, so a mistake shows at once."""
    if settings.disk_cache_dir is None:
        return None
    return Folder(Path(os.path.expanduser(settings.disk_cache_dir)), on_this_node)


def open_disk(
    folder: Folder,
    tokens: int | None,
    engine: Engine,
    fingerprint: Fingerprint,
    shard: Shard,
    kv_heads: int,
    wake: Wake,
) -> DiskRank:
    layout, heads = engine.layout, shard.part(kv_heads)
    if tokens is not None:
        page_bytes = layout.page_bytes // len(heads) * kv_heads
        folder.limit = layout.pages_for(tokens) * layout.tables * page_bytes
    new_thread = partial(_new_thread, engine.device, wake)
    model = entry.model_folder(fingerprint)
    return DiskRank(folder, model, heads, engine.store.twin, new_thread, time.time_ns)


def _new_thread(device: torch.device, wake: Wake, name: str) -> InBackground:
    """Start a thread for jobs. Unlike an executor's, it cannot keep the process from exiting."""
    jobs: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()

    def work() -> None:
        preflight.enter_device(device)
        while True:
            job, future = jobs.get()
            try:
                job()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            wake()

    def submit(job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        jobs.put((job, future))
        return future

    threading.Thread(target=work, name=name, daemon=True).start()
    return submit
