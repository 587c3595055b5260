"""The flags of `baton bench`. Where `vllm bench serve` has the same flag, it has the same name."""

import json
import math
from dataclasses import dataclass
from typing import Any

from baton.settings import Group, commands, flag, repeated, switch, values
from baton.worker.settings import DEFAULT_MODEL

_MOST_WORKERS = 64


def _split(text: str) -> tuple[int, int]:
    prefill, decode = text.split(":")
    return int(prefill), int(decode)


def _phase(text: str) -> tuple[int, int, float]:
    prompt, reply, *pace = text.split(":", 2)
    return int(prompt), int(reply), float(pace[0]) if pace else 1.0


def _is_possible(split: tuple[int, int]) -> bool:
    prefill, decode = split
    return 0 <= prefill <= _MOST_WORKERS and 1 <= decode <= _MOST_WORKERS


_SPLIT = values.checked(_split, _is_possible, "PREFILL:DECODE workers, such as 1:3")
_PHASE = values.checked(
    _phase,
    lambda phase: 1 <= min(phase[:2]) <= max(phase[:2]) <= 10**7 and 0.001 <= phase[2] <= 1000,
    "the tokens of a prompt and a reply, and perhaps a relative rate, such as 2048:16 or 64:256:2.5",
)
_JSON_OBJECT = values.checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_ENDPOINT = values.matching(
    r"(/[\w.-]+)*/completions", "a path such as /v1/completions or /v1/chat/completions"
)
_TARGET = values.matching(
    r"(ttft|itl|tpot|e2el):\d+(\.\d+)?",
    "ttft, itl, tpot or e2el with milliseconds, such as ttft:500",
)
_MODEL_HELP = f"the model to ask for (default: the server's first), or to --compare (default: {DEFAULT_MODEL})"


