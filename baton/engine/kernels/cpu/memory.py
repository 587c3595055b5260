"""Memory for the CPU kernels.

It is aligned, in huge pages where the system offers them, and untouched until used.
"""

import ctypes
import mmap
from contextlib import suppress

import torch

from baton.engine.kernels import ShareMemory

_BLOCK_BYTES = 16 << 20
_HUGE_PAGE_BYTES = 2 << 20
_ALIGNMENT = 256
"""Each tensor has this much slack too, since a tile may read whole vectors past its end."""
_libc = ctypes.CDLL(None)


class Arena:
    """Owns large anonymous mappings, and cuts tensors out of them.

    The mappings use huge pages, since streaming weights through 4 KB pages would cost a TLB miss
    for each. Tensors start as zeros, and their memory lasts at least as long as the arena.
    """

    def __init__(self, share: ShareMemory | None = None) -> None:
        """With `share`, each tensor must have its final contents before the next one is taken."""
        self._share = share
        self._blocks: list[torch.Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._is_open = False

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        reserved = (size // _ALIGNMENT + 2) * _ALIGNMENT
        if reserved > len(self._rest):
            self.end_block()
            self._rest = _new_block(max(reserved, _BLOCK_BYTES))
            self._blocks.append(self._rest)
        taken = self._rest[:size]
        self._rest = self._rest[reserved:]
        self._is_open = True
        return taken.view(dtype)

    def end_block(self) -> None:
        """Take no more from the last mapping, and have what was taken of it shared."""
        if self._is_open:
            block = self._blocks[-1]
            used = len(block) - len(self._rest)
            _give_back(block, used)
            if self._share:
                self._share(block.data_ptr(), used)
        self._rest = self._rest[:0]
        self._is_open = False


def _give_back(block: torch.Tensor, used: int) -> None:
    """Free the rest of the last huge page in use, which is half of one on average."""
    first = -(-used // mmap.PAGESIZE) * mmap.PAGESIZE
    if first < len(block):
        rest = ctypes.c_void_p(block.data_ptr() + first), ctypes.c_size_t(len(block) - first)
        _libc.madvise(*rest, mmap.MADV_DONTNEED)


def _new_block(size: int) -> torch.Tensor:
    """Map memory that starts on a huge page, and has a small page of slack after its end."""
    length = size + _HUGE_PAGE_BYTES + 2 * mmap.PAGESIZE
    mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE_BYTES
    with suppress(AttributeError, OSError):
        # A last huge page would be mostly empty.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return whole[start : start + size]
