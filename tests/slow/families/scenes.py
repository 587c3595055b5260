"""All that a family's model must get right when real workers serve it, judged by transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from baton.engine.capacity import choose_tables
from baton.engine.kernels import StepLimits
from baton.engine.kv.layout import layout_for
from baton.engine.models import read_config
from tests.support.api import wait_for
from tests.support.checkpoints import LETTERS, WINDOW, random_prompt, reference_logprobs

PAGE, CHUNK, CONTEXT = 16, 40, 256
EDGES = sorted({edge + off for edge in (PAGE, WINDOW, 2 * PAGE, CHUNK, 3 * PAGE, 2 * CHUNK) for off in (-1, 0, 1, 2)})
"""A hand-off carries all but a prompt's last token, so each edge is met by that length and by the whole."""


class Served:
    """Prefill and decode workers of one and of two ranks. The decode workers draft, and have small pools."""

    def __init__(self, roles, folder, reference=None):
        self.roles, self.reference, self.worst = roles, reference or folder, 0.0
        roles.flags |= {"max_num_batched_tokens": CHUNK, "max_model_len": CONTEXT}
        decoding = {"speculative": "ngram", "step_seconds": 0.004, "kv_cache_tokens": _cramped_pool(folder)}
        self.prefills = [roles.worker(f"prefill-{n}", folder, prefill_tp=n, kv_cache_tokens=4096) for n in (1, 2)]
        self.decodes = [roles.worker(f"decode-{n}", folder, decode_tp=n, **decoding) for n in (2, 1)]

    def check_everything(self):
        for prefill, decode in zip(self.prefills, self.decodes, strict=True):
            api = self.roles.router(prefill, decode).api
            self._check_edges(api, prefill)
            self._check_drafts(api)
            self._check_preemption(api, decode)
            api.assert_clean()
            assert api.total("handoffs_failed") == 0
        self._check_failover()

    def check(self, prompt, ids, logprobs):
        expected = reference_logprobs(self.reference, prompt + ids)[len(prompt) - 1 : -1][range(len(ids)), ids]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3), (len(prompt), logprobs, expected)
        self.worst = max(self.worst, float((torch.tensor(logprobs) - expected).abs().max()))

    def _check_edges(self, api, prefill):
        for length in [2, *EDGES]:
            prompt = random_prompt(length)
            cold = api.complete(prompt, max_tokens=3, cache_salt=f"{prefill.name} {length}")
            self.check(prompt, cold.ids, cold.logprobs)
            assert (cold.headers["x-baton-prefill"], cold.cached_tokens) == (prefill.name, 0)
            prompt += random_prompt(7)
            warm = api.complete(prompt, max_tokens=3, cache_salt=f"{prefill.name} {length}")
            self.check(prompt, warm.ids, warm.logprobs)
            assert warm.cached_tokens >= (length - 1) // PAGE * PAGE

    def _check_drafts(self, api):
        prompt, mostly_one_letter = random_prompt(21), {str(LETTERS[0]): 43, str(LETTERS[1]): 40}
        result = api.complete(prompt, max_tokens=70, logit_bias=mostly_one_letter, temperature=2, seed=0)
        self.check(prompt, result.ids, result.logprobs)
        wait_for(lambda: 0 < api.total("draft_tokens_accepted") < api.total("draft_tokens"), "right and wrong drafts")

    def _check_preemption(self, api, decode):
        prompts = [random_prompt(20, seed) for seed in (1, 2)]
        decode.hold_steps()
        with ThreadPoolExecutor(2) as threads:
            results = threads.map(partial(api.complete, max_tokens=130), prompts)
            try:
                wait_for(lambda: api.worker(decode.name)["held"]["seats"] == 2, "both requests to run")
            finally:
                decode.release_steps()
        for prompt, result in zip(prompts, results, strict=True):
            self.check(prompt, result.ids, result.logprobs)
        wait_for(lambda: api.total("preemptions"), "a preemption")

    def _check_failover(self):
        api, prompt = self.roles.router(self.prefills[0], *self.decodes).api, random_prompt(20)
        with api.stream(prompt, max_tokens=130, temperature=2, seed=0) as stream:
            first = stream.read(PAGE + 3).headers["x-baton-decode"]
            next(decode for decode in self.decodes if decode.name == first).kill()
            result = stream.read()
        self.check(prompt, result.ids, result.logprobs)
        api.assert_clean()
        assert (len(result.ids), api.view()["counters"]["failovers"]) == (130, 1)


def _cramped_pool(folder):
    """The `--kv-cache-tokens` with which two short prompts start, but only one can reach 150 tokens."""
    layout = layout_for(read_config(folder / "config.json"), CONTEXT, PAGE, torch.float32, True)
    tables = choose_tables(layout, StepLimits(CHUNK, 1, CONTEXT), only_prompts=False)
    pages = max(tables.pages_for(160), 2 * (tables.pages_for(2 * PAGE) + tables.count))
    return -(-(pages - tables.frame_pages) // tables.count) * PAGE
