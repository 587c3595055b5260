"""Goodput in the simulator, with the production scheduler and placement, and an 8B model's steps on GPUs.

Only time matters here, so nothing is computed or checked. A simulated prompt token stands for `SCALE` real ones.
"""

import random
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from baton.bench.trace import BLOCK_TOKENS
from baton.engine.scheduler.pace import Pace
from baton.engine.step import StepOutput
from baton.protocol.costs import Costs
from tests.simulation.simulator import cluster as simulated
from tests.simulation.simulator import invariants
from tests.simulation.simulator.model import PAGE_SIZE, VOCAB_SIZE
from tests.simulation.simulator.worker import Launched
from tests.simulation.simulator.world import Connection, Process, Side, require

SCALE = 32
CARD = Costs(step=7e-3, stream=25e-6, context=52e-9, token=27e-6, pair=1.3e-9, moved_token=5e-6)
"""Assumed, not measured: 16 GB of weights and 128 KiB of KV a token, at 2.5 TB/s, 600 TFLOP/s and 200 Gbit/s."""
POOL_TOKENS = 460_000
"""A reply's tokens are not scaled, so a pool also gets `reply_room` for each slot."""
NOISE = 0.05
_SETTINGS = {
    "slots": 64,
    "max_model_len": 6500,
    "local_prefill_tokens": 4,
    "overlap_from": 1,
    "handoff_timeout": 30.0,
    "queue": 100_000,
    "checksums": False,
}


class Outcome(NamedTuple):
    met: int
    requests: int
    late_first_tokens: int
    long_gaps: int
    prediction_error: float
    cluster: simulated.SimulatedCluster


def arrivals(phases, seed=0):
    """A trace in Mooncake's format. Each phase is (seconds, requests a second, prompt tokens, reply tokens)."""
    pick, trace, start = random.Random(seed), [], 0
    for seconds, rate, prompt, reply in phases:
        for at in sorted(pick.uniform(start, start + seconds) for _ in range(round(seconds * rate))):
            length, output = (round(each * pick.uniform(0.5, 1.5)) for each in (prompt, reply))
            ids = [1000 * len(trace) + block for block in range(-(-length // BLOCK_TOKENS))]
            trace.append({"timestamp": 1000 * at, "input_length": length, "output_length": output, "hash_ids": ids})
        start += seconds
    return trace


def goodput(trace, ttft, itl, speed_up=1, routers=1, slow=(), step_tokens=8192, reply_room=200, **counts):
    """Count the requests that meet both targets, in ms. The workers whose names end as in `slow` take twice as long."""
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (invariants, "check", lambda worker: None),
            (simulated, "Stream", _TimedStream),
            (simulated.Worker, "duration", lambda worker, step: _duration(worker, step, slow)),
            (simulated.Worker, "execute", _ones),
            (simulated.Worker, "_launch", _launch),
            (Pace, "tokens_that_fit", staticmethod(partial(_rest_of_chunk, step_tokens // SCALE))),
            (Connection, "delay", lambda connection: 0.0002),
            (Side, "_schedule", _at_the_link_rate),
            (Process, "tick_seconds", 0.05),
        ):
            patches.enter_context(patch.object(owner, name, stand_in))
        cluster = simulated.SimulatedCluster(
            **{"prefill": 0, "decode": 0} | counts,
            routers=routers,
            router_settings={"target_ttft": ttft, "target_itl": itl},
            step_tokens=step_tokens // SCALE + _SETTINGS["slots"],
            pages=(POOL_TOKENS // SCALE + _SETTINGS["slots"] * reply_room) // PAGE_SIZE,
            **_SETTINGS,
        )
        _TimedStream.world = world = cluster.world
        for number, request in enumerate(trace):
            due = (request["timestamp"] - trace[0]["timestamp"]) / 1000 / speed_up
            world.after(due, partial(_ask, cluster, f"router-{number % routers}", request))
        world.run(due + 0.001)
        while not all(stream.ended for stream in cluster.streams):
            world.run(1)
        cluster.finish()
    streams = cluster.streams
    require(all(stream.finished for stream in streams), "a request failed")
    late = [1000 * stream.first_token > ttft for stream in streams]
    stalled = [1000 * stream.longest_gap > itl for stream in streams]
    errors = [abs(each.generation.times.promise.predicted_first_token / each.first_token - 1) for each in streams]
    met = len(streams) - sum(map(max, late, stalled))
    return Outcome(met, len(streams), sum(late), sum(stalled), float(np.median(errors)), cluster)


class _TimedStream(simulated.Stream):
    """The client's own timing, which shares no code with the router's."""

    world = None

    def __init__(self, request, model):
        super().__init__(request, model)
        self.latest, self.first_token, self.longest_gap = self.world.now, None, 0.0

    def expect(self, model):
        pass

    def on_output(self, output, decode_id):
        waited, self.latest = self.world.now - self.latest, self.world.now
        if self.first_token is None:
            self.first_token, self.decoded_by, self.prefilled_by = waited, decode_id, [output.prefill]
        else:
            self.longest_gap = max(self.longest_gap, waited)
        self.failure, self.finished = output.failure, output.finish_reason is not None


def _ask(cluster, router, request):
    places = range(BLOCK_TOKENS // SCALE)
    tokens = [block // VOCAB_SIZE**place % VOCAB_SIZE for block in request["hash_ids"] for place in places]
    prompt = tokens[: request["input_length"] // SCALE]
    cluster.ask([*prompt, 0], router=router, max_tokens=max(1, request["output_length"]))


def _launch(worker, step):
    """As the worker's own, but it keeps no record."""
    worker.steps_run.clear()
    worker.launched.append(Launched(step, [], [], overlapped=False))
    if len(worker.launched) == 1:
        worker._start_timer()


def _duration(worker, step, slow):
    model = step.input.model
    starts, lengths = model.starts.astype(float), model.lengths.astype(float)
    is_stream = lengths == 1
    in_prompt = np.minimum(starts, worker.scheduler.slots.prefill_end[model.slots])
    context = (SCALE * in_prompt + starts - in_prompt)[is_stream].sum()
    tokens, at = SCALE * lengths[~is_stream], SCALE * starts[~is_stream]
    seconds = CARD.step + CARD.stream * is_stream.sum() + CARD.context * context
    seconds += (tokens * (CARD.token + CARD.pair * (at + tokens / 2))).sum()
    return float(seconds) * (2 if worker.name.endswith(slow) else 1) * worker.world.random.gauss(1, NOISE)


def _rest_of_chunk(chunk, plan, start):
    """A step's budget has room for every slot's stream, which scaled prompt tokens must not take."""
    return max(0, min(plan.spare_tokens, chunk - int(plan.lengths[plan.lengths > 1].sum())))


def _ones(worker, step):
    samples = step.input.samples
    step.started, step.output = True, StepOutput(samples * 0, samples, samples[samples > 0], [], {})


def _at_the_link_rate(side):
    _, flight = side.outbox[0]
    tokens = SCALE * PAGE_SIZE * len(flight.payload)
    side.connection.world.after(side.connection.delay() + CARD.moved_token * tokens, side._deliver)
