"""What a body's JSON becomes, where clients spell one thing in many ways."""

import json
from itertools import product

import pytest

from baton.router.dialects.chat import ChatBody
from baton.router.errors import ApiError
from baton.router.http.body import parse_body
from baton.router.json_text import parse_json

HELLO = [{"role": "user", "content": "Hello"}]


def chat(**body):
    return parse_body(json.dumps({"messages": HELLO} | body).encode(), "", ChatBody)


def test_only_a_lone_surrogate_is_replaced_whatever_surrounds_it():
    for pieces in product([r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\u00e9"], repeat=5):
        text = f'"{"".join(pieces)}"'
        expected = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_json(text.encode()) == expected, text


def test_a_lone_surrogate_is_replaced_in_a_key_and_in_a_schema_that_is_given_as_text():
    body = chat(chat_template_kwargs={"\udc00": 1}, guided_json=json.dumps({"const": "\ud83d"}))
    assert (body.chat_template_kwargs, body.guided_json) == ({"\ufffd": 1}, {"const": "\ufffd"})


@pytest.mark.parametrize("text", [rb'{"a": "\ud83d', rb'{"a": \ud83d}', rb'{"a": "\ud83d", "b": NaN}'])
def test_bad_json_stays_bad_with_a_lone_surrogate_in_it(text):
    with pytest.raises(ApiError, match="not valid JSON"):
        parse_body(text, "", ChatBody)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Yes", "thinking": "Hm"},
        {"content": "Yes", "reasoning": "Hm", "thinking": {"expanded": True}},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}], "closed": True}, "Yes"]},
    ],
)
def test_each_spelling_of_past_thinking_is_the_messages_reasoning(fields):
    body = chat(messages=[*HELLO, {"role": "assistant", **fields}])
    expected = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm", "reasoning": "Hm"}
    assert body.conversation(body.messages).messages[1] == expected


def test_effort_and_verbosity_are_hints():
    body = chat(reasoning_effort="low", verbosity="high", documents=[{"text": "a"}])
    conversation = body.conversation(body.messages)
    assert conversation.hints == {"reasoning_effort": "low", "verbosity": "high"}
    assert conversation.variables == {"documents": [{"text": "a"}]}
