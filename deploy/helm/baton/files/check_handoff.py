"""`helm test`: send a prompt that no cache holds, and show that its KV went from a prefill to a decode worker."""

import argparse
import json
import os
import random
import sys
import time
import urllib.error
import urllib.request
from functools import partial

PROMPT_TOKENS = 512
"""Well above what decode computes itself."""


class NotYet(Exception):
    pass


class Router:
    def __init__(self, url):
        key = os.environ.get("BATON_API_KEY", "").split(",")[0].strip()
        self._url = url
        self._headers = {"content-type": "application/json"} | (
            {"authorization": f"Bearer {key}"} if key else {}
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path, body=None):
        request = urllib.request.Request(
            self._url + path, body and json.dumps(body).encode(), self._headers
        )
        try:
            with self._opener.open(request, timeout=120) as reply:
                return json.load(reply), reply.headers
        except urllib.error.HTTPError as error:
            said = f"{path} answered {error.code}: {error.read().decode(errors='replace')}"
            raise (
                NotYet(said) if error.code in (429, 503) else SystemExit(f"FAILED: {said}")
            ) from None
        except OSError as error:
            raise NotYet(f"cannot reach {self._url}: {error}") from None

    def workers(self):
        return {worker["id"]: worker for worker in self.call("/cluster")[0]["workers"]}


def until_it_works(attempt, seconds):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except NotYet as reason:
            if time.monotonic() >= deadline:
                sys.exit(f"FAILED: {reason}")
        time.sleep(0.5)


def complete(router, name):
    """Ask the model of this name, or with no name the first."""
    models = router.call("/v1/models")[0]["data"]
    model = next((model for model in models if name in (None, model["id"])), None)
    if model is None:
        raise NotYet(f"no worker serves {name or 'a model'}")
    prompt = [
        random.randrange(10, 250) for _ in range(min(PROMPT_TOKENS, model["max_model_len"] - 4))
    ]
    body = {"model": model["id"], "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
    reply, headers = router.call("/v1/completions", body)
    if reply["usage"]["completion_tokens"] != 4:
        sys.exit(f"FAILED: 4 tokens were asked for, but the reply is {reply}")
    return headers["x-baton-prefill"], headers["x-baton-decode"]


def hand_off(router, name, wait):
    before = router.workers()
    if not any(pair["ready"] for worker in before.values() for pair in worker["pairs"]):
        states = {name: [worker["state"], worker["error"]] for name, worker in before.items()}
        raise NotYet(f"no prefill worker is paired with a decode worker: {json.dumps(states)}")
    prefill, decode = complete(router, name)
    if prefill == "local":
        raise NotYet(f"{decode} computed the prompt itself")

    def received(workers):
        return workers[decode]["counters"]["kv_bytes_received"] if decode in workers else 0

    def counted():
        after = router.workers()
        if (moved := received(after) - received(before)) <= 0:
            raise NotYet(f"{decode} counts no KV from {prefill}")
        return (
            f"{moved} bytes of KV reached {decode} from {prefill}, by {after[decode]['transport']}"
        )

    return until_it_works(counted, min(wait, 10))  # /cluster may be a second old


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--no-prefill-workers", action="store_true", help="only ask for a reply")
    parser.add_argument("--model", action="append", default=[], help="a model to check")
    parser.add_argument(
        "--model-without-prefill", action="append", default=[], help="one to ask only for a reply"
    )
    parser.add_argument(
        "--wait", type=float, default=240, help="seconds; `helm test` itself gives up after 300"
    )
    given = parser.parse_args()
    router = Router(given.url)
    handing_off, alone = given.model, given.model_without_prefill
    if not handing_off and not alone:
        (alone if given.no_prefill_workers else handing_off).append(None)
    for name in handing_off:
        print(f"OK: {until_it_works(partial(hand_off, router, name, given.wait), given.wait)}")
    for name in alone:
        _, decode = until_it_works(partial(complete, router, name), given.wait)
        print(f"OK: {decode} answered, with no hand-off to check")


if __name__ == "__main__":
    main()
