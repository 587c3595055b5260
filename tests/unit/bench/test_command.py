import json
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest

from baton import ClusterError
from baton.cli.options import parse
from baton.protocol.errors import StartupError
from tests.unit.bench.mock import DONE, chunk, refusal, usage, whole

SMALL = ("--random-input-len=20", "--random-output-len=3")
IN_TURN = (*SMALL, "--max-concurrency=1", "--save-detailed")


def first_point(result):
    return result["runs"][0]["points"][0]


def test_every_way_that_a_reply_can_end_is_counted_and_shown(server, bench):
    server.play(
        [chunk("ab"), chunk(""), chunk("c", "length"), usage(3, prompt_tokens_details={"cached_tokens": 16}), DONE],
        [chunk(), chunk("", "stop"), usage(2), DONE],
        refusal(429, "full\x1b[2J for sk-secret"),
        refusal(500, "broken"),
        [chunk(), {"error": {"message": "workers lost"}}, DONE],
        [chunk()],
        ["{not json"],
        (200, {"choices": [{"text": "not streamed"}]}),
    )
    status, shown, result = bench(*IN_TURN, "--num-prompts=8", "--api-key=sk-secret", "--goodput=ttft:600000")
    point = first_point(result)
    assert point["outcomes"] == {"complete": 1, "shortened": 1, "refused": 1, "failed": 5, "interrupted": 0}
    assert (status, point["met_targets"], point["output_tokens"], point["cached_tokens"]) == (0, 2, 5, 16)
    assert [len(request["arrivals"]) for request in point["requests"][:2]] == [3, 1]
    assert {"error event: workers lost", "the stream broke off", "HTTP 500: broken"} < point["errors"].keys()
    for said in ("5 of 8 failed", "1 of 8 ended before their length", "full?[2J for [key]", "3 x other errors"):
        assert said in shown
    assert server.keys == {"Bearer sk-secret"} and "sk-secret" not in shown + json.dumps(result)


def test_the_status_is_1_when_nothing_succeeds(server, bench):
    server.play(*[refusal(503, "down")] * 2)
    status, shown, result = bench(*SMALL, "--num-prompts=2")
    assert (status, first_point(result)["goodput"]) == (1, 0)
    assert "2 x HTTP 503: down" in shown and "requests" not in first_point(result)


def test_a_silent_server_times_out(server, bench):
    server.play(iter((over := threading.Event()).wait, True))
    _, shown, _ = bench(*SMALL, "--num-prompts=1", "--request-timeout=3")
    over.set()
    assert "1 x timed out" in shown


def test_a_rate_does_not_wait_for_replies(server, bench):
    everyone = threading.Barrier(6, timeout=60)
    server.script = lambda body: [body["max_tokens"] == 3 and everyone.wait(), whole(body)][1]
    assert first_point(bench(*SMALL, "--num-prompts=6", "--request-rate=500")[2])["outcomes"]["complete"] == 6


def test_a_request_that_waits_for_a_free_client_is_timed_from_when_it_was_due(bench):
    point = first_point(bench(*IN_TURN, "--num-prompts=4", "--request-rate=1e9")[2])
    requests = point["requests"]
    assert all(later["sent"] >= earlier["ended"] for earlier, later in pairwise(requests))
    assert point["latency_ms"]["ttft"]["max"] == pytest.approx(1000 * requests[-1]["arrivals"][0], abs=1e-3)


def test_a_server_that_takes_only_plain_text_is_adapted_to(server, bench):
    def script(body):
        plain = isinstance(body["prompt"], str) and not body.keys() & {"ignore_eos", "stream_options"}
        return [chunk(), chunk("bc", "length"), DONE] if plain else refusal(400, "unknown")

    server.script, server.models = script, refusal(404, "no such route")
    _, shown, result = bench(*SMALL, "--num-prompts=2", "--model=theirs", '--extra-body={"top_p": 0.5}')
    assert (first_point(result)["outcomes"]["complete"], first_point(result)["output_tokens"]) == (2, 6)
    assert [len(prompt.split()) for prompt in server.prompts(3)] == [20, 20]
    assert server.bodies[-1].items() >= {("model", "theirs"), ("top_p", 0.5)}
    assert "went as text" in shown and "does not take ignore_eos" in shown
    status, shown, _ = bench(*SMALL, "--num-prompts=2", "--model=theirs", "--no-ignore-eos")
    assert status == 0 and "ignore_eos" not in shown


def test_a_chats_role_is_not_a_token_but_its_reasoning_is(server, bench):
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "hm"}, {"content": "a"}]
    server.script = lambda _: [*({"choices": [{"delta": delta}]} for delta in deltas), usage(3), DONE]
    result = bench(*IN_TURN, "--num-prompts=1", "--endpoint=/v1/chat/completions")[2]
    assert len(first_point(result)["requests"][0]["arrivals"]) == 2
    assert len(server.bodies[-1]["messages"][0]["content"].split()) == 20


def test_a_trace_is_cut_to_the_context_and_says_so(server, bench, tmp_path):
    lines = [{"timestamp": n, "input_length": 512 * n, "output_length": 8, "hash_ids": [*range(n)]} for n in (1, 9, 9)]
    (file := tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    _, shown, result = bench(f"--dataset-path={file}", "--num-prompts=2", "--save-detailed")
    assert sorted(map(len, server.prompts(8))) == [512, 2040]
    assert [request["due"] for request in first_point(result)["requests"]] == [0, 0.008]
    assert "1 of the trace's 2 requests were cut to fit 2048 tokens" in shown


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        ({"models": refusal(401, "who?")}, [], "wants a valid key"),
        ({"models": (200, "a web page")}, [], "lists no model"),
        ({"script": lambda _: refusal(404, "no such model")}, ["other"], "HTTP 404: no such model.*--model"),
        ({}, ["--random-input-len=2000"], "2128 tokens, and the model has room for 2048"),
    ],
)
def test_a_server_that_cannot_be_measured_is_explained(server, bench, change, flags, named):
    vars(server).update(change)
    with pytest.raises(StartupError, match=named):
        bench(*flags)


