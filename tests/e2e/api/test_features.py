"""Tools, grammars, reasoning and responses through the official client, on a tiny model that can be given a script."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_models import HELLO, TOOLS, WEATHER
from tests.support.roles import Roles
from tests.support.scripted import make_scripted_model
from tests.support.scripted_chats import Chats, calls_of
from tests.support.trip import CLOSED

pytestmark = pytest.mark.slow

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
PARIS = '{"city": "Paris", "days": 2}'
HERMES_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'
)
BOTH = [("weather", PARIS), ("weather_now", "{}")]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    with Roles(make_scripted_model(folder / "model"), folder) as roles:
        roles.flags["kv_cache_tokens"] = 8192
        yield Chats(roles, folder / "script")


@pytest.fixture
def server(running):
    yield running
    running.say_anything()
    running.router().api.assert_clean()


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("qwen3", HERMES_CALLS),
        ("llama3_1", f'<|python_tag|>{{"name": "weather", "parameters": {PARIS}}}; {{"name": "weather_now"}}'),
        ("mistral_medium_3_5", f"[TOOL_CALLS]weather[ARGS]{PARIS}[TOOL_CALLS]weather_now[ARGS]{{}}"),
    ],
)
def test_parallel_calls_are_read_in_the_format_of_the_template_and_can_be_sent_back(server, family, script):
    choice = server.chat(script, family, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("tool_calls", None, BOTH)
    assert len({call.id for call in choice.message.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in choice.message.tool_calls]
    answer = server.chat("Sunny.", family, tools=TOOLS, messages=[*HELLO, choice.message, *results])
    assert (answer.finish_reason, answer.message.to_dict()) == (
        "stop",
        {"role": "assistant", "content": "Sunny.", "refusal": None},
    )


def test_tool_choice_is_enforced_whatever_the_model_would_say(server):
    chat = partial(server.chat, tools=TOOLS)
    assert chat(HERMES_CALLS, tool_choice="none").message.to_dict() == {
        "role": "assistant",
        "content": HERMES_CALLS,
        "refusal": None,
    }
    assert calls_of(chat(HERMES_CALLS, parallel_tool_calls=False)) == BOTH[:1]
    assert calls_of(chat(HERMES_CALLS, tool_choice="required")) == BOTH
    assert [name for name, _ in calls_of(chat(HERMES_CALLS, tool_choice=TOOLS[1]))] == ["weather_now"]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert {name for name, _ in calls_of(chat(HERMES_CALLS, tool_choice=only))} == {"weather_now"}
    for family in ("qwen3", "smollm2"):
        for choice in ("required", TOOLS[0]):
            forced = chat("I would rather not.", family, tool_choice=choice)
            assert (forced.finish_reason, forced.message.content) == ("tool_calls", None)


def test_only_a_strict_tool_is_held_to_its_schema_when_the_model_chooses(server):
    wrong = '<tool_call>\n{"name": "weather", "arguments": {"city": 7}}\n</tool_call>'
    assert calls_of(server.chat(wrong, tools=TOOLS)) == [("weather", '{"city": 7}')]
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    jsonschema.validate(json.loads(calls_of(server.chat(wrong, tools=strict))[0][1]), WEATHER)
    assert server.chat("No need.", tools=strict).message.content == "No need."


def test_an_invalid_schema_is_refused_only_for_a_strict_tool_and_frees_no_other(server):
    function = {"name": "weather_now", "parameters": {"properties": {"tags": {"type": "wizard"}}}}
    tools = [TOOLS[0], {"function": function}]
    assert calls_of(server.chat(HERMES_CALLS, tools=tools, tool_choice="required")) == BOTH
    wrong = server.chat(HERMES_CALLS.replace("city", "town"), tools=tools, tool_choice="required")
    jsonschema.validate(json.loads(calls_of(wrong)[0][1]), CLOSED)
    with pytest.raises(openai.BadRequestError, match="wizard"):
        server.chat(tools=[{"function": function | {"strict": True}}])


def test_what_no_grammar_enforces_is_validated_and_the_error_names_it(server):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    bound = {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": schema}}}
    strict = {"tools": [{"function": {"name": "tag", "parameters": schema, "strict": True}}]}
    call = '<tool_call>\n{{"name": "tag", "arguments": {}}}\n</tool_call>'.format
    create = partial(server.client().chat.completions.create, model="tiny", messages=HELLO)
    for request, write in ((bound, str), (strict, call)):
        assert server.chat(write('{"tags": [1, 2]}'), **request).finish_reason in ("stop", "tool_calls")
        server.say(write('{"tags": [1, 1]}'))
        with pytest.raises(openai.BadRequestError, match=r"tags.*uniqueItems|uniqueItems.*tags") as refused:
            create(**request)
        assert refused.value.code == "invalid_output"
        with pytest.raises(openai.APIError, match="uniqueItems"):
            for chunk in create(**request, stream=True):
                assert not chunk.choices[0].finish_reason and not chunk.choices[0].delta.tool_calls
    server.say('{"tags": [1, 1]}')
    assert server.router().api.post("Hi", guided_json=schema, max_tokens=50).json()["error"]["code"] == "invalid_output"
    assert create(**bound, max_tokens=5).choices[0].finish_reason == "length"


def test_a_call_that_is_cut_short_ends_in_length_and_is_sent_only_if_it_streams(server):
    chat = partial(server.chat, HERMES_CALLS, tools=TOOLS, max_tokens=40)
    assert (chat().finish_reason, calls_of(chat())) == ("length", [])
    for early in ({"tool_choice": "required"}, {"extra_body": {"tool_stream": True}}):
        assert (chat(**early).finish_reason, calls_of(chat(**early))) == ("length", [("weather", PARIS[:5])])


def test_a_stop_string_makes_no_call_of_a_draft_or_of_half_a_call(server):
    chat = partial(server.chat, tools=TOOLS)
    draft = chat(f"<think>{HERMES_CALLS} No. Stop here", stop="Stop")
    assert (draft.finish_reason, calls_of(draft), draft.message.content) == ("stop", [], "")
    assert calls_of(chat(HERMES_CALLS, stop="days")) == []
    assert calls_of(chat(HERMES_CALLS, stop="</tool_call>")) == BOTH[:1]


def test_a_special_token_inside_a_call_stays_in_its_arguments(server):
    choice = server.chat("a<|eot_id|>" + HERMES_CALLS.replace("Paris", "<|eot_id|>"), tools=TOOLS)
    assert (choice.message.content, calls_of(choice)[0][1]) == ("a", PARIS.replace("Paris", "<|eot_id|>"))


def test_thinking_is_kept_out_of_the_content_and_is_counted(server):
    message = server.chat("<think>Hm.</think>\n\nYes.").message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "Yes.")
    usage = server.client().chat.completions.create(model="tiny", messages=HELLO).usage
    assert (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens) == (5, 12)
    entries = server.chat("Yé", logprobs=True).logprobs.content
    assert (b"".join(bytes(entry.bytes) for entry in entries).decode(), entries[-1].token) == ("Yé", "<|im_end|>")
    assert server.chat("Hm.</think>Yes.", "qwen3_thinking_2507").message.content == "Yes."
    bound = server.chat(f"<think>Hm.</think>{PARIS}", response_format={"type": "json_object"}).message
    assert (bound.reasoning_content, bound.content) == ("Hm.", PARIS)
    off = {"chat_template_kwargs": {"enable_thinking": False}, "guided_choice": ["a"]}
    assert server.chat("<think>Hm.", extra_body=off).message.to_dict() == {
        "role": "assistant",
        "content": "a",
        "refusal": None,
    }


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": CLOSED}}}, None),
        ({"guided_json": json.dumps(CLOSED | {"propertyNames": {"type": "string"}})}, None),
        ({"response_format": {"type": "json_object", "schema": CLOSED}}, None),
        ({"guided_regex": r"<think>\d</think><\|im_end\|>"}, r"<think>\d</think><\|im_end\|>"),
        ({"structured_outputs": {"json": CLOSED}, "ignore_eos": True, "min_tokens": 150}, None),
        ({"guided_regex": r"\d{2,4}/é+"}, r"\d{2,4}/é+"),
        ({"structured_outputs": {"choice": ["yes", "no.", "né"]}}, r"yes|no\.|né"),
    ],
)
def test_output_conforms_in_chats_and_completions(server, fields, pattern):
    client, request = server.client("smollm2"), {"model": "tiny", "n": 8, "max_tokens": 200, "extra_body": fields}
    choices = client.chat.completions.create(messages=HELLO, seed=0, **request).choices
    choices += client.completions.create(prompt="Hello", seed=0, **request).choices
    texts = [choice.text if hasattr(choice, "text") else choice.message.content for choice in choices]
    assert {choice.finish_reason for choice in choices} == {"stop"} and len(set(texts)) > 1
    for text in texts:
        assert re.fullmatch(pattern, text) if pattern else jsonschema.validate(json.loads(text), CLOSED) is None


CHAIN = {"$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}}, "$ref": "#/$defs/0"}
ENDLESS = {"properties": {f"p{i}": {"type": "string", "maxLength": i + 1} for i in range(40_000)}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "wizard"}, "Invalid type: wizard"),
        ({"$ref": "file:///etc/hostname"}, "does not fetch"),
        ({"type": "string", "pattern": "(", "x-guidance": {"lenient": True}}, "pattern"),
        (CHAIN, "too deeply nested"),
        (ENDLESS, "more than 3 s|too large"),
    ],
    ids=["invalid", "remote", "bad pattern", "crashes the compiler", "slow"],
)
def test_a_schema_that_cannot_be_compiled_is_refused_at_the_door_while_others_are_served(server, schema, named):
    api, before = server.router().api, server.router().api.total("receivers_created")
    with ThreadPoolExecutor(1) as pool:
        form = {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}
        refused = pool.submit(api.post, "Hello", response_format=form, stream=True)
        assert api.complete([5], guided_choice=["a"]).text == "a"
        error = refused.result().json()["error"]
    assert (refused.result().status_code, error["param"], error["code"]) == (400, "response_format", "invalid_grammar")
    assert re.search(named, error["message"]) and api.total("receivers_created") == before


def test_a_stream_that_is_left_mid_grammar_gives_its_grammar_back(server):
    api = server.router().api
    with api.stream("Hello", guided_regex="a{1800}", max_tokens=1900, n=3) as stream:
        stream.read(1)
    api.assert_clean()


EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, script, **request):
    """A response, once its events have been checked against the client's types, and against the whole reply."""
    server.say(script)
    request = {"model": "tiny", "input": "Hello", "seed": 1} | request
    http = server.router().api.http
    frames = http.post("/v1/responses", json=request | {"stream": True}).text.split("\n\n")[:-1]
    events = [EVENT.validate_json(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [(f"event: {e.type}", e.sequence_number) for e in events] == [
        (f.split("\n")[0], i) for i, f in enumerate(frames)
    ]
    whole, streamed = Response.model_validate(http.post("/v1/responses", json=request).json()), events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        text = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
    anonymous = {
        "id": True,
        "created_at": True,
        "usage": {"input_tokens_details"},
        "output": {"__all__": {"id", "call_id"}},
    }
    assert whole.model_dump(exclude=anonymous) == streamed.model_dump(exclude=anonymous)
    return whole, [event.type.removeprefix("response.") for event in events]


def test_a_response_of_text_has_the_typed_events_in_order(server):
    response, events = respond(
        server, "Hé", include=["message.output_text.logprobs"], top_logprobs=2, metadata={"a": "b"}
    )
    assert (response.output_text, response.status, response.usage.output_tokens) == ("Hé", "completed", 4)
    assert b"".join(bytes(entry.bytes) for entry in response.output[0].content[0].logprobs).decode() == "Hé"
    assert " ".join(events) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.delta "
        "output_text.done content_part.done output_item.done completed"
    )


def test_a_response_has_an_item_each_for_reasoning_text_and_calls_and_takes_them_back(server):
    response, _ = respond(server, f"<think>Hm.</think>Wait.\n{HERMES_CALLS}", tools=FLAT_TOOLS)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [(item.name, item.arguments) for item in response.output[2:]] == BOTH
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "Sun"} for item in response.output[2:]
    ]
    server.say("Sunny.")
    with server.client().responses.stream(model="tiny", input=[*HELLO, *response.output, *results]) as stream:
        assert stream.get_final_response().output_text == "Sunny."


