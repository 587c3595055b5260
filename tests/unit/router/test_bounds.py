"""The memory budget, the cap on connections, tokenizing that stops, and replies kept in little memory."""

import asyncio
import os
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from baton.protocol.messages import Output
from baton.protocol.requests import Token
from baton.router.budget import Budget, Claim
from baton.router.chat import room
from baton.router.chat.room import Room
from baton.router.chat.text import Detokenizer
from baton.router.dialects.anthropic.messages import Messages
from baton.router.dialects.chat import Chat
from baton.router.dialects.completions import Completions
from baton.router.dialects.responses import Responses
from baton.router.errors import ApiError
from baton.router.fleet.discovery import Discovery
from baton.router.http.clients import Clients, Stage
from baton.router.http.tls import in_pieces
from baton.router.journey import Journey
from baton.router.reply import Reply
from baton.router.tenants.tenant import Tenant
from baton.router.whole_reply import WholeReply
from tests.support.chat_models import HELLO, job, served
from tests.support.scripted import marked_tokenizer

MIB = 1 << 20


def refusal(work, *arguments, **keywords):
    with pytest.raises(ApiError) as raised:
        work(*arguments, **keywords)
    return raised.value.failure


def claim_of(budget, tenant="", long=False):
    claim = Claim(budget)
    claim.tenant, claim.has_long_body = tenant, long
    return claim


