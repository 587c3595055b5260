"""Backing a CPU pool's memory before a hand-off writes to it.

A pool costs nothing until it is used. But a virtual machine can take 20 ms to back one chunk's
pages, and a copy that met them cold would hold up every stream for that long. Decode takes its
pages well before their bytes come.
"""

import ctypes
import mmap
import threading
import time
from queue import SimpleQueue

_POPULATE_WRITE = 23
"""Linux 5.14's advice to fault memory in as a write would.

It changes no byte, so it may safely race with anything.
"""
DISK_LEAD_BYTES = 64 << 20
"""Pages from disk come as soon as they are taken, so with a disk tier this much is kept ready."""
_STRETCH_BYTES = 2 << 20
_RESTS = 3
"""A rest is this many times as long as the stretch before it, so no step feels two stretches."""


class FirstTouch:
    """Owns a thread that faults the pool's memory in, a little at a time."""

    def __init__(self, address: int, page_bytes: int, lead: int = 0, pool_pages: int = 0) -> None:
        """It keeps `lead` bytes backed beyond the pages in use, within a pool of `pool_pages`."""
        self._address = address
        self._page_bytes = page_bytes
        self._lead = lead
        self._pool_bytes = pool_pages * page_bytes
        self._ends: SimpleQueue[int] = SimpleQueue()
        threading.Thread(target=self._touch, name="first touch", daemon=True).start()
        self.reach(0)

    def reach(self, pages: int) -> None:
        """Have the memory of the pool's first `pages` backed soon."""
        used = pages * self._page_bytes
        self._ends.put(self._address + max(used, min(used + self._lead, self._pool_bytes)))

    def _touch(self) -> None:
        advise = ctypes.CDLL(None).madvise
        at = self._address - self._address % mmap.PAGESIZE
        while True:
            end = self._ends.get()
            while at < end:
                size = min(_STRETCH_BYTES, end - at + -end % mmap.PAGESIZE)
                started = time.monotonic()
                # If this fails, the copy will fault the memory in.
                advise(ctypes.c_void_p(at), ctypes.c_size_t(size), _POPULATE_WRITE)
                at += size
                time.sleep(_RESTS * (time.monotonic() - started))
