"""From the flags to what will be run. Bad flags are refused here, before any time is spent."""

import math
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from baton.bench.load import Load
from baton.bench.settings import LoadSettings, RequestSettings, ResultSettings
from baton.bench.trace import read_trace
from baton.bench.workload import Request, of_shape, of_trace
from baton.cli.commands import BenchCommand
from baton.cli.parser import UsageError

_DEFAULT_PROMPTS = 64
_DEFAULT_CONCURRENCY = 8
_DEFAULT_RESULT_FILE = "baton-bench.json"
_SHAPE_FLAGS = ("random-input-len", "random-output-len", "random-prefix-len", "random-range-ratio")


@dataclass(frozen=True)
class Plan:
    """The work that every measured server gets, and the files that the results go to."""

    requests: list[Request]
    loads: list[Load]
    seed: int
    targets: dict[str, float]
    """The most milliseconds that each named latency may take, for a request to count as goodput."""
    result_file: Path | None
    plot_file: Path | None


def make_plan(command: BenchCommand) -> Plan:
    _refuse_flags_without_effect(command)
    seed = command.requests.seed
    if seed is None:
        seed = secrets.randbelow(2**31)
    return Plan(
        requests=_requests(command.requests, seed),
        loads=_loads(command.load, has_trace=bool(command.requests.dataset_path)),
        seed=seed,
        targets=_targets(command.results),
        result_file=_writable(_result_filename(command.results)),
        plot_file=_writable(command.results.plot),
    )


def _refuse_flags_without_effect(command: BenchCommand) -> None:
    given = {flag.name for flag in command.changed}

    def refuse(names: Sequence[str], because: str) -> None:
        for name in names:
            if name in given:
                raise UsageError(f"--{name} {because}")

    if command.comparison.compare:
        refuse(["base-url", "host", "port"], "names a running server, but --compare starts its own")
        cure = "to choose, pass --splits, such as 1:3,2:2"
        refuse(["prefill", "decode"], f"is what --compare varies; {cure}")
    else:
        passed_on = [flag.name for flag in command.passed_on]
        refuse([*passed_on, "splits"], "is for the servers that --compare starts")
    if "://" in (command.server.model or ""):
        raise UsageError("MODEL is a model's name; give the server's URL with --base-url")
    if command.requests.dataset_path:
        refuse([*_SHAPE_FLAGS, "phases", "turns"], "has no effect on a trace")
    else:
        refuse(["speed-up"], "needs a trace; pass --dataset-path")
    if command.requests.phases:
        refuse(
            ["random-input-len", "random-output-len"], "is replaced by --phases; give one of them"
        )


def _requests(settings: RequestSettings, seed: int) -> list[Request]:
    if settings.dataset_path:
        trace = read_trace(Path(settings.dataset_path))
        return of_trace(trace[: settings.num_prompts])
    requests = of_shape(
        count=settings.num_prompts or _DEFAULT_PROMPTS,
        phases=settings.phases or [(settings.random_input_len, settings.random_output_len, 1.0)],
        prefix=settings.random_prefix_len,
        spread=settings.random_range_ratio,
        seed=seed,
    )
    return [replace(request, turns=settings.turns) for request in requests]


def _loads(settings: LoadSettings, has_trace: bool) -> list[Load]:
    rates = settings.request_rate
    speeds = settings.speed_up if has_trace else ()
    limits = settings.max_concurrency
    if rates and speeds:
        raise UsageError(
            "--request-rate replaces a trace's own times, which --speed-up scales; give one of them"
        )
    if not (rates or speeds or limits):
        if has_trace:
            speeds = (1.0,)
        else:
            limits = (_DEFAULT_CONCURRENCY,)
    return [
        Load(None if rate == math.inf else rate, speed, limit, settings.burstiness)
        for rate, speed, limit in product(rates or [None], speeds or [None], limits or [None])
    ]


def _targets(settings: ResultSettings) -> dict[str, float]:
    pairs = (target.split(":") for target in settings.goodput)
    return {latency: float(ms) for latency, ms in pairs}


def _result_filename(settings: ResultSettings) -> str | None:
    if settings.result_filename:
        return settings.result_filename
    # The details need a file to go to, unless the JSON is printed.
    if settings.save_result or (settings.save_detailed and not settings.json):
        return _DEFAULT_RESULT_FILE
    return None


def _writable(name: str | None) -> Path | None:
    if name is None:
        return None
    path = Path(name)
    to_change = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(to_change, os.W_OK):
        cure = "name a file in a folder that exists and is writable"
        raise UsageError(f"cannot write {name}; {cure}")
    return path
