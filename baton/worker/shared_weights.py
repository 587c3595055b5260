"""One read-only copy of a model's weights for all CPU workers on a host.

Each worker loads for itself, a block of memory at a time. It then looks for a shared segment with
the very same bytes, and makes one if there is none. The segment takes the block's place:

    segment    the block's bytes │ a page with the time, and with their hash, which is written last

So no worker waits for another or writes to another's memory, and weights that differ in any way are
never mixed up. A segment ends with the last worker that uses it.
"""

import ctypes
import logging
import mmap
import os
import time
from contextlib import suppress

import xxhash

from baton.transport.movers import MoverError, segment

log = logging.getLogger(__name__)

_MADV_COLLAPSE = 25
_libc = ctypes.CDLL(None)


class WeightSharing:
    """A `ShareMemory` that keeps the weights private if the system will not share them."""

    def __init__(self) -> None:
        self._has_failed = False

    def __call__(self, address: int, size: int) -> None:
        if self._has_failed:
            return
        try:
            _share(address, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
        except MoverError as error:
            self._has_failed = True
            log.warning("this worker keeps its own copy of the weights: %s", error)


def _share(address: int, size: int) -> None:
    segment.ipc_namespace()  # This raises where there are no such segments.
    block = memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
    label = b"baton weights " + xxhash.xxh3_128_digest(block)
    twins = _labelled(label, size)
    if not twins:
        own = segment.create(size + mmap.PAGESIZE)
        own.memory[:size] = block
        own.memory[-8:] = time.monotonic_ns().to_bytes(8)
        own.memory[size : size + len(label)] = label
        # Another worker may have done the same meanwhile. The later of the two sees both.
        twins = _labelled(label, size) | {own.id: own.memory}
    earliest = min(twins, key=lambda each: bytes(twins[each][-8:]))
    segment.attach_over(earliest, address)
    # From Linux 6.1 on, this gives shared memory huge pages too. Elsewhere it fails, at no harm.
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_COLLAPSE)


def _labelled(label: bytes, size: int) -> dict[int, memoryview]:
    """Attach this user's segments that have the label, which keeps them from ending."""
    found = {}
    for segment_id, user in segment.of_size(size + mmap.PAGESIZE).items():
        if user == os.geteuid():
            with suppress(MoverError):  # It may have ended just now.
                memory = segment.attach(segment_id, size + mmap.PAGESIZE)
                if memory[size : size + len(label)] == label:
                    found[segment_id] = memory
    return found