def test_a_url_where_nothing_listens_is_explained(server, bench):
    server.shutdown()
    server.server_close()
    with pytest.raises(StartupError, match=r"no server answers at .*Connection refused"):
        bench()


def test_splits_get_the_same_work_and_loads_do_not_and_one_may_fail_to_start(server, bench, monkeypatch):
    started = []

    @contextmanager
    def cluster(model, **flags):
        started.append(flags)
        if flags["prefill"] == 1:
            raise ClusterError("out of memory")
        yield SimpleNamespace(url=server.url)

    monkeypatch.setattr("baton.bench.command.Cluster", cluster)
    sweep = ["--num-prompts=3", "--max-concurrency=1,2", "--num-warmups=1", "--max-num-batched-tokens=99"]
    status, shown, result = bench("--compare", "--splits=1:1,2:1", "--device=cpu", "--no-kv-checksums", *SMALL, *sweep)
    assert [(flags["prefill"], flags["kv_checksums"]) for flags in started] == [(0, False), (1, False), (2, False)]
    prompts = [tuple(prompt[:8]) for prompt in server.prompts(3)]
    assert len(set(prompts[:7])) == 7 and sorted(prompts[:7]) == sorted(prompts[7:])
    assert status == 0 and "--prefill 1 --decode 1 did not run: out of memory" in shown
    assert result["verdict"]["measure"] == "throughput" and f"Best by throughput: {result['verdict']['best']}" in shown


def test_the_baseline_is_tuned_flex_is_tried_and_the_winners_command_is_printed(server, bench, monkeypatch):
    started = []

    @contextmanager
    def cluster(model, **flags):
        started.append(flags)
        if flags.get("max_num_batched_tokens") not in (64, 96):
            raise ClusterError("out of memory")
        yield SimpleNamespace(url=server.url)

    monkeypatch.setattr("baton.bench.command.Cluster", cluster)
    monkeypatch.setattr("baton.bench.splits.usable_cores", lambda: 1)
    flags = ["--device=cpu", "--goodput", "ttft:60000", "itl:9000", "--num-prompts=2", "--num-warmups=0", *SMALL]
    _, shown, result = bench("my model", "--compare", "--cluster-secret=" + "s" * 32, *flags)
    chunks = [each.get("max_num_batched_tokens") for each in started if not each["prefill"] + each["flex"]]
    assert chunks == [None, 32, 64, 128, 512, 48, 96]
    assert [(each["flex"], each["decode"], each["target_itl"]) for each in started if each["flex"]] == [(1, 0, 9000)]
    command = shlex.split(result["verdict"]["command"])
    serve = parse(command[1:])
    assert (serve.worker.model, serve.launch.prefill, serve.router.target_ttft) == ("my model", 0, 60000)
    assert f"To run it: {shlex.join(command)}" in shown and "s" * 32 not in shown + json.dumps(result)


def test_each_turn_of_a_conversation_repeats_the_earlier_prompts_and_replies(server, bench):
    server.play(*[[chunk(f" reply{turn}"), chunk("!", "length"), usage(3), DONE] for turn in range(3)])
    _, _, result = bench(*IN_TURN, "--turns=3", "--num-prompts=1", "--num-warmups=0")
    first, second, third = server.prompts(3)
    assert second.startswith(f"{first} reply0!") and third.startswith(f"{second} reply1!")
    assert len(third.split()) == 3 * 20 + 2 and first_point(result)["outcomes"]["complete"] == 3


@pytest.mark.slow
def test_ctrl_c_prints_what_was_measured_and_torch_is_never_loaded(server):
    stuck, over = threading.Event(), threading.Event()
    server.play(whole({"max_tokens": 3}), iter(lambda: stuck.set() or over.wait(), True))
    flags = [f"--base-url={server.url}", *IN_TURN, "--num-warmups=0", "--json"]
    command = [sys.executable, "-m", "baton", "bench", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert stuck.wait(120)
        libraries = [mapped.path for mapped in psutil.Process(process.pid).memory_maps()]
        process.send_signal(signal.SIGINT)
        printed, logged = process.communicate()
    over.set()
    outcomes = first_point(json.loads(printed))["outcomes"]
    assert (process.returncode, logged, outcomes["complete"], outcomes["interrupted"]) == (130, "", 1, 1)
    assert not any("libtorch" in path for path in libraries)


@pytest.mark.slow
def test_real_splits_are_compared(tiny, bench, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    serve = ["--device=cpu", "--kv-cache-tokens=1024", "--threads=1", "--local-prefill-tokens=0"]
    serve += ["--max-num-batched-tokens=64", "--flex=1"]
    flags = [*SMALL, "--num-prompts=4", "--goodput=e2el:600000", f"--plot={tmp_path / 'plot.svg'}"]
    status, _, result = bench("--compare", str(tiny), "--splits=1:1", *serve, *flags)
    seen = {run["name"]: (p["met_targets"], p["local_prefills"]) for run in result["runs"] for p in run["points"]}
    assert seen == {"--prefill 0 --decode 1": (4, 4), "--prefill 1 --decode 1": (4, 0), "--flex 1": (4, 4)}
    assert status == 0 and result["verdict"]["best"] in seen
    assert "--prefill 1 --decode 1" in (tmp_path / "plot.svg").read_text()
    assert set(psutil.Process().children(recursive=True)) <= before