@dataclass(frozen=True)
class ServerSettings:
    """Which server is measured, and how to talk to it."""

    base_url: str | None = flag(
        default=None,
        parse=values.url,
        metavar="URL",
        help="any server with the OpenAI API (default: the one at --host and --port)",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    host: str = flag(
        default="127.0.0.1",
        parse=values.host,
        metavar="HOST",
        help="its address",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    port: int = flag(
        default=8000,
        parse=values.whole(1, 65535),
        metavar="PORT",
        help="its port",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    endpoint: str = flag(
        default="/v1/completions",
        parse=_ENDPOINT,
        metavar="PATH",
        help="the route; /v1/chat/completions works too",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    api_key: tuple[str, ...] = repeated(
        parse=values.api_key,
        metavar="KEY",
        help="its key, if it has any",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
        secret=True,
    )
    model: str | None = flag(
        default=None,
        parse=values.name,
        metavar="MODEL",
        help="the same as MODEL",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
        positional_help=_MODEL_HELP,
    )
    served_model_name: str | None = flag(
        default=None,
        parse=values.name,
        metavar="NAME",
        help="the model's name in the API, in place of MODEL",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    max_model_len: int | None = flag(
        default=None,
        parse=values.tokens(2),
        metavar="N",
        help="a trace's requests are cut to this (default: the server's)",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )
    request_timeout: float = flag(
        default=600,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="silence after which a request has failed",
        group=Group.BENCH_SERVER,
        commands=commands.BENCH,
    )


@dataclass(frozen=True)
class CompareSettings:
    """Whether the benchmark starts servers of its own, and with which numbers of workers."""

    compare: bool = switch(
        default=False,
        help=(
            "start each split of this machine among prefill and decode workers, "
            "and name the best; any other flag of `baton serve` is passed on"
        ),
        group=Group.BENCH_COMPARE,
        commands=commands.BENCH,
    )
    splits: tuple[tuple[int, int], ...] = repeated(
        parse=_SPLIT,
        metavar="P:D",
        help="try only these, and one with no prefill worker",
        group=Group.BENCH_COMPARE,
        commands=commands.BENCH,
        spaced=True,
    )
    log_level: str = flag(
        default="warning",
        parse=values.log_level,
        metavar="LEVEL",
        help="of the servers that it starts",
        group=Group.BENCH_COMPARE,
        commands=commands.BENCH,
    )


@dataclass(frozen=True)
class RequestSettings:
    """What is asked: random prompts of one shape, or the requests of a trace."""

    num_prompts: int | None = flag(
        default=None,
        parse=values.whole(1, 10**7),
        metavar="N",
        help="requests at each load (default: 64, or the whole trace)",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    random_input_len: int = flag(
        default=512,
        parse=values.whole(1, 10**7),
        metavar="N",
        help="tokens in a prompt",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    random_output_len: int = flag(
        default=128,
        parse=values.whole(1),
        metavar="N",
        help="tokens in a reply",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    random_prefix_len: int = flag(
        default=0,
        parse=values.whole(0, 10**7),
        metavar="N",
        help="more tokens, which all prompts start with",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    random_range_ratio: float = flag(
        default=0,
        parse=values.number(0, 1),
        metavar="SHARE",
        help="lengths vary by up to this share either way",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    phases: tuple[tuple[int, int, float], ...] = repeated(
        parse=_PHASE,
        metavar="IN:OUT[:PACE]",
        help="shapes that take turns, for equal times, in place of one; PACE is a phase's relative rate",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
        spaced=True,
    )
    turns: int = flag(
        default=1,
        parse=values.whole(1, 1000),
        metavar="N",
        help="make each request a conversation, whose turns repeat all that was said before",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    dataset_path: str | None = flag(
        default=None,
        parse=values.name,
        metavar="FILE",
        help="a trace in Mooncake's format, in place of that shape",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    ignore_eos: bool = switch(
        default=True,
        help="ask for replies of full length",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    extra_body: dict[str, Any] | None = flag(
        default=None,
        parse=_JSON_OBJECT,
        metavar="JSON",
        help="more fields for each request",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    seed: int | None = flag(
        default=None,
        parse=values.whole(0),
        metavar="N",
        help="of prompts and times (default: a new one, so that nothing is cached)",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )
    num_warmups: int = flag(
        default=8,
        parse=values.whole(0),
        metavar="N",
        help="requests that go first, all at once, and do not count",
        group=Group.BENCH_REQUESTS,
        commands=commands.BENCH,
    )


@dataclass(frozen=True)
class LoadSettings:
    """When requests are sent. Every combination of the values is run."""

    max_concurrency: tuple[int, ...] = repeated(
        parse=values.whole(1),
        metavar="N",
        help="requests open at once; 8 if there is no rate and no trace",
        group=Group.BENCH_LOAD,
        commands=commands.BENCH,
        spaced=True,
    )
    request_rate: tuple[float, ...] = repeated(
        parse=values.number(0.001, math.inf),
        metavar="RATE",
        help="Poisson arrivals a second, or inf",
        group=Group.BENCH_LOAD,
        commands=commands.BENCH,
        spaced=True,
    )
    burstiness: float = flag(
        default=1,
        parse=values.number(0.05, 1000),
        metavar="SHAPE",
        help="1 is Poisson; less is burstier, more is evener",
        group=Group.BENCH_LOAD,
        commands=commands.BENCH,
    )
    speed_up: tuple[float, ...] = repeated(
        parse=values.number(0.001, 10**6),
        metavar="FACTOR",
        help="run a trace this much faster",
        group=Group.BENCH_LOAD,
        commands=commands.BENCH,
        spaced=True,
    )


@dataclass(frozen=True)
class ResultSettings:
    """Which figures are reported, and where they go."""

    goodput: tuple[str, ...] = repeated(
        parse=_TARGET,
        metavar="NAME:MS",
        help=(
            "a target for each request: ttft (first token), itl (longest gap), tpot (mean time a token) or e2el (all)"
        ),
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
        spaced=True,
    )
    metric_percentiles: tuple[float | str, ...] = repeated(
        default=("50", "99"),
        parse=values.number(0, 100),
        metavar="P",
        help="which to report",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    """The default is text, because saved results have always listed it so."""
    json: bool = switch(
        default=False,
        help="print JSON in place of the table",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    save_result: bool = switch(
        default=False,
        help="write the JSON to baton-bench.json",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    result_filename: str | None = flag(
        default=None,
        parse=values.name,
        metavar="FILE",
        help="write it to this file",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    save_detailed: bool = switch(
        default=False,
        help="have it list each request, with its chunks' times",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    plot: str | None = flag(
        default=None,
        parse=values.matching(r"(?i).+\.svg", "a file that ends in .svg"),
        metavar="FILE",
        help="draw the results as SVG",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
    disable_tqdm: bool = switch(
        default=False,
        help="show no progress bar",
        group=Group.BENCH_RESULTS,
        commands=commands.BENCH,
    )
