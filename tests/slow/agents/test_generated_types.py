"""The schemas that pydantic and zod generate: as a reply's format through the API, and as a tool in every format."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.router.grammar.schema.validation import find_fault
from tests.support import schemas
from tests.support.chat_models import HELLO, job, read
from tests.support.families import allows, as_written, calling, parsed
from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model, marked_tokenizer
from tests.support.trip import tool

LIBRARIES = ["pydantic", "zod"]


def types_of(library):
    values = getattr(schemas, f"{library}_values")()
    return [(name, schema, values[name]) for name, schema in getattr(schemas, f"{library}_schemas")().items()]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    with Roles(make_scripted_model(folder / "model"), folder, print_logs=False) as roles:
        roles.flags["kv_cache_tokens"] = 16384
        yield Scripted(roles, folder / "script")


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_type_is_served_and_every_finished_reply_validates(scripted, library):
    http = scripted.router("smollm2").api.http
    types = types_of(library)
    # The model writes a valid value when it is asked by name. Otherwise it writes at random.
    scripted.say(None, after={f"({name})": json.dumps(values[0]) for name, _, values in types})
    closers = dict.fromkeys(marked_tokenizer().encode('"]}').ids, 4)

    def ask(schema, text, **fields):
        form = {"type": "json_schema", "json_schema": {"name": "t", "schema": schema, "strict": True}}
        body = {"messages": [{"role": "user", "content": text}], "response_format": form, "max_tokens": 300}
        return http.post("/v1/chat/completions", json=body | fields).json()

    def finished_replies(name, schema, values):
        (wanted,) = ask(schema, f"({name})", temperature=0)["choices"]
        assert (wanted["finish_reason"], json.loads(wanted["message"]["content"])) == ("stop", values[0]), name
        replies = [ask(schema, "Hello", seed=seed, logit_bias=closers) for seed in range(2)]
        assert {reply["error"]["code"] for reply in replies if "error" in reply} <= {"invalid_output"}, replies
        choices = [choice for reply in replies for choice in reply.get("choices", ())]
        texts = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
        assert not [fault for text in texts if (fault := find_fault(schema, text))], name
        return len(texts)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(finished_replies, *zip(*types, strict=True))) > len(types) >= 40


def as_argument(schema):
    """Make a type the argument `v` of a tool, as the libraries do."""
    schema = json.loads(json.dumps(schema).replace('"$ref": "#"', '"$ref": "#/properties/v"'))
    shared = {key: schema.pop(key) for key in ("$defs", "definitions", "$schema") if key in schema}
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **shared}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "template",
    ["qwen3", "qwen3_coder", "qwen3_6", "glm5_2", "deepseekv4_1_flash", "gemma4_v10", "gptoss", "olmo3_instruct"],
)
def test_a_strict_tool_of_every_type_is_offered_and_can_be_called_in_every_notation(library, template):
    failures = {}
    for name, schema, values in types_of(library):
        body = {
            "tools": [tool("f", as_argument(schema), strict=True)],
            "chat_template_kwargs": {"enable_thinking": True},
        }
        made = job(template, messages=HELLO, **body)
        for value in values:
            reply = as_written(template, calling(("f", {"v": value}), reasoning_content="Hm."), **body)
            ((_, arguments),) = parsed(read(made.expected, [reply])[2])
            # A Decimal may be a number or a string, and a format with no quotes cannot say which.
            is_same = arguments == {"v": value} or (name == "decimal" and arguments == {"v": float(value)})
            if not (allows(made, reply) and is_same):
                failures[name] = (value, arguments)
    assert not failures
