"""Anthropic's bodies as conversations, and a call's arguments as an input."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jiter import from_json

from baton.router.chat.reply_rules import ToolChoice
from baton.router.dialects.anthropic.body import MessagesBody
from baton.router.dialects.anthropic.tool_input import ToolInput
from baton.router.http.body import parse_body

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"name": "f", "input_schema": {"type": "object"}}
HINT = {"cache_control": {"type": "ephemeral"}}


def body(**fields):
    return parse_body(json.dumps({"messages": HELLO, "max_tokens": 1} | fields).encode(), "", MessagesBody)


def text(words):
    return {"type": "text", "text": words, "citations": None, **HINT}


def test_every_kind_of_block_reaches_the_conversation_in_order():
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    pieces = {"type": "document", "source": {"type": "content", "content": [text("P")]}}
    found = {"type": "search_result", "title": "S", "source": "url", "content": [text("R")]}
    said = [
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        text("One"),
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
        text(" more"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Sun", **HINT},
        {"type": "tool_result", "tool_use_id": "b", "content": [found, {"type": "tool_reference", "tool_name": "f"}]},
        {"type": "tool_result", "tool_use_id": "c", "content": "No file", "is_error": True},
        {"type": "tool_result", "tool_use_id": "d"},
        text("Go on"),
    ]
    turns = [("user", [document, pieces, text("Q")]), ("assistant", said), ("user", results), ("system", "Be kind")]
    messages = [{"role": role, "content": content} for role, content in turns]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    thought = {"reasoning_content": "Hm", "reasoning": "Hm"}
    assert body(system=[text("A"), text("B")], messages=messages).conversation().messages == [
        {"role": "system", "content": "A\nB"},
        {"role": "user", "content": "T\nD\nP\nQ"},
        {"role": "assistant", "content": "One more", **thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Sun"},
        {"role": "tool", "tool_call_id": "b", "content": "S\nurl\nR\nf"},
        {"role": "tool", "tool_call_id": "c", "content": "Error: No file"},
        {"role": "tool", "tool_call_id": "d", "content": ""},
        {"role": "user", "content": "Go on"},
        {"role": "system", "content": "Be kind"},
    ]


def test_claude_codes_billing_line_leaves_the_system_prompt_and_stays_in_a_users_text():
    line = "x-anthropic-billing-header: cc_version=2.1.0; cch=1fdf3;"
    asked = [{"role": "user", "content": line}]
    for system in ([text(line), text("Be brief")], f"{line}\n\nBe brief"):
        messages = body(system=system, messages=asked).conversation().messages
        assert messages == [{"role": "system", "content": "Be brief"}, *asked]


def test_a_system_turn_can_set_the_effort_and_can_last_for_one_user_turn():
    brief = {"role": "system", "content": "Now", "clear_at": "next_user_message"}
    turns = [*HELLO, brief, {"role": "system", "output_config": {"effort": "low"}}, *HELLO, brief]
    conversation = body(messages=turns, output_config={"effort": "max"}).conversation()
    assert conversation.messages == [*HELLO, *HELLO, {"role": "system", "content": "Now"}]
    assert conversation.hints == {"reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("content", "continued", "length"),
    [("Once", True, 2), ("", False, 1), ([{"type": "tool_use", "id": "a", "name": "f", "input": {}}], False, 2)],
)
def test_a_final_assistant_turn_is_continued_unless_it_is_empty_or_has_a_call(content, continued, length):
    conversation = body(messages=[*HELLO, {"role": "assistant", "content": content}]).conversation()
    assert (conversation.continue_final_message, len(conversation.messages)) == (continued, length)


@pytest.mark.parametrize(("kind", "on"), [("enabled", True), ("adaptive", True), ("disabled", False)])
def test_thinking_sets_both_of_the_templates_switches(kind, on):
    assert body(thinking={"type": kind}).conversation().variables == {"enable_thinking": on, "thinking": on}
    assert body().conversation().variables == {}


def test_anthropics_own_tools_are_left_out_and_one_eager_tool_makes_the_choice_eager():
    own = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "mcp_toolset", "mcp_server_name": "a"}]
    request = body(tools=[*own, TOOL | HINT | {"strict": True, "eager_input_streaming": True}])
    function = {"name": "f", "parameters": {"type": "object"}, "strict": True}
    assert request.conversation().tools == [{"type": "function", "function": function}]
    assert (request.choice(), body(tools=[TOOL]).choice()) == (ToolChoice(eager=True), ToolChoice())


def test_system_turns_add_and_remove_tools():
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    defined = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"name": "new"}}}
    changes = [change("removal", "f"), change("removal", "g"), defined, change("addition", "g")]
    request = body(tools=[TOOL, TOOL | {"name": "g"}], messages=[*HELLO, {"role": "system", "content": changes}])
    conversation = request.conversation()
    assert ([tool["function"]["name"] for tool in conversation.tools], conversation.messages) == (["g", "new"], HELLO)


def stream(arguments, eager, size=1):
    """The pieces that are sent, each parsed as Anthropic's client does, and the input of a whole reply."""
    tool_input = ToolInput(eager)
    pieces = [tool_input.add(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    rest, whole = tool_input.finish()
    pieces = [piece for piece in [*pieces, rest] if piece]
    for count in range(1, len(pieces) + 1):
        from_json("".join(pieces[:count]).encode(), partial_mode=True)
    return pieces, whole


WORDS = st.text('ab"\\{}[],:\né😀', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.dictionaries(WORDS, VALUES, max_size=3), st.booleans(), st.integers(1, 4), st.integers(1, 60), WORDS)
def test_an_input_always_adds_up_to_an_object_and_damage_leaves_no_value_to_run_on(value, eager, size, cut, junk):
    arguments = json.dumps(value)
    pieces, whole = stream(arguments, eager, size)
    assert ("".join(pieces), whole) == (arguments, value)
    damaged = arguments[:cut] + junk + "?"
    pieces, whole = stream(damaged, eager, size)
    streamed = json.loads("".join(pieces))
    assert {key: each for key, each in streamed.items() if each is not None} == whole == {"INVALID_JSON": damaged}


def test_only_an_eager_input_is_sent_before_it_is_complete():
    arguments = json.dumps({"text": "a" * 2000})
    assert len(stream(arguments, eager=False)[0]) == 1 and len(stream(arguments, eager=True)[0]) > 50


@pytest.mark.parametrize(("arguments", "value"), [("", {}), ("[1]", {"INVALID_JSON": "[1]"})])
def test_no_arguments_are_an_empty_input_and_other_json_is_invalid(arguments, value):
    pieces, whole = stream(arguments, eager=True)
    assert json.loads("".join(pieces)) == whole == value