def test_a_response_is_forced_bound_and_cut_as_a_chat_is(server):
    forced, _ = respond(server, "No.", tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "weather"})
    jsonschema.validate(json.loads(forced.output[0].arguments), WEATHER)
    bound, _ = respond(server, "No.", text={"format": {"type": "json_schema", "name": "w", "schema": CLOSED}})
    jsonschema.validate(json.loads(bound.output_text), WEATHER)
    cut, events = respond(server, "Too long", max_output_tokens=3)
    assert (cut.output_text, cut.incomplete_details.reason, events[-1]) == ("Too", "max_output_tokens", "incomplete")


def test_asking_for_stored_state_is_a_clear_400(server):
    responses = server.client().responses
    create = partial(responses.create, model="tiny", input="Hello")
    stateful = [{"store": True}, {"previous_response_id": "resp_1"}, {"conversation": "c"}, {"background": True}]
    for ask in [*(partial(create, **fields) for fields in stateful), partial(responses.retrieve, "resp_1")]:
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            ask()
    assert create(store=False, max_output_tokens=1).usage.output_tokens == 1


def test_real_replies_match_the_openapi_schema(server):
    http = server.router().api.http
    schema = http.get("/openapi.json").json()
    server.say(f"<think>Hm.</think>Wait.\n{HERMES_CALLS}")
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 1, "stop": None},
        "/v1/completions": {"prompt": [[5, 6], "Hi"], "echo": True, "logprobs": 1, "stop": "a", "n": None},
        "/v1/responses": {"input": HELLO, "tools": FLAT_TOOLS, "top_logprobs": 1},
        "/v1/messages": {"messages": HELLO, "max_tokens": 200, "tools": [{"name": "weather", "input_schema": WEATHER}]},
        "/v1/messages/count_tokens": {"messages": HELLO},
        "/tokenize": {"messages": HELLO, "return_token_strs": True},
        "/detokenize": {"tokens": [5]},
    }

    def check(value, content):
        jsonschema.validate(
            value, content["content"]["application/json"]["schema"] | {"components": schema["components"]}
        )

    for path, methods in schema["paths"].items():
        ((method, operation),) = methods.items()
        reply = http.request(method, path.replace("{name}", "tiny"), json=bodies.get(path))
        check(reply.raise_for_status().json(), operation["responses"]["200"])
        if "requestBody" in operation or path in bodies:
            check(bodies[path], operation["requestBody"])
            check(http.post(path, json={"model": "other"}).json(), operation["responses"]["4XX"])
    assert set(bodies) < set(schema["paths"]) and "/openapi.json" in http.get("/docs").text
