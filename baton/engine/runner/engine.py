"""One rank's share of a model, loaded on its device together with the pool's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from baton.engine import capacity
from baton.engine.cores import CoreShare
from baton.engine.kernels import ShareMemory, open_kernels
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.hisparse.sizes import Sizes, choose_sizes
from baton.engine.kv.recurrent import FRAMES
from baton.engine.kv.store import DevicePageStore, HostPageStore, pinned_pool
from baton.engine.loading.config import ModelConfig
from baton.engine.loading.weights import Weights
from baton.engine.models import load_model
from baton.engine.ranks import ALONE, Ranks
from baton.engine.runner.batch import Batch
from baton.engine.runner.drafts import DraftRunner
from baton.engine.runner.model import WaitForDevice
from baton.engine.runner.runner import Runner
from baton.engine.runner.tokens import TokenSelector
from baton.engine.sampling.sampler import Sampler
from baton.engine.settings import EngineSettings
from baton.protocol.errors import StartupError

PoolMemory = Callable[[int], memoryview | None]
"""Given a size in bytes, this may supply a CPU pool's memory, such as a shared segment."""


class Engine:
    """Owns the weights, the kernels and the pool's bytes, and runs a `Batch` through them.

    Making one loads the model and compiles every kernel, so that no request waits for that. On a
    GPU it also runs the largest steps, so that no request is the first to find memory short.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        settings: EngineSettings,
        cores: CoreShare,
        pool_memory: PoolMemory = lambda size: None,
        ranks: Ranks = ALONE,
        share_memory: ShareMemory | None = None,
        bytes_beside: int = 0,
        pages: int | None = None,
    ) -> None:
        """`bytes_beside` of the device's memory are left for a draft model.

        That one's engine is then given its `pages`, and plans nothing.
        """
        self._drafts: DraftRunner | None = None
        self._ranks = ranks
        self.vocab_size = config.vocab_size
        self.device = capacity.choose_device(settings)
        self.limits = capacity.choose_limits(settings, config, self.device)
        self.layout = capacity.choose_layout(
            settings, config, self.limits.context, self.device, ranks.shard.tp_size
        )
        hisparse = None
        if pages is None:
            pages, hisparse = self._size_pool(config, settings, bytes_beside)
        self.pages = pages
        weight_bytes = config.weight_bytes(ranks.shard.tp_size, self.layout.dtype.itemsize)
        self.bytes_a_token = weight_bytes * config.active_share
        """A step for one stream reads this much of the weights."""
        self._spare_slots = self.layout.spare_slots

        with _explaining_lack_of_memory(self.device):
            self.kernels = open_kernels(
                self.device, self.layout, self.limits, cores, ranks, share_memory
            )
            self._model = load_model(config, weights, self.kernels, self.limits.context)
            self._pool = self._allocate_pool(pool_memory, on_host=hisparse is not None)
            self.buffers = (
                DeviceBuffers(hisparse, self.layout, self._pool, self.device) if hisparse else None
            )
            # This collective notices a rank that died while loading. NCCL's own start would hang.
            ranks.least(0)
            self._run_model = self.kernels.compile(self._model.forward, self._pool, self.buffers)
            sampling = self.kernels.open_sampler(config.vocab_size)
            self._sampler = Sampler(sampling, self.limits.sequences, config.vocab_size)
            self._warm_up()

        store_class = DevicePageStore if self._pool.is_cuda else HostPageStore
        self.store = store_class(self._pool, self.layout, self.kernels)
        self.store.checksums([0])

    def make_runner(self) -> Runner:
        slots = self.limits.sequences
        selector = TokenSelector(self._sampler, slots)
        return Runner(self, selector, slots, self.layout.page_size, self._drafts)

    def draft_with(self, draft: "Engine") -> None:
        """Have the runners that are made from now on guess with another engine."""
        self._drafts = DraftRunner(
            draft, draft._sampler, draft.layout.page_size, draft.vocab_size, draft.store.clear
        )

    def starts_at_once(self, batch: Batch) -> bool:
        return self.kernels.replays_graph(batch)

    def run_batch(self, batch: Batch) -> torch.Tensor | None:
        """Start the model on this rank. Only rank 0 gets the logits."""
        if batch.pages.shape[1] != self.layout.tables:  # The kernels check no index.
            raise ValueError(
                f"the spans have {batch.pages.shape[1]} page tables, not {self.layout.tables}"
            )
        frame = self.layout.frame
        if frame and batch.frames.shape != (len(batch.row_starts) - 1, FRAMES, frame.pages):
            raise ValueError(f"each span needs {FRAMES} frames of {frame.pages} pages")
        self.store.before_step()
        self._clear_spare_slots(batch)
        if self.buffers:
            self.buffers.prepare(batch)
        logits = self._run_model(batch)
        return None if logits is None else logits[:, : self.vocab_size]

    def mark(self) -> WaitForDevice:
        if self.device.type == "cpu":
            return lambda: None
        event: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return event.synchronize

    def _warm_up(self) -> None:
        self.kernels.warm_up()
        # A CPU takes memory only as it is used, so there one row is enough, to compile.
        rows = 1 if self.device.type == "cpu" else self.limits.logit_rows
        self._sampler.warm_up(torch.zeros(rows, self.vocab_size, device=self.device))
        wait = self.mark()
        wait()

    def _size_pool(
        self, config: ModelConfig, settings: EngineSettings, bytes_beside: int
    ) -> tuple[int, Sizes | None]:
        """Return the pool's page count and, under HiSparse, how the device's memory is divided."""
        layout, limits, ranks = self.layout, self.limits, self._ranks
        affordable = capacity.choose_pool_pages(
            settings, config, layout, limits, self.device, ranks.shard.tp_size, bytes_beside
        )
        # A page has the same number on every rank, so all take the smallest pool.
        on_device = ranks.least(affordable)
        if not settings.enable_hisparse:
            return on_device, None
        on_host = ranks.least(
            capacity.choose_host_pages(settings, layout, limits, self.device, on_device)
        )
        return on_host, choose_sizes(
            settings, layout, limits.context, limits.sequences, on_device, on_host
        )

    def _allocate_pool(self, pool_memory: PoolMemory, on_host: bool) -> torch.Tensor:
        # One more page serves test transfers, and covers a kernel's reading a little past the end.
        pages = self.pages + 1
        if on_host:
            return pinned_pool(pages, self.layout, self.device)
        memory = pool_memory(pages * self.layout.page_bytes) if self.device.type == "cpu" else None
        if memory:
            flat = torch.frombuffer(memory, dtype=self.layout.stored_dtype)
            return flat.view(pages, *self.layout.shape)
        return self.kernels.allocate_pool(pages)

    def _clear_spare_slots(self, batch: Batch) -> None:
        """Zero the spare slots of each page that the batch begins.

        No layer writes to them, so an earlier request's KV would stay there and be sent.
        """
        page_size = self.layout.page_size
        for table, first_spare in self._spare_slots.items():
            begun = batch.slot_mapping[batch.positions % page_size == 0, table] // page_size
            pool = self.layout.of_table(table).view(self._pool)
            for page in begun.tolist():  # A list as an index would make the host wait for a GPU.
                pool[page, :, first_spare:].zero_()


@contextmanager
def _explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:2])
        raise StartupError(
            f"too little memory on {device} for the model, the pool and the largest step ({cause}); "
            "lower --gpu-memory-utilization, --kv-cache-tokens or --max-num-batched-tokens"
        ) from None
