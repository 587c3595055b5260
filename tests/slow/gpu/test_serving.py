"""The whole server on the Triton path, through hand-offs between real processes, against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import baton
from baton.engine.kernels.gpu.plan import SHORT_SPAN
from tests.slow.gpu.server import GPUS, serve
from tests.support.api import Api, Scrape, wait_for
from tests.support.checkpoints import (
    TOP_K,
    WINDOW,
    assert_matches_transformers,
    make_checkpoint,
    random_prompt,
    reference_logprobs,
)

pytestmark = pytest.mark.slow

PROMPT = random_prompt(37)
"""Two chunks, and two pages and a bit."""
PAGE = 16


@pytest.fixture(scope="module")
def llama(tiny, tmp_path_factory):
    with serve(tiny, tmp_path_factory.mktemp("llama"), max_num_seqs=4) as server:
        yield server


def complete(server, prompt, max_tokens=4, **fields):
    result = server.api.complete(prompt, max_tokens=max_tokens, **fields)
    assert result.headers["x-baton-prefill"] == "prefill-0"
    return result


def assert_logprobs_match(model, prompt, ids, logprobs):
    """Of tokens that need not be the likeliest."""
    expected = reference_logprobs(model, prompt + ids)[len(prompt) - 1 : -1]
    assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)


def test_llama_over_shared_memory(llama, tiny):
    with llama.scene() as log:
        assert_matches_transformers(tiny, PROMPT, complete(llama, PROMPT))
    assert {"_write_kv", "_attend_to_split", "_checksum"} <= log.details("launch", worker="prefill-0")
    assert "_checksum" in log.details("launch", worker="decode-0")


def test_a_long_span_is_attended_to_in_tiles(tiny, tmp_path):
    prompt = random_prompt(SHORT_SPAN + 10)
    with serve(tiny, tmp_path, max_num_batched_tokens=SHORT_SPAN + 2) as server, server.scene() as log:
        assert_matches_transformers(tiny, prompt, complete(server, prompt))
    assert "_prefill_attention" in log.details("launch", worker="prefill-0")


def test_concurrent_streams(llama, tiny):
    def stream(prompt):
        with llama.api.stream(prompt, max_tokens=6) as reply:
            return reply.read()

    prompts = [random_prompt(length) for length in (5, PAGE - 1, PAGE + 2)]
    with llama.scene(), ThreadPoolExecutor(len(prompts)) as threads:
        for prompt, result in zip(prompts, threads.map(stream, prompts), strict=True):
            assert (result.headers["x-baton-prefill"], len(result.ids)) == ("prefill-0", 6)
            assert_matches_transformers(tiny, prompt, result)


def test_a_seeded_and_penalised_request_gets_a_cpu_workers_tokens(llama, tiny):
    plain = {"max_tokens": 8, "temperature": 0.9, "top_k": 20, "top_p": 0.95, "seed": 7}
    plain["logit_bias"] = {str(token): 12 for token in PROMPT[:4]}  # so that tokens repeat and penalties matter
    penalised = plain | {"repetition_penalty": 1.1, "frequency_penalty": 1.5, "presence_penalty": 0.5}
    with baton.Cluster(tiny, device="cpu", dtype="float32", prefill=0, transport="zmq", kv_cache_tokens=512) as cpu:
        expected, unpenalised = (Api(cpu.url).complete(PROMPT, **fields) for fields in (penalised, plain))
    with llama.scene():
        result = complete(llama, PROMPT, **penalised)
    assert result.ids == expected.ids != unpenalised.ids
    assert_logprobs_match(tiny, PROMPT, result.ids, result.logprobs)


def test_a_reply_bound_by_a_regex(llama, tiny):
    pattern = r"[a-c]{2}-[0-9]{2}"
    with llama.scene():
        result = complete(llama, PROMPT, max_tokens=8, regex=pattern, ignore_eos=False)
    assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
    assert_logprobs_match(tiny, PROMPT, result.ids, result.logprobs)


def test_several_choices(llama, tiny):
    with llama.scene():
        reply = llama.api.post(PROMPT, n=3, max_tokens=4, temperature=1, seed=1).raise_for_status()
    choices = reply.json()["choices"]
    assert reply.headers["x-baton-prefill"] == "prefill-0"
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices:
        assert_logprobs_match(tiny, PROMPT, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_prompt_logprobs(llama, tiny):
    with llama.scene():
        result = complete(llama, PROMPT, echo=True)
    assert result.logprobs[0] is None
    assert_logprobs_match(tiny, PROMPT[:1], PROMPT[1:] + result.ids[-4:], result.logprobs[1:])


def test_a_prefix_cache_hit(llama, tiny):
    longer = PROMPT + random_prompt(PAGE + 3)
    with llama.scene():
        cold, warm = (complete(llama, prompt, cache_salt="shared") for prompt in (PROMPT, longer))
    assert cold.cached_tokens == 0 and warm.cached_tokens >= 2 * PAGE
    assert_matches_transformers(tiny, longer, warm)


def test_llama_over_zmq_on_the_last_gpu(tiny, tmp_path):
    with serve(tiny, tmp_path, transport="zmq", device=f"cuda:{GPUS - 1}") as server, server.scene():
        assert_matches_transformers(tiny, PROMPT, complete(server, PROMPT))


def test_gemma_3_past_its_window(gemma3, tmp_path):
    prompt = random_prompt(2 * WINDOW + 8)  # the reply begins a new page
    with serve(gemma3, tmp_path, max_num_seqs=1) as server, server.scene():
        assert_matches_transformers(gemma3, prompt, complete(server, prompt))


@pytest.mark.skipif(GPUS < 2, reason="two ranks need a GPU each, and this host has one")
def test_qwen3_moe_from_one_rank_to_two(tmp_path):
    model = make_checkpoint(tmp_path / "model", family="qwen3_moe")
    with serve(model, tmp_path, decode_tp=2, max_num_seqs=1) as server, server.scene() as log:
        assert_matches_transformers(model, PROMPT, complete(server, PROMPT))
    assert "_multiply_by_expert" in log.details("launch", worker="prefill-0")
    assert len({event.pid for event in log.events("replay", worker="decode-0")}) == 2


_SMALL = {"num_attention_heads": 4, "num_hidden_layers": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "changes", "kernel", "decode_tp"),
    [
        ("qwen3_5_moe", _SMALL | {"layer_types": ["linear_attention", "full_attention"]}, "_recur", min(GPUS, 2)),
        ("nemotron_h", {"hybrid_override_pattern": "M*E", "n_groups": 2, "mamba_num_heads": 2}, "_gated_norm", 1),
        ("gpt_oss", {"num_hidden_layers": 2}, "_multiply_by_expert", 1),
        ("gemma4_moe", {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}, "_route", 1),
    ],
)
def test_a_family_whose_layers_differ_cold_and_from_the_cache(tmp_path, family, changes, kernel, decode_tp):
    model = make_checkpoint(tmp_path / "model", family=family, **changes)
    with serve(model, tmp_path, decode_tp=decode_tp, max_num_seqs=1) as server, server.scene() as log:
        for prompt, cached in ((PROMPT[:31], 0), (PROMPT, PAGE)):
            result = complete(server, prompt, max_tokens=3, cache_salt="shared")
            assert_matches_transformers(model, prompt, result)
            assert result.cached_tokens >= cached
    assert kernel in log.details("launch", worker="prefill-0")


def has_hits_and_misses(server):
    scrape = Scrape(server.api.url)
    misses, lookups = (scrape.one(f"hisparse_{name}_total", worker="decode-0") for name in ("misses", "lookups"))
    return 0 < misses < lookups


def test_deepseek_v32_under_hisparse(tmp_path):
    model = make_checkpoint(tmp_path / "model", family="deepseek_v32")
    flags = {"enable_hisparse": True, "hisparse_buffer_tokens": TOP_K + 2, "host_cache_tokens": 512}
    with serve(model, tmp_path, max_num_seqs=1, **flags) as server, server.scene():
        assert_matches_transformers(model, PROMPT, complete(server, PROMPT))
        wait_for(lambda: has_hits_and_misses(server), "decode to report hits and misses in its device buffer")


def test_packed_weights_fp8_pages_and_a_draft_model_give_a_cpu_workers_tokens(tmp_path):
    model = make_checkpoint(tmp_path / "model", family="qwen3_moe", num_hidden_layers=2, tie_word_embeddings=True)
    draft = make_checkpoint(tmp_path / "draft", num_hidden_layers=1)
    flags = {"quantization": "int4", "kv_cache_dtype": "fp8"}
    fields = {"max_tokens": 5, "logit_bias": {"7": 100}}  # so that the guesses are right
    with baton.Cluster(model, device="cpu", dtype="float32", prefill=0, transport="zmq", **flags) as cpu:
        expected = Api(cpu.url).complete(PROMPT, **fields)
    flags |= {"speculative": "draft", "speculative_model": draft, "speculative_cache_tokens": 128}
    with serve(model, tmp_path, max_num_seqs=1, **flags) as server, server.scene() as log:
        result = complete(server, PROMPT, **fields)
        wait_for(lambda: server.api.total("draft_tokens_accepted"), "a guess to have been accepted")
    assert result.logprobs == pytest.approx(expected.logprobs, abs=5e-3)
    assert "_multiply_packed" in log.details("launch", worker="prefill-0")
