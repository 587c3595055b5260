"""Flex workers as real processes, against transformers and against a worker that hands nothing off."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import baton
from baton.cli.status import describe
from tests.support.api import Api, Scrape, wait_for
from tests.support.checkpoints import random_prompt, reference_logprobs

pytestmark = pytest.mark.slow

LOOSE = {"target_ttft": 600_000, "target_itl": 600_000}


@pytest.mark.parametrize("model", ["tiny", "gemma3"])
def test_a_flex_worker_computes_prompts_for_another_and_generates_once_that_one_dies(roles, request, model):
    folder = request.getfixturevalue(model)
    workers = [roles.worker(name, folder, max_num_batched_tokens=40) for name in ("flex-0", "decode-0")]
    api = roles.router(*workers, **LOOSE).api
    for seed, (prefilled_by, decoded_by) in enumerate([("flex-0", "decode-0"), ("local", "flex-0")]):
        prompt = random_prompt(130, seed)
        result = api.complete(prompt, max_tokens=20)
        best = reference_logprobs(folder, prompt + result.ids)[len(prompt) - 1 : -1].max(-1)
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
        assert (result.headers["x-baton-prefill"], result.headers["x-baton-decode"]) == (prefilled_by, decoded_by)
        workers[1].kill()
        api.wait_ready("flex-0")
    api.assert_clean()


def test_a_crowd_on_small_pools_gets_the_references_text_and_the_targets_are_reported(tiny, reference):
    flags = {"dtype": "float32", "kv_cache_tokens": 512, "threads": 1, "max_num_seqs": 3}
    with baton.Cluster(tiny, flex=2, **flags, **LOOSE) as cluster, ThreadPoolExecutor(12) as pool:
        api = Api(cluster.url)

        def ask(server, seed):
            return server.complete(random_prompt(40 + 7 * seed, seed), max_tokens=40, temperature=1, seed=seed)

        for seed, result in enumerate(pool.map(lambda seed: ask(api, seed), range(24))):
            result.assert_matches(ask(reference, seed))
        api.assert_clean()
        wait_for(lambda: all(worker["doing"] == "idle" for worker in api.view()["workers"]), "idle workers")
        view, scrape = api.view(), Scrape(cluster.url)
    assert [(worker["id"], worker["role"]) for worker in view["workers"]] == [("flex-0", "flex"), ("flex-1", "flex")]
    assert all(worker["counters"]["tokens_generated"] and worker["costs"]["token"] for worker in view["workers"])
    assert "100% of the last minute's 24 requests met the targets" in describe(view)
    assert (scrape.one("targets_total", outcome="met"), scrape.all("targets_missed_ratio")) == (24, [0, 0])