def fill(budget, tenant, long):
    with pytest.raises(ApiError, match="Retry later"):
        while True:
            claim_of(budget, tenant, long).take(MIB // 8)


def test_long_requests_leave_room_for_a_short_one_and_a_tenant_for_the_next():
    budget = Budget(64)
    for tenant in "abcdef":
        fill(budget, tenant, long=True)
    assert budget.used == 56 * MIB
    claim_of(budget, "a").take(MIB)
    fill(budget, "a", long=False)
    claim_of(budget, "g").take(MIB)
    assert budget.used < budget.total


def test_a_claim_that_could_never_fit_is_told_so_and_every_byte_comes_back():
    budget = Budget(64)
    claim = claim_of(budget)
    assert refusal(claim.take, 48 * MIB + 1).status == 413
    claim.take(47 * MIB, passing=True)
    claim.take(MIB)
    claim.settle()
    assert budget.used == MIB
    with claim.borrow(MIB):
        claim.close()  # A client may leave while a thread works for it.
    assert (refusal(claim.take, 1).code, budget.used, budget.borrowers) == ("client_left", 0, 0)


class Peer:
    def __init__(self, clients, stage=None):
        self.failure = None
        clients.add(self)
        if stage:
            clients.move(self, stage)

    def dismiss(self, failure):
        self.failure = failure


@pytest.mark.parametrize("flood", Stage)
def test_a_flood_of_connections_displaces_its_own_kind(flood):
    clients = Clients(16)
    others = [Peer(clients, stage) for stage in Stage]
    clients.start_work(working := Peer(clients))
    flooding = [Peer(clients, flood) for _ in range(100)]
    assert [peer.failure is None for peer in others] == [stage is not flood for stage in Stage]
    assert sum(peer.failure is None for peer in [*others, working, *flooding]) == 16
    assert working.failure is None


PROMPTS = {
    Completions: lambda text: {"prompt": text},
    Chat: lambda text: {"messages": [{"role": "user", "content": f"<|im_end|>{text}"}]},
    Messages: lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    Responses: lambda text: {"input": text},
}


@pytest.mark.parametrize("dialect", PROMPTS)
def test_tokenizing_stops_once_a_prompt_cannot_fit(dialect, monkeypatch):
    lengths, encode = [], room.encode
    monkeypatch.setattr(room, "encode", lambda *given: lengths.append(len(given[1])) or encode(*given))
    failure = refusal(job, "qwen3", dialect, **PROMPTS[dialect]("abcd" * 250_000))
    assert failure.code == "context_length_exceeded" and "100000 tokens" in failure.message
    assert 100_000 < sum(lengths) < 140_000


def test_a_text_that_just_fits_keeps_its_ids_even_if_it_looked_too_long(monkeypatch):
    monkeypatch.setattr(room, "_estimate", lambda *_: 10**6)
    text = "é<|tool_calls_section_begin|>  " * 2000
    ids = marked_tokenizer().encode(text).ids
    assert served("qwen3").vocabulary.encode(text, True, Room(len(ids))) == ids


def reply_to(made):
    """Return a reply with no worker behind it, and the function that takes its outputs."""
    taken = []
    requests = made.requests(Tenant(), "", None, lambda _: 10_000)

    def submit(submission, requests, on_outputs, hints):
        taken.extend(on_outputs)
        return [
            SimpleNamespace(request=each, move=None, cancel=lambda: None, complete=lambda: None) for each in requests
        ]

    record = SimpleNamespace(on_output=lambda *_: None, on_prompt=lambda *_: None, on_submit=lambda _: None)
    record.journey = Journey()
    return Reply(SimpleNamespace(submit=submit), None, None, made, requests, record, None), taken[0]


def test_an_error_in_detokenizing_ends_that_reply_and_does_not_reach_the_dispatcher(monkeypatch, caplog):
    async def run():
        reply, give = reply_to(job("qwen3"))
        give(Output("", Token(70)), "")
        monkeypatch.setattr(Detokenizer, "add", lambda *_: int("private".upper()))
        give(Output("", Token(70)), "")
        assert len(await reply.next_batch()) == 1
        await reply.next_batch()

    assert refusal(asyncio.run, run()).status == 500
    assert "ValueError" in caplog.text and "PRIVATE" not in caplog.text


@pytest.mark.parametrize("kind", PROMPTS)
def test_an_unstreamed_reply_keeps_few_deltas_and_says_the_same(kind, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "0" * size)
    monkeypatch.setattr("time.time", lambda: 0)
    body = kind.schema.model_validate({"messages": HELLO} | PROMPTS[kind]("Hello"))
    joined, plain = (kind(body, served("qwen3"), 10_000) for _ in range(2))
    ids = marked_tokenizer().encode(f"<think>\n{'Hm é. ' * 50}\n</think>\n\n{'Yes 日. ' * 50}").ids

    async def run():
        reply, give = reply_to(joined.job)
        for count, token in enumerate(ids, 1):
            give(Output("", Token(token), "length" if count == len(ids) else None), "")
        return await reply.next_batch()

    deltas = asyncio.run(run())
    whole = WholeReply(joined.job, Claim(Budget(16)))
    whole.add(deltas)
    assert len(whole.choices[0]) < len(deltas) / 6
    assert joined.whole(whole.choices) == plain.whole([deltas])


def test_any_error_in_a_look_up_is_that_names_error(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: 1 / 0)
    discovery = Discovery(["decode:8200"])
    assert (asyncio.run(discovery.refresh()), list(discovery.errors)) == ([], ["decode:8200"])


def test_the_limits_that_the_tiny_model_cannot_reach_are_exact():
    def completion(**body):
        return job("qwen3", Completions, **{"prompt": [5]} | body)

    assert len(completion(logit_bias=dict.fromkeys(range(1024), 1)).body.logit_bias) == 1024
    assert refusal(completion, logit_bias=dict.fromkeys(range(1025), 1)).param == "logit_bias"
    scored = {"n": 128, "echo": True, "logprobs": 15}
    assert completion(prompt=[5] * 1024, **scored).prompt_tokens == 1024
    assert "2097152" in refusal(completion, prompt=[5] * 1025, **scored).message
    made = completion(n=128, guided_regex="a")
    largest = replace(made.grammar, grammar="a" * (4 * MIB // 128))
    assert replace(made, grammar=largest).grammar is largest
    assert "4 MiB" in refusal(replace, made, grammar=replace(largest, grammar=f"{largest.grammar}a")).message


def test_a_client_may_leave_exactly_so_many_tokens_unread():
    async def run(unread):
        reply, give = reply_to(job("qwen3"))
        for _ in range(unread):
            give(Output("", Token(70)), "")
        await reply.next_batch()
        give(Output("", Token(70)), "")
        await reply.next_batch()
        asyncio.get_running_loop().call_soon(reply.wake)
        return await reply.next_batch()

    assert asyncio.run(run(1024 + 64)) == []
    assert refusal(asyncio.run, run(1024 + 65)).code == "client_too_slow"


@pytest.mark.parametrize("size", [0, 1 << 18, (1 << 18) + 1, 1_000_000])
@pytest.mark.parametrize("more_body", [False, True])
def test_a_body_goes_to_tls_whole_but_in_pieces_and_only_the_last_may_end_it(size, more_body):
    body, sent = os.urandom(size), []

    async def send(message):
        sent.append(message)

    asyncio.run(in_pieces(send)({"type": "http.response.body", "body": body, "more_body": more_body}))
    assert b"".join(message["body"] for message in sent) == body
    assert max(len(message["body"]) for message in sent) <= 1 << 18
    assert [message["more_body"] for message in sent] == [True] * (len(sent) - 1) + [more_body]
