"""The OpenAI API, on the tiny model behind `baton serve`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import baton
from baton.router import limits
from tests.support.api import Api
from tests.support.checkpoints import EOS, byte_tokenizer, make_checkpoint, random_prompt, reference_logprobs

pytestmark = pytest.mark.slow

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPT = random_prompt(40)
LETTERS = {str(token): 30 for token in byte_tokenizer().encode("abcdefgh").ids}


@pytest.fixture(scope="module")
def cluster(tiny):
    with baton.Cluster(tiny, dtype="float32", served_model_name="tiny", local_prefill_tokens=0, threads=1) as started:
        yield started


@pytest.fixture
def api(cluster):
    yield (made := Api(cluster.url))
    made.assert_clean()


@pytest.fixture
def client(cluster, api):
    return openai.OpenAI(base_url=cluster.base_url, api_key="none", max_retries=0)


def nested(depth):
    return [nested(depth - 1)] if depth else []


INVALID = [
    (TEXT, {"prompt": [-1] * 5000}, 400, "prompt"),
    (TEXT, {"prompt": None}, 400, "prompt"),
    (TEXT, {"prompt": ""}, 400, "prompt"),
    (TEXT, {"prompt": []}, 400, "prompt"),
    (TEXT, {"prompt": ["fine", []]}, 400, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, 400, "prompt"),
    (TEXT, {"prompt": [1.5]}, 400, "prompt"),
    (TEXT, {"prompt": [True]}, 400, "prompt"),
    (TEXT, {"prompt": [10**30]}, 400, "prompt"),
    (TEXT, {"prompt": [5, -1]}, 400, "prompt"),
    (TEXT, {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, 400, "prompt"),
    (TEXT, {"prompt": ["a"] * 100, "n": 100}, 400, "n"),
    (TEXT, {"max_tokens": 0}, 400, "max_tokens"),
    (TEXT, {"max_tokens": "many"}, 400, "max_tokens"),
    (TEXT, {"max_tokens": 10**30}, 400, "max_tokens"),
    (TEXT, {"max_tokens": 4, "min_tokens": 5}, 400, "min_tokens"),
    (TEXT, {"temperature": -1}, 400, "temperature"),
    (TEXT, {"temperature": float("nan")}, 400, None),
    (TEXT, {"temperature": 10**400}, 400, "temperature"),
    (TEXT, {"top_p": 2}, 400, "top_p"),
    (TEXT, {"top_k": -2}, 400, "top_k"),
    (TEXT, {"top_k": 10**30}, 400, "top_k"),
    (TEXT, {"n": 0}, 400, "n"),
    (TEXT, {"n": limits.MAX_N + 1}, 400, "n"),
    (TEXT, {"seed": 10**30}, 400, "seed"),
    (TEXT, {"logprobs": 21}, 400, "logprobs"),
    (TEXT, {"logit_bias": {"word": 1}}, 400, "logit_bias.word.[key]"),
    (TEXT, {"logit_bias": {"99999": 1}}, 400, "logit_bias"),
    (TEXT, {"stop": ["a"] * (limits.MAX_STOPS + 1)}, 400, "stop"),
    (TEXT, {"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, 400, "stop[0]"),
    (TEXT, {"stop": 5}, 400, "stop"),
    (TEXT, {"suffix": "a"}, 400, "suffix"),
    (TEXT, {"metadata": nested(limits.MAX_JSON_DEPTH)}, 400, None),
    (TEXT, {"metadata": nested(400)}, 400, None),
    (TEXT, {"metadata": [[]] * limits.MAX_JSON_BRACKETS}, 400, None),
    (TEXT, {"logit_bias": dict.fromkeys(range(limits.MAX_OBJECT_KEYS + 1), "a")}, 400, None),
    (TEXT, {"model": "other"}, 404, "model"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": "Hello"}, 400, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, 400, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": "refuse"}]}, 400, "messages"),
    (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 0}, 400, "max_completion_tokens"),
    (CHAT, {"tools": [{"type": "function"}]}, 400, "tools[0].function"),
    (CHAT, {"response_format": {"type": "yaml"}}, 400, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, 400, "response_format.json_schema.schema"),
    (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, 400, "guided_regex"),
    (CHAT, {"structured_outputs": {"grammar": "root ::= a"}}, 400, "structured_outputs.grammar"),
    (CHAT, {"max_tokens": 0}, 400, "max_tokens"),
    (CHAT, {"echo": True}, 400, "echo"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, 400, "tools[0].type"),
    (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, 400, "tools[0].function.name"),
    (CHAT, {"tool_choice": "required"}, 400, "tool_choice"),
    (CHAT, {"tool_choice": "sometimes"}, 400, "tool_choice"),
    (CHAT, {"tools": [{"function": {"name": "a"}}], "tool_choice": {"function": {"name": "b"}}}, 400, "tool_choice"),
    (TEXT, {"guided_regex": "a("}, 400, "guided_regex"),
    (TEXT, {"guided_regex": "[a&&b]"}, 400, "guided_regex"),
    (TEXT, {"guided_regex": "a\\"}, 400, "guided_regex"),
    (TEXT, {"guided_json": "{"}, 400, "guided_json"),
    (RESPONSES, {"input": None}, 400, "input"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "input[0].message.content"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "input"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, 400, "tool_choice"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, 400, "text.format.schema"),
    (RESPONSES, {"n": 2}, 400, "n"),
]


def assert_error(reply, status, param=None):
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], set(error)) == (status, param, {"message", "type", "param", "code"})
    assert isinstance(error["code"], str | None) and error["message"] and reply.headers["x-request-id"]
    return error


@pytest.mark.parametrize(("path", "fields", "status", "param"), INVALID, ids=lambda value: ascii(value)[:40])
def test_an_invalid_request_gets_a_real_4xx_and_builds_no_sender_or_receiver(api, path, fields, status, param):
    before = api.total("senders_created"), api.total("receivers_created")
    for stream in (False, True):
        usual = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hello"}, RESPONSES: {"input": "Hello"}}
        body = usual[path] | {"stream": stream} | fields
        assert_error(api.http.post(path, content=json.dumps(body)), status, param)
    api.complete([5])  # needs no hand-off, and brings the counters up to date
    assert (api.total("senders_created"), api.total("receivers_created")) == before


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xff", b'{"prompt": "\xe9"}'])
def test_a_body_that_is_no_json_object_is_a_400(api, body):
    assert assert_error(api.http.post(TEXT, content=body), 400)["code"] == "invalid_json"


def test_an_oversized_body_is_refused_whether_declared_or_not(api):
    assert_error(api.http.post(TEXT, content=iter([b" " * (1 << 20)] * 17)), 413)
    with socket.create_connection((api.http.base_url.host, api.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: 99999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_unknown_route_or_method_gets_the_same_error_shape(api):
    assert_error(api.http.get("/v1/nothing"), 404)
    assert_error(api.http.get(TEXT), 405)


@pytest.mark.parametrize(
    "request_", [{"prompt": [5] * 2048}, {"prompt": "a" * 10**7}, {"prompt": "a", "max_tokens": 2048}]
)
def test_too_long_is_context_length_exceeded(client, request_):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as raised:
        client.completions.create(model="tiny", **request_)
    assert raised.value.code == "context_length_exceeded"


def test_models_are_listed_and_an_unknown_one_is_model_not_found(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 2048)]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError) as raised:
        client.chat.completions.create(model="other", messages=HELLO)
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_usage_is_one_last_chunk_only_when_asked(api, path, asked):
    body = {"prompt": "Hello", "messages": HELLO, "max_tokens": 5, "n": 2, "ignore_eos": True, "stream": True}
    reply = api.http.post(path, json=body | {"stream_options": {"include_usage": asked}, "cache_salt": str(asked)})
    *events, done, rest = reply.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest, reply.headers["x-baton-prefill"]) == ("data: [DONE]", "", "prefill-0")
    assert [(bool(c["choices"]), bool(c.get("usage"))) for c in chunks] == [(True, False)] * 10 + [
        (False, True)
    ] * asked
    assert not asked or chunks[-1]["usage"]["completion_tokens"] == 10


def test_a_chat_is_templated_as_transformers_does_and_streams_what_it_returns_whole(client, tiny):
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "Sé breve 😀"}, *HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    request = {"model": "tiny", "messages": messages, "max_completion_tokens": 40, "seed": 1}
    request |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    (whole,) = client.chat.completions.create(**request).choices
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(messages, add_generation_prompt=True)
    assert whole.prompt_token_ids == expected["input_ids"]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * 39
    assert [chunk.finish_reason for chunk in chunks] == [None] * 39 + ["length"]
    assert [entry for chunk in chunks for entry in chunk.logprobs.content] == whole.logprobs.content
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {3}
    spelled = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
    assert spelled.decode(errors="replace") == whole.message.content


def test_choices_come_in_order_are_repeatable_and_are_not_clones(client):
    def ask(prompt, n):
        return client.completions.create(model="tiny", prompt=prompt, n=n, seed=0, logit_bias=LETTERS)

    both = ask(["one", "three"], 3)
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == list(range(6)) and len(set(texts)) == 6
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (8, 6 * 16)
    assert [choice.text for choice in ask(byte_tokenizer().encode("three").ids, 2).choices] == texts[3:5]


def test_requests_without_a_seed_differ(api):
    assert (
        api.complete(PROMPT, temperature=1, max_tokens=30).ids != api.complete(PROMPT, temperature=1, max_tokens=30).ids
    )


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_of_ending_gives_the_reference(api, reference, stream):
    base = {"temperature": 2, "seed": 5, "logit_bias": LETTERS, "max_tokens": 30, "ignore_eos": False}
    plain = reference.complete(PROMPT, **base)
    text, eos_first = plain.text, {"logit_bias": LETTERS | {str(EOS): 100}}
    assert text.find(text[10:14]) == 10 and len(text) == 30
    cases = [
        ({"max_tokens": 1}, text[:1], "length", 1),
        (eos_first, "", "stop", 1),
        (eos_first | {"max_tokens": 1}, "", "stop", 1),
        (eos_first | {"min_tokens": 4}, text[:4], "stop", 5),
        (eos_first | {"ignore_eos": True, "max_tokens": 3}, "", "length", 3),
        ({"stop": text[0]}, "", "stop", 1),
        ({"stop_token_ids": plain.ids[:1]}, "", "stop", 1),
        ({"stop": [text[10:14], "never"]}, text[:10], "stop", 14),
        ({"stop": text[10:14], "include_stop_str_in_output": True}, text[:14], "stop", 14),
        ({"stop": text[10:14], "min_tokens": 14}, text, "length", 30),
        ({"stop": text[10:14], "max_tokens": 13}, text[:13], "length", 13),
    ]
    for fields, *expected in cases:
        if stream:
            with api.stream(PROMPT, **base | fields) as streamed:
                result = streamed.read()
        else:
            result = api.complete(PROMPT, **base | fields)
        assert [result.text, result.finish_reason, result.usage["completion_tokens"]] == expected, fields
        result.assert_matches(reference.complete(PROMPT, **base | fields))


def test_a_shared_request_id_and_internal_fields_in_a_body_change_nothing(api, reference):
    internal = {
        "id": "x",
        "request_id": "x",
        "handoff_id": "x",
        "tenant": "x",
        "output": [5],
        "choice": 3,
        "resumed": True,
    }
    prompts = [random_prompt(50, seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        results = pool.map(
            lambda p: api.complete(p, {"x-request-id": "same"}, temperature=1, seed=1, **internal), prompts
        )
    for prompt, result in zip(prompts, results, strict=True):
        result.assert_matches(reference.complete(prompt, temperature=1, seed=1))
        assert result.headers["x-request-id"] == "same"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nulls_empty_options_text_parts_and_byte_order_marks_mean_what_people_intend(api, encoding):
    plain = {"messages": HELLO, "seed": 1, "max_tokens": 5}
    untidy = plain | {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}]}
    untidy |= {
        "tools": [],
        "stop": "",
        "n": None,
        "response_format": {},
        "stream_options": None,
        "top_k": -1,
        "user": "someone",
    }
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = api.http.post(CHAT, content=json.dumps(untidy).encode(encoding), headers=form)
    assert reply.json()["choices"] == api.http.post(CHAT, json=plain).json()["choices"]


def test_defaults_come_from_the_generation_config_and_a_request_overrides_them(roles, tmp_path, reference):
    folder = make_checkpoint(tmp_path / "model")
    defaults = {"temperature": 0.6, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 7, "eos_token_id": [2, 9]}))
    api = roles.router(roles.worker("decode-0", folder)).api
    request = {"seed": 1, "max_tokens": 40, "temperature": None}
    api.complete(PROMPT, **request).assert_matches(reference.complete(PROMPT, **request | defaults))
    api.complete(PROMPT, **request, top_k=0).assert_matches(
        reference.complete(PROMPT, **request | defaults | {"top_k": 0})
    )
    assert api.complete(PROMPT, ignore_eos=False, logit_bias={"9": 100}).ids == [9]
    assert api.http.post(CHAT, json={"messages": HELLO, "ignore_eos": True}).json()["usage"]["completion_tokens"] == 7
    assert api.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1100}).status_code == 400


def test_a_model_that_overflows_gives_an_error_and_not_text(roles, tmp_path):
    api = roles.router(roles.worker("decode-0", make_checkpoint(tmp_path / "model", rms_norm_eps=-1e9))).api
    assert assert_error(api.post(PROMPT, stream=True), 500)["code"] == "model_error"
    api.assert_clean()


@pytest.mark.parametrize("length", [1, 2, 16, 17, 64, 65, 66, 300])
def test_echo_gives_the_prompts_logprobs_as_transformers_does_with_or_without_a_hand_off(
    client, reference, tiny, length
):
    prompt = random_prompt(length)
    request = {"prompt": prompt, "echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 0}
    (choice,) = (reply := client.completions.create(model="tiny", **request)).choices
    expected, logprobs = reference_logprobs(tiny, prompt)[:-1], choice.logprobs
    assert (choice.text, choice.finish_reason) == (byte_tokenizer().decode(prompt), "length")
    assert (reply.usage.completion_tokens, logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (0, None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(expected[range(length - 1), prompt[1:]].tolist(), abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
        expected.amax(-1).tolist(), abs=1e-3
    )
    assert reference.http.post(TEXT, json=request).json()["choices"] == [choice.to_dict()]


def test_echo_goes_on_into_the_completion_for_every_choice_streamed_or_not(client):
    request = {"model": "tiny", "prompt": ["né<|im_end|>", "b"], "n": 2, "echo": True, "logprobs": 0, "seed": 0}
    request |= {"max_tokens": 3, "logit_bias": LETTERS}
    whole = client.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert [choice.text[:-3] for choice in whole] == ["né<|im_end|>"] * 2 + ["b"] * 2
    assert whole[1].logprobs.tokens[:4] == ["n", "bytes:\\xc3", "bytes:\\xa9", "<|im_end|>"]
    assert whole[1].logprobs.text_offset == [0, 1, 1, 2, 12, 13, 14]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        for name, values in choice.logprobs.to_dict().items():
            assert [value for chunk in own for value in chunk.logprobs.to_dict()[name]] == values


def test_a_prompt_that_fills_the_context_can_be_scored(client):
    reply = client.completions.create(model="tiny", prompt=[5] * 2048, echo=True, logprobs=0, max_tokens=0)
    assert len(reply.choices[0].logprobs.token_logprobs) == 2048


def test_n_choices_take_one_transfer_and_each_is_what_it_would_be_without_one(api, reference):
    request = Api.body(PROMPT, n=5, temperature=1, seed=0, max_tokens=30)
    before = api.total("senders_created"), api.total("receivers_created")
    reply = api.http.post(TEXT, json=request).json()
    api.assert_clean()
    assert (api.total("senders_created"), api.total("receivers_created")) == (before[0] + 1, before[1] + 1)
    assert reply["usage"]["prompt_tokens"] == 40 and reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert reply["choices"] == reference.http.post(TEXT, json=request).json()["choices"]
    for choice in reply["choices"]:  # a shared page that one choice wrote to would show here
        ids = choice["token_ids"]
        scored = api.post(PROMPT + ids, echo=True, max_tokens=0).json()["choices"][0]["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scored[len(PROMPT) :], abs=1e-4)


def test_a_load_generators_parameters_are_honoured(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 4, "logit_bias": {str(EOS): 100}}
    chunks = client.chat.completions.create(
        **request, stream=True, stream_options=options, extra_body={"ignore_eos": True}
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 4]


def test_tokenize_gives_the_ids_that_a_request_would_use_and_detokenize_undoes_it(api):
    def post(path, **body):
        return api.http.post(path, json=body).json()

    chat = post(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)["choices"][0]
    assert post("/tokenize", messages=HELLO)["tokens"] == chat["prompt_token_ids"]
    for text in ("", "né<|im_end|>", "a" * 50_000):
        tokenized = post("/tokenize", prompt=text, return_token_strs=True)
        assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["token_strs"]), 2048)
        assert post("/detokenize", tokens=tokenized["tokens"]) == {"prompt": text}
    assert_error(api.http.post("/tokenize", json={}), 400, "prompt")
    assert_error(api.http.post("/detokenize", json={"tokens": [-1]}), 400, "tokens")


@pytest.mark.parametrize("charset", ["utf-8", '"UTF-8"', "iso-8859-1", "windows-1252", "utf-16le"])
def test_a_charset_in_the_content_type_is_honoured(api, charset):
    body, headers = (
        '{"prompt": "né"}'.encode(charset.strip('"')),
        {"content-type": f"application/json; charset={charset}"},
    )
    assert (
        api.http.post("/tokenize", content=body, headers=headers).json()["tokens"] == byte_tokenizer().encode("né").ids
    )


def test_web_pages_may_call_only_when_their_origin_is_allowed(api, roles):
    ask = {"origin": "https://a.example", "access-control-request-method": "POST"}
    ask |= {"access-control-request-headers": "authorization"}
    assert "access-control-allow-origin" not in api.http.options(CHAT, headers=ask).headers
    flags = {"allowed_origins": '["https://a.example"]', "api_key": "sk-test"}
    http = roles.router("127.0.0.1:1", ready=False, **flags).api.http
    assert http.options(CHAT, headers=ask).headers["access-control-allow-origin"] == "https://a.example"
    assert http.options(CHAT, headers=ask | {"origin": "https://b.example"}).status_code == 400
    refused = http.post(CHAT, headers={"origin": "https://a.example"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://a.example")
    assert [http.get(path).status_code for path in ("/docs", "/openapi.json")] == [200, 200]
