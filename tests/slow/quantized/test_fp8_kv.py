"""`--kv-cache-dtype fp8`, against transformers with its keys and values rounded by torch."""

import shutil
from functools import partial

import numba
import numpy as np
import pytest
import torch

from baton.engine.kernels.cpu import primitives
from baton.protocol.errors import StartupError
from tests.support import faults
from tests.support.api import wait_for
from tests.support.checkpoints import TOP_K, make_checkpoint, random_prompt
from tests.support.models.forward import load, logprobs_after_chunks
from tests.support.models.fp8 import give_kv_scales
from tests.support.models.published import TOKENS

NEAR = 5e-3
"""A number that lies between two codes may be rounded either way."""


def rounded(numbers, scale):
    return (numbers / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def reference(folder, tokens, key_scale=1.0, value_scale=1.0):
    from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attention(module, query, key, value, *args, **kwargs):
        if plain := getattr(module, "qk_nope_head_dim", 0):
            key = torch.cat([key[..., :plain], rounded(key[..., plain:], key_scale)], -1)
        else:
            key, value = rounded(key, key_scale), rounded(value, value_scale)
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("rounding", attention)
    AttentionMaskInterface.register("rounding", sdpa_mask)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="rounding")
    for name, module in model.named_modules():
        if name.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda _, __, latents: rounded(latents, key_scale))
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_every_number_gets_torchs_code_and_every_code_its_value():
    @numba.njit
    def there_and_back(numbers, codes, values):
        stored = primitives.pointer(codes.ctypes.data, codes)
        for i in range(len(numbers)):
            primitives.store(stored, i, numbers[i])
            values[i] = primitives.load(stored, i)

    numbers = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float().nan_to_num(0)
    codes, values = np.zeros(len(numbers), np.uint8), np.zeros(len(numbers), np.float32)
    there_and_back(numbers.numpy(), codes, values)
    expected = numbers.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert codes.tolist() == expected.view(torch.uint8).tolist() and values.tolist() == expected.float().tolist()


@pytest.mark.parametrize(
    ("family", "spelling"),
    [("llama", None), ("llama", "{0}_scale"), ("mistral", "{0}_proj.{0}_scale"), ("deepseek_v3", "{0}_scale")],
)
def test_logprobs_match_with_the_checkpoints_scales(tmp_path, family, spelling):
    plain = make_checkpoint(tmp_path / "plain", family=family)
    folder, scales = shutil.copytree(plain, tmp_path / "model"), (0.37, 0.011) if spelling else (1.0, 1.0)
    if spelling:
        give_kv_scales(folder, *scales, spelling)
    result = logprobs_after_chunks(load(folder, kv_cache_dtype="fp8"), TOKENS, [1, 69, 70])[1:]
    assert (result - reference(plain, TOKENS, *scales)[-2:]).abs().max() < NEAR
    assert (result - reference(plain, TOKENS, 0.7, 0.7)[-2:]).abs().max() > 4 * NEAR
    assert torch.equal(*(logprobs_after_chunks(load(each), TOKENS, [70]) for each in (plain, folder)))


def test_in_bfloat16_the_pool_has_twice_the_tokens_and_chunks_change_nothing(tmp_path):
    folder = make_checkpoint(tmp_path, head_dim=32, initializer_range=0.08)
    expected = reference(folder, TOKENS, 0.37, 0.011)[-1]
    engine = load(give_kv_scales(folder, 0.37, 0.011), dtype="bfloat16", kv_cache_dtype="fp8")
    assert 2 * engine.store.page_bytes == load(folder, dtype="bfloat16").store.page_bytes
    whole, one_by_one = (logprobs_after_chunks(engine, TOKENS, ends)[-1] for ends in ([70], range(1, 71)))
    assert torch.equal(whole, one_by_one) and (whole - expected).abs().max() < 0.15


@pytest.mark.parametrize("scale", [0.0, float("nan")])
def test_a_scale_that_cannot_be_is_refused(tiny, tmp_path, scale):
    with pytest.raises(StartupError, match="v_scale is"):
        load(give_kv_scales(shutil.copytree(tiny, tmp_path / "model"), 1.0, scale), kv_cache_dtype="fp8")


def test_pages_cross_ranks_and_the_host_tier_and_a_damaged_one_is_found(roles, tiny, tmp_path):
    roles.flags |= {"kv_cache_dtype": "fp8", "transport": "zmq"}
    plan = tmp_path / "plan"
    prefill = roles.worker("prefill-0", prefill_tp=2, fault=partial(faults.damage_a_page_on_rank_1, plan))
    api = roles.router(prefill, roles.worker("decode-0", kv_cache_tokens=128, host_cache_tokens=1024)).api
    plan.touch()
    first = api.complete(TOKENS, cache_salt="again")
    best = reference(tiny, TOKENS + first.ids)[len(TOKENS) - 1 : -1].max(-1)
    assert first.ids == best.indices.tolist() and first.logprobs == pytest.approx(best.values.tolist(), abs=NEAR)
    for seed in (1, 2):
        api.complete(random_prompt(90, seed))
    api.complete(TOKENS, cache_salt="again").assert_matches(first)
    api.assert_clean()
    assert api.total("host_pages_loaded")
    assert api.total("checksum_failures") == 1 and first.headers["x-baton-prefill"] == "prefill-0"


def test_hisparse_changes_nothing_and_workers_with_other_pages_do_not_pair(roles, tmp_path):
    folder, prompt = make_checkpoint(tmp_path / "model", family="deepseek_v32"), random_prompt(10 * TOP_K)
    give_kv_scales(folder, 0.37, 0.37)
    prefill, flags = roles.worker("prefill-0", folder, kv_cache_dtype="fp8"), {"kv_cache_dtype": "fp8"}
    hisparse = flags | {"enable_hisparse": True, "kv_cache_tokens": 128, "host_cache_tokens": 1024}
    decoders = [roles.worker(f"decode-{index}", folder, **own) for index, own in enumerate([flags, hisparse, {}])]
    plain, buffered = (roles.router(prefill, decode).api.complete(prompt) for decode in decoders[:2])
    buffered.assert_matches(plain)
    assert buffered.headers["x-baton-prefill"] == "prefill-0"
    api = roles.router(prefill, decoders[2], ready=False).api
    api.wait_state("decode-2", "ready")
    wait_for(lambda: "kv_dtype is" in str(api.view()), "the difference to be named")
