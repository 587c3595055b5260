"""What the user may choose about a worker, beyond its engine and its links."""

import json
import math
from dataclasses import dataclass

from baton.protocol.address import parse_address
from baton.settings import Group, commands, flag, positional, switch, values

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WORKER_ID = values.matching(r"[A-Za-z0-9_.-]{1,63}", "up to 63 letters, digits, '.', '_' or '-'")
SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
)


def _are_sampling_defaults(text: str) -> bool:
    return all(
        name in SAMPLING_DEFAULTS and isinstance(value, int | float) and math.isfinite(value)
        for name, value in json.loads(text).items()
    )


_SAMPLING_DEFAULTS = values.checked(
    values.json_object,
    _are_sampling_defaults,
    f"a JSON object with numbers for some of {', '.join(SAMPLING_DEFAULTS)}",
)


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's model and name, and its policies for queues, caching, speculation and failures."""

    model: str = positional(
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help=f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    revision: str | None = flag(
        default=None,
        parse=values.matching(r"\S+", "a branch, a tag or a commit"),
        metavar="REVISION",
        help="the branch, tag or commit of a Hugging Face model (default: main)",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    metrics_port: int | None = flag(
        default=None,
        parse=values.whole(1, 65535),
        metavar="PORT",
        help="serve /metrics, /health and /live on this port of node 0; without it, routers serve the metrics",
        group=Group.ADDRESS,
        commands=commands.ONE_WORKER,
    )
    advertise_address: str | None = flag(
        default=None,
        parse=parse_address,
        metavar="HOST:PORT",
        help="where other workers reach this one, if not where the router does",
        group=Group.ADDRESS,
        commands=commands.ONE_WORKER,
    )
    worker_id: str | None = flag(
        default=None,
        parse=_WORKER_ID,
        metavar="ID",
        help="this worker's name in /cluster and in reply headers (default: its role and a random suffix)",
        group=Group.ADDRESS,
        commands=commands.ONE_WORKER,
    )
    load_format: str = flag(
        default="auto",
        parse=values.one_of("auto", "dummy"),
        metavar="FORMAT",
        help="auto, or dummy for random weights",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    generation_config: str = flag(
        default="auto",
        parse=values.one_of("auto", "vllm"),
        metavar="NAME",
        help="auto takes sampling defaults from the model's generation_config.json; vllm takes none",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    override_generation_config: str | None = flag(
        default=None,
        parse=_SAMPLING_DEFAULTS,
        metavar="JSON",
        help="sampling defaults that win over those, such as temperature",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    threads: int | None = flag(
        default=None,
        parse=values.whole(1, 1024),
        metavar="N",
        help="CPU cores to use; under `serve`, the busy workers split them (default: all)",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    max_queued_seqs: int = flag(
        default=1024,
        parse=values.whole(0),
        metavar="N",
        help="sequences that one API key may queue; more get 429",
        group=Group.BATCHING,
        commands=commands.WITH_DECODE,
    )
    max_queued_tokens: int | None = flag(
        default=None,
        parse=values.tokens(0),
        metavar="N",
        help="prompt tokens that one API key may queue; more get 429 (default: 16 times the pool)",
        group=Group.BATCHING,
        commands=commands.WITH_DECODE,
    )
    enable_prefix_caching: bool = switch(
        default=True,
        help="keep the KV of prompts and replies, and reuse it",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    checkpoint_interval: int | None = flag(
        default=None,
        parse=values.whole(1),
        metavar="N",
        help="with a sliding window or a recurrent state, tokens between the places where a prompt can be resumed "
        "(default: two windows, or as many as take twice the state's memory)",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    max_checkpoints: int | None = flag(
        default=None,
        parse=values.whole(0),
        metavar="N",
        help="how many such places the pool keeps (default: what fits in half of it)",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    disk_cache_dir: str | None = flag(
        default=None,
        parse=values.matching(r"[^\0]+", "a folder"),
        metavar="DIR",
        help="also keep the cache in this folder, where it outlives the process; workers may share it",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    disk_cache_tokens: int | None = flag(
        default=None,
        parse=values.tokens(1, 2**62),
        metavar="N",
        help="the whole folder holds at most this many tokens' KV (default: a tenth of its file system, up to 100 GiB)",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    speculative: str | None = flag(
        default=None,
        parse=values.one_of("ngram", "draft"),
        metavar="NAME",
        help="guess tokens, and verify several in a step, with the text unchanged. "
        "ngram: from the request's own text; draft: with a smaller model",
        group=Group.SPECULATION,
        commands=commands.WITH_DECODE,
    )
    speculative_model: str | None = flag(
        default=None,
        parse=values.matching(r".+", "a Hugging Face name or a folder"),
        metavar="MODEL",
        help="for --speculative draft, a smaller model with the same vocabulary",
        group=Group.SPECULATION,
        commands=commands.WITH_DECODE,
    )
    speculative_cache_tokens: int = flag(
        default=16384,
        parse=values.whole(16),
        metavar="N",
        help="size of that model's own pool; a stream that finds no room there gets no guesses",
        group=Group.SPECULATION,
        commands=commands.WITH_DECODE,
    )
    speculative_tokens: int = flag(
        default=11,
        parse=values.whole(1, 63),
        metavar="N",
        help="the most tokens in one guess",
        group=Group.SPECULATION,
        commands=commands.WITH_DECODE,
    )
    speculative_step_tokens: int | None = flag(
        default=None,
        parse=values.whole(2),
        metavar="N",
        help="guesses fill a step only up to this many tokens (default: 16 on a CPU, or 8 with quantized weights; "
        "32 on a GPU)",
        group=Group.SPECULATION,
        commands=commands.WITH_DECODE,
    )
    local_prefill_tokens: int | None = flag(
        default=None,
        parse=values.whole(0),
        metavar="N",
        help="decode computes a prompt itself if at most N tokens are uncached; 0: only when no prefill worker can "
        "(default: 16, or as many more as its streams will not notice)",
        group=Group.HANDOFF,
        commands=commands.WITH_DECODE,
    )
    kv_checksums: bool = switch(
        default=True,
        help="verify every page before it is used",
        group=Group.HANDOFF,
        commands=commands.WITH_DECODE,
    )
    handoff_timeout: float = flag(
        default=30.0,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="how long a hand-off waits on a peer that gets no work done",
        group=Group.FAILURES,
        commands=commands.WITH_WORKERS,
    )
    cache_read_timeout: float = flag(
        default=0.5,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="how long to wait on a peer's cache or the disk, before the tokens are computed instead",
        group=Group.FAILURES,
        commands=commands.WITH_WORKERS,
    )
    step_timeout: float = flag(
        default=60.0,
        parse=values.seconds(0.1),
        metavar="SECONDS",
        help="a worker whose step takes longer hands its work back; at three times this it exits",
        group=Group.FAILURES,
        commands=commands.WITH_WORKERS,
    )
    drain_timeout: float = flag(
        default=10.0,
        parse=values.seconds(0),
        metavar="SECONDS",
        help="after SIGTERM, how long a worker keeps the running work that it cannot migrate",
        group=Group.FAILURES,
        commands=commands.WITH_WORKERS,
    )
    core_board_fd: int | None = flag(
        default=None,
        parse=values.whole(0),
        metavar="FD",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """The file in which this machine's ranks tell each other whether they want CPU cores."""

    @property
    def is_dummy(self) -> bool:
        return self.load_format == "dummy"

    def check(self) -> None:
        if self.speculative == "draft" and not self.speculative_model:
            raise ValueError("--speculative draft needs --speculative-model")
        if self.speculative != "draft" and self.speculative_model:
            raise ValueError("--speculative-model needs --speculative draft")
        if self.disk_cache_tokens and not self.disk_cache_dir:
            raise ValueError("--disk-cache-tokens needs --disk-cache-dir")
        if self.disk_cache_dir and not self.enable_prefix_caching:
            raise ValueError("--disk-cache-dir cannot go with --no-enable-prefix-caching")
