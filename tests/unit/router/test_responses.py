"""What /v1/responses makes of agents' tools and items, and the events that it sends back."""

import json
import re
import typing

import pydantic
import pytest
from openai.types import responses as theirs

from baton.protocol.errors import Failure, invalid, too_long
from baton.router.chat.parsed import NAME_PATTERN, CallPiece, ParsedText
from baton.router.chat.reply_rules import ToolChoice
from baton.router.dialects.responses import Responses, ResponsesBody
from baton.router.errors import ApiError
from baton.router.http.body import parse_body
from baton.router.reply import Delta
from tests.support.chat_models import served

EVENT = pydantic.TypeAdapter(theirs.ResponseStreamEvent)
MODEL = served("qwen3")
HELLO = {"role": "user", "content": "Hello"}
SHELL = {"type": "function", "name": "shell", "description": "Run", "parameters": {"type": "object"}}
FIND = SHELL | {"name": "find"}
PATCH = {"type": "custom", "name": "patch", "description": "Edit"}
SEARCH = {"type": "web_search", "external_web_access": False}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Notes", "tools": tools}


TOOLS = [SHELL, PATCH, SEARCH, namespace("notes", FIND, PATCH)]


def parse(**fields):
    return parse_body(json.dumps({"input": "Hello", "tools": TOOLS} | fields).encode(), "", ResponsesBody)


def conversation(**fields):
    body = parse(**fields)
    return body.as_conversation(body.toolbox())


def offered(**fields):
    return {tool["function"]["name"]: tool["function"] for tool in conversation(**fields).tools}


def history(*items):
    return conversation(input=[HELLO, *items]).messages[1:]


def calls_in(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]


def called(name, *arguments):
    return ParsedText(calls=[CallPiece(0, "", "call_1", name), *(CallPiece(0, each) for each in arguments)])


def delta(parsed, finish_reason=None):
    return Delta(0, False, None, 0, parsed, finish_reason, None, True, False, (), 0)


def respond(*stretches, finish_reason="tool_calls", **fields):
    """Return the reply that these stretches make, once its events have been checked against OpenAI's types."""
    dialect = Responses(parse(**fields), MODEL, 10_000)
    deltas = [*map(delta, stretches), delta(ParsedText(), finish_reason)]
    events = [event for each in deltas for event in dialect.events(each)]
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    for item in response["output"]:
        streamed = "".join(event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"])
        assert streamed == (
            item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
        )
    return response


def vendors_types(union):
    members = typing.get_args(typing.get_args(union)[0])
    return {kind: member for member in members for kind in literals(member.model_fields["type"].annotation)}


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [kind for part in typing.get_args(annotation) for kind in literals(part)]


def test_every_kind_of_tool_is_offered_as_a_function_or_left_out():
    functions = offered()
    assert list(functions) == ["shell", "patch", "notes__find", "notes__patch"]
    assert functions["shell"] == {"name": "shell", "description": "Run", "parameters": {"type": "object"}}
    assert functions["patch"]["parameters"]["properties"] == {"input": {"type": "string"}}
    assert [name for name in functions if "Notes" in functions[name]["description"]] == ["notes__find"]
    assert [tool["type"] for tool in respond(finish_reason="stop")["tools"]] == ["function", "custom", "namespace"]


def test_each_of_openais_built_in_tools_is_left_out():
    built_in = vendors_types(theirs.Tool).keys() - {"function", "custom", "namespace"}
    assert {"web_search", "mcp", "tool_search"} < built_in
    assert list(offered(tools=[*({"type": kind} for kind in built_in), SHELL])) == ["shell"]


def test_a_lark_grammar_is_shown_to_the_model():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'}
    assert offered(tools=[PATCH | {"format": grammar}])["patch"]["description"].endswith('start: "a"+')


def test_names_that_would_clash_or_not_fit_are_told_apart_and_come_back_as_given():
    spaces = ["a", "a_", "a.b", "a b", "é" * 128]
    tools = [*(namespace(name, FIND) for name in spaces), SHELL | {"name": "a__find"}]
    names = list(offered(tools=tools))
    assert len(names) == len(tools) and names[-1] == "a__find"
    assert all(re.fullmatch(NAME_PATTERN, name) for name in names)
    output = respond(*(called(name, "{}") for name in names), tools=tools)["output"]
    expected = [*((name, "find") for name in spaces), (None, "a__find")]
    assert [(item.get("namespace"), item["name"]) for item in output] == expected
    (reply,) = conversation(input=output, tools=tools).messages
    assert [name for name, _ in calls_in(reply)] == names


def test_a_long_name_is_shortened_to_fit():
    (name,) = offered(tools=[namespace("n" * 100, FIND | {"name": "f" * 100})])
    assert re.fullmatch(NAME_PATTERN, name)


def test_items_can_add_tools_and_change_settings():
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace("notes", FIND)]},
        {"type": "tool_search_output", "tools": [PATCH, SHELL | {"description": "Newer"}]},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "configuration_update", "text": {"format": {"type": "json_object"}}},
        HELLO,
    ]
    fields = {"input": items, "tools": [SHELL], "reasoning": {"effort": "low"}, "text": {"verbosity": "low"}}
    assert list(offered(**fields)) == ["shell", "notes__find", "patch"]
    assert offered(**fields)["shell"]["description"] == "Newer"
    made = conversation(**fields)
    assert (made.messages, made.variables) == ([HELLO], {})
    assert made.hints == {"reasoning_effort": "high", "verbosity": "low"}
    assert parse(**fields).text.format.type == "json_object"


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("required", ToolChoice("required")),
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "function", "name": "patch"}, "patch"),
        ({"type": "custom", "name": "patch", "namespace": "notes"}, "notes__patch"),
        ({"type": "function", "name": "notes.find"}, "notes__find"),
        ({"type": "function", "name": "find"}, "notes__find"),
        (allowed("required", SEARCH, PATCH), ToolChoice("required", ("patch",))),
        (allowed("auto", namespace("notes"), FIND), ToolChoice("auto", ("notes__find", "notes__patch"))),
        (allowed("auto", SEARCH), ToolChoice("auto", ())),
    ],
)
def test_tool_choice_finds_each_kind_of_tool(given, expected):
    if isinstance(expected, str):
        expected = ToolChoice("required", (expected,), single=True)
    body = parse(tool_choice=given)
    assert body.toolbox().choice(body.tool_choice, parallel=True) == expected
    assert respond(tool_choice=given)["status"] == "completed"


