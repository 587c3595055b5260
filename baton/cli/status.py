"""`baton status`: a router's view of its workers, as a table."""

import http.client
import json
import sys
import time
import urllib.error
from collections import defaultdict
from typing import Any

from baton.cli.settings import StatusSettings
from baton.cli.terminal import aligned, printable
from baton.cluster import get_json
from baton.protocol.errors import StartupError
from baton.router.tenants.key_file import parse_key_file, read_text

View = dict[str, Any]
"""The JSON of GET /cluster, or one worker's part of it."""

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_TEXT_COLUMNS = ("WORKER", "ROLE", "STATE", "DOING", "TRANSPORT")
_NUMBER_COLUMNS = ("RUNNING", "WAITING", "QUEUED", "USED", "CACHED", "PAGES", "MOVED")
_KEYS_OF_A_VIEW = {"in_flight", "workers", "unreachable", "counters"}


def show_status(settings: StatusSettings) -> int:
    """Return 0 if a request would be served."""
    url = settings.url or f"http://127.0.0.1:{settings.port}"
    url = url.rstrip("/").removesuffix("/v1")
    key = next(iter(settings.api_key), None)
    if key is None and settings.api_key_file:
        key = next(iter(parse_key_file(read_text(settings.api_key_file)).by_key), None)
    if settings.watch:
        _watch(url, key, settings.json)
    view = _fetch(url, key)
    print(json.dumps(view, indent=2) if settings.json else describe(view))
    decoders = [worker for worker in view["workers"] if worker["role"] != "prefill"]
    return 0 if any(worker["state"] == "ready" for worker in decoders) else 1


def describe(view: View, rates: dict[str, float] | None = None) -> str:
    """Return the table and its notes. `rates` are tokens a second, by each worker's incarnation."""
    rows = [[*_TEXT_COLUMNS, *_NUMBER_COLUMNS, "TOKENS" if rates is None else "TOKENS/S"]]
    notes = [_summary(view), *_attainment(view)]
    for worker in view["workers"]:
        tokens = _tokens(worker) if rates is None else rates.get(worker["incarnation"], 0)
        rows.append(_row(worker, tokens))
        notes += [f"{worker['id']}: {trouble}" for trouble in _troubles(worker)]
    notes += _versions(view["workers"])
    for each in view["unreachable"]:
        name = f"{each['id']} at " if each.get("id") else ""
        notes.append(f"{name}{each['address']} is unreachable: {each['error']}")
    return printable(*aligned(rows, len(_TEXT_COLUMNS)), "", *notes)


def _summary(view: View) -> str:
    failovers = view["counters"]["failovers"]
    migrations = view["counters"].get("migrations", 0)  # An older router has no such counter.
    return f"{view['in_flight']} in flight, {failovers} failovers, {migrations} migrations"


def _attainment(view: View) -> list[str]:
    targets = view.get("targets", {})
    if not targets.get("requests"):
        return []
    first_token, gap = (
        f"{targets[name]:g} ms" if targets[name] else "the default"
        for name in ("ttft_ms", "itl_ms")
    )
    return [
        f"{targets['share_met']:.0%} of the last minute's {targets['requests']:,} requests "
        f"met the targets (first token: {first_token}; gap: {gap})"
    ]


def _versions(workers: list[View]) -> list[str]:
    """Say which workers have which model, unless all have the same."""
    ids = defaultdict(list)
    for worker in workers:
        ids[",".join(worker.get("models", ())), worker.get("version")].append(worker["id"])
    lines = [f"{names} at {version}: {', '.join(each)}" for (names, version), each in ids.items()]
    return sorted(lines) if len(lines) > 1 else []


def _row(worker: View, tokens: float) -> list[str]:
    doing = worker.get("doing", "-")
    names = [worker["id"], worker["role"], worker["state"], doing, worker["transport"] or "-"]
    counts = [
        worker["held"]["seats"],
        worker["held"]["queue_places"],
        worker["queued_tokens"],
        worker["pages"]["used"],
        worker["pages"]["cached"],
        worker["pages"]["total"],
    ]
    moved = worker["counters"]["kv_bytes_sent"] + worker["counters"]["kv_bytes_received"]
    return [*names, *(f"{count:,}" for count in counts), _in_bytes(moved), f"{tokens:,.0f}"]


def _troubles(worker: View) -> list[str]:
    errors = [worker["error"], *(pair["error"] for pair in worker["pairs"])]
    troubles = [error for error in errors if error]
    if quarantined := worker["pages"]["quarantined"]:
        troubles.append(f"{quarantined} pages are quarantined")
    return troubles


def _watch(url: str, key: str | None, as_json: bool) -> None:
    """Show the status every second, until Ctrl-C or until the output is closed."""
    meter = _TokenMeter()
    while True:
        try:
            view = _fetch(url, key)
        except StartupError as error:
            shown = json.dumps({"error": str(error)}) if as_json else str(error)
        else:
            shown = json.dumps(view) if as_json else describe(view, meter.rates(view)) + "\n"
        if sys.stdout.isatty() and not as_json:
            shown = _CLEAR_SCREEN + shown
        try:
            print(shown, flush=True)
        except BrokenPipeError:
            raise KeyboardInterrupt from None
        time.sleep(_WATCH_SECONDS)


class _TokenMeter:
    """Keeps each worker's token count from the last view, to turn the next counts into rates."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._counted_at = 0.0

    def rates(self, view: View) -> dict[str, float]:
        now = time.monotonic()
        counts = {worker["incarnation"]: _tokens(worker) for worker in view["workers"]}
        rates = {
            incarnation: (counts[incarnation] - before) / (now - self._counted_at)
            for incarnation, before in self._counts.items()
            if incarnation in counts
        }
        self._counts = counts
        self._counted_at = now
        return rates


def _fetch(url: str, key: str | None) -> View:
    try:
        view = get_json(f"{url}/cluster", key, timeout=5)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            cure = "set BATON_API_KEY or pass --api-key or --api-key-file"
            raise StartupError(f"{url} wants a valid key; {cure}") from None
        view = None
    except OSError as error:
        cause = getattr(error, "reason", error)
        cure = "start one, or pass --url"
        raise StartupError(f"no router answers at {url} ({cause}); {cure}") from None
    except (ValueError, http.client.HTTPException):
        view = None
    if not isinstance(view, dict) or not view.keys() >= _KEYS_OF_A_VIEW:
        raise StartupError(f"what answers at {url} is not a Baton router; check --url")
    return view


def _tokens(worker: View) -> int:
    counter = "computed_tokens" if worker["role"] == "prefill" else "tokens_generated"
    return int(worker["counters"].get(counter, 0))


def _in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
