"""The shape of a page, and which of a model's layers share one.

page                                   one piece on the wire
└─ KV head                             one checksum; a rank can take whole heads
   └─ layer
      ├─ keys    [token][dim]          or [dim][token] where the kernels want them transposed
      └─ values  [token][dim]

With latent attention there is one head, and a layer has only keys, by token: a latent and then a
rotary key. The latent is also the value. With sparse attention, the indexers' keys follow as
[indexer][token][dim], padded to whole layers, so they are moved, verified and cached with the
latents.

A sequence has one page table for each group of layers, so that window layers can let go of old
pages while the others keep theirs. All pages are of one size. With two full layers (F) and five
window layers (W):

    table 0: F F      table 1: W W      table 2: W W      table 3: W and a spare layer
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from baton.engine.loading.config import ModelConfig
from baton.engine.quantization.packed import FP8
from baton.protocol.errors import StartupError
from baton.protocol.prefix import blocks_for
from baton.protocol.ranks import Shard, valid_tp_sizes


class Place(NamedTuple):
    """Where one of the model's layers keeps its KV."""

    table: int
    layer: int
    """This is the layer's number within a page of that table."""
    window: int
    """The window is 0 for full attention."""


@dataclass(frozen=True)
class PageLayout:
    """The shape of one rank's pages, and where each of the model's layers is kept in them."""

    kv_heads: int
    layers: int
    """One page holds this many layers."""
    page_size: int
    head_dim: int
    dtype: torch.dtype
    """This is the model's dtype, which the pages have too unless they are `fp8`."""
    keys_transposed: bool
    full_tables: int = 1
    window_tables: int = 0
    """These come after the full tables."""
    window: int = 0
    """In a window layer, the query at position p sees positions p - window + 1 to p."""
    order: tuple[int, ...] = ()
    """Each of the model's layers has the entry table * layers + its layer in the page.

    This is empty if the layers fill the tables in turn.
    """
    latent: int = 0
    """With latent attention, this many of a key's dimensions are also its value."""
    indexers: int = 0
    index_dim: int = 0
    top_k: int = 0
    """With sparse attention, a query sees at most this many tokens."""
    group: int = field(default=1, compare=False)
    """This many query heads read each KV head. It shapes the kernels' work, but not the pages."""
    fp8: bool = False

    @property
    def stored_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.dtype

    @property
    def kv_dtype(self) -> str:
        return str(self.dtype).removeprefix("torch.") + " with KV in fp8" * self.fp8

    def with_window(self, window: int, windowed: Sequence[bool]) -> "PageLayout":
        """Divide the layers into tables. `windowed` marks the layers that have the window."""
        sliding = sum(windowed)
        full = len(windowed) - sliding
        # A page holds as many layers as there are of the rarer kind, or all if there is one kind.
        layers = min(full, sliding) or len(windowed)
        full_tables = -(-full // layers)
        window_tables = -(-sliding // layers)
        order = []
        for layer, has_window in enumerate(windowed):
            first = full_tables * layers if has_window else 0
            order.append(first + windowed[:layer].count(has_window))
        return replace(
            self,
            layers=layers,
            full_tables=full_tables,
            window_tables=window_tables,
            window=window if sliding else 0,
            order=tuple(order) if full and sliding else (),
        )

    @property
    def name(self) -> str:
        """A description that two workers compare, to learn whether their pages are alike."""
        keys = "keys-by-dim" if self.keys_transposed else "keys-by-token"
        if self.latent:
            keys = f"latents={self.latent}+{self.head_dim - self.latent}"
        if self.indexers:
            keys += f" index-keys={self.indexers}x{self.index_dim}"
        if not self.window_tables:
            return keys
        tables = f"{self.full_tables}+{self.window_tables}"
        return f"{keys} tables={tables} layers={self.layers} window={self.window}"

    @property
    def tables(self) -> int:
        return self.full_tables + self.window_tables

    @property
    def spare_slots(self) -> dict[int, int]:
        """Map each table that its layers do not fill to the first unused layer of its pages."""
        tables = [slot // self.layers for slot in self.order]
        return {table: tables.count(table) for table in tables if tables.count(table) < self.layers}

    def place(self, layer: int) -> Place:
        table, within = divmod(self.order[layer] if self.order else layer, self.layers)
        return Place(table, within, self.window if table >= self.full_tables else 0)

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """A page's shape: (KV heads, layers, keys and values, tokens, dimensions)."""
        index_layers = -(-self.indexers * self.index_dim // self.head_dim)
        layers = self.layers + index_layers
        return (self.kv_heads, layers, 1 if self.latent else 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.stored_dtype.itemsize

    def pages_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.page_size)

    def keys(self, pool: torch.Tensor) -> torch.Tensor:
        """View the pool's keys as [page, head, layer, token, dim], however they are stored."""
        stored = pool[:, :, : self.layers, 0]
        if not self.keys_transposed:
            return stored
        return stored.view(*stored.shape[:3], self.head_dim, self.page_size).transpose(-1, -2)

    def values(self, pool: torch.Tensor) -> torch.Tensor:
        return self.keys(pool)[..., : self.latent] if self.latent else pool[:, :, :, 1]

    def index_keys(self, pool: torch.Tensor) -> torch.Tensor:
        """View the pool's index keys as [page, indexer, token, dim]."""
        shape = torch.Size((self.indexers, self.page_size, self.index_dim))
        return pool[:, 0, self.layers :].flatten(1)[:, : shape.numel()].view(len(pool), *shape)


def layout_for(
    config: ModelConfig,
    context: int,
    page_size: int,
    dtype: torch.dtype,
    keys_transposed: bool,
    tp_size: int = 1,
    fp8: bool = False,
) -> PageLayout:
    """Lay out the pages of each of `tp_size` ranks.

    A window that covers the whole context in use counts as no window.
    """
    tp_sizes = valid_tp_sizes(config.heads, config.kv_heads)
    if tp_size not in tp_sizes:
        raise StartupError(
            f"a tensor-parallel size of {tp_size} does not divide this model's {config.heads} heads and "
            f"{config.kv_heads} KV heads; choose one of {', '.join(map(str, tp_sizes))}"
        )
    kv_heads = len(Shard(0, tp_size).part(config.kv_heads))
    layout = PageLayout(kv_heads, config.layers, page_size, config.head_dim, dtype, keys_transposed)
    layout = replace(layout, group=config.heads // tp_size // kv_heads, fp8=fp8)
    if config.latent:
        layout = replace(layout, keys_transposed=False, latent=config.latent.rank)
    if indexer := config.indexer:
        top_k = min(indexer.top_k, context)
        layout = replace(layout, indexers=len(indexer.layers), index_dim=indexer.dim, top_k=top_k)
    has_window = config.window < context
    windowed = [has_window and layer in config.window_layers for layer in range(config.layers)]
    layout = layout.with_window(config.window, windowed)
    if layout.page_bytes // kv_heads % 8:  # A page's checksum takes 8 bytes at a time.
        raise StartupError(f"--block-size {page_size} is too small for FP8 pages; use 4 or more")
    return layout
