"""Page checksums at the speed of memory. `Kernels.checksums` defines the sum."""

from typing import Any

import numpy as np

from engine.kernels.cpu.target import entry_point


@entry_point
def checksum(words: Any, pages: Any, sums: Any) -> None:
    """Fill sums[len(pages), heads] from the pool as [pages, heads, 64-bit words]."""
    half, low, stride = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(0x9E3779B97F4A7C15)
    for index in range(len(pages)):
        for head in range(words.shape[1]):
            piece = words[pages[index], head]
            total = key = np.uint64(0)
            for i in range(len(piece)):
                key += stride
                keyed = piece[i] ^ key
                total += (keyed & low) * (keyed >> half) + (piece[i] << half | piece[i] >> half)
            sums[index, head] = total
