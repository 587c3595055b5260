"""Agents' clients in a two-turn tool loop on SmolLM2-1.7B: `make test-clients`.

No call is forced. The model chooses to ask for the weather, and then answers with what the tool said.
"""

import json
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import baton
from tests.slow.clients.environment import run
from tests.support.api import Api

pytestmark = pytest.mark.timeout(900)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

HERE = Path(__file__).parent
TEMPLATE = HERE.parents[2] / "deploy/smollm2-tools.jinja"
QUESTION = {"role": "user", "content": "What is the weather in Rome?"}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
EXPECTED_CALL = ("get_weather", {"city": "Rome"})
RESULT = "31 degrees and sunny"


@pytest.fixture(scope="module")
def cluster(tool_model):
    flags = {"chat_template": TEMPLATE, "served_model_name": "m", "max_model_len": 1024, "kv_cache_tokens": 4096}
    with baton.Cluster(tool_model, **flags) as started:
        yield started
        Api(started.url).assert_clean()


@pytest.fixture
def client(cluster):
    return openai.OpenAI(base_url=cluster.base_url, api_key="none", max_retries=0)


def validated(kind, reply):
    """Check a reply or an event against its vendor's type, which the clients themselves do not."""
    return pydantic.TypeAdapter(kind).validate_python(reply.to_dict())


@streamed_and_not
def test_openai_chat_completions(client, stream):
    def ask(*messages):
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        reply = client.chat.completions.create(
            model="m", messages=messages, tools=tools, temperature=0, max_tokens=60, stream=stream
        )
        if not stream:
            return validated(ChatCompletion, reply).choices[0]
        state = ChatCompletionStreamState()
        for chunk in reply:
            validated(ChatCompletionChunk, chunk)
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    first = ask(QUESTION)
    assert first.finish_reason == "tool_calls", first
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == EXPECTED_CALL
    second = ask(QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert second.finish_reason == "stop" and "31" in second.message.content


@streamed_and_not
def test_openai_responses(client, stream):
    def ask(*items):
        tools = [WEATHER | {"type": "function", "parameters": CITY}]
        reply = client.responses.create(
            model="m", input=items, tools=tools, temperature=0, max_output_tokens=60, stream=stream
        )
        if not stream:
            return validated(Response, reply)
        events = [validated(ResponseStreamEvent, event) for event in reply]
        return events[-1].response

    first = ask(QUESTION)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == EXPECTED_CALL
    second = ask(QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT})
    assert second.status == "completed" and "31" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@streamed_and_not
def test_anthropic_messages(cluster, stream):
    client = anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0)
    request = {"model": "m", "tools": [WEATHER | {"input_schema": CITY}], "max_tokens": 60}
    request["extra_body"] = {"temperature": 0}

    def ask(*messages):
        if not stream:
            return validated(Message, client.messages.create(messages=messages, **request))
        with client.messages.stream(messages=messages, **request) as events:
            for event in events:
                # The helper adds these events of its own.
                if event.type not in ("text", "input_json"):
                    validated(RawMessageStreamEvent, event)
            return events.get_final_message()

    first = ask(QUESTION)
    assert first.stop_reason == "tool_use", first
    (call,) = first.content
    assert (call.name, call.input) == EXPECTED_CALL
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask(QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert second.stop_reason == "end_turn" and "31" in second.content[0].text


@pytest.mark.parametrize("script", ["with_agents_sdk.py", "with_pydantic_ai.py"])
def test_an_agent_framework(cluster, tmp_path, script):
    run(tmp_path, "python", HERE / script, cluster.base_url)
