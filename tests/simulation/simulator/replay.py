"""A trace of requests through simulated workers. One of its blocks of 512 tokens is one page here."""

from collections import Counter, OrderedDict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from baton.bench.trace import BLOCK_TOKENS
from baton.engine.step import StepOutput
from baton.router.fleet.placement import Placed, Placement
from tests.simulation.simulator import cluster as simulated
from tests.simulation.simulator import invariants
from tests.simulation.simulator.model import PAGE_BYTES, PAGE_SIZE, VOCAB_SIZE
from tests.simulation.simulator.world import Connection, require

_STEP_BLOCKS = 16
_SECONDS_PER_OUTPUT_TOKEN = 0.03


class Result(NamedTuple):
    hit_rate: float
    """The share of prompt tokens that no worker computed."""
    unmoved: float
    imbalance: dict


def shared_lru_hit_rate(trace, capacity):
    """The yardstick, which shares no code with the cache."""
    cache, hits = OrderedDict(), 0
    for request in trace:
        blocks = request["hash_ids"]
        found = next((index for index, block in enumerate(blocks) if block not in cache), len(blocks))
        hits += min(found * BLOCK_TOKENS, request["input_length"])
        for block in reversed(blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits / sum(request["input_length"] for request in trace)


def replay(trace, workers, capacity, busy=0.7, speed_up=1, round_robin=False):
    seconds = (trace[-1]["timestamp"] - trace[0]["timestamp"]) / 1000 / speed_up
    per_token = busy * workers * seconds / sum(PAGE_SIZE * len(request["hash_ids"]) for request in trace)
    longest = PAGE_SIZE * max(len(request["hash_ids"]) + 8 for request in trace)
    with ExitStack() as patches:
        # Only time and placement matter here, so nothing is computed or checked.
        patches.enter_context(patch.object(invariants, "check", lambda worker: None))
        patches.enter_context(patch.object(simulated.Worker, "duration", _timed(per_token, speed_up)))
        patches.enter_context(patch.object(simulated, "reference", lambda r, _: ([1] * r.sampling.max_tokens, [])))
        patches.enter_context(patch.object(simulated.Worker, "execute", _ones))
        patches.enter_context(patch.object(Connection, "delay", lambda connection: 0.0005))
        if round_robin:
            patches.enter_context(patch.object(Placement, "choose", _in_turn))
        settings = {"slots": 64, "step_tokens": _STEP_BLOCKS * PAGE_SIZE, "handoff_timeout": 30.0, "queue": 10_000}
        cluster = simulated.SimulatedCluster(
            prefill=workers, decode=workers, pages=capacity // workers, max_model_len=longest, **settings
        )
        asked = []
        for request in trace:
            due = (request["timestamp"] - trace[0]["timestamp"]) / 1000 / speed_up
            cluster.world.after(due, partial(_ask, cluster, request, asked))
        cluster.world.run(seconds + 1)
        cluster.finish()
    require(all(stream.finished for stream, _ in asked), "a request failed")
    return _result(cluster, asked)


def _ask(cluster, request, asked):
    digits = [block // VOCAB_SIZE**place % VOCAB_SIZE for block in request["hash_ids"] for place in range(PAGE_SIZE)]
    generated = min(8 * PAGE_SIZE - 2, -(-request["output_length"] * PAGE_SIZE // BLOCK_TOKENS))
    asked.append((cluster.ask([*digits, 0], max_tokens=max(1, generated)), request))


def _result(cluster, asked):
    prefill, decode = ([w for n, w in cluster.processes.items() if n.startswith(r)] for r in ("prefill", "decode"))
    computed = Counter()
    for worker in (*prefill, *decode):
        for step in worker.steps_run:
            for sequence, span in zip(step.sequences, step.spans, strict=True):
                prompt = sequence.prompt.tokens
                computed[sequence.prompt.log_id] += max(0, min(len(span.tokens), len(prompt) - 1 - span.start))
    loads, reused = {"prompt tokens": Counter(), "output tokens": Counter()}, 0
    for stream, request in asked:
        loads["prompt tokens"][stream.prefilled_by[0]] += request["input_length"]
        loads["output tokens"][stream.decoded_by] += request["output_length"]
        blocks = max(0, len(request["hash_ids"]) - computed[stream.request.prompt.log_id] // PAGE_SIZE)
        reused += min(blocks * BLOCK_TOKENS, request["input_length"])
    del loads["prompt tokens"]["local"]
    loads["computed tokens"] = Counter({worker.name: worker.status.counters["computed_tokens"] for worker in prefill})
    blocks = sum(len(request["hash_ids"]) for _, request in asked)
    moved = sum(worker.status.counters["kv_bytes_received"] for worker in decode) // PAGE_BYTES
    return Result(
        reused / sum(request["input_length"] for _, request in asked),
        1 - moved / blocks,
        {name: max(load.values()) * len(prefill) / load.total() for name, load in loads.items()},
    )


def _timed(per_token, speed_up):
    def duration(worker, step):
        prompt_tokens = sum(len(span.tokens) for span in step.spans if not span.logit_rows or len(span.tokens) > 1)
        tokens = BLOCK_TOKENS // PAGE_SIZE * any(span.logit_rows for span in step.spans)
        return prompt_tokens * per_token + tokens * _SECONDS_PER_OUTPUT_TOKEN / speed_up

    return duration


def _ones(worker, step):
    samples = step.input.samples
    step.output = StepOutput(samples * 0, samples, samples[samples > 0], [], {})


def _in_turn(placement, demand, account, decoders, prefillers, likely):
    turn = next(placement._choices)
    return Placed(decoders[turn % len(decoders)], [list(prefillers)[turn % len(prefillers)]], None)
