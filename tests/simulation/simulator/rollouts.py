"""A seed's second model, and the roll of its first to other weights, one worker at a time."""

import random

from baton.router.settings import RouterSettings
from tests.simulation.simulator.world import require


def roll(cluster, names, weights, gap=0.3):
    """Drain each worker in turn, and start it again with `weights`. The next waits until it has been `gap` s away."""
    if not names:
        return
    name, *rest = names
    worker = cluster[name]
    cluster.makers[name].keywords["weights"] = weights
    worker.do(worker.handler.drain)

    def replace_when_dead():
        if worker.alive:
            cluster.world.after(0.05, replace_when_dead)
        else:
            cluster.world.after(gap, restart)

    def restart():
        if cluster[name] is worker:
            cluster.restart(name)
        cluster.world.after(gap, lambda: roll(cluster, rest, weights, gap))

    replace_when_dead()


class Rollouts:
    """What one seed does with models. It draws from a generator of its own."""

    def __init__(self, seed):
        self._random = random.Random(f"models {seed}")
        self.has_second_model = self._random.random() < 0.25
        self.rolls = self._random.random() < 0.3
        self.left_a_gap = False
        """Whether a model's only decode worker was replaced so slowly that new requests could give up on it."""
        self._names = []

    def settings(self, prefill, decode):
        """Return the cluster's settings. The second model has the last worker of each role."""
        if not self.has_second_model:
            return {"prefill": prefill, "decode": decode}
        own = [f"decode-{decode}", *[f"prefill-{prefill}"] * bool(prefill)]
        counts = {"prefill": prefill + bool(prefill), "decode": decode + 1}
        return counts | {"model_name": dict.fromkeys(own, "second"), "weights": dict.fromkeys(own, "second's")}

    def start(self, cluster):
        if self.rolls:
            workers = [name for name in cluster.makers if not name.startswith("router")]
            names = [name for name in workers if "model_name" not in cluster.makers[name].keywords]
            self._random.shuffle(names)
            self._names = names
            cluster.world.after(self._random.uniform(0, 2), lambda: roll(cluster, names, "new", gap=0.1))

    def finish(self, cluster):
        cluster.run_until(lambda: not self.rolls or cluster[self._names[-1]].tables.weights == "new", 120)
        has_one_decoder = sum(name.startswith("decode") for name in self._names) == 1
        self.left_a_gap = has_one_decoder and cluster.world.now > RouterSettings().failover_timeout

    def any_model(self):
        return self._random.choice([None, "stand-in", *["second"] * self.has_second_model])

    def check(self, stream):
        if stream.model and stream.weights:
            is_right = (stream.weights == "second's") == (stream.model == "second")
            require(is_right, f"{stream.request.id} got another model")
