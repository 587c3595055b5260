"""Simulated time and connections. Everything random comes from one seeded generator, so a seed replays a run."""

import heapq
import itertools
import random
from collections import Counter, deque

from baton.transport.links.link import Link, WireError

PEER_TIMEOUT = 4.0


class Violation(AssertionError):
    pass


def require(condition, what):
    if not condition:
        raise Violation(what)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.listening = {}
        self.connections = []
        self.reads_held_until = 0.0
        self.taken_over = {}
        """By a migration's source and its request id there, how many tokens the target was given."""
        self.tamper = None
        """Called with each frame (None for a remote read) and its pages as they leave; may change them."""
        self._events = []
        self._order = itertools.count()

    def after(self, delay, action):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, action = heapq.heappop(self._events)
            action()
        return True


class Process:
    """A process with its own clock, which stands still while it is paused. It is also its links' network."""

    tick_seconds = 0.25

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.alive = True
        self.counters = Counter()
        self.links = {}
        self._paused_for = 0.0
        self._backlog = None
        self.after(world.random.uniform(0, self.tick_seconds), self._tick)

    @property
    def running(self):
        return self.alive and self._backlog is None

    def clock(self):
        return self.world.now - self._paused_for

    def after(self, delay, action):
        self.world.after(delay, lambda: self.do(action))

    def do(self, action):
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.alive:
            action()
            self.settle()

    def pause(self, seconds):
        def resume():
            backlog, self._backlog = self._backlog, None
            self._paused_for += seconds
            for action in backlog:
                self.do(action)

        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, resume)

    def kill(self):
        self.alive = False
        for side in list(self.links.values()):
            side.close()

    def dial(self, address, handler):
        return Connection(self, self.world.listening.get(address), handler).dialer.link

    def wake(self):
        self.after(0, lambda: None)

    def _tick(self):
        for link in list(self.links):
            link.tick()
        self.tick()
        self.after(self.tick_seconds, self._tick)

    def tick(self):
        pass

    def settle(self):
        pass


class Flight:
    """Like ZMQ's, it reads the pool when it leaves, not when it is sent."""

    def __init__(self, payload):
        self.payload = payload
        self.as_sent = [bytes(view) for view in payload]
        self.done = False


class Side:
    """One end of a connection: the wire of one link."""

    def __init__(self, connection, process, handler, timeout):
        self.connection = connection
        self.process = process
        self.other = None
        self.outbox = deque()
        self.link = Link(self, handler, process.clock, timeout, process.counters)
        process.links[self.link] = self

    def send(self, frame, payload):
        if self.connection.broken:
            raise WireError("the connection closed")
        self.outbox.append((frame, flight := Flight(payload)))
        if len(self.outbox) == 1:
            self._schedule()
        return flight

    def close(self):
        self.process.links.pop(self.link, None)
        # What is already queued may or may not get out.
        self.connection.world.after(self.connection.delay(), self.connection.cut)

    def _schedule(self):
        world = self.connection.world
        world.after(max(0, self.connection.held_until - world.now) + self.connection.delay(), self._deliver)

    def _deliver(self):
        world = self.connection.world
        if self.connection.broken:
            return
        if world.now < self.connection.held_until:
            self._schedule()
            return
        frame, flight = self.outbox.popleft()
        has_more = bool(self.outbox)  # A process that has dialed itself may add to it below.
        frame, payload = bytearray(frame), [bytearray(view) for view in flight.payload]
        flight.done = True
        require(payload == flight.as_sent, f"{self.process.name} reused a page during its transfer")
        if world.tamper:
            world.tamper(frame, payload)
        self.other.process.do(lambda: self.other.link.receive(frame, [memoryview(part) for part in payload]))
        if has_more:
            self._schedule()


class Connection:
    def __init__(self, process, listener, handler):
        self.world = process.world
        self.broken = False
        self.held_until = 0.0
        self._slowness = self.world.random.choice([0.001, 0.001, 0.01, 0.04])
        self.dialer = Side(self, process, handler, PEER_TIMEOUT)
        self.sides = [self.dialer]
        self.world.connections.append(self)
        if listener is None or not listener.alive:
            self.cut()
        else:
            self.sides.append(accepted := Side(self, listener, listener.handler, 2 * PEER_TIMEOUT))
            self.dialer.other, accepted.other = accepted, self.dialer

    def delay(self):
        return self.world.random.uniform(0.0001, self._slowness)

    def hold(self, seconds):
        self.held_until = self.world.now + seconds

    def cut(self):
        if self.broken:
            return
        self.broken = True
        self.world.connections.remove(self)
        for side in self.sides:
            for _, flight in side.outbox:
                flight.done = True
        # As with ZMQ, the dialer is told, and the listener finds out when it next sends.
        self.dialer.process.after(self.delay(), lambda: self.dialer.link.close("the connection closed"))
