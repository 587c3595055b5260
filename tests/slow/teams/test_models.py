"""Several models behind one router, and a roll to other weights, on real processes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from baton.cli.status import describe
from tests.support import faults
from tests.support.api import Scrape, wait_for
from tests.support.checkpoints import make_checkpoint, random_prompt
from tests.support.published import template_file
from tests.support.rollout import roll_under_load

HELLO = [{"role": "user", "content": "Hi"}]


def prompt_of(api, **body):
    tokens = api.http.post("/tokenize", json={"messages": HELLO} | body).json()["tokens"]
    return api.http.post("/detokenize", json={"tokens": tokens} | body).json()["prompt"]


def test_one_router_serves_each_model_under_its_workers_names_and_flags(roles, tmp_path):
    other = make_checkpoint(tmp_path / "other", seed=1)
    flags = {"served_model_name": "big,large", "chat_template": template_file("inkling"), "tool_call_parser": "glm47"}
    workers = [roles.worker("decode-big", other, **flags), roles.worker("decode-small", served_model_name="small")]
    api = roles.router(*workers).api
    assert [each["id"] for each in api.http.get("/v1/models").json()["data"]] == ["big", "large", "small"]
    for asked, name, worker in [("small",) * 3, ("large", "large", "big"), (None, "big", "big")]:
        reply = api.post([5, 6], model=asked)
        assert (reply.json()["model"], reply.headers["x-baton-decode"]) == (name, f"decode-{worker}")
    assert "<|im_start|>" in prompt_of(api, model="small") and "<|message_model|>" in prompt_of(api, model="big")
    # Without its worker's parser, this template's calls would be unreadable, and the request refused.
    chat = {"model": "big", "messages": HELLO, "tools": [{"function": {"name": "f"}}], "max_tokens": 1}
    assert api.http.post("/v1/chat/completions", json=chat).status_code == 200
    unknown = api.post([5], model="huge")
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    assert Scrape(api.url).one("model_workers", model="small", role="decode") == 1
    assert "big,large at " in describe(api.view())

    assert roles.router(*workers, default_model="small").api.post([5]).json()["model"] == "small"
    # A router's flags hold for all of its workers, whose models are then versions of one.
    api = roles.router(*workers, served_model_name="one", chat_template="{{ messages[0].content }}!").api
    # Of two idle workers the quicker one answers, so each is ended in turn to hear from the other.
    left = {worker.name: worker for worker in workers}
    while left:
        api.wait_ready(*left)
        assert prompt_of(api) == "Hi!"
        left.pop(api.complete([5], model="one").headers["x-baton-decode"]).kill()


def test_a_prefill_worker_with_equal_weights_but_another_name_or_template_is_refused_by_name(roles):
    unlike = {"name": {"served_model_name": "other"}, "template": {"chat_template": "{{ messages }}"}}
    workers = [roles.worker("decode-0"), *(roles.worker(f"prefill-{field}", **each) for field, each in unlike.items())]
    for order in (workers, workers[::-1]):
        api = roles.router(*order, ready=False).api
        for field in unlike:
            assert f"its {field} is" in api.wait_state(f"prefill-{field}", "incompatible")["error"]


def test_no_request_fails_while_the_last_worker_of_a_version_drains(roles, tmp_path):
    roles.flags |= {"served_model_name": "tiny", "drain_timeout": 0}
    old = roles.worker("decode-old", step_seconds=0.02)
    new = roles.worker("decode-new", make_checkpoint(tmp_path / "new", seed=1), chat_template="{{ messages }}")
    api = roles.router(old, new).api
    prompt = random_prompt(20)
    with api.stream(prompt, max_tokens=100) as first, api.stream(prompt, max_tokens=100) as second:
        (stream,) = (each for each in (first, second) if each.result.headers["x-baton-decode"] == "decode-old")
        old.signal(signal.SIGTERM)
        api.wait_state("decode-old", "draining")
        assert {api.complete(prompt).headers["x-baton-decode"] for _ in range(4)} == {"decode-new"}
        assert (stream.read().error, len(stream.result.ids)) == (None, 100)
    assert old.exit_code() == 0


def test_a_request_that_waits_for_a_restart_is_tokenized_anew_by_the_version_that_comes(roles):
    roles.flags["served_model_name"] = "tiny"
    old = roles.worker("decode-0")
    api = roles.router(old).api
    old.kill()
    wait_for(lambda: not api.view()["workers"])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(api.http.post, "/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1})
        wait_for(lambda: api.view()["in_flight"])
        roles.worker("decode-0", port=old.port, chat_template="{{ messages[0].content }}!")
        assert waiting.result().json()["usage"]["prompt_tokens"] == len("Hi!")


def test_a_roll_to_other_weights_fails_no_request_and_mixes_no_reply(tmp_path):
    assert {reply.weights for reply in roll_under_load(tmp_path)} == {"old", "new"}


def test_a_router_is_healthy_only_once_it_has_loaded_a_tokenizer(roles, tmp_path):
    (plan := tmp_path / "plan").touch()
    api = roles.router(roles.worker("decode-0"), fault=partial(faults.hold_the_tokenizer, plan)).api
    assert "tokenizer is being loaded" in api.http.get("/health").text
    plan.unlink()
    wait_for(lambda: api.http.get("/health").status_code == 200, "the router to be healthy")
