"""Movers for simulated workers: the real ones, and a stand-in for reads that cannot be recalled."""

from functools import partial

from baton.protocol.orders import Offer
from baton.transport.movers import Connection, Movers, Parcel
from baton.transport.movers.choice import add_zmq
from baton.transport.movers.cuda_ipc import CudaIpcSource, connect_cuda_ipc
from baton.transport.movers.shm import StagingSource, connect_shm
from tests.simulation.simulator.world import require

STAGING_SLOTS = 12


class RemoteSource:
    def __init__(self, worker):
        self.offer = Offer(worker.name)

    def expose(self, pages, peer):
        return Parcel(len(pages), pages)


class RemoteRead:
    """As on a network card: it lands when it lands, whatever either process has decided or is doing by then."""

    def __init__(self, worker, sender, cut, places, pages):
        self._cut = cut
        self.done = self.abandoned = False
        self.error = None
        self._worker, self._sender, self._places, self._pages = worker, sender, places, pages
        worker.leader.reads[self] = pages
        edited = {page for edit in worker.queued("edits") for page in (*edit.reads, *edit.writes)}
        require(edited.isdisjoint(pages), "a read may overtake an edit of its pages")
        world = worker.world
        world.after(max(0, world.reads_held_until - world.now) + world.random.uniform(0.0001, 0.03), self._land)

    def abandon(self):
        if not self.done and self._worker.fails_to_abandon:
            self._worker.fails_to_abandon = False
            raise OSError("the card would not say what is under way")
        self.abandoned = True
        return () if self.done else self._pages

    def _land(self):
        rank, worker, cut = self._worker, self._worker.leader, self._cut
        if self.abandoned and worker.alive:
            owned = [page for sequence in worker.scheduler.running for page in sequence.pages.ravel().tolist()]
            require(
                {*owned, *worker.pool._free, *worker.pool._idle}.isdisjoint(self._pages),
                "bytes landed in a page that was given up",
            )
            worker.late_landings += 1
        if self._sender.alive:
            contents = [
                bytearray(view[cut.their_offset :][: cut.size]) for view in self._sender.engine.read(self._places)
            ]
            if worker.world.tamper:
                worker.world.tamper(None, contents)
            for view, content in zip(rank.engine.read(self._pages), contents, strict=True):
                view[cut.own_offset :][: cut.size] = content
        else:
            self.error = "the sender is gone"
        self.done = True
        del worker.reads[self]
        rank.wake()


class RemoteConnection(Connection):
    bypasses_store = True

    def __init__(self, worker, offer, cut):
        self._cut = cut
        self._worker, self._sender = worker, worker.world.listening[offer.where]

    def fetch(self, parcel, pages):
        return RemoteRead(self._worker, self._sender, self._cut, parcel.places, pages)


def simulated_movers(worker, names):
    store, movers = worker.store, Movers()
    kinds = {
        "cuda-ipc": (partial(CudaIpcSource, store), partial(connect_cuda_ipc, store)),
        "shm": (partial(StagingSource, store, STAGING_SLOTS), partial(connect_shm, store)),
        "mooncake": (partial(RemoteSource, worker), partial(RemoteConnection, worker)),
    }
    for name in names.split(","):
        if name == "zmq":
            add_zmq(movers, store, worker, worker.name, STAGING_SLOTS)
        elif name != "cuda-ipc" or store.on_device:
            source, movers.connectors[name] = kinds[name]
            movers.details[name] = "simulated"
            movers.sources[name] = source()
    if store.on_device and movers.answer_pull:
        movers.answer_pull = partial(_for_pulls, store, movers.answer_pull)
        movers.backlogs = [partial(_for_pulls, store, backlog) for backlog in movers.backlogs]
    return movers


def _for_pulls(store, action, *args):
    store.answering_pulls = True
    action(*args)
    store.answering_pulls = False
