"""Replies that others recorded from real models, played by real workers and read through the API."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat_models import cuts
from tests.support.recorded import (
    FIXTURES,
    MODELS,
    assert_as_expected,
    assert_read_as_expected,
    chat_body,
    router_flags,
    verdict,
)
from tests.support.roles import Roles
from tests.support.scripted import Scripted, make_scripted_model, marked_tokenizer


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with Roles(make_scripted_model(folder / "model", positions=16384), folder, print_logs=False) as roles:
        roles.flags["kv_cache_tokens"] = 65536
        yield roles, Scripted(roles, folder / "script")


def gathered(messages):
    """Join a stream's deltas, or a whole message, into reasoning, content and calls."""
    calls = {}
    for message in messages:
        for at, call in enumerate(message.get("tool_calls", ())):
            name, arguments = calls.get(call.get("index", at), ("", ""))
            function = call["function"]
            calls[call.get("index", at)] = (name + function.get("name", ""), arguments + function["arguments"])
    reasoning, content = ("".join(each.get(key) or "" for each in messages) for key in ("reasoning", "content"))
    return reasoning, content, list(calls.values())


def judge(http, fixture):
    body = chat_body(fixture) | {"temperature": 0}
    if fixture.truncated:
        body["max_tokens"] = len(marked_tokenizer().encode(fixture.raw_output).ids)
    (whole,) = http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    lines = http.post("/v1/chat/completions", json=body | {"stream": True}).text.split("\n")
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    ending = "length" if fixture.truncated else "tool_calls" if "tool_calls" in whole["message"] else "stop"
    assert whole["finish_reason"] == chunks[-1]["finish_reason"] == ending, fixture.id
    return verdict(fixture, gathered([whole["message"]]), [gathered([chunk["delta"] for chunk in chunks])])


@pytest.mark.timeout(900)
def test_recorded_replies_are_read_as_expected_through_the_api(cluster):
    roles, scripted = cluster
    verdicts = {}
    by_flags = {}
    for fixture in FIXTURES:
        by_flags.setdefault(tuple(router_flags(fixture.reference_model).items()), []).append(fixture)
    for flags, fixtures in by_flags.items():
        scripted.say("", after={f"({fixture.id})": fixture.raw_output for fixture in fixtures})
        router = roles.router(*scripted.workers, **dict(flags))
        with ThreadPoolExecutor(12) as pool:
            judged = pool.map(judge, [router.api.http] * len(fixtures), fixtures)
            verdicts |= dict(zip((fixture.id for fixture in fixtures), judged, strict=True))
        router.api.assert_clean()
        router.kill()
    named = sum("tool_call_parser" in router_flags(fixture.reference_model) for fixture in FIXTURES)
    print(f"canitoolcall: {Counter(status.value for status, _ in verdicts.values())}; {named} with a named parser")
    assert_as_expected(verdicts)


@pytest.mark.parametrize("model", MODELS)
def test_recorded_replies_read_the_same_in_every_split(model):
    assert_read_as_expected(model, cuts)
