import json
import statistics
from itertools import pairwise

import pytest

from baton.bench.load import Load
from baton.bench.plan import make_plan
from baton.bench.trace import read_trace
from baton.bench.workload import Request, of_shape, of_trace
from baton.cli.options import parse
from baton.cli.parser import UsageError
from baton.protocol.errors import StartupError

IDS = range(1000, 20000)
LINE = {"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}


def test_a_trace_is_read_in_order_of_time_and_equal_ids_are_equal_tokens(tmp_path):
    lines = [LINE | {"timestamp": 4000, "hash_ids": [0, 2]}, LINE, LINE | {"input_length": 1030, "hash_ids": [0, 1, 3]}]
    (file := tmp_path / "trace").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    requests = of_trace(read_trace(file))
    short, longer, other = (request.prompt("salt", IDS) for request in requests)
    assert (len(short), len(longer), longer[:600], other[:512]) == (600, 1030, short, short[:512])
    assert other[512:520] != short[512:520]
    assert Load(speed_up=2).schedule(requests, 0) == [0, 0, 1.5]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("{", "line 2: .*one JSON object"),
        (json.dumps({"timestamp": 0}), "line 2: .*missing required field `input_length`"),
        (json.dumps(LINE | {"output_length": -1}), "line 2: .*output_length"),
        (json.dumps(LINE | {"timestamp": "nan"}), "line 2: .*timestamp"),
        (json.dumps(LINE | {"hash_ids": [1, 2, 3]}), "line 2: .*needs 2 hash_ids"),
        ("", "holds no requests"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, named):
    (file := tmp_path / "trace").write_text(f"\n{line}\n")
    with pytest.raises(StartupError, match=named):
        read_trace(file)


@pytest.mark.parametrize(
    ("lengths", "cut"), [((60, 40), (60, 40)), ((500, 10), (90, 10)), ((10, 500), (10, 90)), ((500, 500), (50, 50))]
)
def test_a_request_is_cut_to_the_context(lengths, cut):
    request = Request(*lengths, [(0, 512)]).cut_to(100)
    assert (len(request.prompt("", IDS)), request.output_length) == cut


def test_a_shape_varies_within_its_range_and_shares_only_its_prefix():
    prompts = [request.prompt("", IDS) for request in of_shape(200, [(100, 10, 1)], prefix=8, spread=0.2, seed=1)]
    assert 88 <= min(map(len, prompts)) < 92 and 124 < max(map(len, prompts)) <= 128
    assert [len({tuple(prompt[:length]) for prompt in prompts}) for length in (8, 12)] == [1, 200]


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_arrivals_have_the_rate_and_the_spread_asked_for(burstiness, variation):
    times = Load(request_rate=4, burstiness=burstiness).schedule([Request(1, 1, [])] * 3000, seed=1)
    waits = [after - before for before, after in pairwise(times)]
    assert statistics.fmean(waits) == pytest.approx(1 / 4, rel=0.01)
    assert statistics.stdev(waits) == pytest.approx(variation / 4, rel=0.1)


def test_phases_last_equally_long_at_their_own_paces():
    plan = make_plan(parse(["bench", "--phases", "900:10", "30:200:3", "--num-prompts=4000", "--request-rate=20"]))
    assert [(each.input_length, each.output_length) for each in plan.requests] == [(900, 10)] * 1000 + [
        (30, 200)
    ] * 3000
    assert plan.loads[0].schedule(plan.requests, seed=1)[1000] == pytest.approx(100, rel=0.05)


def test_flags_take_spaces_or_commas_or_come_from_variables(monkeypatch):
    monkeypatch.setenv("BATON_MAX_CONCURRENCY", "2,4")
    monkeypatch.setenv("BATON_DTYPE", "float32")  # meant for `serve`, so it is no error here
    plan = make_plan(parse(["bench", "--request-rate", "0.5", "inf", "--goodput", "ttft:500", "itl:80.5"]))
    assert [load.name for load in plan.loads] == ["0.5/s, 2 at once", "0.5/s, 4 at once", "2 at once", "4 at once"]
    assert plan.targets == {"ttft": 500, "itl": 80.5}
    assert [parse(["bench", *model]).server.model for model in (["a"], ["--model", "a"], [])] == ["a", "a", None]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--phases 512", "such as 2048:16"),
        ("--phases 512:16:nan", "such as 2048:16"),
        ("--phases 512:16 --random-input-len 9", "is replaced by --phases"),
        ("--base-url localhost:8000", "a URL such as"),
        ("http://127.0.0.1:8000", "with --base-url"),
        ("--goodput ttft=5", "such as ttft:500"),
        ("--request-rate 0", "--request-rate must be"),
        ("--dtype float32", "--dtype is for the servers that --compare starts"),
        ("--compare --decode 2", "pass --splits"),
        ("--compare --splits 1:0", "such as 1:3"),
        ("--compare --port 9", "starts its own"),
        ("--speed-up 2", "needs a trace"),
        ("--dataset-path t --random-input-len 5", "no effect on a trace"),
        ("--plot out.png", "ends in .svg"),
        ("--result-filename /nowhere/out.json", "cannot write"),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(flags, named):
    with pytest.raises(UsageError, match=named):
        make_plan(parse(["bench", *flags.split()]))
