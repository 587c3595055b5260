"""Chats with no process: a request's job under a published template, and a reply as its reader sees it."""

import json
from functools import cache

from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import ModelCard
from baton.router.chat.model import ServedModel
from baton.router.dialects.chat import Chat
from baton.router.formats.reader import MessageReader
from baton.router.http.body import parse_body
from baton.router.settings import RouterSettings
from tests.support.checkpoints import EOS
from tests.support.published import template
from tests.support.scripted import marked_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecast <b>é</b>", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]


@cache
def served(name=None, **settings):
    """The model with the published template `name`, or with the one in the settings."""
    fingerprint, tokenizer = Fingerprint(*"abc", 1, *"def"), marked_tokenizer().to_str().encode()
    templates = {"default": template(name)} if name else {}
    card = ModelCard(("tiny",), fingerprint, tokenizer, templates, SPECIAL_TOKENS, (EOS,), {})
    return ServedModel(card, RouterSettings(**settings))


def job(model, dialect=Chat, **body):
    """`model` is a served model, or a published template's name."""
    model = served(model) if isinstance(model, str) else model
    parsed = parse_body(json.dumps({"messages": HELLO} | body).encode(), "", dialect.schema)
    return dialect(parsed, model, 100_000).job


def prompt_text(made):
    return marked_tokenizer().decode(made.prompts[0], skip_special_tokens=False)


def read(expected, pieces, finish_reason="stop"):
    """Return the reasoning, the content and the calls of a reply that comes in `pieces`."""
    reader = MessageReader(expected)
    said = [reader.add(piece) for piece in pieces[:-1]] + [reader.add("".join(pieces[-1:]), finish_reason)]
    calls = [piece for each in said for piece in each.calls]
    heads = [piece for piece in calls if piece.name]
    assert [head.index for head in heads] == list(range(len({head.id for head in heads})))
    whole = [(head.name, "".join(piece.arguments for piece in calls if piece.index == head.index)) for head in heads]
    return "".join(each.reasoning for each in said), "".join(each.text for each in said), whole


def cuts(text):
    """Every way to split a text in two, and its split into characters."""
    return [list(text), *([text[:at], text[at:]] for at in range(len(text)))]
