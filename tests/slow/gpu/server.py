"""`baton serve --device cuda`, on a real card if torch sees one and otherwise on the simulated one."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import baton
from tests.slow.gpu.card.streams import GPUS as SIMULATED_GPUS
from tests.slow.gpu.events import EventLog
from tests.support.api import Api, wait_for

SIMULATED = not torch.cuda.device_count()
GPUS = SIMULATED_GPUS if SIMULATED else torch.cuda.device_count()

_HERE = Path(__file__).parent
_FLAGS = {
    "device": "cuda",
    "dtype": "float32",
    "transport": "shm",
    "threads": 1,
    "kv_cache_tokens": 512,
    "max_model_len": 128,
    "max_num_batched_tokens": 32,  # so that prompts go in chunks
    "max_num_seqs": 2,
    "local_prefill_tokens": 0,
    # The interpreter is slow, and holds a worker's loop while it runs.
    "peer_timeout": 600,
    "handoff_timeout": 600,
    "step_timeout": 600,
    "cache_read_timeout": 600,
}


class Server:
    def __init__(self, url, log):
        self.api = Api(url)
        self.log = log
        self._ranks = self._rank_pids()

    @contextmanager
    def scene(self):
        """Yield the log of the requests made within, and afterwards check what must hold of any such traffic."""
        log, received = self.log.from_now(), self.api.total("kv_bytes_received")
        try:
            yield log
            wait_for(lambda: self.api.total("kv_bytes_received") > received, "decode to report a hand-off's bytes")
            self.api.assert_clean()
        finally:
            assert self.log.events("fault") == []  # a fault explains any other failure
        assert self._rank_pids() == self._ranks, "a worker was restarted"
        assert (self.api.total("handoffs_failed"), self.api.total("checksum_failures")) == (0, 0)
        for pid in self._ranks["prefill-0"]:
            assert log.events("launch", pid=pid), "a rank of prefill launched no Triton kernel"
        for pid in self._ranks["decode-0"]:
            assert log.events("replay", pid=pid), "a rank of decode replayed no graph"
        assert log.events("compile") == [], "a kernel was not compiled at the start"
        assert log.events("wait", thread="MainThread") == [], "an event loop waited for the device"

    @contextmanager
    def holding(self, worker):
        """Within this, none of a worker's edits and transfers ends on the simulated card."""
        switch = self.log.path.with_name(f"hold-{worker}")
        switch.touch()
        try:
            yield
        finally:
            switch.unlink()

    def _rank_pids(self):
        return {worker["id"]: worker["rank_pids"] or [worker["pid"]] for worker in self.api.view()["workers"]}


@contextmanager
def serve(model, folder, simulated=SIMULATED, dry=False, **flags):
    """One worker of each role. `startup/sitecustomize.py` prepares each of the processes.

    With `dry`, rank 0's steps on the simulated card run no kernel, and always sample token 0.
    """
    log = EventLog(folder / "events.jsonl")
    paths = [_HERE / "startup", _HERE.parents[2], os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "OMP_NUM_THREADS": "1",
        "TEST_GPU_EVENTS": str(log.path),
        "TEST_GPU_SIMULATED": str(int(simulated)),
        "TEST_GPU_DRY": str(int(dry)),
    }
    cluster = baton.Cluster(model, **_FLAGS | flags)
    with mock.patch.dict(os.environ, variables):
        cluster.start()
    try:
        yield Server(cluster.url, log)
    finally:
        cluster.stop()
