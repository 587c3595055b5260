"""The results as text."""

from collections.abc import Iterator, Mapping, Sequence

from baton.bench.figures import Point, Run
from baton.cli.terminal import aligned

_LATE_MS = 50
_ERRORS_SHOWN = 3
_TROUBLES = {
    "refused": "were refused",
    "failed": "failed",
    "shortened": "ended before their length, which lightened the load",
    "interrupted": "were interrupted",
}


def describe(
    runs: Sequence[Run], targets: Mapping[str, float], percentiles: Sequence[str]
) -> list[str]:
    """Return the report's lines: a table and its legend if anything was measured, then notes."""
    lines = []
    if any(run.points for run in runs):
        compared = any(run.prefill is not None for run in runs)
        rows = _rows(runs, bool(targets), percentiles)
        if compared:
            lines += aligned(rows, text_columns=2)
        else:
            lines += aligned([row[1:] for row in rows], text_columns=1)
        lines += ["", _legend(compared, targets)]
    # A note that several runs share is shown once.
    lines += dict.fromkeys(note for run in runs for note in run.notes)
    most = max((point.tokens_per_chunk or 0 for run in runs for point in run.points), default=0)
    if most > 1.1:
        note = f"Gaps are between chunks of text, which held up to {most:.1f} tokens on average."
        lines.append(note)
    for run in runs:
        if run.error:
            lines.append(f"{run.name} did not run: {run.error}")
        for point in run.points:
            where = ", ".join(filter(None, (_split(run), point.load.name)))
            lines += [f"{where}: {note}" for note in _notes(run, point)]
    return lines


def _rows(runs: Sequence[Run], has_targets: bool, percentiles: Sequence[str]) -> list[list[str]]:
    spread = "/".join(percentiles)
    head = ["SPLIT", "LOAD", "OK", "REQ/S", "TOK/S", "CACHED"]
    head += [f"TTFT {spread}", f"GAP {spread}/max"]
    if has_targets:
        head += ["MET", "GOODPUT"]
    rows = [head]
    for run in runs:
        for point in run.points:
            row = [_split(run), *_cells(point, percentiles)]
            if has_targets:
                row += [f"{point.met_targets}/{len(point.requests)}", _number(point.goodput)]
            rows.append(row)
    return rows


def _legend(compared: bool, targets: Mapping[str, float]) -> str:
    legend = "Times are in ms."
    if compared:
        legend = f"A split is prefill:decode workers, by the tokens in a step if not the default. {legend}"
    if targets:
        limits = ", ".join(f"{name} <= {limit:g}" for name, limit in targets.items())
        legend += f" Goodput is requests a second with {limits}."
    return legend


def _split(run: Run) -> str:
    if run.flex:
        return f"flex {run.flex}"
    chunk = f" by {run.chunk}" if run.chunk else ""
    return "" if run.prefill is None else f"{run.prefill}:{run.decode}{chunk}"


def _cells(point: Point, percentiles: Sequence[str]) -> list[str]:
    def spread(latency: str, names: Sequence[str]) -> str:
        found = point.latency_ms[latency]
        return " / ".join(_number(found[name]) for name in names) if found else "-"

    return [
        point.load.name,
        f"{sum(reply.succeeded for reply in point.requests)}/{len(point.requests)}",
        _number(point.request_throughput),
        _number(point.output_throughput),
        "-" if point.cached_tokens is None else f"{point.cached_tokens / point.prompt_tokens:.0%}",
        spread("ttft", percentiles),
        spread("itl", [*percentiles, "max"]),
    ]


def _notes(run: Run, point: Point) -> Iterator[str]:
    for outcome, words in _TROUBLES.items():
        if count := point.outcomes[outcome]:
            yield f"{count} of {len(point.requests)} {words}"
    errors = list(point.errors.items())
    for error, count in errors[:_ERRORS_SHOWN]:
        yield f"{count} x {error}"
    if rest := errors[_ERRORS_SHOWN:]:
        yield f"{sum(count for _, count in rest)} x other errors, which the JSON lists"
    if run.prefill and point.local_prefills:
        yield f"decode workers computed {point.local_prefills} of the prompts themselves"
    if point.longest_send_delay_ms > _LATE_MS:
        has_limit = point.load.max_concurrency is not None
        cause = "waiting for --max-concurrency" if has_limit else "as this client fell behind"
        late = point.longest_send_delay_ms
        yield f"requests left up to {late:,.0f} ms late, {cause}; TTFT includes that"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
