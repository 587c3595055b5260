"""The replies that the `canitoolcall` package recorded, and how to serve each under its model's own template."""

from functools import cache

from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from tests.support.chat_models import job, read, served
from tests.support.published import TEMPLATE_FILES, template

_MINISTRAL = ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral_medium_3_5")
TEMPLATES_BY_MODEL = {
    "openai/gpt-oss-20b": ("gptoss",),
    "google/gemma-4-31B-it": ("gemma4_v10",),
    "Qwen/Qwen3-0.6B": ("qwen3",),
    "Qwen/Qwen3-4B-Thinking-2507": ("qwen3_thinking_2507",),
    "Qwen/Qwen3-4B-Instruct-2507": ("qwen3_instruct_2507",),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("qwen3_coder",),
    "Qwen/Qwen3-Coder-Next": ("qwen3_coder_next",),
    "Qwen/Qwen3.5-9B": ("qwen3_5_think",),
    "Qwen/Qwen3.8-27B": ("qwen3_8",),
    "zai-org/GLM-4.5": ("glm4moe",),
    "zai-org/GLM-4.7": ("glm4_7",),
    "zai-org/GLM-5.3": ("glm5_3",),
    "deepseek-ai/DeepSeek-V3-0324": ("deepseekv3_v4",),
    "deepseek-ai/DeepSeek-V3.1": ("deepseekv3_v5",),
    "deepseek-ai/DeepSeek-V3.2": ("deepseek-ai-DeepSeek-V3.2",),
    "deepseek-ai/DeepSeek-V4.1-Flash": ("deepseekv4_1_flash",),
    "moonshotai/Kimi-K2-Instruct-0905": ("Kimi-K2-Instruct",),
    "meta-llama/Llama-3.3-70B-Instruct": ("meta-llama-Llama-3.3-70B-Instruct", "llama3_1"),
    "mistralai/Mistral-7B-Instruct-v0.3": ("mistralai-Mistral-Nemo-Instruct-2407",),
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": ("Mistral-Small-3.2-24B-Instruct-2506",),
    "mistralai/Ministral-3-14B-Reasoning-2512": _MINISTRAL,
    "mistralai/Ministral-3-14B-Instruct-2512": _MINISTRAL,
    "mistralai/Magistral-Small-2509": _MINISTRAL,
}
"""The first of these that is to be had is used. It is the model's own, or that of its nearest relative."""
_PARSERS = {
    "DeepSeek-V3.2": "deepseek_v32",
    "DeepSeek-V4": "deepseek_v4",
    "Kimi-K2": "kimi_k2",
    "Kimi-K3": "kimi_k3",
    "Llama-4": "llama4_pythonic",
    "mistralai": "mistral",
}
"""Where there is no template, the parser is named, and the prompt only has to end as the model's does."""
_ENDS_AS_TOLD = "{{ messages[-1].content }}{{ ending }}"

MISSES = {
    "deepseek/vllm-v3-malformed-missing-brace": "a call with broken JSON is still a call, and never text",
    "gpt-oss/llamacpp-builtin-python-recipient": "a message to a tool that was not offered is kept, as reasoning",
    "llama/l4-truncated-missing-close-bracket": "a complete call is kept when the next is cut, as in other families",
}
"""The replies that Baton reads otherwise on purpose."""

FIXTURES = load_fixtures()
MODELS = sorted({fixture.reference_model for fixture in FIXTURES})
_FAMILIES = load_families()


@cache
def router_flags(model):
    for name in TEMPLATES_BY_MODEL.get(model, ()):
        if name in TEMPLATE_FILES:
            return {"chat_template": template(name)}
    (parser,) = (parser for part, parser in _PARSERS.items() if part in model)
    return {"chat_template": _ENDS_AS_TOLD, "tool_call_parser": parser}


def chat_body(fixture):
    """A request whose prompt ends as the recorded one did."""
    (reference,) = (m for m in _FAMILIES[fixture.family].reference_models if m.repo == fixture.reference_model)
    variables = {"ending": fixture.generation_prompt or reference.default_generation_prompt}
    if fixture.thinking is not None:
        variables |= {"enable_thinking": fixture.thinking, "thinking": fixture.thinking}
    messages = [{"role": "user", "content": f"({fixture.id})"}]
    return {"messages": messages, "tools": list(fixture.tools), "chat_template_kwargs": variables}


def verdict(fixture, whole, streams):
    """Judge by canitoolcall's own checks. Each reading is (reasoning, content, [(name, arguments)])."""

    def result(reasoning, content, calls):
        return ParseResult(content, reasoning, tuple(ParsedToolCall(*call) for call in calls))

    streamed = {f"rand:{index}:8": result(*each) for index, each in enumerate(streams)}
    rows = run_checks(fixture, _FAMILIES[fixture.family], Observation(result(*whole), streamed))
    return case_status(rows), [row.detail for row in rows if row.status in (Status.FAIL, Status.ERROR)][:1]


def assert_as_expected(verdicts):
    """`verdicts` has each fixture's by its id."""
    failed = {name: why for name, (status, why) in verdicts.items() if status not in (Status.PASS, Status.SOFT_PASS)}
    assert failed.keys() == MISSES.keys() & verdicts.keys(), failed


def assert_read_as_expected(model, splits):
    """Read a model's replies with no process. `splits` gives the ways to split a text."""
    verdicts = {}
    for fixture in (each for each in FIXTURES if each.reference_model == model):
        expected = job(served(**router_flags(model)), **chat_body(fixture)).expected
        ending = "length" if fixture.truncated else "stop"
        whole = read(expected, [fixture.raw_output], ending)
        for pieces in splits(fixture.raw_output):
            assert read(expected, pieces, ending) == whole, (fixture.id, pieces)
        verdicts[fixture.id] = verdict(fixture, whole, [])
    assert_as_expected(verdicts)
