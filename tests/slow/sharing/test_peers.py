"""Reads between real workers, and live migration, in float32 and against transformers."""

import signal
from contextlib import ExitStack

import pytest

from tests.support.api import Scrape, wait_for
from tests.support.checkpoints import assert_matches_transformers, make_checkpoint, random_prompt
from tests.support.needs import require_mooncake

pytestmark = pytest.mark.slow

PAGE = 16
SOURCES = ("pool", "host", "disk", "peer", "computed")


@pytest.fixture
def roles(roles):
    # On a busy machine a worker may stand still for longer than the default, and no test measures time.
    roles.flags |= {"cache_read_timeout": 60, "handoff_timeout": 120, "drain_timeout": 120, "kv_cache_tokens": 4096}
    return roles


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), family="qwen3_5")


@pytest.fixture(scope="module")
def glm_moe_dsa(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("sparse"), family="glm_moe_dsa")


def by_source(api):
    api.assert_clean()
    scrape = Scrape(api.url)
    return {source: sum(scrape.all("prefill_tokens_total", source=source)) for source in SOURCES}


@pytest.mark.parametrize(("model", "transport"), [("tiny", "shm"), ("gemma3", "zmq"), ("qwen3_5", "shm")])
def test_each_of_ten_turns_computes_only_its_new_tokens_and_says_so(roles, request, model, transport):
    folder, history = request.getfixturevalue(model), []
    names = ("prefill-0", "prefill-1", "decode-0", "decode-1")
    api = roles.router(*(roles.worker(name, folder, transport=transport) for name in names)).api
    for turn in range(10):
        before, history = by_source(api), history + random_prompt(21, turn)
        result = api.complete(history, max_tokens=50, cache_salt="chat")
        assert_matches_transformers(folder, history, result)
        gained = {source: tokens - before[source] for source, tokens in by_source(api).items()}
        assert result.headers["x-baton-prefill"] != "local" and sum(gained.values()) == len(history)
        assert gained["computed"] == len(history) - result.cached_tokens <= 21 + PAGE
        history += result.ids
    assert api.total("reads_failed") == api.total("handoffs_failed") == 0


@pytest.mark.parametrize(("transport", "prefill_tp", "decode_tp"), [("mooncake", 1, 1), ("zmq", 1, 2), ("shm", 2, 1)])
def test_a_reply_goes_back_to_prefill(roles, tiny, transport, prefill_tp, decode_tp):
    roles.flags["transport"] = transport
    prefill, decode = roles.worker("prefill-0", prefill_tp=prefill_tp), roles.worker("decode-0", decode_tp=decode_tp)
    api, prompt = roles.router(prefill, decode).api, random_prompt(20)
    prompt += api.complete(prompt, max_tokens=80, cache_salt="chat").ids + random_prompt(9)
    result = api.complete(prompt, cache_salt="chat")
    assert_matches_transformers(tiny, prompt, result)
    assert (result.cached_tokens, by_source(api)["peer"]) == (96, 80)
    assert api.complete(prompt, cache_salt="another").cached_tokens == 0


@pytest.mark.parametrize(
    ("model", "source_flags", "flags"),
    [
        ("tiny", {}, {"transport": "mooncake"}),
        ("tiny", {"decode_tp": 2}, {"transport": "zmq", "enable_prefix_caching": False}),
        ("gemma3", {}, {"transport": "zmq"}),
        ("qwen3_5", {"speculative": "ngram"}, {"transport": "shm"}),
        ("glm_moe_dsa", {"enable_hisparse": True, "host_cache_tokens": 8192}, {"transport": "shm"}),
    ],
    ids=["mooncake", "two ranks and no cache", "window", "recurrent", "HiSparse"],
)
def test_sigterm_moves_every_stream_with_its_text_unchanged_and_nothing_computed_again(
    roles, request, model, source_flags, flags
):
    if flags["transport"] == "mooncake":
        require_mooncake()
    folder = request.getfixturevalue(model)
    roles.flags |= flags
    source = roles.worker("decode-0", folder, step_seconds=0.1, **source_flags)
    target = roles.worker("decode-1", folder)
    api = roles.router(roles.worker("prefill-0", folder), source, target).api
    sampled = {"temperature": 0.9, "seed": 3, "frequency_penalty": 0.3}
    asked = [(random_prompt(70), {}), (random_prompt(33), sampled), (random_prompt(5), {"regex": "[a-f]{900}"})]
    target.kill()
    wait_for(lambda: not api.worker("decode-1"), "the target to be lost")
    with ExitStack() as stack:
        streams = [stack.enter_context(api.stream(prompt, max_tokens=300, **fields)) for prompt, fields in asked]
        for stream in streams:
            stream.read(2)
        source.hold_steps()
        target.start()
        api.wait_ready("prefill-0", "decode-0", "decode-1")
        before = api.worker("prefill-0")["counters"]["computed_tokens"]
        source.signal(signal.SIGTERM)
        source.release_steps()
        results = [stream.read() for stream in streams]
    assert source.exit_code() == 0
    api.assert_clean()
    counters = api.worker("decode-1")["counters"]
    assert (api.view()["counters"]["migrations"], api.view()["counters"]["failovers"]) == (3, 0)
    assert (counters["migrations_in"], counters["local_prefills"]) == (3, 0)
    assert api.worker("prefill-0")["counters"]["computed_tokens"] == before
    assert_matches_transformers(folder, asked[0][0], results[0])
    for result, (prompt, fields) in zip(results, asked, strict=True):
        result.assert_matches(api.complete(prompt, max_tokens=300, **fields))


def test_a_worker_that_runs_out_of_pages_moves_a_stream_to_one_that_has_room(roles, tiny):
    small, large = roles.worker("decode-0", kv_cache_tokens=20 * PAGE, step_seconds=0.03), roles.worker("decode-1")
    api, prompts = roles.router(small, large).api, [random_prompt(20, seed) for seed in range(2)]
    large.kill()
    wait_for(lambda: not api.worker("decode-1"), "the large worker to be lost")
    with ExitStack() as stack:
        streams = [stack.enter_context(api.stream(prompt, max_tokens=280)) for prompt in prompts]
        for stream in streams:
            stream.read(2)
        small.hold_steps()
        large.start()
        api.wait_ready("decode-0", "decode-1")
        small.release_steps()
        for prompt, stream in zip(prompts, streams, strict=True):
            assert_matches_transformers(tiny, prompt, stream.read())
    api.assert_clean()
    assert (api.view()["counters"]["migrations"], api.view()["counters"]["failovers"]) == (1, 0)
