"""`--speculative draft` changes no token, on real processes in float32."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cli.options import parse
from baton.protocol.errors import StartupError
from baton.worker.model_files import find_files
from tests.e2e.cluster.test_speculation import request
from tests.support.api import Scrape
from tests.support.checkpoints import VOCAB_SIZE, make_checkpoint, random_prompt, reference_logprobs
from tests.support.models.published import edit_config, edit_weights


def drafting(model, **flags):
    return {"speculative": "draft", "speculative_model": model, **flags}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model, and a draft model that is its first layer. The others do little, so it guesses well."""

    def quiet(name):
        return ".layers." in name and ".layers.0." not in name and ("o_proj" in name or "down_proj" in name)

    model = make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=8)
    edit_weights(model, lambda stored: {name: each * (0.02 if quiet(name) else 1) for name, each in stored.items()})
    draft = shutil.copytree(model, tmp_path_factory.mktemp("draft") / "model")
    return model, edit_config(draft, num_hidden_layers=1).parent


def test_the_tokens_and_logprobs_of_50_seeds_are_the_same_through_preemptions(roles, pair):
    model, draft = pair
    decode = roles.worker("decode-0", model, **drafting(draft, kv_cache_tokens=256, enable_prefix_caching=False))
    prefill, alone = roles.worker("prefill-0", model), roles.worker("decode-1", model)
    api, plain = roles.router(prefill, decode).api, roles.router(alone).api

    def compare(seed):
        prompt, fields = request(seed)
        api.complete(prompt, **fields).assert_matches(plain.complete(prompt, **fields))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare, range(50)))
    api.assert_clean()
    scrape = Scrape(api.url)
    assert 200 < scrape.one("draft_tokens_accepted_total") < scrape.one("draft_tokens_total")
    assert api.total("preemptions")


def test_sampled_guesses_are_mostly_right_since_they_have_the_same_noise(roles, pair):
    api = roles.router(roles.worker("decode-0", pair[0], **drafting(pair[1]))).api
    api.complete(random_prompt(20), max_tokens=200, temperature=1.5, seed=3)
    api.assert_clean()
    assert api.total("draft_tokens_accepted") > 0.6 * api.total("draft_tokens") > 40


def test_a_windowed_draft_with_less_padding_on_two_ranks_and_through_a_failover(roles, gemma3, tmp_path):
    model = make_checkpoint(tmp_path / "model", family="gemma3", vocab_size=VOCAB_SIZE + 5)
    flags = drafting(gemma3, step_seconds=0.005)
    workers = {"decode-0": roles.worker("decode-0", model, decode_tp=2, **flags)}
    workers["decode-1"] = roles.worker("decode-1", model, **flags)
    api, prompt = roles.router(*workers.values()).api, [*random_prompt(150), VOCAB_SIZE + 1]
    bias = {"7": 100, str(VOCAB_SIZE + 2): -1}
    for killed in (False, False, True):
        with api.stream(prompt, max_tokens=150, logit_bias=bias) as stream:
            first = stream.read(1).headers["x-baton-decode"]
            if killed:
                workers[first].kill()
            result = stream.read()
        expected = reference_logprobs(model, prompt + result.ids)[len(prompt) - 1 : -1]
        assert result.logprobs == pytest.approx(expected[range(150), result.ids].tolist(), abs=1e-3)
        api.assert_clean()
    assert api.view()["counters"]["failovers"] == 1


def test_another_vocabulary_is_refused_before_any_weights_are_looked_for(tiny, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "draft", ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    command = parse(["serve", str(tiny), "--speculative=draft", f"--speculative-model={draft}"])
    with pytest.raises(StartupError, match=r"another vocabulary .* is 'b' and not 'a'"):
        find_files(command.worker, command.engine)
