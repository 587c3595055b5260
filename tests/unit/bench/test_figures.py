from xml.etree import ElementTree

import pytest

from baton.bench.client import Reply
from baton.bench.figures import Run, summarize
from baton.bench.load import Load
from baton.bench.plot import plot_gaps, plot_runs
from baton.bench.splits import Split, choose_splits, cpu_splits, gpu_splits
from baton.bench.table import describe
from baton.bench.verdict import judge
from baton.protocol.errors import StartupError
from baton.worker.tp.settings import RankSettings

SVG = "{http://www.w3.org/2000/svg}"


def reply(due, arrivals, tokens=None, sent=None):
    tokens = tokens or len(arrivals)
    return Reply(due, tokens, 10, due if sent is None else sent, arrivals, arrivals[-1], tokens, outcome="complete")


def refused(ended):
    return Reply(0, 4, 10, 0, ended=ended, outcome="refused", error="HTTP 429: full")


REPLIES = [
    reply(0, [0.25, 0.5, 0.75]),
    reply(1, [1.5, 1.625, 2.625], tokens=9),
    reply(2, [3], sent=2.75),
    refused(4),
]


def test_latencies_count_from_when_a_request_was_due_and_gaps_are_between_chunks():
    point = summarize(Load(), REPLIES, {}, [50, 75])
    assert point.latency_ms["ttft"] == {"mean": 1750 / 3, "p50": 500, "p75": 750, "max": 1000}
    assert point.latency_ms["itl"] == {"mean": 406.25, "p50": 250, "p75": 437.5, "max": 1000}
    assert (point.latency_ms["tpot"]["mean"], point.latency_ms["e2el"]["max"]) == ((250 + 1125 / 8) / 2, 1625)
    assert (point.seconds, point.request_throughput, point.output_throughput) == (4, 3 / 4, 13 / 4)


@pytest.mark.parametrize(
    ("targets", "met"),
    [
        ({}, 3),
        ({"ttft": 500}, 2),
        ({"itl": 999}, 2),
        ({"tpot": 200}, 2),
        ({"e2el": 750}, 1),
        ({"ttft": 500, "itl": 999}, 1),
    ],
)
def test_goodput_counts_the_requests_that_met_every_target(targets, met):
    point = summarize(Load(), REPLIES, targets, [50])
    assert (point.met_targets, point.goodput) == (met, met / 4)


def test_the_table_shows_the_figures_and_what_went_wrong():
    point = summarize(Load(request_rate=2), REPLIES, {"ttft": 500}, [50])
    _, row, *notes = describe([Run("a", points=[point])], {"ttft": 500}, ["p50"])
    assert " ".join(row.split()) == "2/s 3/4 0.75 3.25 - 500 250 / 1,000 2/4 0.5"
    for said in ("1 of 4 were refused", "1 x HTTP 429: full", "750 ms late", "1.9 tokens"):
        assert any(said in note for note in notes)


def split(prefill, decode, *met, count=200, seconds=10):
    """A run with a load for each number in `met`."""
    loads = [[reply(0, [seconds])] * good + [refused(seconds)] * (count - good) for good in met]
    points = [summarize(Load(at + 1), replies, {}, [99]) for at, replies in enumerate(loads)]
    return Run(f"{prefill}:{decode}", prefill, decode, points=points)


def at_four_a_second(prefill, first_token, length, prefilled_by=None):
    replies = [reply(n / 4, [n / 4 + first_token, n / 4 + length]) for n in range(64)]
    for each in replies:
        each.prefilled_by = prefilled_by
    return Run(f"{prefill}:1", prefill, 1, points=[summarize(Load(request_rate=4), replies, {}, [99])])


