"""Codex's kinds of tools on /v1/responses, through the official client, under Qwen3's published template."""

import re

import openai
import pytest
from openai.types.responses import Response

from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model

pytestmark = pytest.mark.slow

HI = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]}
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
SHELL = {"type": "function", "name": "shell", "description": "Run", "strict": False, "parameters": COMMAND}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit", "format": {"type": "text"}}
NOTES = {"type": "namespace", "name": "mcp__notes", "description": "Notes", "tools": [SHELL | {"name": "find"}]}
SEARCH = {"type": "web_search", "external_web_access": False}
AS_CODEX = {
    "model": "tiny",
    "max_output_tokens": 300,
    "temperature": 0,
    "instructions": "You write code.",
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "reasoning": {"effort": "medium", "summary": "auto"},
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "input": [HI],
}
PATCH_CALL = '<tool_call>\n{"name": "apply_patch", "arguments": {"input": "+é\\n"}}\n</tool_call>'
FIND_CALL = '<tool_call>\n{"name": "mcp__notes__find", "arguments": {"cmd": "tea"}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent_tools")
    with Roles(make_scripted_model(folder / "model"), folder) as roles:
        roles.flags["kv_cache_tokens"] = 4096
        yield Scripted(roles, folder / "script")


@pytest.fixture
def responses(model):
    api = model.router().api
    yield openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0).responses
    api.assert_clean()


def create(responses, **fields):
    return Response.model_validate(responses.create(**AS_CODEX | fields).to_dict())


@pytest.mark.parametrize(
    ("tool", "offered"),
    [(PATCH, ["shell", "apply_patch"]), (NOTES, ["shell", "mcp__notes__find"]), (SEARCH, ["shell"])],
    ids=["custom", "namespace", "web_search"],
)
def test_codexs_tools_are_served(model, responses, tool, offered):
    model.say("ok")
    assert create(responses, tools=[SHELL, tool]).output_text == "ok"
    assert re.findall(r'"name": "(\w+)"', model.prompts()[0]) == offered


def test_a_streamed_reply_goes_back_as_the_same_tokens_and_hits_the_cache(model, responses):
    reply = f"<think>\nHm.\n</think>\n\nWait.\n{PATCH_CALL}\n{FIND_CALL}"
    model.say(reply, after={"<tool_response>": "Done."})
    fields = {"tools": [PATCH, NOTES, SEARCH], "parallel_tool_calls": True}
    with responses.stream(**AS_CODEX | fields) as stream:
        first = stream.get_final_response()
    _, _, patch, find = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "+é\n")
    assert (find.type, find.namespace, find.name) == ("function_call", "mcp__notes", "find")
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (patch, find)]
    second = create(responses, input=[HI, *first.output, *results], **fields)
    assert second.output_text == "Done."
    before, after = model.prompts()
    assert after.startswith(before + reply)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_a_tool_in_a_namespace_can_be_forced(model, responses):
    model.say(FIND_CALL)
    forced = create(responses, tools=[PATCH, NOTES], tool_choice={"type": "function", "name": "mcp__notes.find"})
    assert [(call.namespace, call.name, call.arguments) for call in forced.output] == [
        ("mcp__notes", "find", '{"cmd": "tea"}')
    ]


@pytest.mark.parametrize("choice", ["auto", {"type": "custom", "name": "apply_patch"}], ids=["chosen", "forced"])
@pytest.mark.parametrize("pattern", [r'[0-9]{4}"|no', r"^[0-9]{4}$"])
def test_a_custom_tools_regex_is_enforced(model, responses, choice, pattern):
    model.say(PATCH_CALL)
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
    (call,) = create(responses, tools=[tool], tool_choice=choice).output
    assert re.fullmatch(pattern, call.input)
