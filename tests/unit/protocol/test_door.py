import pytest

from baton.protocol.door import Admitted, Limits, admit, admit_prompt
from baton.protocol.errors import Failure
from baton.protocol.requests import Prompt, Request, Sampling

DECODE = Limits("decode", vocab_size=100, max_model_len=64, pool_tokens=32)
PREFILL = Limits("prefill", vocab_size=100, max_model_len=64, pool_tokens=16)


def verdict(prompt=(1, 2), limits=(DECODE,), output=(), **sampling):
    return admit(Request("r", Prompt(list(prompt)), Sampling(**sampling), output=list(output)), *limits)


def test_only_the_door_makes_an_admitted_request():
    with pytest.raises(TypeError):
        Admitted(Request("r", Prompt([1]), Sampling()), object())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [100]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"output": [100]}, "prompt"),
        ({"output": [1, 2], "max_tokens": 2}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.01}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {100: 1}}, "logit_bias"),
        ({"logit_bias": {1: 101}}, "logit_bias"),
        ({"stop_token_ids": (100,)}, "stop_token_ids"),
    ],
)
def test_an_invalid_request_is_refused_naming_its_parameter(fields, param):
    refusal = verdict(**fields)
    assert (refusal.status, refusal.param) == (400, param)


def test_a_request_that_just_fits_each_pool_is_admitted_and_one_token_more_is_not():
    assert isinstance(verdict([1] * 17, (DECODE, PREFILL), max_tokens=16), Admitted)
    assert "decode worker's pool holds 32" in verdict([1] * 17, (DECODE, PREFILL), max_tokens=17).message
    assert "prefill worker's pool holds 16" in verdict([1] * 18, (DECODE, PREFILL), max_tokens=1).message
    assert "maximum context length is 64" in verdict([1] * 17, max_tokens=48).message


def test_prefill_refuses_a_prompt_with_no_kv_to_make():
    assert isinstance(admit_prompt(Prompt([1]), PREFILL), Failure)


@pytest.mark.parametrize(
    ("field", "value"),
    [("weight", 0), ("weight", -1), ("weight", float("nan")), ("weight", float("inf")), ("priority", 2**63)],
)
def test_both_doors_refuse_a_weight_or_priority_out_of_range(field, value):
    prompt = Prompt([1, 2], **{field: value})
    assert admit(Request("r", prompt, Sampling()), DECODE).param == admit_prompt(prompt, PREFILL).param == field
