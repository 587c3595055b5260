"""Each family's grammar against its reader, and against what its published template writes."""

import json

import jsonschema
import pytest

from tests.support.chat_models import TOOLS, WEATHER, job, read
from tests.support.families import (
    TEMPLATES,
    allows,
    as_written,
    calling,
    matcher_of,
    model_of,
    parsed,
    wander,
)
from tests.support.scripted import marked_tokenizer
from tests.support.trip import A_TRIP, CLOSED, TRIP, assert_valid, tool


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_allows_what_the_template_writes_and_no_wrong_argument(template, choice):
    body = {"tools": [tool("trip", TRIP, strict=True), TOOLS[1]], "chat_template_kwargs": {"enable_thinking": True}}
    made = job(template, tool_choice=choice, **body)
    calls = [("trip", A_TRIP), ("weather_now", {})][: 1 if template in ("gptoss", "llama3_1") else 2]
    if template == "lfm2_2_5":
        # Its template quotes strings as a grammar does not, with ', and escapes nothing in them.
        calls = [("weather_now", {})] * 2
    reply = as_written(template, calling(*calls, reasoning_content="Hm."), **body)
    assert allows(made, reply), reply
    assert parsed(read(made.expected, [reply])[2]) == calls
    for wrong in ({"zip": "07"}, {"mode": "bus"}, {"cost": -1}, {"stop": {}}, {"other": 1}, {"note": "a" * 10}):
        assert not allows(made, as_written(template, calling(("trip", A_TRIP | wrong)), **body)), wrong


@pytest.mark.parametrize("template", ["qwen3_coder", "glm5_2", "gemma4", "olmo3_instruct"])
def test_arguments_that_are_not_json_may_come_in_any_order_but_only_once(template):
    body = {"tools": [tool("weather", WEATHER, strict=True)]}
    made = job(template, **body)
    reply = as_written(template, calling(("weather", {"days": 2, "city": "Rome"})), **body)
    assert allows(made, reply) and not allows(made, reply.replace("days", "city"))
    assert not allows(made, as_written(template, calling(("weather", {"days": 2})), **body))


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        ("qwen3", "<think>Hm</think>\n\nWell.<tool_call>"),
        ("qwen3_coder", "Well.<function="),
        ("llama3_1", "{"),
        ("llama3_1", "<|python_tag|>"),
        ("llama3_1", "Well.<|python_tag|>"),
        ("mistral", "[TOOL_CALLS]"),
        ("mistral_medium_3_5", "[THINK]Hm[/THINK]Well.[TOOL_CALLS]"),
        ("gptoss", "<|channel|>commentary<|message|>Well.<|end|><|start|>assistant<|channel|>commentary to="),
        ("gptoss", " to=functions."),
        ("deepseek_v32", "Well.\n\n<｜DSML｜function_calls>"),
        ("kimi_k3", "<|open|>response<|sep|>Well.<|close|>response<|sep|><|open|>tools<|sep|>"),
        ("pythonic", "["),
    ],
)
def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(family, opening):
    made = job(model_of(family), tools=[tool("weather", WEATHER, strict=True)])
    assert allows(made, "Any {text} [at] <all>")
    for seed in range(5):
        calls = wander(made, seed, opening)[2]
        assert calls
        assert_valid(calls)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": "^{.*}$"}, "{a}"),
        ({"type": "string", "pattern": r"^https?:\/\/|\.com$"}, "http://x.org"),
        ({"type": "object", "properties": {}}, {"x": 1}),
        ({"anyOf": [{"type": "string", "maxLength": 5}, {"type": "array"}]}, ["abcdefg"]),
    ],
)
def test_a_format_with_no_json_allows_what_the_schema_does(schema, value):
    body = {"tools": [tool("f", {"properties": {"v": schema}}, strict=True)]}
    assert allows(job("qwen3_coder", **body), as_written("qwen3_coder", calling(("f", {"v": value})), **body))


def test_an_invalid_schema_does_not_compile_in_any_format():
    with pytest.raises(AssertionError, match="strng"):
        matcher_of(job("qwen3_coder", tools=[tool("f", {"properties": {"v": {"type": "strng"}}}, strict=True)]))


def test_a_bound_answer_cannot_hide_in_a_second_thought():
    made = job("gptoss", response_format={"type": "json_object"})
    start = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>"
    assert allows(made, start + "final<|message|>{}") and not allows(made, start + "analysis<|message|>{}")


def test_a_strict_tool_leaves_a_model_its_own_format_when_the_template_does_not_show_that():
    made = job("lfm2", tools=[tool("weather", WEATHER, strict=True)])
    call = '<|tool_call_start|>[weather(city="Rome", days={})]<|tool_call_end|>'.format
    assert allows(made, call(2)) and not allows(made, call(10))


def test_a_marker_spelled_in_pieces_is_held_to_the_schema_too():
    matcher = matcher_of(job("qwen3", tools=[tool("weather", WEATHER, strict=True)]))
    ids = [marked_tokenizer().encode(character).ids[0] for character in "a<tool_call>x"]
    assert matcher.try_consume_tokens(ids) == len(ids) - 1


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        ("qwen3", "<think>Hm"),
        ("qwen3", "{"),
        ("qwen3_thinking_2507", "Hm"),
        ("glm4moe", "\n<think>Hm"),
        ("gemma4", "<|channel>thought\nHm"),
        ("mistral_medium_3_5", "[THINK]Hm"),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_schema_binds_the_content_and_not_the_thinking(template, opening):
    made = job(template, response_format={"type": "json_schema", "json_schema": {"schema": CLOSED}})
    for seed in range(5):
        reasoning, content, _ = wander(made, seed, opening)
        assert reasoning.startswith("Hm") == (opening != "{")
        jsonschema.validate(json.loads(content), CLOSED)


def test_choices_are_text_and_not_patterns():
    choices = ["a.b", 'a"/\\', "😀\n", "", "a|b (c)", "a"]
    made = job("smollm2", guided_choice=choices)
    assert all(allows(made, choice) for choice in choices)
    assert not any(allows(made, other) for other in ("axb", "b (c)", "a|b c", "aa"))
