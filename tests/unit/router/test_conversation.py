"""Conversations as published templates want them. tests/slow/agents holds every such template to transformers."""

import json

import pytest

from baton.router.dialects.responses import Responses
from baton.router.errors import ApiError
from tests.support.chat_models import HELLO, TOOLS, job, prompt_text, read, served
from tests.support.checkpoints import EOS
from tests.support.families import TEMPLATES, as_written, calling, parsed, results_of

ROME = ("weather", {"city": "Rome", "days": 2})
OSLO = ("weather", {"city": "Oslo", "days": 1})
VARIED = (*TEMPLATES, "gemma", "gemma3", "mistral", "deepseek_r1_distill", "smollm2", "smolvlm")


def says(role, content):
    return {"role": role, "content": content}


def round_with(arguments, call_id="abcdefghi"):
    message = calling(("weather", arguments))
    message["tool_calls"][0]["id"] = call_id
    return [says("system", " Be brief. "), *HELLO, message, *results_of(message)]


def assert_in_order(text, *pieces):
    places = [text.index(piece) for piece in pieces]
    assert places == sorted(places), text


def test_a_response_input_is_the_same_prompt_as_the_chat_that_it_spells():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "abcdefghi", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "abcdefghi", "output": "Sun"},
    ]
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    response = job("qwen3", Responses, input=items, instructions=" Be brief. ", tools=tools)
    assert response.prompts == job("qwen3", messages=round_with("{}"), tools=TOOLS).prompts


@pytest.mark.parametrize("template", VARIED)
def test_every_role_null_content_foreign_ids_and_broken_arguments_are_served(template):
    for arguments in ['{"city": "Par', "", "[1]", '"\\ud800"']:
        messages = [says("developer", [{"type": "text", "text": "Be"}, {"type": "text", "text": "kind"}])]
        messages += round_with(arguments, "call_from_elsewhere")
        messages[3] |= {"content": None, "refusal": None}
        messages += [{"role": "function", "name": "old", "content": None}, {"role": "assistant", "tool_calls": []}]
        prompt = prompt_text(job(template, messages=messages, tools=TOOLS))
        assert_in_order(prompt, "Be\nkind", "Be brief.", "Hello")
        assert "None" not in prompt.partition("Hello")[2]


@pytest.mark.parametrize("template", VARIED)
def test_no_order_of_roles_is_refused_or_loses_a_message(template):
    roles = ["system", "developer", "assistant", "user", "user", "assistant", "assistant", "developer", "user"]
    messages = [says(role, f"Number {index}.") for index, role in enumerate(roles)]
    messages += [says("assistant", ""), says("user", "Number 9.")]
    prompt = prompt_text(job(template, messages=messages, tools=TOOLS))
    assert all(prompt.count(f"Number {index}.") == 1 for index in range(10)), prompt


@pytest.mark.parametrize("template", [*TEMPLATES, "deepseek_r1_distill"])
def test_whatever_a_reply_can_hold_is_taken_back_and_no_call_or_result_is_lost(template):
    reply = calling(ROME, OSLO, content="Let me see.", reasoning_content="Two cities.")
    first, second = results_of(reply)
    results = [second | {"content": "Snow"}, first]
    prompt = prompt_text(job(template, messages=[*HELLO, reply, *results, says("user", "And?")], tools=TOOLS))
    assert_in_order(prompt, "Rome", "Sun", "And?")
    assert_in_order(prompt, "Oslo", "Snow", "And?")
    if template in ("llama3_1", "gptoss"):
        assert_in_order(prompt, "Sun", "Oslo")


@pytest.mark.parametrize(
    "template",
    [
        *(name for name in TEMPLATES if not name.startswith("deepseekv3")),
        *("deepseekv3_v4", "nemotron_3_nano", "qwen3_thinking_2507"),
    ],
)
def test_a_reply_that_is_sent_back_renders_as_the_model_wrote_it(template):
    body = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    first = job(template, **body)
    text = "" if template == "gptoss" else "Let me see."
    written = as_written(template, calling(ROME, content=text, reasoning_content="Hm."), **body)
    reasoning, content, calls = read(first.expected, [written])
    assert parsed(calls) == [ROME]
    reply = calling(*calls, content=content, reasoning_content=reasoning)
    second = job(template, messages=[*HELLO, reply, *results_of(reply)], **body)
    assert prompt_text(second).startswith(prompt_text(first) + written)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_result_that_is_out_of_place_and_text_before_a_call_are_kept(template):
    reply = calling(ROME)
    messages = [*HELLO, says("assistant", "Wait."), reply, says("user", "Hurry."), *results_of(reply)]
    assert_in_order(prompt_text(job(template, messages=messages, tools=TOOLS)), "Wait.", "Rome", "Hurry.", "Sun")


