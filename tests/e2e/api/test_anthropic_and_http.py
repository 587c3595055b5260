"""Anthropic's API, and what real clients and proxies need of HTTP, on a model that follows a script."""

import http.client
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.api import PATIENCE, Scrape, wait_for
from tests.support.published import template_file
from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model

pytestmark = pytest.mark.slow

MESSAGES, CHAT = "/v1/messages", "/v1/chat/completions"
KEY, OTHER_KEY = "sk-one", "sk-two"
CONTEXT, SLOTS = 2048, 2
HELLO = [{"role": "user", "content": "Hello"}]
REQUEST = {"model": "tiny", "messages": HELLO, "max_tokens": 400}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
NOTHING = {"type": "object", "properties": {}}
TOOLS = [{"name": "weather", "description": "Sky", "input_schema": CITY}, {"name": "now", "input_schema": NOTHING}]
EAGER = [TOOLS[0] | {"eager_input_streaming": True}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PARIS, NOW = ("weather", {"city": "Paris"}), ("now", {})
EVENT, BETA_EVENT = map(pydantic.TypeAdapter, (RawMessageStreamEvent, BetaRawMessageStreamEvent))
ORDER = r"message_start( content_block_start( content_block_delta)+ content_block_stop)* message_delta message_stop"


def call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


BOTH = f"{call(*PARIS)}\n{call(*NOW)}"


class Server:
    def __init__(self, roles, script):
        self.scripted = Scripted(roles, script, step_seconds=0.001, max_num_seqs=SLOTS, max_queued_seqs=0)
        self.say = self.scripted.say
        (self.decode,) = self.scripted.decoders
        flags = {"chat_template": template_file("qwen3"), "served_model_name": "tiny", "api_key": f"{KEY},{OTHER_KEY}"}
        self.router = roles.router(*self.scripted.workers, key=KEY, **flags)
        hasty = {"sse_keep_alive_interval": 0.05, "http_timeout_keep_alive": 1}
        self.hasty = roles.router(*self.scripted.workers, key=KEY, **flags, **hasty).api
        self.api = self.router.api
        self.client = anthropic.Anthropic(base_url=self.api.url, api_key=KEY, max_retries=0, timeout=PATIENCE)

    def ask(self, script=None, **request):
        """A message, once it has been shown that its stream is valid and adds up to the same."""
        if script is not None:
            self.say(script)
        whole = self.client.messages.with_raw_response.create(**REQUEST | request).http_response.json()
        BetaMessage.model_validate(whole)
        with self.client.messages.stream(**REQUEST | request) as stream:
            streamed = stream.get_final_message()
        message = Message.model_validate(whole)
        assert essence(streamed) == essence(message)
        return message

    @contextmanager
    def held(self):
        self.decode.hold_steps()
        try:
            yield
        finally:
            self.decode.release_steps()


def essence(message):
    blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
    usage = message.usage
    return blocks, message.stop_reason, message.stop_sequence, prompt_length(usage), usage.output_tokens


def prompt_length(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def calls_of(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def events_in(text):
    """A stream's events, checked against the vendor's types and its order."""
    events = []
    for frame in text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", frame).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    proper = [event for event in events if event != {"type": "ping"}]
    for event in proper:
        EVENT.validate_python(event)
        BETA_EVENT.validate_python(event)
    assert events[0] == proper[0] and re.fullmatch(ORDER, " ".join(event["type"] for event in proper))
    return events


def kinds_of(events):
    return [event.get("delta", {}).get("type", event["type"]) for event in events]


def error_of(reply):
    body = ErrorResponse.model_validate(reply.json())
    assert body.request_id == reply.headers["request-id"] == reply.headers["x-request-id"]
    return reply.status_code, body.error.type


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with Roles(make_scripted_model(folder / "model", CONTEXT), folder) as roles:
        roles.flags["kv_cache_tokens"] = 4 * CONTEXT
        server = Server(roles, folder / "script")
        yield server
        server.api.assert_clean()


@pytest.fixture
def server(running):
    running.say("Yes.")
    return running


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("beta", [False, True])
def test_anthropics_client_completes_a_tool_loop_whose_second_turn_hits_the_cache(server, streamed, beta):
    messages = server.client.beta.messages if beta else server.client.messages
    request = REQUEST | {"tools": [*TOOLS, SEARCH], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    request |= {"betas": ["interleaved-thinking-2025-05-14"]} if beta else {"metadata": {"user_id": "a"}}
    request["extra_body"] = {"cache_salt": f"{streamed} {beta}"}

    def turn(number, history):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}]
        system += [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        if not streamed:
            return messages.create(**request | {"system": system, "messages": history})
        with messages.stream(**request | {"system": system, "messages": history}) as stream:
            return stream.get_final_message()

    server.say(f"<think>\nHm.\n</think>\n\nWait.\n{BOTH}", after={"Sun, 21": "Sunny."})
    first = turn(1, HELLO)
    thought, said, *uses = first.content
    assert (thought.thinking.strip(), bool(thought.signature), said.text) == ("Hm.", True, "Wait.")
    assert (calls_of(first), first.stop_reason, first.usage.cache_read_input_tokens) == ([PARIS, NOW], "tool_use", 0)
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun, 21"} for use in uses]
    second = turn(2, [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert ([block.text for block in second.content], second.stop_reason) == (["Sunny."], "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_openais_client_completes_a_tool_loop(server, streamed):
    chat = openai.OpenAI(base_url=f"{server.api.url}/v1", api_key=KEY, max_retries=0).chat.completions
    tools = [{"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": True}}]

    def turn(messages):
        if not streamed:
            return chat.create(model="tiny", messages=messages, tools=tools).choices[0].message
        with chat.stream(model="tiny", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    server.say(call(*PARIS), after={"Sun, 21": "Sunny."})
    first = turn(HELLO)
    (made,) = first.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == PARIS
    assert turn([*HELLO, first, {"role": "tool", "tool_call_id": made.id, "content": "Sun, 21"}]).content == "Sunny."


def test_a_stream_has_every_event_in_order_and_text_may_follow_a_call(server):
    server.say(f"<think>H</think>A\n{call(*PARIS)}\nB")
    reply = server.api.http.post(MESSAGES, json=REQUEST | {"tools": TOOLS, "stream": True})
    events = events_in(reply.text)
    deltas = [(event["index"], event["delta"]["type"]) for event in events if event["type"] == "content_block_delta"]
    kinds = [(0, "thinking_delta"), (0, "signature_delta"), (1, "text_delta"), (2, "input_json_delta")]
    assert list(dict.fromkeys(deltas)) == [*kinds, (3, "text_delta")]
    assert (reply.headers["x-accel-buffering"], reply.headers["x-baton-decode"]) == ("no", "decode-0")


def test_every_tool_choice_is_enforced(server):
    def calls(script, **choice):
        request = {"tools": TOOLS, "tool_choice": choice, "thinking": {"type": "disabled"}, "extra_body": {"seed": 1}}
        return calls_of(server.ask(script, **request))

    assert calls(BOTH, type="auto", disable_parallel_tool_use=True) == [PARIS]
    assert calls(BOTH, type="any") == [PARIS, NOW]
    assert calls("No.", type="none") == []
    assert len(calls("No.", type="any", disable_parallel_tool_use=True)) == 1
    assert [name for name, _ in calls(BOTH, type="tool", name="now")] == ["now"]


def test_a_strict_tool_and_an_output_format_are_held_to_their_schemas(server):
    seeded = {"extra_body": {"seed": 1}, "thinking": {"type": "disabled"}}
    strict = server.ask(call("weather", {"city": 7}), tools=[TOOLS[0] | {"strict": True}], **seeded)
    jsonschema.validate(strict.content[0].input, CITY)
    form = {"type": "json_schema", "schema": CITY | {"additionalProperties": False}}
    bound = server.ask("No.", output_config={"format": form, "effort": "max"}, **seeded)
    jsonschema.validate(json.loads(bound.content[0].text), CITY)
    older = server.ask(**seeded | {"extra_body": {"seed": 1, "output_format": form}})
    assert older.content == bound.content


def test_a_badly_written_call_is_an_object_that_says_so(server):
    message = server.ask(call("weather", '{"city": Paris}'), tools=TOOLS)
    assert calls_of(message) == [("weather", {"INVALID_JSON": '{"city": Paris}'})]


def test_an_eager_call_streams_in_pieces_and_when_cut_gives_no_value_to_run_on(server):
    server.say(call("weather", {"city": "a" * 100}))
    events = events_in(server.api.http.post(MESSAGES, json=REQUEST | {"tools": EAGER, "stream": True}).text)
    assert kinds_of(events).count("input_json_delta") > 10
    with server.client.messages.stream(**REQUEST | {"tools": EAGER, "max_tokens": 60}) as stream:
        cut = stream.get_final_message()
    (given,) = cut.content
    assert (cut.stop_reason, given.input["city"], given.input["INVALID_JSON"][:12]) == (
        "max_tokens",
        None,
        '{"city": "aa',
    )


def test_a_stop_sequence_and_max_tokens_are_told_apart_and_max_tokens_is_cut_to_what_fits(server):
    stopped = server.ask("One, two", stop_sequences=["x", ", t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ", t")
    cut = server.ask(max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == ("On", "max_tokens", None)
    full = server.ask("a" * 99, messages=[{"role": "user", "content": "b" * 2000}], max_tokens=128_000)
    assert (prompt_length(full.usage) + full.usage.output_tokens, full.stop_reason) == (CONTEXT, "max_tokens")
    assert essence(server.ask(max_tokens=0))[:2] == ([], "max_tokens")


def test_thinking_is_the_models_choice_unless_it_is_disabled(server):
    message = server.ask("<think>Hm.</think>Yes.")
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.usage.output_tokens_details.thinking_tokens == 5
    # The template's switch is set back, as for a model that cannot stop thinking.
    always = {"chat_template_kwargs": {"enable_thinking": True}}
    assert server.ask(thinking={"type": "disabled"}, extra_body=always).content == message.content[1:]


def test_a_final_assistant_message_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Once"}]
    message = server.ask(" upon", messages=messages)
    as_chat = server.api.http.post("/tokenize", json={"messages": messages, "continue_final_message": True}).json()
    assert (message.content[0].text, prompt_length(message.usage)) == (" upon", as_chat["count"])


def test_count_tokens_gives_the_prompts_length_even_beyond_the_context(server):
    request = {"model": "tiny", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    count = server.client.messages.count_tokens(**request).input_tokens
    assert count == prompt_length(server.ask(**request).usage)
    longer = request | {"system": "Be brief." + "a" * 9000}
    assert server.client.beta.messages.count_tokens(**longer).input_tokens == count + 9000


def test_anthropics_client_lists_the_model(server):
    (model,) = server.client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == CONTEXT
    with pytest.raises(anthropic.NotFoundError) as raised:
        server.client.models.retrieve("other")
    assert error_of(raised.value.response) == (404, "not_found_error")


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
JSON_FORMAT = {"format": {"type": "json_schema", "schema": CITY}}
INVALID = [
    ({"max_tokens": None}, "max_tokens is required"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "assistant", "content": ""}]}, "no content"),
    ({"messages": [{"role": "tool", "content": "a"}]}, r"messages\[0\]"),
    ({"system": 5}, "system: must be a string or a list"),
    ({"n": 2}, "n:"),
    ({"thread": {"type": "create"}}, "thread is not supported"),
    (user(IMAGE), "images are not supported"),
    (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "images are not supported"),
    (user({"type": "document", "source": {"type": "base64", "data": ""}}), "plain text"),
    (user({"type": "container_upload"}), "container_upload"),
    ({"tools": [{"name": "a"}]}, "input_schema"),
    ({"tools": CHAT_TOOLS}, "OpenAI's form"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
    ({"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "Anthropic's own"),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "Anthropic's own"),
    ({"messages": [*HELLO, {"role": "assistant", "content": "{"}], "output_config": JSON_FORMAT}, "final assistant"),
    ({"system": "a" * CONTEXT}, rf"^prompt is too long: \d+ tokens > {CONTEXT - 1} maximum$"),
    ({"system": "a" * 10**6}, "^prompt is too long"),
]


@pytest.mark.parametrize(("fields", "named"), INVALID, ids=[named for _, named in INVALID])
def test_an_invalid_message_gets_a_400_in_anthropics_shape_that_names_the_cause(server, fields, named):
    reply = server.api.http.post(MESSAGES, json=REQUEST | {"stream": True} | fields)
    assert error_of(reply) == (400, "invalid_request_error") and re.search(named, reply.json()["error"]["message"])


def test_every_other_error_has_anthropics_shape_too(server):
    client = server.api.http
    assert error_of(client.post(MESSAGES, headers={"authorization": "Bearer no"})) == (401, "authentication_error")
    assert error_of(client.post(MESSAGES, json=REQUEST | {"model": "other"})) == (404, "not_found_error")
    assert error_of(client.post(f"{MESSAGES}/batches")) == (404, "not_found_error")
    assert error_of(client.get(MESSAGES)) == (405, "invalid_request_error")
    assert error_of(client.post(f"{MESSAGES}/count_tokens", content="{")) == (400, "invalid_request_error")
    large = client.post(MESSAGES, content=iter([b" " * (1 << 20)] * 17))
    assert (large.status_code, large.json()["type"], large.json()["error"]["type"]) == (
        413,
        "error",
        "request_too_large",
    )


def test_a_key_is_one_tenant_in_either_header_and_its_requests_are_recorded(server):
    def cached(bearer, key):
        headers = {"authorization": f"Bearer {bearer}", "x-api-key": key}
        reply = server.api.http.post(MESSAGES, json=REQUEST | {"system": "Whose? " * 9}, headers=headers)
        return reply.json()["usage"]["cache_read_input_tokens"] > 0 if reply.is_success else reply.status_code

    tries = [(KEY, "no"), ("no", KEY), ("no", OTHER_KEY), ("no", "no")]
    before = Scrape(server.api.url).one("requests_total", outcome="finished")
    assert [cached(*keys) for keys in tries] == [False, True, False, 401]
    wait_for(lambda: Scrape(server.api.url).one("requests_total", outcome="finished") >= before + 3)
    assert MESSAGES in server.router.log and not re.search(f"{KEY}|Whose", server.router.log)


def test_messages_match_the_openapi_schema(server):
    schema = server.api.http.get("/openapi.json").json()
    server.say(f"<think>Hm.</think>Wait.\n{BOTH}")
    body = REQUEST | {"tools": TOOLS, "system": [{"type": "text", "text": "a"}], "thinking": None}

    def check(value, part):
        jsonschema.validate(value, part["content"]["application/json"]["schema"] | {"components": schema["components"]})

    for path in (MESSAGES, f"{MESSAGES}/count_tokens"):
        operation = schema["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(server.api.http.post(path, json=body).json(), operation["responses"]["200"])
        check(server.api.http.post(path, json={}).json(), operation["responses"]["4XX"])


def test_chats_have_the_fields_that_openais_schema_requires_though_its_client_does_not(server):
    server.say(f"<think>Hm.</think>Wait.\n{call(*PARIS)}")
    request = REQUEST | {"tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 1, "tool_stream": True}
    (whole,) = ChatCompletion.model_validate(server.api.http.post(CHAT, json=request).json(), strict=True).choices
    lines = server.api.http.post(CHAT, json=request | {"stream": True}).text.split("\n\n")[:-2]
    chunks = [ChatCompletionChunk.model_validate_json(line[6:], strict=True).choices[0] for line in lines]
    assert all("refusal" in part.model_fields_set for part in [whole.message, *(c.logprobs for c in [whole, *chunks])])
    assert sum(bool(chunk.delta.tool_calls) for chunk in chunks) > 10
    completion = server.api.http.post("/v1/completions", json={"prompt": "Hello", "logprobs": 1}).json()
    assert Completion.model_validate(completion, strict=True).choices[0].finish_reason == "length"


@pytest.mark.parametrize("chunked", [False, True])
def test_javas_offer_of_h2c_is_declined_and_its_requests_are_served_on_one_connection(server, chunked):
    headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAEAAEAA",
        "x-api-key": KEY,
    }
    connection = http.client.HTTPConnection(server.router.address, timeout=PATIENCE)
    connection.connect()
    connection.auto_open = False
    for length, last in [(5, {}), (200_000, {}), (7, {"connection": "Upgrade, close"})]:
        body = json.dumps({"prompt": "a" * length}).encode()
        connection.request("POST", "/tokenize", iter([body[:9], body[9:]]) if chunked else body, headers | last)
        assert json.load(connection.getresponse())["count"] == length


def test_an_offer_of_h2c_may_share_a_packet_with_its_body_and_the_next_request(server):
    head = f"POST /tokenize HTTP/1.1\r\nhost: a\r\nx-api-key: {KEY}\r\nupgrade: h2c\r\ncontent-length: 15\r\n"
    requests = f'{head}connection: upgrade\r\n\r\n{{"prompt":"ab"}}{head}connection: upgrade, close\r\n\r\n'
    with socket.create_connection(("127.0.0.1", server.router.port), PATIENCE) as connection:
        connection.sendall(f'{requests}{{"prompt": "a"}}'.encode())
        assert re.findall(r'"count":(\d)', connection.makefile().read()) == ["2", "1"]


def test_half_an_emoji_in_a_tool_result_is_served_as_a_replacement_character(server):
    def prompt(text):
        called = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        turns = [
            {"role": "assistant", "tool_calls": [called]},
            {"role": "tool", "tool_call_id": "call_1", "content": text},
        ]
        body = {"messages": [*HELLO, *turns], "tools": CHAT_TOOLS, "return_token_ids": True}
        return server.api.http.post(CHAT, content=json.dumps(body)).json()["choices"][0]["prompt_token_ids"]

    assert prompt("cut here \ud83d") == prompt("cut here \ufffd") != prompt("cut here ")


def test_an_idle_connection_is_closed_after_the_flags_time(server):
    with socket.create_connection(("127.0.0.1", server.hasty.http.base_url.port), 60) as connection:
        connection.sendall(b"GET /live HTTP/1.1\r\nhost: a\r\n\r\n")
        assert connection.makefile().read().endswith('{"status":"live"}')


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", MESSAGES])
def test_a_stream_that_waits_for_its_first_token_is_kept_alive(server, path):
    body = {"input": "Hello"} if path == "/v1/responses" else REQUEST | {"guided_regex": "Yes."}
    beat = "event: ping" if path == MESSAGES else ": keep-alive"
    with server.held(), server.hasty.http.stream("POST", path, json=body | {"stream": True}) as reply:
        pieces, text = reply.iter_text(), ""
        while text.count(beat) < 2:
            text += next(pieces)
        assert '"Y"' not in text
        server.decode.release_steps()
        text += "".join(pieces)
    assert reply.status_code == 200 and '"Y"' in text
    if path == MESSAGES:
        assert events_in(text)[-2]["usage"]["output_tokens"] == 5


def test_a_stream_is_kept_alive_while_the_tokens_of_a_call_are_held(server):
    server.say(f"Wait.\n{call('weather', {'city': 'a' * 300})}")
    kinds = kinds_of(events_in(server.hasty.http.post(MESSAGES, json=REQUEST | {"tools": TOOLS, "stream": True}).text))
    assert "ping" in kinds[kinds.index("text_delta") : kinds.index("input_json_delta")]


def test_a_workers_refusal_keeps_its_status_however_late_it_comes(server):
    server.api.assert_clean()
    with ThreadPoolExecutor(2) as pool, server.held():
        pool.submit(server.api.complete, "Hello", n=SLOTS)  # The other router cannot know of these.
        wait_for(lambda: server.api.worker("decode-0")["held"]["requests"] == SLOTS)
        server.decode.signal(signal.SIGSTOP)
        try:
            refused = pool.submit(server.hasty.http.post, MESSAGES, json=REQUEST | {"stream": True})
            wait_for(lambda: server.hasty.view()["in_flight"])
            time.sleep(0.2)  # Several keep-alives fall due.
        finally:
            server.decode.signal(signal.SIGCONT)
        assert error_of(refused.result()) == (429, "rate_limit_error")
    assert refused.result().headers["retry-after"]
    server.api.assert_clean()
