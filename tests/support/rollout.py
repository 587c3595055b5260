"""Real workers rolled to other weights, one at a time, under load and behind two routers."""

import itertools
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support.api import wait_for
from tests.support.checkpoints import make_checkpoint, random_prompt
from tests.support.roles import Roles

NAMES = ("decode-0", "prefill-0", "decode-1", "prefill-1")
_PROMPTS = [random_prompt(length) for length in (20, 45, 70, 130)]
_TOKENS = 60


@dataclass
class Reply:
    weights: str | None
    """This is "old" or "new" if all of the tokens are that model's, and None if the request failed or they are not."""
    longest_wait: float


def roll_under_load(folder, clients=6):
    models = {name: make_checkpoint(folder / name, seed=seed) for seed, name in enumerate(("old", "new"))}
    with Roles(models["old"], folder, print_logs=False) as roles:
        roles.flags |= {"served_model_name": "tiny", "kv_cache_tokens": 4096}
        alone = {name: roles.worker(f"decode-{name}", model) for name, model in models.items()}
        answers = {}
        for name, worker in alone.items():
            router = roles.router(worker)
            answers |= {tuple(router.api.complete(each, max_tokens=_TOKENS).ids): name for each in _PROMPTS}
            router.kill()
            worker.kill()
        assert len(answers) == 2 * len(_PROMPTS)

        # A stream outlasts the drain, so it must move within its version, or be finished by the last worker.
        roles.flags |= {"step_seconds": 0.01, "drain_timeout": 0.1}
        workers = [roles.worker(name) for name in NAMES]
        apis = [roles.router(*workers).api for _ in range(2)]
        done = threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            loads = [pool.submit(_ask_until, done, apis[each % 2], answers) for each in range(clients)]
            try:
                for worker in workers:
                    time.sleep(1)
                    worker.signal(signal.SIGTERM)
                    assert worker.exit_code() == 0
                    roles.worker(worker.name, models["new"], port=worker.port)
                    for api in apis:
                        _wait_for_new(api, worker)
                time.sleep(1)
            finally:
                done.set()
        for api in apis:
            api.wait_ready(*NAMES)
            api.assert_clean()
        return [reply for load in loads for reply in load.result()]


def _wait_for_new(api, old):
    wait_for(lambda: (api.worker(old.name) or {"pid": old.pid})["pid"] != old.pid, f"a new {old.name}")


def _ask_until(done, api, answers):
    replies = []
    prompts = itertools.cycle(_PROMPTS)
    while not done.is_set():
        prompt = next(prompts)
        times, ids = [time.monotonic()], []
        body = api.body(prompt, stream=True, max_tokens=_TOKENS, model="tiny")
        with api.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    times.append(time.monotonic())
                    ids += json.loads(line[6:]).get("choices", [{"token_ids": []}])[0]["token_ids"]
        waits = [after - before for before, after in itertools.pairwise(times)]
        replies.append(Reply(answers.get(tuple(ids)), max(waits, default=0)))
    return replies
