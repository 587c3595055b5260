"""Pages that leave a decode worker's GPU: to prefill, to another decode worker, and to disk."""

import os
import signal

import pytest

from tests.slow.gpu.server import serve
from tests.support.api import wait_for
from tests.support.checkpoints import assert_matches_transformers, random_prompt

pytestmark = pytest.mark.slow

PAGE = 16
PROMPT = random_prompt(PAGE - 2)


@pytest.mark.parametrize("transport", ["cuda-ipc", "shm", "zmq"])
def test_a_reply_goes_back_to_prefill(tiny, tmp_path, transport):
    with serve(tiny, tmp_path, transport=transport) as server, server.scene():
        turn = PROMPT + server.api.complete(PROMPT, max_tokens=4, cache_salt="chat").ids + random_prompt(3)
        result = server.api.complete(turn, max_tokens=2, cache_salt="chat")
        assert_matches_transformers(tiny, turn, result)
        wait_for(lambda: server.api.total("tokens_from_peer") == result.cached_tokens == PAGE, "the read's count")


def test_a_stream_migrates_and_its_pages_come_back_from_disk(tiny, tmp_path):
    prompt = random_prompt(PAGE + 3)
    flags = {"prefill": 0, "disk_cache_dir": tmp_path / "cache", "drain_timeout": 600}
    with serve(tiny, tmp_path, decode=2, **flags) as server:
        with server.api.stream(prompt, max_tokens=24, cache_salt="kept") as stream:
            source = stream.read(1).headers["x-baton-decode"]
            os.kill(server.api.worker(source)["pid"], signal.SIGTERM)
            assert_matches_transformers(tiny, prompt, reply := stream.read())
        assert server.api.total("migrations_in") == 1
        wait_for(lambda: len(list(tmp_path.glob("cache/*/*/*/*/" + "?" * 64))) == 2, "the pages to be written")
    turn = prompt + reply.ids
    with serve(tiny, tmp_path, **flags) as server:
        result = server.api.complete(turn, max_tokens=2, cache_salt="kept")
        assert_matches_transformers(tiny, turn, result)
        assert result.cached_tokens == 2 * PAGE
        assert server.log.events("fault") == []
