"""The disk tier on real workers, and the sample of its stored format."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import faults
from tests.support.api import Scrape, wait_for
from tests.support.checkpoints import assert_matches_transformers, make_checkpoint, random_prompt
from tests.support.roles import Role

pytestmark = pytest.mark.slow

PAGE = 16
PROMPT = random_prompt(10 * PAGE + 5)
SAMPLES = Path(__file__).parent / "disk_samples"


@pytest.fixture
def cache(roles, tmp_path):
    # On a busy machine a worker may stand still for longer than the default, and no test measures time.
    roles.flags |= {"disk_cache_dir": tmp_path / "my cache", "cache_read_timeout": 60, "handoff_timeout": 120}
    return tmp_path / "my cache"


def entries(cache):
    """The finished ones."""
    return sorted(Path(top, name) for top, _, names in os.walk(cache) for name in names if "." not in name)


def start(roles, *names, model=None, key="a", **flags):
    """Kill every process, and start these workers."""
    for role in roles.started:
        role.kill()
    return roles.router(*(roles.worker(name, model, **flags) for name in names), key=key, api_key="a,b").api


def ask(api, model, prompt=PROMPT, **fields):
    result = api.complete(prompt, cache_salt=None, **fields)
    assert_matches_transformers(model, prompt, result)
    api.assert_clean()
    return result


def test_a_prompt_and_its_reply_outlive_a_kill_for_their_own_key_until_a_flush(roles, tiny, cache):
    reply = ask(start(roles, "prefill-0", "decode-0"), tiny, max_tokens=2 * PAGE)
    wait_for(lambda: len(entries(cache)) == 12, "the pages to be written")
    api, turn = start(roles, "prefill-0", "decode-0"), PROMPT + reply.ids + random_prompt(30)
    assert ask(api, tiny, turn).cached_tokens == 12 * PAGE
    assert sum(Scrape(api.url).all("prefill_tokens_total", source="computed")) == len(turn) - 12 * PAGE
    assert Scrape(api.url).one("disk_pages_loaded_total", role="decode") == 12

    api.http.headers["authorization"] = "Bearer b"
    assert ask(api, tiny).cached_tokens == 0
    assert api.http.post("/flush_cache").status_code == 200
    assert entries(cache) == []
    assert ask(start(roles, "decode-0"), tiny).cached_tokens == 0


def test_one_rank_and_two_share_entries(roles, gemma3, cache):
    for writer, reader, seed in ((2, 1, 0), (1, 2, 1)):
        prompt = random_prompt(4 * PAGE + 5, seed)
        ask(start(roles, "decode-0", model=gemma3, decode_tp=writer), gemma3, prompt)
        roles.started[-2].process.terminate()
        assert roles.started[-2].exit_code() == 0
        assert ask(start(roles, "decode-0", model=gemma3, decode_tp=reader), gemma3, prompt).cached_tokens == 4 * PAGE


def test_damage_and_deletion_cost_only_computing(roles, tiny, cache):
    def flip(path):
        content = bytearray(path.read_bytes())
        content[-5] ^= 0x40
        path.write_bytes(content)

    def swap(path):
        shutil.copy(entries(cache)[0], path)

    api = start(roles, "decode-0", kv_cache_tokens=12 * PAGE)
    for damage in (flip, swap, lambda path: os.truncate(path, 1000), lambda _: shutil.rmtree(cache)):
        ask(api, tiny)
        wait_for(lambda: len(entries(cache)) >= 10, "the pages to be written")
        ours = entries(cache)
        # This pushes the prompt out of the pool.
        api.complete(random_prompt(11 * PAGE + 5, seed=1), max_tokens=1)
        wait_for(lambda ours=ours: len(entries(cache)) == len(ours) + 11, "the other pages to be written")
        damage(ours[-1])
        assert ask(api, tiny).cached_tokens <= PAGE
        api.http.post("/flush_cache").raise_for_status()
    assert api.total("disk_errors") == 3
    ask(api, tiny)
    wait_for(lambda: len(entries(cache)) == 10, "the folder to be made again")


def test_the_folder_stays_within_its_bound(roles, tiny, cache):
    api = start(roles, "prefill-0", "decode-0", disk_cache_tokens=40 * PAGE)
    for seed in range(12):
        ask(api, tiny, random_prompt(10 * PAGE + 5, seed))
    for worker in roles.started[:2]:
        worker.process.terminate()  # It exits once it has written everything.
        assert worker.exit_code() == 0
    assert 25 <= len(entries(cache)) <= 40


def test_a_flush_that_leaves_entries_does_not_claim_success(roles, cache):
    reply = start(roles, "decode-0", fault=faults.refuse_to_empty_the_disk).http.post("/flush_cache")
    assert reply.status_code == 503
    assert "decode-0 could not empty its disk cache: Read-only file system" in reply.text


def test_a_folder_that_cannot_be_used_stops_the_start_and_says_why(tiny, tmp_path):
    (tmp_path / "file").touch()
    worker = Role("decode-0", tmp_path, ["decode", str(tiny)], disk_cache_dir=tmp_path / "file")
    assert worker.exit_code() == 1
    assert "cannot be used: Not a directory" in worker.log and "Traceback" not in worker.log


SAMPLE_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
SAMPLE_MODELS = {
    "llama": {},
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}
SAMPLE_PROMPT = list(range(50, 50 + 2 * PAGE + 5))


def sample_model(folder, family):
    """A checkpoint whose weights come from a formula, and so are the same with any version of any library."""
    make_checkpoint(folder, family=family, **SAMPLE_SIZES | SAMPLE_MODELS[family])
    tensors = load_file(folder / "model.safetensors")
    for number, name in enumerate(sorted(tensors)):
        steps = torch.arange(tensors[name].numel()).reshape(tensors[name].shape)
        tensors[name] = ((steps * steps * 7 + steps * 3 + number * 13) % 251 - 125).float() / 256
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", SAMPLE_MODELS)
def test_entries_of_format_version_1_are_still_found_and_right(roles, tmp_path, cache, family):
    """The samples were written by the first code that had this format. Never write them again."""
    shutil.copytree(SAMPLES, cache)
    model = sample_model(tmp_path / family, family)
    api = start(roles, "decode-0", model=model)
    assert ask(api, model, SAMPLE_PROMPT).cached_tokens == api.total("tokens_from_disk") == 2 * PAGE
