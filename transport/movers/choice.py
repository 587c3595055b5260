"""Which movers a worker has: the one that was asked for, or under `auto` all that can work here."""

import logging
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from baton.protocol.address import is_loopback
from baton.protocol.errors import StartupError
from baton.transport.links.link import Network
from baton.transport.movers import (
    CHUNK_BYTES,
    PULLED,
    RANKING,
    MoverError,
    Movers,
    PageStore,
    Source,
    pages_in,
    segment,
)
from baton.transport.movers.cuda_ipc import CudaIpcSource, connect_cuda_ipc
from baton.transport.movers.inline import InlineConnection, InlineSource, StagedInlineSource
from baton.transport.movers.mooncake import MooncakeConnector, MooncakeSource
from baton.transport.movers.mooncake_engine import MooncakeEngine, rdma_cards
from baton.transport.movers.pulled import PulledConnection, PulledSource, StagedAnswers, answer_pull
from baton.transport.movers.shm import SharedPoolSource, StagingSource, connect_shm
from baton.transport.movers.staging import Staging
from baton.transport.movers.uploads import Uploads, WritePages, write_in_place
from baton.transport.settings import TransportSettings

log = logging.getLogger(__name__)

_STAGED_MESSAGES = 16
"""How many chunks fit in the staging of `zmq` on a GPU. One peer may have a quarter."""


class MoverChoice:
    """Chooses a worker's movers, and owns what they need until `open` makes them.

    It is made before the model is loaded, so that most mistakes show at once.
    """

    def __init__(
        self, settings: TransportSettings, mostly_sends: bool, host: str, cuda: str | None = None
    ) -> None:
        """`host` is the address that this worker listens on. `cuda` is None on a CPU.

        If a worker `mostly_sends`, its pool on the host lies in shared memory. That saves `shm` a
        copy, but costs the pool its huge pages, which decoding needs more.
        """
        self._automatic = settings.transport == "auto"
        self._names = list(RANKING) if self._automatic else [settings.transport]
        self._mostly_sends = mostly_sends
        self._movers = Movers()
        self._shared_pool: segment.Segment | None = None
        self._mooncake: MooncakeEngine | None = None
        if self._automatic and cuda is None:
            self._names.remove("cuda-ipc")  # On a CPU nobody expects it, so it needs no reason.
        if "cuda-ipc" in self._names:
            with self._trying("cuda-ipc"):
                if cuda is None:
                    raise MoverError("it needs a GPU, and this worker is on the CPU; use shm")
                segment.ipc_namespace()
        if "shm" in self._names:
            with self._trying("shm"):
                segment.ipc_namespace()
        if "mooncake" in self._names:
            with self._trying("mooncake"):
                self._start_mooncake(settings, host, cuda)

    def pool_memory(self, size: int) -> memoryview | None:
        """Return shared memory for a pool on the host, if the `shm` mover will send from it."""
        if self._mostly_sends and "shm" in self._names:
            with self._trying("shm"):
                self._shared_pool = segment.create(size)
                return self._shared_pool.memory
        return None

    def open(self, store: PageStore, network: Network, address: str = "") -> Movers:
        """Make the movers over `store`. `address` is a follower's, as `PulledSource` takes it."""
        movers = self._movers
        if "cuda-ipc" in self._names:
            with self._trying("cuda-ipc"):
                if not store.on_device:
                    raise MoverError("under HiSparse, the pool is in host memory")
                self._add_source("cuda-ipc", partial(CudaIpcSource, store))
                movers.connectors["cuda-ipc"] = partial(connect_cuda_ipc, store)
                movers.details["cuda-ipc"] = "pool to pool"
        if "shm" in self._names:
            with self._trying("shm"):
                if self._shared_pool is not None:
                    movers.sources["shm"] = SharedPoolSource(store, self._shared_pool)
                else:
                    self._add_source("shm", partial(StagingSource, store))
                movers.connectors["shm"] = partial(connect_shm, store)
                movers.details["shm"] = (
                    "staged through pinned memory" if store.on_device else "one copy"
                )
        if self._mooncake is not None:
            with self._trying("mooncake"):
                self._mooncake.register(store)
                movers.sources["mooncake"] = MooncakeSource(store, self._mooncake)
                movers.connectors["mooncake"] = MooncakeConnector(
                    store, self._mooncake, network.wake
                )
                movers.details["mooncake"] = self._mooncake.detail
        if "zmq" in self._names:
            with self._trying("zmq"):
                add_zmq(movers, store, network, address)
        return movers

    def _add_source(self, name: str, make: Callable[[], Source]) -> None:
        """A worker that mostly receives keeps a mover even if it cannot send by it."""
        try:
            self._movers.sources[name] = make()
        except MoverError as error:
            if self._mostly_sends:
                raise
            log.warning("other workers cannot read this one's pages by %s: %s", name, error)

    def _start_mooncake(self, settings: TransportSettings, host: str, cuda: str | None) -> None:
        if self._automatic and not rdma_cards():
            raise MoverError("there is no RDMA card")
        if self._automatic and is_loopback(host):
            raise MoverError("it listens on every interface, and this worker is on loopback")
        self._mooncake = MooncakeEngine(settings, settings.mooncake_host or host, cuda)
        log.warning(
            "Mooncake (%s) listens on every interface, on two of the ports %s, with no authentication: "
            "whoever reaches them can read and change KV pages",
            self._mooncake.detail,
            settings.mooncake_ports,
        )

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except MoverError as error:
            if not self._automatic:
                raise StartupError(f"--transport {name} cannot be used: {error}") from None
            self._names.remove(name)
            self._movers.unusable[name] = str(error)


def add_zmq(
    movers: Movers, store: PageStore, network: Network, address: str, slots: int = 0
) -> None:
    """Add the two movers behind `--transport zmq`. On a GPU, each way has `slots` of staging."""
    write: WritePages = partial(write_in_place, store)
    if store.on_device:
        # With one staging for both ways, workers that send to each other could wait on each other.
        uploads = Uploads(store, _private_staging(store, slots))
        outgoing = _private_staging(store, slots)
        answers = StagedAnswers(store, outgoing)
        write = uploads.start
        movers.sources["zmq"] = StagedInlineSource(outgoing)
        movers.answer_pull = answers.answer
        movers.backlogs += [uploads.poll, answers.poll]
    else:
        movers.sources["zmq"] = InlineSource(store)
        movers.answer_pull = partial(answer_pull, store)
    movers.sources[PULLED] = PulledSource(store, address)
    movers.connectors["zmq"] = partial(InlineConnection, write)
    movers.connectors[PULLED] = partial(PulledConnection, write, network)
    movers.details["zmq"] = "on the link"


def _private_staging(store: PageStore, slots: int) -> Staging:
    size = (slots or _STAGED_MESSAGES * pages_in(CHUNK_BYTES, store)) * store.page_bytes
    return Staging(store, memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)))