MANY = [FIND | {"name": f"f{number}"} for number in range(600)]
REFUSED = [
    ({"tool_choice": {"type": "web_search"}}, "tool_choice", 'built-in tool "web_search"'),
    ({"tool_choice": {"type": "mcp", "server_label": "s", "name": "f"}}, "tool_choice", 'built-in tool "mcp"'),
    ({"tool_choice": "required", "tools": [SEARCH]}, "tool_choice", "built-in"),
    ({"tool_choice": allowed("required", SEARCH)}, "tool_choice", "built-in"),
    ({"tool_choice": allowed("auto", namespace("other"))}, "tool_choice", "not in tools"),
    ({"tool_choice": {"type": "function"}}, "tool_choice", "must be"),
    ({"tool_choice": FIND | {"namespace": "other"}}, "tool_choice", "not in tools"),
    ({"tool_choice": FIND, "tools": [namespace("a", FIND), namespace("b", FIND)]}, "tool_choice", "Several"),
    ({"tools": [SHELL | {"type": "fucntion"}]}, "tools[0].type", "'function', 'custom' or 'namespace'"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "required"),
    ({"tools": [{"type": ["function"]}]}, "tools[0].type", "string"),
    ({"tools": [namespace("a", *MANY), namespace("b", *MANY)]}, "tools", "at most 1024"),
    ({"input": [{"type": "mesage", "content": "Hello"}]}, "input[0]", "mesage"),
    ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input", "Compaction"),
    ({"input": [{"type": "configuration_update", "tools": {"replace": []}}]}, "input", "cannot change tools"),
    ({"input": [{"type": "web_search_call"}]}, "input", "no message"),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSED, ids=[words for *_, words in REFUSED])
def test_what_cannot_be_served_is_a_400_that_says_why(fields, param, words):
    with pytest.raises(ApiError, match=words) as refusal:
        Responses(parse(**fields), MODEL, 10_000)
    assert (refusal.value.failure.status, refusal.value.failure.param) == (400, param)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "a\\n\\"é\\""}', 'a\n"é"'),
        ('{"input": "a\nb"}', "a\nb"),
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"input": "\\ud800"}', "?"),
        ('{"input": "say "hi" now"}', '{"input": "say "hi" now"}'),
        ('{"input": 7}', '{"input": 7}'),
        ("[]", "[]"),
    ],
)
def test_a_custom_call_has_the_text_of_its_argument_or_else_all_that_the_model_wrote(arguments, text):
    (item,) = respond(called("notes__patch", *arguments))["output"]
    assert (item["type"], item["namespace"], item["name"], item["input"]) == (
        "custom_tool_call",
        "notes",
        "patch",
        text,
    )