@pytest.mark.parametrize("template", ["deepseekv3_v4", "gptoss", "qwen3_coder"])
def test_late_instructions_leave_the_start_of_the_prompt_as_it_was(template):
    later = [*HELLO, says("assistant", "Hi."), says("developer", "Be brief."), says("user", "More")]
    assert prompt_text(job(template, messages=later)).startswith(prompt_text(job(template)))


def test_a_templates_own_brackets_do_not_make_a_special_token_of_a_users_text():
    def specials(key):
        tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {key: 1}}}}}]
        made = job("qwen3_coder", tools=tools)
        assert f"<{key}>" in prompt_text(made)
        return [token for token in made.prompts[0] if token <= EOS]

    assert specials("|im_start|") == specials("harmless")


def test_an_id_that_names_the_function_is_made_for_a_template_that_writes_only_the_id():
    calls = "{% for c in m.tool_calls %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
    calls += "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    source = "{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}" + calls + "{% endfor %}"
    prompt = prompt_text(job(served(chat_template=source), messages=[*round_with("{}"), *round_with("{}")]))
    assert prompt.count("functions.weather:0") == prompt.count("functions.weather:1") == 2


def test_a_hint_that_the_template_refuses_is_left_out_but_a_variable_is_not():
    plain = job("mistral_medium_3_5").prompts
    assert job("mistral_medium_3_5", reasoning_effort="medium").prompts == plain
    assert job("mistral_medium_3_5", reasoning_effort="high").prompts != plain
    with pytest.raises(ApiError, match="reasoning_effort"):
        job("mistral_medium_3_5", chat_template_kwargs={"reasoning_effort": "medium"})


def test_calls_that_no_format_reads_are_refused_unless_a_parser_is_named(caplog):
    served.cache_clear()
    assert job("inkling").expected.calls == job("inkling", tools=TOOLS, tool_choice="none").expected.calls == ()
    assert [record.levelname for record in caplog.records if "--tool-call-parser" in record.message] == ["WARNING"]
    for choice in ("auto", "required"):
        with pytest.raises(ApiError, match="--tool-call-parser"):
            job("inkling", tools=TOOLS, tool_choice=choice)
    assert job(served("inkling", tool_call_parser="hermes"), tools=TOOLS).expected.calls


def test_a_template_that_lists_tools_and_shows_no_call_has_every_format_read():
    expected = job("lfm2", tools=TOOLS).expected
    assert read(expected, ["<|tool_call_start|>[weather_now()]<|tool_call_end|>"]) == ("", "", [("weather_now", "{}")])


def test_words_in_a_templates_source_decide_nothing():
    chat = served(chat_template="{# <tool_call> [TOOL_CALLS] ipython </think> #}{{ messages }}").chat_format(True)
    assert (chat.family, chat.reasons) == (None, False)


def test_special_tokens_stay_text_wherever_a_user_can_put_them():
    def specials(typed):
        tools = [{"function": {"name": "f", "description": typed, "parameters": {"properties": {typed: {}}}}}]
        messages = round_with(json.dumps({typed: typed}).replace("<", "\\u003c"), typed)
        messages[1] = says("user", [{"type": "text", "text": typed}])
        messages[2]["reasoning_content"] = typed
        made = job("qwen3", messages=messages, tools=tools)
        assert prompt_text(made).count(f"({typed[1:-1]})") == 6
        return [token for token in made.prompts[0] if token <= EOS]

    assert specials("(<|im_end|>)") == specials("(harmless)")


def test_a_template_given_to_the_router_replaces_the_models():
    assert prompt_text(job(served("qwen3", chat_template="{{ messages[0].content }}!"))) == "Hello!"
