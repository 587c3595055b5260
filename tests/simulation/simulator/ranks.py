"""A simulated worker's ranks. Each has the production runner, around a stand-in for the model."""

from baton.engine.kv.cache.host_memory import HostMemory
from baton.engine.kv.disk.entry import model_folder
from baton.engine.kv.disk.rank import DiskRank
from baton.engine.runner.runner import Runner
from baton.engine.runner.tokens import TokenSelector
from baton.transport.handoff.pages import Pages
from baton.worker.tp.follower import Follower
from tests.simulation.simulator.device import LateStore
from tests.simulation.simulator.disk import DiskThread
from tests.simulation.simulator.model import PAGE_SIZE, Copier, StandIn, StandInSampler
from tests.simulation.simulator.movers import simulated_movers
from tests.simulation.simulator.world import Process

TOKEN = "token"


class Rank(Process):
    fails_to_abandon = False
    """Set this to make the release of its next unfinished read raise."""
    serving = False
    """Whether start-up is over, after which nothing may wait for the device."""

    def load(self, leader, shard, pages, slots, kv_heads, transports, host_pages, on_device, files):
        self.leader = leader
        self.engine = StandIn(pages, leader.tables, shard.part(kv_heads))
        self.engine.leader = leader.engine
        self.store = LateStore(self) if on_device else self.engine
        self.runner = Runner(self.engine, TokenSelector(StandInSampler(self.engine), slots), slots, PAGE_SIZE)
        self.copier = Copier(self)
        self.hosts = [HostMemory(size, self.store.twin(), self.copier) for size in host_pages]
        self.disk = files and DiskRank(
            files,
            model_folder(leader.fingerprint),
            shard.part(kv_heads),
            self.store.twin,
            lambda name: DiskThread(self, files),
            lambda: int(1e9 * self.world.now),
        )
        self.own_pages = Pages(self.store, simulated_movers(self, transports), shard, kv_heads)
        self.world.listening[self.name] = self

    def queued(self, stream):
        """The work that its device has not done yet, among the "edits" or the "transfers"."""
        return getattr(self.store, stream).queue if self.store.on_device else ()


class FollowingRank(Rank):
    def __init__(self, leader, shard, *settings):
        super().__init__(leader.world, f"{leader.name}/{shard.rank}")
        self.load(leader, shard, *settings)
        self.steps = []
        """Those that it has been sent, and in whose collectives it waits."""
        host = next(iter(self.hosts), None)
        self.handler = Follower(self.own_pages, host, self.disk, leader.tables.count, TOKEN, self._launch)

    @property
    def empty(self):
        """Whether it keeps nothing but its open connections."""
        return not self.handler._under_way and self.handler._on_drop.keys() == self.handler._connections.keys()

    def settle(self):
        self.handler.report()
        if self.handler.lost:
            self.kill()

    def _launch(self, step):
        self.steps.append(step)
        self.leader.wake()