def test_only_an_unfinished_call_is_incomplete_at_the_limit():
    (cut,) = respond(called("patch", '{"input": "abc'), finish_reason="length")["output"]
    (whole,) = respond(called("shell", "{}"), finish_reason="length")["output"]
    assert (cut["status"], cut["input"], whole["status"]) == ("incomplete", "abc", "completed")


def test_a_token_that_ends_a_call_and_starts_text_keeps_them_apart():
    call, message = respond(called("shell", "{"), ParsedText(text="Done.", calls=[CallPiece(0, "}")]))["output"]
    assert (call["arguments"], message["content"][0]["text"]) == ("{}", "Done.")


def test_a_reply_of_many_items_goes_back_as_one_message():
    stretches = [ParsedText("Hm."), ParsedText(text="First. "), called("patch", '{"input": "é"}')]
    stretches += [ParsedText(" So."), called("notes__find", "{bad"), ParsedText(text="Last.")]
    output = respond(*stretches)["output"]
    assert len(output) == len(stretches)
    (reply,) = history(*output)
    assert (reply["reasoning_content"], reply["content"]) == ("Hm. So.", "First. Last.")
    assert calls_in(reply) == [("patch", '{"input": "é"}'), ("notes__find", "{bad")]


def test_turns_are_passed_on_as_they_come():
    roles = ["developer", "user", "user", "assistant", "assistant"]
    turns = [{"role": role, "content": role} for role in roles]
    assert history(*(turn | {"phase": "commentary"} for turn in turns)) == turns


def test_reasoning_comes_back_from_whichever_field_the_client_kept():
    (item, _) = respond(ParsedText("Hé."), finish_reason="stop", include=["reasoning.encrypted_content"])["output"]
    summary = [{"type": "summary_text", "text": "Hé."}]
    for kept in (
        {"content": item["content"], "summary": [{"text": "Shorter."}]},
        {"encrypted_content": item["encrypted_content"], "content": None},
        {"encrypted_content": "another server's", "summary": summary},
        {"encrypted_content": "baton:damaged!", "summary": summary},
    ):
        assert history({"type": "reasoning", **kept})[0]["reasoning_content"] == "Hé."
    assert history({"type": "reasoning", "encrypted_content": "another server's"}) == []
    assert "encrypted_content" not in respond(ParsedText("Hé."))["output"][0]


def test_an_output_may_be_parts_and_what_is_not_text_becomes_a_note():
    parts = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": "data:"}]
    (result,) = history({"type": "custom_tool_call_output", "call_id": "c", "output": parts})
    assert result["content"] == "Here:\n[An image was left out, since you can read only text.]"
    assert history({"type": "agent_message", "author": "a", "content": parts[:1]}) == [HELLO | {"content": "Here:"}]


def test_an_output_that_answers_no_call_is_given_one():
    reply, result = history({"type": "function_call_output", "name": "find", "namespace": "notes", "output": "x"})
    assert calls_in(reply) == [("notes__find", "{}")]
    assert result == {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "x"}


def test_the_past_use_of_any_built_in_tool_is_left_out():
    own = ("message", "reasoning", "function_", "custom_", "additional_", "tool_search_output", "configuration_")
    kinds = vendors_types(theirs.ResponseOutputItem)
    built_in = [kind for kind in kinds if not kind.startswith((*own, "compaction"))]
    assert {"web_search_call", "mcp_list_tools", "shell_call_output"} < set(built_in)
    items = [{"type": kind, "id": "a", "call_id": "c"} for kind in built_in]
    # Codex answers a local_shell_call with the output of a function.
    items.append({"type": "function_call_output", "call_id": "c", "output": "x"})
    assert history(*items) == []


def test_a_format_with_no_name_is_repeated_in_a_form_that_openai_takes():
    response = respond(text={"format": {"type": "json_schema", "schema": {"type": "object"}}})
    assert response["text"]["format"]["name"] == "response"


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (Failure(502, "Lost.", "workers_lost"), "server_error"),
        (Failure(429, "Full.", "queue_full"), "rate_limit_exceeded"),
        (invalid("Bad."), "invalid_prompt"),
        (too_long("Long."), None),
    ],
)
def test_a_stream_that_fails_begins_as_usual_and_ends_in_valid_events(begun, failure, code):
    dialect = Responses(parse(), MODEL, 10_000)
    events = list(dialect.events(delta(called("patch", '{"in')))) if begun else []
    events = [EVENT.validate_python(event) for event in [*events, *dialect.failure_events(failure)]]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events if event.type == "response.created"] == [events[0].type]
    assert [event.response.error.code for event in events if event.type == "response.failed"] == [code] * bool(code)
    assert (events[-1].type, events[-1].code, events[-1].error["code"]) == ("error", failure.code, failure.code)
