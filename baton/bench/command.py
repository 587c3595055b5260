"""`baton bench`: run a plan against a URL, or against each split of this machine, and report."""

import asyncio
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from baton import Cluster, ClusterError, __version__
from baton.bench.client import Client, Reply
from baton.bench.figures import Run, percentile_name, summarize
from baton.bench.load import Load, send
from baton.bench.plan import make_plan
from baton.bench.plot import plot_runs
from baton.bench.splits import Split, choose_splits, chunks_near, flex_splits, with_chunk_sizes
from baton.bench.table import describe
from baton.bench.verdict import Verdict, judge
from baton.bench.workload import Request
from baton.cli.commands import BenchCommand
from baton.cli.terminal import printable
from baton.cluster import as_arguments
from baton.protocol.address import join_address
from baton.protocol.errors import StartupError
from baton.transport.links.listener import allow_many_connections

_WARM_UP_TOKENS = 16
_INTERRUPTED = 130


class Bench:
    """Owns one benchmark: its plan, the results so far, and the servers that --compare starts."""

    def __init__(self, command: BenchCommand) -> None:
        self._command = command
        self._plan = make_plan(command)
        self._percentiles = sorted({float(each) for each in command.results.metric_percentiles})
        self._runs: list[Run] = []
        self._room: int | None = None
        """The most tokens in a request. The first server sets it, so that all get the same work."""

    def run(self) -> int:
        """Run the benchmark, and return 0 if any request succeeded."""
        allow_many_connections()
        compares = self._command.comparison.compare
        try:
            if compares:
                self._measure_splits()
            else:
                self._measure_url()
        except KeyboardInterrupt:
            self._report(None, interrupted=True)
            return _INTERRUPTED
        verdict = judge(self._runs, bool(self._plan.targets)) if compares else None
        self._report(verdict, interrupted=False)
        return 0 if any(point.output_tokens for run in self._runs for point in run.points) else 1

    def _measure_url(self) -> None:
        server = self._command.server
        url = server.base_url or f"http://{join_address(server.host, server.port)}"
        url = url.rstrip("/").removesuffix("/v1")
        run = Run(url)
        self._runs.append(run)
        self._measure(run, url, server.served_model_name or server.model)

    def _measure_splits(self) -> None:
        splits = self._splits()
        for number, split in enumerate(splits, 1):
            self._measure_split(split, f"Split {number} of {len(splits)}")
        runs = dict(zip(splits, self._runs, strict=True))
        baselines = [split for split in splits if not split.prefill and not split.flex]
        best = max(baselines, key=lambda split: runs[split].peak_goodput)
        for split in chunks_near(best):
            self._measure_split(split, "Tuning the best with no prefill worker")

    def _measure_split(self, split: Split, title: str) -> None:
        print(f"{title}: {split.name}", file=sys.stderr, flush=True)
        run = Run(split.name, *split, command=self._command_line(split))
        self._runs.append(run)
        try:
            with self._cluster(split) as cluster:
                self._measure(run, cluster.url, None)
        except (ClusterError, StartupError) as error:
            run.error = str(error)

    def _splits(self) -> list[Split]:
        command = self._command
        device, given = command.engine.device, command.comparison.splits
        splits = choose_splits(device, command.ranks, given)
        if command.engine.max_num_batched_tokens is None:
            splits = with_chunk_sizes(splits, device)
        if flex := self._passed_on().get("flex"):
            return [*splits, Split(0, 0, flex)]
        return splits if given else [*splits, *flex_splits(device, command.ranks)]

    def _passed_on(self) -> dict[str, Any]:
        return {flag.key: value for flag, value in self._command.passed_on.items()}

    def _serve_flags(self, split: Split) -> dict[str, Any]:
        """The flags that make a split's server. Every one is told the targets that it is judged by."""
        server, targets = self._command.server, self._plan.targets
        flags: dict[str, Any] = {
            f"target_{name}": targets[name] for name in ("ttft", "itl") if targets.get(name, 0) >= 1
        }
        flags |= {
            "served_model_name": server.served_model_name,
            "max_model_len": server.max_model_len,
        }
        passed_on = {key: value for key, value in self._passed_on().items() if key != "flex"}
        return split.flags | flags | passed_on

    def _command_line(self, split: Split) -> str:
        """The command that starts a split's server, but for any secret."""
        secrets = {flag.key for flag in self._command.passed_on if flag.secret}
        flags = {
            key: value for key, value in self._serve_flags(split).items() if key not in secrets
        }
        model = self._command.server.model
        return shlex.join(["baton", "serve", *([model] if model else []), *as_arguments(flags)])

    def _cluster(self, split: Split) -> Cluster:
        command = self._command
        own: dict[str, Any] = {
            # Every count is given, or a BATON_* variable would add workers to the split.
            "prefill": split.prefill,
            "decode": split.decode,
            "flex": split.flex,
            "api_key": command.server.api_key or None,
            "log_level": command.comparison.log_level,
        }
        return Cluster(command.server.model, host="127.0.0.1", **own | self._serve_flags(split))

    def _measure(self, run: Run, url: str, model: str | None) -> None:
        """Warm one server up, and then add a point to `run` for each load."""
        plan = self._plan
        client = self._connect(run, url, model)
        requests = self._fitted(run)
        if not client.token_ids:
            run.notes.append(
                "Prompts went as text, a word for a token, so their lengths are approximate."
            )
        if self._command.requests.ignore_eos and "ignore_eos" not in client.extensions:
            run.notes.append("The server does not take ignore_eos, so replies may end early.")
        warm_ups = [
            replace(request, output_length=min(request.output_length, _WARM_UP_TOKENS), turns=1)
            for request in requests[: self._command.requests.num_warmups]
        ]
        self._send(client, warm_ups, Load(), "warm-up", [])
        for number, load in enumerate(plan.loads, 1):
            title = f"{number}/{len(plan.loads)} {load.name}"
            replies: list[Reply] = []
            try:
                self._send(client, requests, load, title, replies)
            finally:
                run.points.append(summarize(load, replies, plan.targets, self._percentiles))

    def _connect(self, run: Run, url: str, model: str | None) -> Client:
        server = self._command.server
        client = Client(
            url=url,
            endpoint=server.endpoint,
            timeout=server.request_timeout,
            api_key=next(iter(server.api_key), None),
            model=model,
            context=server.max_model_len,
            extra_body=self._command.requests.extra_body or {},
        )
        settings = self._command.requests
        # A reply comes back as text, so only a prompt of text can go on from it.
        client = asyncio.run(client.adapted(settings.ignore_eos, as_text=settings.turns > 1))
        run.model = client.model
        self._room = self._room or client.room
        return client

    def _fitted(self, run: Run) -> list[Request]:
        """Return the plan's requests. Those of a trace are cut to fit the model's context."""
        requests = self._plan.requests
        room = self._room
        longest = max(
            request.turns * (request.input_length + request.output_length) for request in requests
        )
        if room is None or longest <= room:
            return requests
        if not self._command.requests.dataset_path:
            raise StartupError(
                f"a request has {longest} tokens, and the model has room for {room}; "
                "lower --random-input-len or --random-output-len"
            )
        fitted = [request.cut_to(room) for request in requests]
        count = sum(cut != whole for cut, whole in zip(fitted, requests, strict=True))
        note = f"{count} of the trace's {len(requests)} requests were cut to fit {room} tokens."
        run.notes.append(note)
        return fitted

    def _send(
        self,
        client: Client,
        requests: Sequence[Request],
        load: Load,
        title: str,
        replies: list[Reply],
    ) -> None:
        """Send one load. The title salts the prompts, so they differ by load but not by split."""
        hidden = self._command.results.disable_tqdm or not sys.stderr.isatty()
        total = sum(request.turns for request in requests)
        with tqdm(desc=title, total=total, unit="req", leave=False, disable=hidden) as bar:
            asyncio.run(send(client, requests, load, self._plan.seed, title, replies, bar.update))

    def _report(self, verdict: Verdict | None, interrupted: bool) -> None:
        plan = self._plan
        percentiles = [percentile_name(each) for each in self._percentiles]
        measured = any(run.points for run in self._runs)
        result = json.dumps(self._result(verdict, interrupted))
        lines = describe(self._runs, plan.targets, percentiles)
        if measured:
            lines.append(f"--seed {plan.seed} repeats this work.")
        if interrupted:
            lines.append("Interrupted. Figures are of the requests that had ended.")
        if verdict:
            lines += ["", *verdict.lines]
        try:
            print(result if self._command.results.json else printable(*lines), flush=True)
        finally:  # The files are written even if the output is a closed pipe.
            if plan.result_file:
                _write(plan.result_file, result)
            if plan.plot_file and measured:
                _write(plan.plot_file, plot_runs(self._runs, bool(plan.targets), percentiles[-1]))

    def _result(self, verdict: Verdict | None, interrupted: bool) -> dict[str, Any]:
        runs = msgspec.to_builtins(self._runs)
        if not self._command.results.save_detailed:
            for run in runs:
                for point in run["points"]:
                    del point["requests"]
        return {
            "baton": __version__,
            "flags": self._flags_to_save(),
            "interrupted": interrupted,
            "runs": runs,
            "verdict": msgspec.to_builtins(verdict),
        }

    def _flags_to_save(self) -> dict[str, Any]:
        """Return the benchmark's own flags and those that it passed on, without any secret."""
        command = self._command
        values = command.flag_values()
        own = {flag: value for flag, value in values.items() if command.name in flag.commands}
        given = own | command.passed_on
        saved = {flag.key: value for flag, value in given.items() if not flag.secret}
        # JSON has no infinity. Each point's load has its rate, with null for no limit.
        del saved["request_rate"]
        # Saved results have always shown a missing name as an empty list.
        saved["served_model_name"] = command.server.served_model_name or []
        return saved | {"seed": self._plan.seed}


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", "utf-8")
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Wrote {path}"), file=sys.stderr)