@pytest.mark.parametrize(
    ("runs", "best", "close", "helps", "said"),
    [
        (
            [split(0, 4, 100, 20), split(1, 3, 90, 180), split(2, 2, 120)],
            "1:3",
            [],
            True,
            "18 requests a second (load: 2/s)",
        ),
        ([split(0, 2, 190), split(1, 1, 100)], "0:2", [], False, "0:2 (no disaggregation)"),
        ([split(0, 4, 50), split(1, 3, 180), split(2, 2, 176)], "1:3", ["2:2"], True, "over 2:2 is too small to call"),
        ([split(0, 2, 100), split(1, 1, 112)], "1:1", ["0:2"], None, "no clear difference"),
        ([split(0, 2, 3, count=4), split(1, 1, 4, count=4)], "1:1", ["0:2"], None, "no clear difference"),
        ([split(0, 2, 200), split(1, 1, 200, seconds=9.7)], "1:1", ["0:2"], None, "a heavier load"),
        ([split(0, 3), split(1, 2, 200), split(2, 1, 9)], "1:2", [], None, "No split without disaggregation ran"),
        ([at_four_a_second(0, 0.1, 2), at_four_a_second(1, 0.1, 4)], "0:1", ["1:1"], None, "a heavier load"),
        ([at_four_a_second(0, 0.1, 2), at_four_a_second(1, 9, 11)], "0:1", [], False, "does not help"),
        ([at_four_a_second(0, 0.1, 2), at_four_a_second(1, 9, 11, "local")], "0:1", [], None, "says nothing"),
        ([split(0, 2, 0), split(1, 1, 0)], None, [], None, "no request to any split met the targets"),
        ([split(0, 2, 200), split(1, 1)], None, [], None, "fewer than two"),
    ],
)
def test_the_verdict_claims_only_what_the_run_shows(runs, best, close, helps, said):
    verdict = judge(runs, has_targets=True)
    assert (verdict.best, verdict.too_close_to_call, verdict.disaggregation_helps) == (best, close, helps)
    assert said in " ".join(verdict.lines)


@pytest.mark.parametrize(
    ("choose", "machine", "expected"),
    [
        (gpu_splits, (1, 1, 1), [(0, 1), (1, 1)]),
        (gpu_splits, (4, 1, 1), [(0, 4), (1, 3), (2, 2), (3, 1)]),
        (gpu_splits, (8, 2, 2), [(0, 4), (1, 3), (2, 2), (3, 1)]),
        (gpu_splits, (8, 1, 2), [(0, 4), (2, 3), (4, 2), (6, 1)]),
        (gpu_splits, (8, 4, 1), [(0, 8), (1, 4)]),
        (cpu_splits, (1, 1, 1), [(0, 1), (1, 1)]),
        (cpu_splits, (3, 1, 1), [(0, 1), (1, 1), (0, 2), (1, 2), (2, 1)]),
        (cpu_splits, (4, 2, 2), [(0, 1), (1, 1), (0, 2)]),
    ],
)
def test_splits_fit_the_machine(choose, machine, expected):
    assert [split[:2] for split in choose(*machine)] == expected


def test_chosen_splits_gain_a_baseline_and_a_model_that_fills_the_gpus_is_refused(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert choose_splits("auto", RankSettings(), [(3, 1)]) == [Split(0, 4), Split(3, 1)]
    assert choose_splits("cuda:2", RankSettings(), []) == [Split(0, 1), Split(1, 1)]
    with pytest.raises(StartupError, match="nothing to compare"):
        choose_splits("auto", RankSettings(tensor_parallel_size=4), [])


def test_gaps_lie_on_a_log_axis_and_names_stay_text():
    name = "<script>&\x1b"
    root = ElementTree.fromstring(plot_gaps({name: [[0, 0.01, 0.11, 1.11]] * 50, "idle": []}))
    low, middle, high = (float(dot.get("cy")) for dot in root.iter(f"{SVG}circle"))
    assert low - middle == pytest.approx(middle - high, rel=1e-3) and low > high
    assert {"<script>&?", "10", "100", "1,000"} <= {text.text for text in root.iter(f"{SVG}text")}
    assert not list(root.iter(f"{SVG}script"))


def test_a_plot_survives_splits_that_failed_or_were_cut_short():
    root = ElementTree.fromstring(plot_runs([split(0, 2, 3, 0, count=4), split(1, 1, 0), split(2, 1)], True, "p99"))
    texts = {text.text for text in root.iter(f"{SVG}text")}
    assert texts >= {"Goodput", "First token, p99", "0:2", "1:1"} and "2:1" not in texts
