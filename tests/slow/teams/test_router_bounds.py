"""A real router at each of its limits, and one past it."""

import json
import resource
import socket
from contextlib import ExitStack

import httpx
import pytest

from baton.router import limits
from tests.support.api import PATIENCE, wait_for
from tests.support.roles import Roles

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LIVE = b"GET /live HTTP/1.1\r\nhost: test\r\n"
UPLOAD = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: 9000000\r\n\r\n"


@pytest.fixture(scope="module")
def roles(tiny, tmp_path_factory):
    with Roles(tiny, tmp_path_factory.mktemp("bounds")) as started:
        yield started


@pytest.fixture(scope="module")
def worker(roles):
    return roles.worker("decode-0", kv_cache_tokens=32768, max_queued_seqs=2048)


@pytest.fixture(scope="module")
def router(roles, worker):
    return roles.router(worker)


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@pytest.fixture(scope="module")
def small(roles, worker):
    return roles.router(worker, fault=few_files, request_memory=16, http_timeout_head=PATIENCE * 2)


@pytest.fixture
def connect():
    with ExitStack() as opened:

        def connect(router, data=b""):
            made = opened.enter_context(socket.create_connection(("127.0.0.1", router.port), PATIENCE))
            made.sendall(data)
            return made

        yield connect


def status(connection):
    return int(connection.recv(1 << 16)[9:12] or 0)


def fresh(router, route, **body):
    """Ask on a new connection."""
    url = router.api.url + route
    return httpx.request("POST" if body else "GET", url, json=body or None, trust_env=False, timeout=PATIENCE)


@pytest.mark.parametrize("data", [b"", LIVE, UPLOAD], ids=["silent", "half a head", "no body"])
def test_more_connections_than_files_shut_out_no_probe_request_stream_or_link(small, worker, connect, data):
    with small.api.stream([5, 6], max_tokens=300) as stream:
        stream.read(1)
        worker.hold_steps()
        try:
            for _ in range(400):
                connect(small, data)
            assert fresh(small, "/live").status_code == 200
            assert fresh(small, "/tokenize", prompt="a").status_code == 200
        finally:
            worker.release_steps()
        assert fresh(small, TEXT, prompt="a", guided_regex="b").json()["choices"][0]["text"] == "b"
        assert len(stream.read().ids) == 300


def test_requests_past_the_cap_get_a_429_while_probes_are_answered(roles, worker):
    router = roles.router(worker, max_connections=8)
    worker.hold_steps()
    with ExitStack() as held:
        held.callback(worker.release_steps)
        for count in range(1, 8):
            held.enter_context(router.api.send_without_reading([5]))
            wait_for(lambda count=count: fresh(router, "/cluster").json()["in_flight"] == count)
        refused = fresh(router, TEXT, prompt="a")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "--max-connections" in refused.text and fresh(router, "/live").status_code == 200
    wait_for(lambda: fresh(router, TEXT, prompt="a").status_code == 200)


def test_a_head_has_a_deadline_on_a_new_connection_and_on_a_kept_one(roles, worker, connect):
    router = roles.router(worker, http_timeout_head=0.5)
    kept = connect(router, LIVE + b"\r\n")
    silent, half = connect(router), connect(router, LIVE)
    assert (status(silent), status(half), status(kept)) == (0, 408, 200)
    kept.sendall(LIVE)
    assert b"--http-timeout-head" in kept.makefile("rb").read()


