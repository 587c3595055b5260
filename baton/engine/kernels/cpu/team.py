"""The threads that run a program. Helpers sleep between steps, so an idle worker uses no core."""

import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.cores import CoreShare
from baton.engine.kernels.cpu import attention, panel_attention, panel_matmul, sparse
from baton.engine.kernels.cpu.packed import unpacking
from baton.engine.kernels.cpu.program import COUNTERS, run_program
from baton.engine.runner.batch import Batch

_LONG_STEP_TOKENS = 32
"""In a step of more tokens than this, operations are cut finer, to even out the threads and to hand
a borrowed core back sooner.
"""


class Team:
    """Owns the helper threads and every thread's scratch. The caller of `run` is thread 0."""

    def __init__(
        self,
        share: CoreShare,
        like: NDArray[Any],
        geometry: attention.Geometry,
        tables: sparse.Sparse,
        least_scratch: int = 0,
    ) -> None:
        self._share = share
        self._constants = (like, geometry, tables)
        self._floats = max(
            least_scratch,
            attention.scratch_floats(geometry),
            sparse.scratch_floats(geometry, tables),
            panel_attention.scratch_floats(geometry),
            panel_matmul.SCRATCH_FLOATS,
            unpacking.SCRATCH_FLOATS,
        )
        self._scratch = self._new_scratch()
        self._helpers: list[SimpleQueue[tuple[Any, ...]]] = []

    def run(self, program: NDArray[Any], batch: Batch, pool: NDArray[Any]) -> None:
        threads = self._share.threads()
        parts = threads
        if threads > 1 and len(batch.tokens) > _LONG_STEP_TOKENS:
            parts *= 3
        # Counters are new at each step, so a helper that wakes late finds its step done and touches
        # nothing.
        counters = np.zeros(COUNTERS, np.int64)
        share = self._share
        job = (program, batch, pool, *self._constants, counters, parts, share.board, share.cores)
        while len(self._helpers) < threads - 1:
            self._helpers.append(SimpleQueue())
            arguments = (self._helpers[-1], len(self._helpers), self._new_scratch())
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
        for jobs in self._helpers[: threads - 1]:
            jobs.put(job)
        run_program(*job, 0, self._scratch)

    def _new_scratch(self) -> NDArray[np.float32]:
        # NumPy's own allocation would not start on a cache line.
        return torch.zeros(self._floats).numpy()


def _help(jobs: SimpleQueue[Any], thread: int, scratch: NDArray[np.float32]) -> None:
    while True:
        run_program(*jobs.get(), thread, scratch)  # type: ignore[call-arg]
