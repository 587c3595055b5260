"""Requests of the kinds that real agents send, which are in inputs.jsonl, each with what it must give."""

import json
from pathlib import Path

import pytest

import baton
from tests.support.api import Api
from tests.support.published import TEMPLATE_FILES
from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model

INPUTS = {each["name"]: each for each in map(json.loads, Path(__file__).with_name("inputs.jsonl").open())}
READ = {"calls": [("read", {"path": "notes.txt"})], "finish": "tool_calls"}
EXPECTED = {
    "unicode-escape-tool": {"written": [r'{"path": "caf\u00e9"}']},
    "deepseek-call": READ,
    "glm-call": READ | {"reasoning": "I should read it."},
    "qwen3-coder-call": READ,
    "deepseek-history": {"prompt has": 'read\n```json\n{"path": "notes.txt"}\n```'},
    "developer-gemma": {"prompt has": "user\nYou write code.\n\nThe sandbox is read-only.\n\nhi"},
    "developer-ministral": {"prompt has": "The sandbox is read-only.[/SYSTEM_PROMPT][AVAILABLE_TOOLS]"},
    "two-user-items": {"prompt has": "[INST]Project rules: be brief.\n\nhi[/INST]"},
    "llama-own-calls": {"prompt has": '{"name": "read", "parameters": {"path": "b"}}', "content": "ok"},
    "codex-custom": {"prompt has": '"name": "apply_patch"'},
    "codex-namespace": {"prompt has": '"name": "mcp__notes__find"'},
    "codex-web-search": {"prompt has": '"name": "shell"', "prompt lacks": "web_search"},
    "continue-open-thought": {"reasoning": " is short.\n", "content": "It says milk."},
    "mistral-think-part": {"prompt has": "[THINK]hm[/THINK]Done."},
    "mistral-think": {"reasoning": "Perhaps 3. No, 4.", "content": "It is 4."},
    "key-order": {"written": ['{"path": "a", "start": 1, "end": 9}']},
    "one-tool-frees-all": {"keys": [("read", ["path"])]},
    "decimal": {"content": '{"v": "1.50"}'},
    "discriminated-union": {"content": '{"v": {"kind": "b", "y": 1}}'},
    "lone-surrogate": {"prompt has": "cut here \ufffd"},
}


def templates_of(name):
    """No package has Ministral's template, so its inputs also run under that of a later Mistral."""
    own = INPUTS[name]["template"]
    stand_in = ["mistral_medium_3_5"] if "Ministral" in own else []
    return [own] * (own in TEMPLATE_FILES or not stand_in) + stand_in


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    with Roles(make_scripted_model(folder / "model"), folder) as roles:
        roles.flags["kv_cache_tokens"] = 8192
        yield Scripted(roles, folder / "script")


def facts_of(choice):
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return {
        "finish": choice["finish_reason"],
        "content": message["content"],
        "reasoning": message.get("reasoning"),
        "written": [arguments for _, arguments in calls],
        "calls": [(name, json.loads(arguments)) for name, arguments in calls],
        "keys": [(name, list(json.loads(arguments))) for name, arguments in calls],
    }


@pytest.mark.parametrize(("name", "template"), [(name, each) for name in EXPECTED for each in templates_of(name)])
def test_an_input_gives_what_it_must(scripted, name, template):
    given, expected = INPUTS[name], dict(EXPECTED[name])
    scripted.say(given["model_writes"])
    reply = scripted.router(template).api.http.post(given["path"], content=json.dumps(given["body"]))
    assert reply.status_code == 200, reply.text
    prompt = scripted.prompts()[-1]
    assert expected.pop("prompt has", "") in prompt and expected.pop("prompt lacks", "\0") not in prompt
    if expected:
        facts = facts_of(reply.json()["choices"][0])
        assert {key: facts[key] for key in expected} == expected


def test_a_grammar_lets_a_real_model_write_the_escape_that_it_wants_to(real_model):
    given = INPUTS["unicode-escape"]
    with baton.Cluster(real_model, prefill=0, dtype="float32") as cluster:
        reply = Api(cluster.url).http.post(given["path"], json=given["body"]).json()
    assert reply["choices"][0]["text"] == r'{"city": "Z\u00fcrich"}'


def test_no_input_is_left_out():
    assert INPUTS.keys() == {*EXPECTED, "unicode-escape"}
