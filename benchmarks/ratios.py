"""Flex workers against every useful fixed ratio, on 16 simulated GPUs behind four routers.

    python -m benchmarks.ratios [--trace TRACE.jsonl]

tests/simulation/simulator/goodput.py states the step costs that are assumed.
"""

import argparse
import logging
from pathlib import Path

from baton.bench.trace import read_trace
from tests.simulation.simulator.goodput import arrivals, goodput

WORKERS = 16
GAP_MS = 50
# Each phase would keep about three quarters of the cards busy, if they had no overhead.
SWING = [(15, 43, 8192, 32), (15, 92, 1024, 512)]
HALF_SPEED = tuple(f"-{index}" for index in range(1, WORKERS, 2))


def compare(title, trace, prefill_counts, chunks, **options):
    print(f"{title}: {len(trace)} requests, first token within {options['ttft']} ms", flush=True)

    def run(name, **workers):
        outcome = goodput(trace, itl=GAP_MS, routers=4, **options, **workers)
        print(
            f"  {name}: {outcome.met} met; {outcome.late_first_tokens} late, {outcome.long_gaps} with a long gap; "
            f"predictions off by {outcome.prediction_error:.0%}",
            flush=True,
        )
        return outcome.met

    flex = run("flex", flex=WORKERS)
    fixed = [run(f"{count}:{WORKERS - count}", prefill=count, decode=WORKERS - count) for count in prefill_counts]
    mixed = [run(f"0:{WORKERS} in chunks of {chunk}", decode=WORKERS, step_tokens=chunk) for chunk in chunks]
    for name, met in (("fixed ratio", fixed), ("chunk size with no prefill worker", mixed)):
        if met:
            print(f"  flex over the best {name}: {flex / max(1, *met):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", type=Path, help="in Mooncake's format (default: a load that swings)")
    parser.add_argument("--requests", type=int, default=1500, help="of the trace")
    parser.add_argument("--speed-up", type=float, default=4, help="of the trace")
    parser.add_argument("--two-speeds", action="store_true", help="every second card is half as fast, and the load 3/4")
    parser.add_argument("--prefill", type=int, nargs="*", default=[8, 10, 12, 14], help="the ratios to try")
    parser.add_argument("--chunks", type=int, nargs="*", default=[512, 1024])
    given = parser.parse_args()
    logging.disable()
    slow, pace = (HALF_SPEED, 0.75) if given.two_speeds else ((), 1)
    if given.trace:
        trace = read_trace(given.trace)[: given.requests]
        compare(
            given.trace.name, trace, given.prefill, given.chunks, ttft=5000, speed_up=pace * given.speed_up, slow=slow
        )
    else:
        compare(
            "swing", arrivals(SWING), given.prefill, given.chunks, ttft=1500, reply_room=600, speed_up=pace, slow=slow
        )


if __name__ == "__main__":
    main()
