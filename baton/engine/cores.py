"""How workers on one machine share its cores.

The busy workers split them evenly, so an idle worker holds none.
"""

import mmap
import os

import numpy as np
import psutil

from baton.engine import cgroups


def usable_cores() -> int:
    """Count the physical cores that this process's affinity mask and container quota allow."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min([cores, *cgroups.core_quotas()])


class CoreShare:
    """Owns one worker's byte on the board, which says whether the worker is busy.

    The board is a file that all workers on the machine map. Without one, the worker has all cores
    to itself.
    """

    def __init__(self, cores: int, board_fd: int | None = None, place: int = 0) -> None:
        self.cores = cores
        if board_fd is None:
            self.board = np.zeros(1, np.uint8)
            self._place = 0
        else:
            self.board = np.frombuffer(mmap.mmap(board_fd, 0), np.uint8)
            self._place = place
        self.set_busy(False)

    def set_busy(self, busy: bool) -> None:
        self.board[self._place] = busy

    def threads(self) -> int:
        busy_workers = max(1, int(np.count_nonzero(self.board)))
        return max(1, self.cores // busy_workers)
