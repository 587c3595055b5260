"""Metrics, probes, logs and `baton status`. The decode worker has a port for metrics, and prefill has none."""

import json
import signal
import subprocess
import sys
from functools import partial

import httpx
import pytest

from tests.support.api import Scrape, wait_for
from tests.support.checkpoints import random_prompt
from tests.support.roles import Roles, free_port

pytestmark = pytest.mark.slow

KEY = "a-key-that-no-log-may-show"
STAGES = ["router", "queue", "page_wait", "prefill", "transfer", "first_step"]
GATEWAY = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]


class Watched:
    def __init__(self, roles):
        self.decode_url = f"http://127.0.0.1:{(port := free_port())}"
        self.prefill = roles.worker("prefill-0", log_format="json")
        self.decode = roles.worker("decode-0", metrics_port=port, max_num_seqs=1)
        self.router = roles.router(self.prefill, self.decode, key=KEY, api_key=KEY, log_format="json")
        self.api = self.router.api


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    with Roles(tiny, tmp_path_factory.mktemp("watched")) as roles:
        yield Watched(roles)


def logged(role, request_id):
    def find():
        return [line for line in map(json.loads, role.log.splitlines()) if line.get("request_id") == request_id]

    (line,) = wait_for(find, "the request's line")
    return line


def status(*flags):
    return subprocess.run([sys.executable, "-m", "baton", "status", *flags], capture_output=True, text=True)


def test_a_request_is_counted_once_on_each_role(cluster):
    api, urls = cluster.api, (cluster.api.url, cluster.decode_url)
    before = list(map(Scrape, urls))
    api.complete(random_prompt(300, seed=1), n=2, max_tokens=5)
    api.post([1, 2], temperature=9)
    api.post([1] * 2000)
    api.post([1, 2], headers={"authorization": "Bearer wrong"})
    api.assert_clean()
    wait_for(lambda: Scrape(urls[1]).one("held", kind="requests") == 0)
    after = list(map(Scrape, urls))

    def grew(name, **labels):
        return sum(
            sum(new.all(name, **labels)) - sum(old.all(name, **labels)) for old, new in zip(before, after, strict=True)
        )

    assert (grew("prompt_tokens_total"), grew("generation_tokens_total")) == (300, 10)
    assert (grew("time_to_first_token_seconds_count"), grew("inter_token_latency_seconds_count")) == (1, 8)
    parts = [grew("first_token_stage_seconds_sum", stage=stage) for stage in STAGES]
    assert sum(parts) == pytest.approx(grew("time_to_first_token_seconds_sum"))
    assert (grew("requests_total", outcome="finished"), grew("requests_total", outcome="refused")) == (1, 3)
    reasons = ("invalid_value", "context_length_exceeded", "invalid_api_key")
    assert [grew("refusals_total", reason=reason) for reason in reasons] == [1, 1, 1]
    done = partial(grew, "handoffs_total", outcome="done")
    assert done(role="prefill") == done(role="decode") == 2  # with one seat, the second choice fetches its last page
    assert grew("computed_tokens_total", role="prefill") == 299 + 299 % 16
    assert grew("kv_bytes_total", direction="sent") == grew("kv_bytes_total", direction="received") > 0
    assert [len(scrape.all("pages", state="free")) for scrape in after] == [1, 1]
    assert after[0].one("workers", role="decode", state="ready") == 1


def test_a_gateway_sees_one_series_of_the_load_at_each_address(cluster):
    api = cluster.api
    with api.stream(random_prompt(500, seed=2), max_tokens=500) as stream:
        stream.read(1)
        cluster.decode.hold_steps()
        with api.send_without_reading([1, 2, 3]), api.send_without_reading([1, 2, 3]):
            for url in (api.url, cluster.decode_url):
                wait_for(lambda url=url: [Scrape(url).one(name) for name in GATEWAY[:2]] == [2, 1], "the queue")
                wait_for(lambda url=url: 0.48 < Scrape(url).one(GATEWAY[2]) < 1, "the pool to show")
    cluster.decode.release_steps()
    api.assert_clean()
    assert [Scrape(api.url).one(name) for name in GATEWAY] == [0, 0, 0]
    assert Scrape(api.url).one("requests_total", outcome="abandoned") == 3


def test_one_id_runs_through_all_three_logs_which_hold_no_prompt_and_no_key(cluster):
    request_id, prompt = 'id"="\\n{%s}', "a confidential prompt " * 15
    reply = cluster.api.complete(prompt, {"x-request-id": request_id})
    on_router, on_prefill = logged(cluster.router, request_id), logged(cluster.prefill, request_id)
    assert on_router.items() >= {"outcome": "finished", "prefill": "prefill-0", "completion_tokens": 8}.items()
    assert on_prefill["outcome"] == "sent" and on_prefill["prefill_ms"] == on_router["prefill_ms"]
    assert f"request request_id={json.dumps(request_id)} outcome=length " in cluster.decode.log
    timing = dict(part.split(";dur=") for part in reply.headers["server-timing"].split(", "))
    assert list(map(float, timing.values())) == pytest.approx([on_router[f"{s}_ms"] for s in STAGES], abs=0.06)
    cluster.api.post(prompt, {"x-request-id": "refused"}, model=prompt)
    assert logged(cluster.router, "refused")["reason"] == "model_not_found"
    logs = cluster.router.log + cluster.prefill.log + cluster.decode.log
    assert "confidential" not in logs and KEY not in logs


def test_status_shows_the_workers_or_says_why_it_cannot(cluster):
    url, key = f"--url={cluster.api.url}", f"--api-key={KEY}"
    table = status(url, key)
    rows = [line.split()[:5] for line in table.stdout.splitlines()[1:3]]
    assert rows == [[f"{role}-0", role, "ready", "idle", "shm"] for role in ("decode", "prefill")]
    assert table.returncode == 0
    assert "0 in flight, 0 failovers, 0 migrations" in table.stdout
    watch = [sys.executable, "-m", "baton", "status", "--watch", "--json", f"--port={cluster.router.port}", key]
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as watching:
        views = [json.loads(watching.stdout.readline()) for _ in range(2)]
        watching.kill()
    assert [len(view["workers"]) for view in views] == [2, 2]
    troubles = {
        url: "BATON_API_KEY",
        f"--port={free_port()}": "no router",
        f"--url={cluster.decode_url}": "not a Baton",
    }
    for flag, said in troubles.items():
        assert (failed := status(flag)).returncode == 1 and said in failed.stderr


def hold_the_load(gate):
    from baton.worker import process

    find_files = process.find_files
    process.find_files = lambda *given, **named: wait_for(gate.exists) and find_files(*given, **named)


def test_a_worker_is_live_from_its_start_and_healthy_only_while_it_would_serve(roles, tmp_path):
    port, gate = free_port(), tmp_path / "gate"
    worker = roles.worker("decode-0", metrics_port=port, fault=partial(hold_the_load, gate))

    def probed():
        try:
            live, health = (httpx.get(f"http://127.0.0.1:{port}/{p}", trust_env=False) for p in ("live", "health"))
        except httpx.TransportError:
            return None
        return live.status_code, health.status_code, health.json()["status"]

    assert wait_for(probed) == (200, 503, "loading")
    gate.touch()
    wait_for(lambda: probed() == (200, 200, "ready"))
    api = roles.router(worker).api
    worker.hold_steps()
    with api.send_without_reading([1, 2, 3]):
        wait_for(lambda: api.worker("decode-0")["held"]["seats"])
        worker.signal(signal.SIGTERM)
        wait_for(lambda: probed() == (200, 503, "draining"))
