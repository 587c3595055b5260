"""The caches between real processes, in float32 and against transformers."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.support.api import Api, Scrape, wait_for
from tests.support.checkpoints import WINDOW, random_prompt, reference_logprobs
from tests.support.roles import Roles

pytestmark = pytest.mark.slow

PAGE, INTERVAL, POOL = 16, 64, 1024
LONG = 11 * WINDOW


class Served(NamedTuple):
    api: Api
    folder: object
    windowed: bool

    def ask(self, prompt, **fields):
        """A reply that has been compared with transformers'."""
        result = self.api.complete(prompt, **{"max_tokens": 20, "cache_salt": None} | fields)
        best = reference_logprobs(self.folder, prompt + result.ids)[len(prompt) - 1 : -1].max(-1)
        assert result.ids == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
        return result

    def push_out(self):
        for seed in range(8):
            self.api.complete(random_prompt(POOL // 2, seed), max_tokens=1)

    def counter(self, worker, name):
        self.api.assert_clean()
        return self.api.worker(worker)["counters"][name]


@pytest.fixture(scope="module", params=["tiny", "gemma3", "mistral"])
def cluster(request, tmp_path_factory):
    folder = request.getfixturevalue(request.param)
    with Roles(folder, tmp_path_factory.mktemp("caches")) as roles:
        roles.flags |= {"kv_cache_tokens": POOL, "host_cache_tokens": 8 * POOL, "checkpoint_interval": INTERVAL}
        workers = [roles.worker(name, max_num_batched_tokens=40) for name in ("prefill-0", "decode-0")]
        yield Served(roles.router(*workers, key="a", api_key="a,b").api, folder, request.param != "tiny")


@pytest.fixture
def served(cluster):
    yield cluster
    cluster.api.assert_clean()
    assert sorted(cluster.api.http.post("/flush_cache").json()["flushed"]) == ["decode-0", "prefill-0"]
    for worker in cluster.api.view()["workers"]:
        assert worker["pages"]["free"] == worker["pages"]["total"]
        assert worker["cache"]["host_pages"] == worker["cache"]["checkpoints"] == 0
    assert cluster.api.total("cache_loads_failed") == cluster.api.total("handoffs_failed") == 0


@pytest.mark.parametrize("length", [2, PAGE, PAGE + 1, PAGE + 2, 41, 42, LONG])
def test_a_repeated_prompt_hits_and_gives_the_cold_logprobs(served, length):
    cold, warm = (served.ask(random_prompt(length)) for _ in range(2))
    assert (cold.cached_tokens, cold.headers["x-baton-prefill"]) == (0, "prefill-0")
    assert warm.cached_tokens == (length - 1) // PAGE * PAGE


def test_a_next_turn_hits_its_reply_and_a_prompt_that_diverges_hits_what_came_before(served):
    prompt = random_prompt(LONG)
    history = prompt + served.ask(prompt, max_tokens=60).ids
    assert served.ask(history + random_prompt(30)).cached_tokens == (len(history) - 1) // PAGE * PAGE
    assert served.ask(prompt[:170] + random_prompt(50)).cached_tokens == (128 if served.windowed else 160)


@pytest.mark.parametrize("tier", ["pool", "host"])
def test_each_tier_of_both_workers_serves_its_own_tenant_and_no_other(served, tier):
    prefix = random_prompt(LONG)
    served.ask(prefix, cache_salt="s")
    if tier == "host":
        served.push_out()
    loaded = {name: served.counter(name, "host_pages_loaded") for name in ("prefill-0", "decode-0")}
    prompt = prefix + random_prompt(10)
    assert served.ask(prompt, cache_salt="s", headers={"authorization": "Bearer b"}).cached_tokens == 0
    assert served.ask(prompt, cache_salt="t").cached_tokens == 0
    assert {name: served.counter(name, "host_pages_loaded") for name in loaded} == loaded
    assert served.ask(prompt, cache_salt="s").cached_tokens == LONG // PAGE * PAGE
    # The router's view of a worker is a moment old, and may be clean because it is from before the request.
    wait_for(
        lambda: all((served.counter(n, "host_pages_loaded") > was) == (tier == "host") for n, was in loaded.items())
    )
    assert bool(Scrape(served.api.url).one("checkpoints", worker="decode-0")) == served.windowed


def test_choices_and_prompts_that_arrive_together_compute_their_prefix_once(served):
    before, prompts = served.counter("prefill-0", "computed_tokens"), [[*random_prompt(128), 5, own] for own in (6, 7)]
    reply = served.api.post(prompts, n=2, max_tokens=2 * WINDOW).json()
    for choice in reply["choices"]:
        prompt = prompts[choice["index"] // 2]
        best = reference_logprobs(served.folder, prompt + choice["token_ids"])[len(prompt) - 1 : -1].max(-1)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert served.counter("prefill-0", "computed_tokens") == before + 128 + 2


def test_distinct_prompts_with_aborts_leave_nothing_that_a_flush_does_not_take(served):
    def ask(seed):
        pick = random.Random(seed)
        prompt = random_prompt(pick.randint(20, 200), seed)
        if seed % 3:
            return served.api.complete(prompt)
        with served.api.stream(prompt, max_tokens=200) as stream:
            return stream.read(pick.randint(1, 20)) if seed % 2 else None

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(120)))
    wait_for(lambda: all(worker["cache"]["host_pages"] for worker in served.api.view()["workers"]))


def test_a_hit_on_prefill_alone_is_reported_and_a_worker_without_a_cache_keeps_nothing(roles, reference):
    api = roles.router(roles.worker("prefill-0"), roles.worker("decode-0", enable_prefix_caching=False)).api
    cold, warm = (api.complete(random_prompt(100), cache_salt=None) for _ in range(2))
    cold.assert_matches(reference.complete(random_prompt(100)))
    assert (warm.cached_tokens, warm.ids, warm.logprobs) == (96, cold.ids, cold.logprobs)
    api.assert_clean()
    assert [api.worker(name)["pages"]["cached"] for name in ("prefill-0", "decode-0")] == [6, 0]
