"""A client of a running router, and ways to wait for it."""

import json
import secrets
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import permutations

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 90
"""Seconds. Only a hang should ever use this up: tests wait for events, and do not time them."""


def wait_for(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.02)
    return result


def is_clean(view):
    return not view["in_flight"] and all(
        not any(worker["held"].values())
        and worker["pages"]["free"] + worker["pages"]["cached"] == worker["pages"]["total"]
        for worker in view["workers"]
    )


class Scrape:
    def __init__(self, url):
        text = httpx.get(f"{url}/metrics", trust_env=False).raise_for_status().text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def all(self, name, **labels):
        return [s.value for s in self.samples if s.name == f"baton_{name}" and s.labels.items() >= labels.items()]

    def one(self, name, **labels):
        (value,) = self.all(name, **labels)
        return value


@dataclass
class Result:
    """The first choice of a completion, gathered from a whole reply or from chunks."""

    headers: dict
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict | None = None
    error: dict | None = None

    def add(self, body):
        self.usage, self.error = body.get("usage") or self.usage, body.get("error")
        for choice in body.get("choices", [])[:1]:
            self.ids += choice["token_ids"]
            self.logprobs += choice["logprobs"]["token_logprobs"]
            self.text += choice["text"]
            self.finish_reason = choice["finish_reason"]
        return self

    @property
    def cached_tokens(self):
        return self.usage["prompt_tokens_details"]["cached_tokens"]

    def assert_matches(self, other):
        assert (self.error, self.ids, self.text) == (None, other.ids, other.text), (self, other)
        # A second attempt may find what the first one cached.
        ours, theirs = (each.usage | {"prompt_tokens_details": None} for each in (self, other))
        assert (self.finish_reason, ours) == (other.finish_reason, theirs)
        assert self.logprobs == pytest.approx(other.logprobs, abs=1e-5)


class Stream:
    def __init__(self, reply):
        assert reply.status_code == 200, reply.read()
        self.result = Result(reply.headers)
        self._chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))

    def read(self, tokens=None):
        for chunk in self._chunks:
            if len(self.result.add(chunk).ids) == tokens:
                break
        return self.result


class Api:
    def __init__(self, url, key=None):
        self.url = url
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, limits=limits)

    @staticmethod
    def body(prompt, **fields):
        usual = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        # Cold unless a test says otherwise, so that its pages really move.
        return {"prompt": prompt, **usual, "cache_salt": secrets.token_hex(8), **fields}

    def post(self, prompt, headers=None, **fields):
        return self.http.post("/v1/completions", json=self.body(prompt, **fields), headers=headers)

    def complete(self, prompt, headers=None, **fields):
        reply = self.post(prompt, headers, **fields)
        assert reply.status_code == 200, reply.text
        return Result(reply.headers).add(reply.json())

    @contextmanager
    def stream(self, prompt, **fields):
        body = self.body(prompt, stream=True, stream_options={"include_usage": True}, **fields)
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            yield Stream(reply)

    def send_without_reading(self, prompt, **fields):
        body = json.dumps(self.body(prompt, **fields)).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        key = self.http.headers.get("authorization", "none").encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\nauthorization: %b\r\ncontent-length: %d\r\n\r\n"
        connection.sendall(head % (key, len(body)) + body)
        return connection

    def view(self):
        return self.http.get("/cluster").raise_for_status().json()

    def worker(self, worker_id):
        return next((worker for worker in self.view()["workers"] if worker["id"] == worker_id), None)

    def total(self, counter):
        return sum(worker["counters"].get(counter, 0) for worker in self.view()["workers"])

    def wait_state(self, worker_id, state, **fields):
        def reached():
            worker = self.worker(worker_id)
            return worker if worker and worker.items() >= {"state": state, **fields}.items() else None

        return wait_for(reached, f"{worker_id} to be {state}")

    def wait_ready(self, *worker_ids):
        """Until exactly these workers are known, ready and paired."""

        def ready():
            try:
                workers = self.view()["workers"]
            except httpx.TransportError:
                return False
            pairs = sum(pair["ready"] for worker in workers for pair in worker["pairs"])
            roles = [worker["role"] for worker in workers]
            expected = sum(host != "prefill" and other != "decode" for host, other in permutations(roles, 2))
            states = {worker["id"]: worker["state"] for worker in workers}
            return states == dict.fromkeys(worker_ids, "ready") and pairs == expected

        wait_for(ready, f"{worker_ids} to be ready")

    def assert_clean(self):
        wait_for(lambda: is_clean(self.view()), "a clean cluster")
        assert self.total("failed_releases") == 0
