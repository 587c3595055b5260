"""A pool on a GPU. Its work happens as late as the store's promises allow, and never when it is asked for."""

from collections import deque
from functools import partial

from baton.protocol.store import DONE, PoolHandle
from tests.simulation.simulator.world import require
from tests.support.stores import ImmediateRegion, ImmediateStore


class Work:
    def __init__(self, stream, action, reads, writes):
        self.done = False
        self.reads, self.writes = reads, writes
        self.action = action
        self.edits_before = None
        self.value = None
        self._stream = stream

    def result(self):
        require(self.done or not self._stream.rank.serving, "a loop waited for the device")
        self._stream.run_through(self)
        return self.value


class Stream:
    def __init__(self, rank, behind=None):
        self.rank, self.queue = rank, deque()
        self.held_until = 0.0
        self._behind = behind

    def add(self, action, reads=(), writes=()):
        work, world = Work(self, action, reads, writes), self.rank.world
        work.edits_before = self._behind.queue[-1] if self._behind and self._behind.queue else None
        self.queue.append(work)
        # A device goes on while its process is paused.
        delay = world.random.uniform(0.0001, world.random.choice([0.002, 0.05]))
        world.after(max(0, self.held_until - world.now) + delay, partial(self._end, work))
        return work

    def run_through(self, last):
        while not last.done:
            work = self.queue.popleft()
            if work.edits_before:
                self._behind.run_through(work.edits_before)
            work.value, work.done = work.action(), True

    def run_all(self):
        if self.queue:
            self.run_through(self.queue[-1])

    def _end(self, work):
        world, edit = self.rank.world, work.edits_before
        if edit and not edit.done and self._behind.held_until > world.now:
            world.after(self._behind.held_until - world.now, partial(self._end, work))
        elif self.rank.alive:
            self.run_through(work)
            self.rank.wake()


class LateStore:
    on_device = True

    def __init__(self, rank):
        self.rank, self.memory = rank, rank.engine
        self.pages, self.page_bytes = rank.engine.pages, rank.engine.page_bytes
        self.edits = Stream(rank)
        self.transfers = Stream(rank, behind=self.edits)
        self.peers_mapped = []
        """The ranks whose pools it has mapped."""
        self.answering_pulls = False
        """A pull is of no hand-off, so it may rightly name pages that the sender has given up."""
        rank.engine.before_step = self.edits.run_all

    def copy(self, sources, targets):
        self.memory.check_writable(targets)
        self.edits.add(lambda: self.memory.put(targets, self.memory.read(sources)), sources, targets)

    def clear(self, pages):
        self.memory.check_writable(pages)
        self.edits.add(partial(self.memory.put, pages, [bytes(self.page_bytes)] * len(pages)), writes=pages)

    def clear_tail(self, page, tokens, table=0):
        self.edits.add(partial(self.memory.clear_tail, page, tokens), writes=[page])

    def fence(self):
        return self.transfers.add(lambda: None) if self.edits.queue else DONE

    def start_checksums(self, pages):
        return self.transfers.add(partial(self.memory.checksums, pages), reads=pages)

    def checksums(self, pages):
        return self.start_checksums(pages).result()

    def write(self, pages, contents):
        self.transfers.add(partial(self.memory.write, pages, contents)).result()

    def attach(self, memory):
        return LateRegion(self, lambda: memory, opening=True)

    def pin(self, memory):
        return LateRegion(self, lambda: memory, opening=False)

    def export(self):
        return PoolHandle(self.rank.name, b"", 0)

    def open_pool(self, handle, size):
        """As with CUDA, the mapping outlives the process that exported it."""
        peer = self.rank.world.listening[handle.card]
        self.peers_mapped.append(peer)
        return LateRegion(self, lambda: bytearray().join(peer.engine.memory), opening=True, peer=peer)

    def twin(self):
        return _HostTierStore(self)


class LateRegion:
    error = None

    def __init__(self, store, memory_now, opening, peer=None):
        self.opening = opening
        self._store, self._memory_now, self._peer = store, memory_now, peer
        store.rank.after(0.01, partial(setattr, self, "opening", False))

    def copy_to_pool(self, places, pages, cut):
        def land():
            memory = self._memory_now()
            contents = [bytearray(memory[place * cut.their_page + cut.their_offset :][: cut.size]) for place in places]
            if self._store.rank.world.tamper:
                self._store.rank.world.tamper(None, contents)
            self._store.memory.write(pages, contents, cut.own_offset)

        require(not self.opening, "a region was used before it was open")
        return self._store.transfers.add(land, writes=pages)

    def copy_from_pool(self, pages, places):
        copy = partial(ImmediateRegion(self._store.memory, self._memory_now()).copy_from_pool, pages, places)
        return self._store.transfers.add(copy, reads=() if self._store.answering_pulls else pages)

    def close(self):
        peer, self._peer = self._peer, None
        if peer:
            self._store.transfers.add(partial(self._store.peers_mapped.remove, peer))


class _HostTierStore(ImmediateStore):
    """The host tier's thread waits for its own work, which comes after the edits so far."""

    def __init__(self, store):
        self.pages, self.page_bytes = store.pages, store.page_bytes
        self._store = store

    def read(self, pages):
        return self._after_edits().read(pages)

    def write(self, pages, contents, offset):
        self._after_edits().write(pages, contents, offset)

    def checksums(self, pages):
        return self._after_edits().checksums(pages)

    def _after_edits(self):
        self._store.edits.run_all()
        return self._store.memory
