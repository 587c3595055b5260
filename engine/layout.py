"""The shape of a page.

page                                   one piece on the wire
└─ KV head                             one checksum; a narrower worker can take whole heads
   └─ layer
      ├─ keys    [token][dim]          or [dim][token] where the kernels want them transposed
      └─ values  [token][dim]
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class PageLayout:
    kv_heads: int
    layers: int
    page_size: int
    head_dim: int
    dtype: torch.dtype
    keys_transposed: bool

    @property
    def name(self) -> str:
        return "keys-by-dim" if self.keys_transposed else "keys-by-token"

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        return (self.kv_heads, self.layers, 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def keys(self, pool: torch.Tensor) -> torch.Tensor:
        """A view of the pool's keys as [page, head, layer, token, dim], however they are stored."""
        stored = pool[:, :, :, 0]
        if not self.keys_transposed:
            return stored
        return stored.view(*stored.shape[:3], self.head_dim, self.page_size).transpose(-1, -2)

    def values(self, pool: torch.Tensor) -> torch.Tensor:
        return pool[:, :, :, 1]
