"""A decode worker dies while the model is writing a tool call."""

import json
import os
import re
import signal
from contextlib import suppress
from functools import partial

import anthropic
import pytest

from tests.support.api import wait_for
from tests.support.published import template_file
from tests.support.roles import Roles
from tests.support.scripted import Scripted, follow_script, make_scripted_model

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
FUNCTION = {"name": "write", "parameters": SCHEMA}
CALL = json.dumps({"name": "write", "arguments": {"text": "né😀 " * 12}}, ensure_ascii=False)
REPLY = f"<think>Hm.</think>Wait.\n<tool_call>\n{CALL}\n</tool_call>"
IN_THE_ARGUMENTS = 100
"""The reply's token at which a worker dies."""
TOOL = {"name": "write", "input_schema": SCHEMA}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]},
    "/v1/responses": {"input": HELLO, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": HELLO, "tools": [TOOL], "max_tokens": 500},
}


def die_in_the_call(script, order):
    """In a decode worker: follow the script, and die inside its call if this worker takes the file `order`."""
    from baton.engine.sampling.sampler import Sampler

    follow_script(script)
    start, sample, prompt_lengths = Sampler.start, Sampler.sample, {}

    def noted(sampler, new):
        prompt_lengths[new.slot] = new.prompt_length
        start(sampler, new)

    def fatal(sampler, logits, rows):
        for slot, position in zip(rows.slots, rows.positions, strict=True):
            if position - prompt_lengths.get(slot, 0) == IN_THE_ARGUMENTS:
                with suppress(FileNotFoundError):
                    order.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
        return sample(sampler, logits, rows)

    Sampler.start, Sampler.sample = noted, fatal


class Server:
    def __init__(self, roles, folder):
        self.roles, self.order = roles, folder / "die"
        self.scripted = Scripted(roles, folder / "script", decoders=0)
        fault = partial(die_in_the_call, folder / "script", self.order)
        self.decoders = [roles.worker(f"decode-{index}", fault=fault) for index in range(2)]
        self.scripted.workers += self.decoders
        self.scripted.say(REPLY)
        self.api = self.scripted.router().api

    def revive(self):
        (dead,) = wait_for(lambda: [worker for worker in self.decoders if not worker.process.is_alive()])
        dead.start()
        self.api.wait_state(dead.name, "ready", pid=dead.pid)
        self.api.assert_clean()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost")
    with Roles(make_scripted_model(folder / "model"), folder) as roles:
        roles.flags["kv_cache_tokens"] = 4096
        yield Server(roles, folder)


def without_ids(text):
    return re.sub(r'"(id|item_id|call_id|created|created_at)":("[^"]*"|\d+)', "", text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_decode_worker_killed_in_the_middle_of_a_call_changes_nothing_in_the_reply(server, path, stream):
    def reply(salt):
        body = BODIES[path] | {"stream": stream, "cache_salt": f"{path} {stream} {salt}"}
        return without_ids(server.api.http.post(path, json=body).raise_for_status().text)

    calm, failovers = reply("calm"), server.api.view()["counters"]["failovers"]
    server.order.touch()
    assert reply("killed") == calm and '"name":"write"' in calm
    assert server.api.view()["counters"]["failovers"] == failovers + 1
    server.revive()


def test_with_nowhere_to_go_anthropics_client_gets_an_error_event_and_then_a_503(server):
    flags = {"chat_template": template_file("qwen3"), "served_model_name": "tiny", "failover_timeout": 0}
    api = server.roles.router(server.decoders[0], **flags).api
    client = anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0)
    server.order.touch()
    for status in (200, 503):
        with pytest.raises(anthropic.APIStatusError) as raised:
            list(client.messages.create(model="tiny", stream=True, **BODIES["/v1/messages"]))
        body = anthropic.types.ErrorResponse.model_validate(raised.value.body)
        assert (raised.value.status_code, body.error.type) == (status, "overloaded_error")
    server.revive()
