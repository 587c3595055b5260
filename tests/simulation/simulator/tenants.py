"""Keys with weights and priorities for the random seeds, and the check that nothing starves.

The bounds count a worker's own steps and starts, so they hold whatever faults slow it down.
"""

import random
from collections import Counter

from tests.simulation.simulator.model import VOCAB_SIZE
from tests.simulation.simulator.worker import Worker
from tests.simulation.simulator.world import require

MOST_STEPS_WITHOUT_A_TURN = 160
"""A long prompt may wait for what runs, and for one more sequence of each other tenant. Each takes up to 60 steps."""
MOST_STARTS_AHEAD = 48
"""The scheduler allows 32, and those that had slots already may start too."""
_FLOOD_EVERY = 16
_LOOK_SECONDS = 0.05


class Tenants:
    def __init__(self, cluster, seed):
        self._cluster = cluster
        self._random = pick = random.Random(f"tenants {seed}")
        self._weights = {tenant: pick.choice([1, 1, 3, 0.5]) for tenant in "abc"}
        self._priorities = pick.choice([[0], [-1, 0, 0, 5]])
        self._watches = {}
        self._look()
        if seed % _FLOOD_EVERY == 0:
            cluster.world.after(pick.uniform(0, 1), lambda: cluster["router-0"].do(self._flood))

    def options(self, tenant):
        return {"weight": self._weights[tenant], "priority": self._random.choice(self._priorities)}

    def _flood(self):
        """One key sends a backlog that outranks a request of its own, and then another key asks."""
        for priority in [-1] * 3 + [5] + [-1] * 20:
            self._ask("a", priority, n=4)
        self._ask("c", 0, n=1)

    def _ask(self, tenant, priority, n):
        prompt = [self._random.randrange(VOCAB_SIZE) for _ in range(self._random.randint(2, 8))]
        self._cluster.ask(prompt, n=n, max_tokens=8, tenant=tenant, weight=self._weights[tenant], priority=priority)

    def _look(self):
        for process in self._cluster.processes.values():
            if isinstance(process, Worker) and process.alive:
                self._watches.setdefault(process, _Watch(process)).look()
        self._cluster.world.after(_LOOK_SECONDS, self._look)


class _Watch:
    """Judges one worker by the steps that it has run, and knows nothing of the scheduler's policy."""

    def __init__(self, worker):
        self._worker = worker
        self._steps_seen = 0
        self._started = set()
        self._steps_missed = Counter()
        """By tenant that could go on, how many steps have run since it was in one."""
        self._starts_ahead = {}
        """By waiting sequence, how many of its line have started since it was the oldest."""

    def look(self):
        name = self._worker.name
        steps, self._steps_seen = self._worker.steps_run[self._steps_seen :], len(self._worker.steps_run)
        if not steps:
            return
        waiting = self._waiting_for_a_turn()
        able = self._able_tenants(waiting)
        self._steps_missed = Counter({tenant: self._steps_missed[tenant] for tenant in able})
        self._starts_ahead = {each: count for each, count in self._starts_ahead.items() if each in waiting}
        oldest = self._oldest_by_line()
        for step in steps:
            self._steps_missed.update(able)
            for sequence in step.sequences:
                self._steps_missed[sequence.prompt.tenant] = 0
                if sequence not in self._started and _line(sequence) in oldest:
                    self._starts_ahead[oldest[_line(sequence)]] += 1
                self._started.add(sequence)
        for sequence in waiting:
            self._starts_ahead.setdefault(sequence, 0)
        missed, ahead = max(self._steps_missed.values()), max(self._starts_ahead.values(), default=0)
        require(missed <= MOST_STEPS_WITHOUT_A_TURN, f"a tenant starves on {name}")
        require(ahead <= MOST_STARTS_AHEAD, f"a request starves behind its own tenant's on {name}")

    def _oldest_by_line(self):
        """A line is left out while its oldest waits for pages, since the next one does not inherit its claim."""
        youngest_first = sorted(self._worker.scheduler.waiting, key=lambda each: -each.arrival)
        oldest = {_line(each): each for each in youngest_first}
        return {line: each for line, each in oldest.items() if each in self._starts_ahead}

    def _waiting_for_a_turn(self):
        """Not those that wait for pages to arrive: their own, or those of a prompt that they may share."""
        scheduler = self._worker.scheduler
        awaited = {self._opening(each) for each in scheduler.running if scheduler.slots.waits_for_kv(each.slot)}
        free = (each for each in scheduler.waiting if not (each.on_hold or each.prefetching))
        return dict.fromkeys(each for each in free if self._opening(each) not in awaited)

    def _opening(self, sequence):
        return sequence.prompt.tenant, *sequence.tokens[: self._worker.kv.tables.page_size]

    def _able_tenants(self, waiting):
        """Those with work that waits for nothing but this worker's choice."""
        scheduler = self._worker.scheduler
        slots = scheduler.slots
        ready = {each for some in slots.ready(self._worker.kv.most_in_flight) for each in slots.sequences[some]}
        stuck_lanes = {each.lane for each in scheduler.running if each not in ready}
        return {each.prompt.tenant for each in [*ready, *waiting] if each in ready or each.lane not in stuck_lanes}


def _line(sequence):
    return sequence.prompt.tenant, sequence.lane
