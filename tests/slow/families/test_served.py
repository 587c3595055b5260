"""Families whose layers differ from each other, on real workers."""

import pytest

from tests.slow.families.scenes import PAGE, Served
from tests.support.api import wait_for
from tests.support.checkpoints import FEW_LETTERS, make_checkpoint, random_prompt, reference_logprobs

pytestmark = pytest.mark.slow


def assert_right(folder, prompt, ids, logprobs):
    expected = reference_logprobs(folder, prompt + ids)[len(prompt) - 1 : -1]
    assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), family="qwen3_5")


@pytest.mark.parametrize(
    ("family", "transport"),
    [("qwen3_next", "shm"), ("nemotron_h", "zmq"), ("gemma4_moe", "shm"), ("gpt_oss", "zmq"), ("minimax_m2", "shm")],
)
def test_hand_offs_the_cache_drafts_preemption_and_failover_match_transformers(roles, tmp_path, family, transport):
    roles.flags["transport"] = transport
    Served(roles, make_checkpoint(tmp_path / family, family=family)).check_everything()


def test_ranks_that_share_a_kv_head_give_and_take_the_recurrent_state(roles, tmp_path):
    folder = make_checkpoint(tmp_path / "model", family="qwen3_5", num_key_value_heads=1)
    prompt = random_prompt(53)
    for sizes in ((2, 1), (1, 2)):
        prefill = roles.worker(f"prefill-{sizes[0]}", folder, prefill_tp=sizes[0])
        result = roles.router(prefill, roles.worker(f"decode-{sizes[1]}", folder, decode_tp=sizes[1])).api.complete(
            prompt
        )
        assert_right(folder, prompt, result.ids, result.logprobs)
        assert result.headers["x-baton-prefill"] == prefill.name


def test_a_second_turn_reuses_the_first_turns_prompt_and_reply(roles, hybrid):
    decode = roles.worker("decode-0", hybrid, local_prefill_tokens=2 * PAGE, speculative="ngram")
    api, prompt = roles.router(roles.worker("prefill-0", hybrid), decode).api, random_prompt(70)
    first = api.complete(prompt, max_tokens=60, logit_bias=FEW_LETTERS, cache_salt="chat")
    prompt += first.ids + random_prompt(9)
    second = api.complete(prompt, cache_salt="chat")
    assert_right(hybrid, prompt, second.ids, second.logprobs)
    assert (first.headers["x-baton-prefill"], second.cached_tokens) == ("prefill-0", 128)
    assert second.headers.get("x-baton-prefill") != "prefill-0"


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_a_next_turn_that_lacks_the_opening_of_a_thought_still_finds_a_checkpoint(roles, tmp_path, family):
    folder = make_checkpoint(tmp_path / "model", family=family)
    api = roles.router(roles.worker("prefill-0", folder, kv_cache_tokens=8192), roles.worker("decode-0", folder)).api
    turn, opening = random_prompt(4 * PAGE - 1), [5, 6, 7]
    api.complete(turn + opening, cache_salt="chat")
    result = api.complete(prompt := [*turn, 8, *random_prompt(30)], cache_salt="chat")
    assert_right(folder, prompt, result.ids, result.logprobs)
    assert result.cached_tokens == 3 * PAGE


def test_only_the_full_layers_bytes_of_a_hand_off_grow_with_the_prompt(roles, hybrid):
    api, received = roles.router(roles.worker("prefill-0", hybrid), roles.worker("decode-0", hybrid)).api, [0]
    for blocks in (2, 12, 42):
        api.complete(random_prompt(blocks * PAGE + 1), max_tokens=1)
        wait_for(lambda: api.total("kv_bytes_received") > received[-1], "the bytes to be counted")
        api.assert_clean()
        received.append(api.total("kv_bytes_received"))
    page = 2 * 2 * 2 * PAGE * 24 * 4  # two heads' keys and values in two full layers
    states = {
        after - before - blocks * page
        for before, after, blocks in zip(received, received[1:], (2, 12, 42), strict=False)
    }
    assert len(states) == 1 and min(states) > 0


def test_choices_fork_from_one_state_and_a_checkpoint_comes_back_from_the_host(roles, hybrid):
    api = roles.router(roles.worker("decode-0", hybrid, kv_cache_tokens=2048, host_cache_tokens=16384)).api
    prompt = random_prompt(75)
    choices = api.post(prompt, n=3, max_tokens=20, temperature=1, seed=1, cache_salt="kept").json()["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices:
        assert_right(hybrid, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    for seed in range(3):
        api.complete(random_prompt(900, seed), max_tokens=1)
    again = api.complete(prompt, cache_salt="kept")
    assert_right(hybrid, prompt, again.ids, again.logprobs)
    assert again.cached_tokens == 64
    wait_for(lambda: api.total("host_pages_loaded"), "a load from the host")


def test_a_hybrid_model_drafts_for_a_hybrid_model(roles, hybrid):
    flags = {"speculative": "draft", "speculative_model": hybrid, "speculative_cache_tokens": 256}
    api = roles.router(roles.worker("decode-0", hybrid, **flags)).api
    for seed in range(2):  # The second takes over the first one's frames.
        before, prompt = (api.total("draft_tokens"), api.total("draft_tokens_accepted")), random_prompt(30, seed)
        result = api.complete(prompt, max_tokens=90)
        assert_right(hybrid, prompt, result.ids, result.logprobs)
        api.assert_clean()
        # The draft model is the same one in int8, so most guesses are right only if its state is.
        drafted, accepted = api.total("draft_tokens") - before[0], api.total("draft_tokens_accepted") - before[1]
        assert accepted > 0.5 * drafted > 10