def test_a_head_may_be_as_large_as_its_limits_and_no_larger(router, connect):
    def padded(size):
        return (LIVE + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    def with_headers(count):
        return LIVE + b"x: a\r\n" * (count - 1) + b"\r\n"

    for head, limit in ((padded, limits.MAX_HEAD_BYTES), (with_headers, limits.MAX_HEADERS)):
        assert [status(connect(router, head(size))) for size in (limit, limit + 1)] == [200, 431]


def test_only_so_many_requests_may_wait_on_one_connection(router, connect):
    def answered(waiting):
        requests = (LIVE + b"\r\n") * waiting + LIVE + b"connection: close\r\n\r\n"
        return connect(router, requests).makefile("rb").read().count(b"200 OK")

    assert answered(limits.MAX_PIPELINED) == limits.MAX_PIPELINED + 1
    assert answered(limits.MAX_PIPELINED + 1) == 0


def test_unfinished_uploads_get_a_429_past_the_budget_and_leave_room_for_a_short_request(small, connect):
    uploads = [connect(small, UPLOAD + b" " * 2_000_000) for _ in range(2)]
    long = {"prompt": "a", "padding": "a" * 1_000_000}
    wait_for(lambda: fresh(small, TEXT, **long).status_code == 429)
    refused = fresh(small, TEXT, **long)
    assert refused.headers["retry-after"] == "1" and "--request-memory" in refused.text
    assert fresh(small, TEXT, prompt="a").status_code == 200
    for upload in uploads:
        upload.close()
    wait_for(lambda: fresh(small, TEXT, **long).status_code == 200)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (TEXT, {"prompt": "a", "padding": [1] * 300_000}),
        ("/tokenize", {"prompt": "1" * 100_000}),
        (TEXT, {"prompt": "a" * 1000, "echo": True, "logprobs": 20}),
        (TEXT, {"prompt": "a", "n": 8, "logprobs": 20, "max_tokens": 500, "ignore_eos": True}),
    ],
    ids=["parsed", "tokenized", "echoed", "generated"],
)
def test_what_could_never_fit_the_budget_gets_a_413_that_names_it(small, route, body):
    refused = fresh(small, route, **body)
    assert refused.status_code == 413 and "--request-memory" in refused.text
    small.api.assert_clean()


def fail_every_other_tick():
    from itertools import count

    from baton.router.fleet.dispatch import Dispatcher

    tick, ticks = Dispatcher.tick, count()
    Dispatcher.tick = lambda dispatcher: 1 / 0 if next(ticks) % 2 else tick(dispatcher)


def test_an_error_in_a_timer_is_logged_and_the_router_goes_on(tiny, tmp_path, worker):
    with Roles(tiny, tmp_path) as own:
        router = own.router(worker, fault=fail_every_other_tick)
        wait_for(lambda: "ZeroDivisionError" in router.log)
        assert len(router.api.complete([5]).ids) == 8
        router.kill()
        own.started.clear()  # Its traceback is expected.


def nested(depth):
    return [nested(depth - 1)] if depth > 1 else []


def of_size(size):
    body = {"prompt": "a", "max_tokens": 1, "padding": ""}
    return body | {"padding": "a" * (size - len(json.dumps(body)))}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]


STATED = {
    "body": (TEXT, 16 << 20, of_size),
    "depth": (TEXT, 64, lambda n: {"padding": nested(n - 1)}),
    "brackets": (TEXT, 500_000, lambda n: {"padding": [[]] * (n - 2)}),
    "keys": (TEXT, 50_000, lambda n: {"padding": dict.fromkeys(range(n), 0)}),
    "messages": ("/tokenize", 10_000, lambda n: {"prompt": None, "messages": HELLO * n}),
    "tools": ("/tokenize", 1024, lambda n: {"prompt": None, "messages": HELLO, "tools": tools(n)}),
    "options": (TEXT, 100_000, lambda n: {"guided_choice": ["a"] * n}),
    "prompts": (TEXT, 1024, lambda n: {"prompt": ["a"] * n}),
    "n": (TEXT, 128, lambda n: {"n": n}),
    "choices": (
        TEXT,
        1024,
        lambda n: {"prompt": ["a"] * 8, "n": 128} if n == 1024 else {"prompt": ["a"] * 25, "n": 41},
    ),
    "stops": (TEXT, 64, lambda n: {"stop": ["a"] * n}),
    "stop length": (TEXT, 1024, lambda n: {"stop": "a" * n}),
    "stop_token_ids": (TEXT, 256, lambda n: {"stop_token_ids": [5] * n}),
    "logprobs": (TEXT, 20, lambda n: {"logprobs": n}),
    "top_logprobs": (CHAT, 20, lambda n: {"messages": HELLO, "logprobs": True, "top_logprobs": n}),
    "context": (TEXT, 2048, lambda n: {"prompt": "a" * (n - 1)}),
    "text to tokenize": ("/tokenize", 1 << 20, lambda n: {"prompt": "a" * n}),
}


@pytest.mark.parametrize("what", STATED)
def test_a_stated_limit_is_exact(router, what):
    route, limit, fields = STATED[what]
    for size, expected in ((limit, 200), (limit + 1, 413 if what == "body" else 400)):
        reply = router.api.http.post(route, content=json.dumps({"prompt": "a", "max_tokens": 1} | fields(size)))
        assert reply.status_code == expected, reply.text[:300]
