"""Shared memory that cannot be left behind.

A System V segment is marked for removal as soon as it is made. Linux still lets the same user's
other processes attach it, and frees it when the last of them ends, however that ends. It has no
file, so the size of /dev/shm does not limit it.
"""

import ctypes
import os
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

from baton.transport.movers import MoverError

_IPC_PRIVATE = 0
_IPC_RMID = 0
_SHM_NORESERVE = 0o10000
_SHM_RDONLY = 0o10000
_SHM_REMAP = 0o40000
_OWNER_ONLY = 0o600

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = ctypes.c_ssize_t


@dataclass(frozen=True)
class Segment:
    """A segment that this process made. Another process attaches it by its `id`."""

    id: int
    memory: memoryview


def ipc_namespace() -> str:
    """Return a name that two processes share exactly if they see the same segments."""
    if sys.platform != "linux":
        raise MoverError("it needs Linux")
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot_id + os.readlink("/proc/self/ns/ipc")
    except OSError as error:
        raise MoverError(f"cannot read {error.filename}") from None


def create(size: int) -> Segment:
    segment_id = _libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), _OWNER_ONLY | _SHM_NORESERVE)
    if segment_id < 0:
        cure = "see the sysctls kernel.shmmax and kernel.shmall"
        raise MoverError(f"cannot share {size} bytes ({_cause()}); {cure}")
    try:
        return Segment(segment_id, _map(segment_id, size, 0))
    finally:
        _libc.shmctl(segment_id, _IPC_RMID, None)


def attach(segment_id: int, size: int, writable: bool = False) -> memoryview:
    """Map another process's segment until nothing refers to the result."""
    if segment_id not in of_size(size):
        raise MoverError("the sender's shared memory is not to be found here")
    if writable:
        return _map(segment_id, size, 0)
    return _map(segment_id, size, _SHM_RDONLY).toreadonly()


def of_size(size: int) -> dict[int, int]:
    """Map the id of each segment of this size to the id of the user who made it."""
    try:
        rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    except OSError as error:
        raise MoverError(f"cannot read {error.filename}") from None
    # A row's columns are key, shmid, perms, size, cpid, lpid, nattch, uid, gid, cuid and more.
    return {int(row[1]): int(row[9]) for row in rows if row[3] == str(size)}


def attach_over(segment_id: int, address: int) -> None:
    """Put a segment, read-only, in the place of the memory at `address`, until that is unmapped."""
    if _libc.shmat(segment_id, ctypes.c_void_p(address), _SHM_RDONLY | _SHM_REMAP) == -1:
        raise MoverError(f"cannot map shared memory ({_cause()})")


def _map(segment_id: int, size: int, flags: int) -> memoryview:
    address = _libc.shmat(segment_id, None, flags)
    if address == -1:
        cure = "both workers must run as one user"
        raise MoverError(f"cannot map shared memory ({_cause()}); {cure}")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.shmdt, ctypes.c_void_p(address))
    return memoryview(memory).cast("B")


def _cause() -> str:
    return os.strerror(ctypes.get_errno())
