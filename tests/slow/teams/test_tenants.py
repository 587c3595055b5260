"""Tenants at a real router: keys from a file, limits, usage, and turns."""

import asyncio
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import baton
from baton.router.grammar import trial_pool
from baton.router.grammar.door import GrammarDoor
from baton.router.tenants.tenant import Tenant
from tests.support.api import Api, Scrape, wait_for
from tests.support.checkpoints import random_prompt
from tests.support.grammars import door_loop
from tests.support.roles import Roles
from tests.support.serving import run_curl, serving

KEYS = """
[alice]
key = "sk-alice"
[root]
key = "sk-root"
admin = true
[few]
key = "sk-few"
requests_per_minute = 1
[small]
key = "sk-small"
tokens_per_minute = 10
"""
STUCK_TRIAL = """
import sys
for line in sys.stdin:
    if "slow" not in line:
        print('""', flush=True)
"""
"""This stands in for the compiler and the validator, and never answers about a slow schema."""


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    with Roles(tiny, folder) as roles:
        yield SimpleNamespace(roles=roles, decode=roles.worker("decode-0"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    return tmp_path / "keys.toml"


@pytest.fixture
def router(cluster, file):
    return cluster.roles.router(cluster.decode, api_key_file=file, api_key="sk-flag", key="sk-flag")


@pytest.fixture
def stuck_trial(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK_TRIAL)
    return SimpleNamespace(__file__=str(tmp_path / "stuck.py"))


def use_trial(trial):
    trial_pool.trial = trial


def test_a_key_that_sends_300_slow_schemas_delays_no_other_and_its_work_stops_when_it_hangs_up(cluster, stuck_trial):
    router = cluster.roles.router(cluster.decode, api_key="a,b", key="b", fault=partial(use_trial, stuck_trial))
    flooder = Api(router.api.url, "a")

    def ended(outcome):
        return Scrape(router.api.url).one("requests_total", outcome=outcome)

    flood = [flooder.send_without_reading("a", guided_json={"const": f"slow {n}"}) for n in range(300)]
    wait_for(lambda: ended("refused") == 300 - 256, "the flooder's queue to be full")
    assert router.api.complete("a", guided_regex="Yes").text == "Yes"
    for connection in flood:
        connection.close()
    wait_for(lambda: ended("abandoned") == 256, "the flood to be dropped")
    # The compiler that answered the other key may be left, idle.
    wait_for(lambda: len(psutil.Process(router.pid).children()) <= 1, "the flood's compilers to end")
    assert router.api.complete("a", guided_regex="No").text == "No"
    assert flooder.complete("a", guided_regex="Yes").text == "Yes"


def test_one_tenants_slow_replies_leave_a_validator_for_another(stuck_trial, monkeypatch):
    monkeypatch.setattr(trial_pool, "trial", stuck_trial)

    async def scene():
        door = GrammarDoor()
        flood = [asyncio.create_task(door.validate({"const": n}, "slow", Tenant("a"))) for n in range(9)]
        await asyncio.sleep(0)
        assert await door.validate({"const": 0}, "0", Tenant("b")) == ""
        assert not any(task.done() for task in flood)
        for task in flood:
            task.cancel()
        await asyncio.wait(flood)

    with door_loop() as run:
        run(scene())


def test_a_revoked_key_finishes_its_stream_and_gets_no_more(cluster, router, file):
    alice, carol = Api(router.api.url, "sk-alice"), Api(router.api.url, "sk-carol")
    with alice.stream([5, 6], max_tokens=200) as stream:
        cluster.decode.hold_steps()
        file.write_text('[carol]\nkey = "sk-carol"')
        wait_for(lambda: carol.http.get("/v1/models").is_success, "the new key")
        assert alice.post([5, 6]).status_code == 401
        cluster.decode.release_steps()
        assert len(stream.read().ids) == 200
    assert not Scrape(router.api.url).all("tenant_requests_total", tenant="alice")


def test_only_an_admin_or_a_flags_key_may_flush_the_cache(router):
    def status(key, path="/flush_cache"):
        return Api(router.api.url, key).http.post(path).status_code

    assert [status("sk-alice"), status("sk-root"), status("sk-flag")] == [403, 200, 200]
    assert status("sk-alice", "/flush_cache%0A") == 403


def test_usage_is_counted_and_logged_by_name_and_never_by_key(router):
    alice, prompt = Api(router.api.url, "sk-alice"), random_prompt(70)
    cached = [alice.complete(prompt, cache_salt="same").cached_tokens for _ in range(2)]
    assert alice.post(prompt, temperature=-1).status_code == 400
    router.api.complete(prompt)
    scrape = Scrape(router.api.url)
    kinds = ("prompt", "cached_prompt", "generation")
    assert [scrape.one(f"tenant_{kind}_tokens_total", tenant="alice") for kind in kinds] == [140, sum(cached), 16]
    assert scrape.all("tenant_requests_total", tenant="alice") == [2, 1, 0, 0] and sum(cached)
    assert "tenant=alice" in router.log and "tenant=api-key:1" in router.log
    assert "sk-" not in router.log + str(scrape.samples)


def test_a_limit_gives_a_429_that_names_it_in_either_api(router):
    few = Api(router.api.url, "sk-few")
    few.complete([5, 6])
    for path in ("/v1/completions", "/v1/completions%0A", "/v1/messages"):
        reply = few.http.post(path, json={})
        error, seconds = reply.json()["error"], reply.headers["retry-after"]
        assert (reply.status_code, error["type"]) == (429, "rate_limit_error")
        assert error["message"].endswith(f"(requests_per_minute). Retry in {seconds} s.")
    assert reply.json()["type"] == "error" and few.view()["workers"]


def test_hanging_up_before_the_first_token_does_not_escape_the_token_limit(cluster, router):
    small = Api(router.api.url, "sk-small")
    cluster.decode.hold_steps()
    with small.send_without_reading(random_prompt(500)):
        wait_for(lambda: small.view()["in_flight"])
    wait_for(lambda: "outcome=abandoned tenant=small" in router.log)
    cluster.decode.release_steps()
    assert "tokens_per_minute" in small.post([5, 6]).json()["error"]["message"]


def test_serve_its_curl_command_and_status_work_with_only_the_file(tiny, file):
    command, flag = [sys.executable, "-m", "baton"], f"--api-key-file={file}"
    with serving(command, tiny, flag, "--prefill=0", "--dtype=float32", "--threads=1") as (_, curl):
        assert run_curl(f"BATON_API_KEY=sk-alice; {curl}")["choices"]
        url = curl.split()[1].removesuffix("/chat/completions")
        assert subprocess.run([*command, "status", f"--url={url}", flag]).returncode == 0


def test_a_cluster_works_with_only_the_file(tiny, file):
    with baton.Cluster(tiny, api_key_file=file, prefill=0, dtype="float32", threads=1) as cluster:
        assert cluster.status()["workers"]
        assert [Api(cluster.url, key).post([5, 6]).status_code for key in ("sk-alice", None)] == [200, 401]
