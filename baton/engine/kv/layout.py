"""The shape of a page, and which of a model's layers share one.

page                                   one piece on the wire
└─ KV head                             one checksum; a rank can take whole heads
   └─ slot                             one layer's
      ├─ keys    [token][dim]          or [dim][token] where the kernels want them transposed
      └─ values  [token][dim]

With latent attention there is one head, and a layer has only keys, by token: a latent and then a
rotary key. The latent is also the value. With sparse attention, the indexers' keys follow as
[indexer][token][dim], padded to whole layers, so they are moved, verified and cached with the
latents.

A sequence has one page table for each group of layers, so that window layers can let go of old
pages while the others keep theirs. All pages are of one size. With two full layers (F) and five
window layers (W):

    table 0: F F      table 1: W W      table 2: W W      table 3: W and a spare slot

Window layers may have more and smaller heads than the full ones. Their pages are then cut into more
slots, and a layer takes several in a row, which may go on in the next table.

Recurrent state lies in pages of the same size, as `recurrent.py` says.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch

from baton.engine.kv.recurrent import FRAMES, FrameLayout
from baton.engine.loading.config import IndexKeys, Kv, Latents, ModelConfig, Recurrence, State
from baton.engine.quantization.packed import FP8
from baton.protocol.errors import StartupError
from baton.protocol.prefix import blocks_for
from baton.protocol.ranks import Shard

_Kind = TypeVar("_Kind", bound=State)


class Place(NamedTuple):
    """Where one of the model's layers keeps its KV.

    Of the rank's KV heads of this layer, number h lies in head h // `heads` of a page. With
    n = `layer` + h % `heads`, it has slot n % `slots` of the pages of table `table` + n // `slots`.
    """

    table: int
    layer: int
    """This is the layer's first slot within a page of that table."""
    window: int
    """The window is 0 for full attention."""
    head_dim: int
    slots: int
    """Each head of a page has this many slots of that size."""
    heads: int = 1
    """The layer has this many KV heads for each head of a page."""


@dataclass(frozen=True)
class PageLayout:
    """The shape of one rank's pages, and where each of the model's layers is kept in them."""

    kv_heads: int
    layers: int
    """One page holds this many slots of `head_dim`."""
    page_size: int
    head_dim: int
    """This is the size of the full layers' heads, or of the window layers' if all are such."""
    dtype: torch.dtype
    """This is the model's dtype, which the pages have too unless they are `fp8`."""
    keys_transposed: bool
    full_tables: int = 1
    window_tables: int = 0
    """These come after the full tables."""
    window: int = 0
    """In a window layer, the query at position p sees positions p - window + 1 to p."""
    places: Mapping[int, Place] = field(default_factory=dict, compare=False)
    """This has each layer that keeps KV. If it is empty, the layers fill the tables in turn."""
    latent: int = 0
    """With latent attention, this many of a key's dimensions are also its value."""
    indexers: int = 0
    index_dim: int = 0
    top_k: int = 0
    """With sparse attention, a query sees at most this many tokens."""
    group: int = field(default=1, compare=False)
    """This many query heads go with each head of a page. It shapes the kernels' work only."""
    fp8: bool = False
    frame: FrameLayout | None = None
    """A model with recurrent layers keeps their state in frames of this shape."""

    @property
    def stored_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.dtype

    @property
    def kv_dtype(self) -> str:
        return str(self.dtype).removeprefix("torch.") + " with KV in fp8" * self.fp8

    def holding(self, layers: Mapping[int, Kv]) -> "PageLayout":
        """Divide these layers into tables. All window layers must be alike, and all others."""
        page_heads = min(kv.heads for kv in layers.values())
        full = [layer for layer, kv in layers.items() if not kv.window]
        windowed = [layer for layer, kv in layers.items() if kv.window]
        groups = [(layers[group[0]], group) for group in (full, windowed) if group]
        # A page holds all of the kind that takes less room, or all layers if there is one kind.
        width = min(len(group) * kv.heads // page_heads * kv.dim for kv, group in groups)
        whole_slots = math.lcm(*(kv.dim for kv, _ in groups))
        width = -(-width // whole_slots) * whole_slots

        places = {}
        tables = {False: 0, True: 0}
        for kv, group in groups:
            heads, slots = kv.heads // page_heads, width // kv.dim
            for index, layer in enumerate(group):
                table, slot = divmod(tables[False] * slots + index * heads, slots)
                places[layer] = Place(table, slot, kv.window, kv.dim, slots, heads)
            tables[bool(kv.window)] = -(-len(group) * heads // slots)
        head_dim = groups[0][0].dim
        return replace(
            self,
            layers=width // head_dim,
            head_dim=head_dim,
            full_tables=tables[False],
            window_tables=tables[True],
            window=groups[-1][0].window,
            places=places,
        )

    @property
    def name(self) -> str:
        """A description that two workers compare, to learn whether their pages are alike."""
        words = ["keys-by-dim" if self.keys_transposed else "keys-by-token"]
        if self.latent:
            words = [f"latents={self.latent}+{self.head_dim - self.latent}"]
        if self.indexers:
            words.append(f"index-keys={self.indexers}x{self.index_dim}")
        if self.window_tables:
            tables = f"{self.full_tables}+{self.window_tables}"
            words.append(f"tables={tables} layers={self.layers} window={self.window}")
        if self.frame:
            words.append(f"frame={self.frame.snapshot_pages}/{self.frame.pages}")
        return " ".join(words)

    @property
    def tables(self) -> int:
        return self.full_tables + self.window_tables

    @property
    def frame_pages(self) -> int:
        """How many pages a sequence's recurrent state takes."""
        return FRAMES * self.frame.pages if self.frame else 0

    @property
    def spare_slots(self) -> dict[int, int]:
        """Map each table that its layers do not fill to the first unused slot of its pages."""
        last_of_kind = {bool(place.window): place for place in self.places.values()}
        spare = {}
        for place in last_of_kind.values():
            further, slot = divmod(place.layer + place.heads, place.slots)
            if slot:
                spare[place.table + further] = slot
        return spare

    def place(self, layer: int) -> Place:
        """Find a layer's KV, by the model's own number for it."""
        if self.places:
            return self.places[layer]
        table, slot = divmod(layer, self.layers)
        window = self.window if table >= self.full_tables else 0
        return Place(table, slot, window, self.head_dim, self.layers)

    def of_table(self, table: int) -> "PageLayout":
        """The layout by which to view one table's pages, whose slots may be of another size."""
        return self._of_window_tables if table >= self.full_tables else self

    @cached_property
    def _of_window_tables(self) -> "PageLayout":
        for place in self.places.values():
            if place.head_dim != self.head_dim:
                return replace(self, layers=place.slots, head_dim=place.head_dim)
        return self

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """A page's shape: (KV heads, slots, keys and values, tokens, dimensions)."""
        index_layers = -(-self.indexers * self.index_dim // self.head_dim)
        layers = self.layers + index_layers
        return (self.kv_heads, layers, 1 if self.latent else 2, self.page_size, self.head_dim)

    @property
    def page_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.stored_dtype.itemsize

    def pages_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.page_size)

    def view(self, pool: torch.Tensor) -> torch.Tensor:
        return pool.view(len(pool), *self.shape)

    def keys(self, pool: torch.Tensor) -> torch.Tensor:
        """View the pool's keys as [page, head, slot, token, dim], however they are stored."""
        stored = self.view(pool)[:, :, : self.layers, 0]
        if not self.keys_transposed:
            return stored
        return stored.view(*stored.shape[:3], self.head_dim, self.page_size).transpose(-1, -2)

    def values(self, pool: torch.Tensor) -> torch.Tensor:
        return self.keys(pool)[..., : self.latent] if self.latent else self.view(pool)[:, :, :, 1]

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
    """Lay out the pages of each of `tp_size` ranks, from what the model's layers declare.

    A window that covers the whole context in use counts as no window.
    """
    if tp_size not in config.tp_sizes:
        raise StartupError(
            f"a tensor-parallel size of {tp_size} does not divide this model's {config.heads} heads and "
            f"{config.kv_heads} KV heads; choose one of {', '.join(map(str, config.tp_sizes))}"
        )
    kv_heads = len(Shard(0, tp_size).part(config.kv_heads))
    layout = PageLayout(kv_heads, config.layers, page_size, config.head_dim, dtype, keys_transposed)
    layout = replace(layout, group=config.heads // tp_size // kv_heads, fp8=fp8)
    if kv := _declared(config, Kv):
        layout = layout.holding(_without_idle_window(kv, context))
    if latents := list(_declared(config, Latents).values()):
        layout = replace(layout, keys_transposed=False, latent=latents[0].rank)
    if keys := list(_declared(config, IndexKeys).values()):
        top_k = min(keys[0].top_k, context)
        layout = replace(layout, indexers=len(keys), index_dim=keys[0].dim, top_k=top_k)
    head_bytes = layout.page_bytes // kv_heads
    if head_bytes % 8:  # A page's checksum takes 8 bytes at a time.
        raise StartupError(f"--block-size {page_size} is too small for FP8 pages; use 4 or more")
    if recurrent := _declared(config, Recurrence):
        whole = next(iter(recurrent.values()))
        frame = FrameLayout.fitting(whole, list(recurrent), config.kv_heads, page_size, head_bytes)
        layout = replace(layout, frame=frame)
    return layout


def _declared(config: ModelConfig, kind: type[_Kind]) -> dict[int, _Kind]:
    """Map each layer that keeps state of this kind to its declaration."""
    states = ((layer, state) for layer in range(config.layers) for state in config.state_of(layer))
    return {layer: state for layer, state in states if isinstance(state, kind)}


def _without_idle_window(layers: dict[int, Kv], context: int) -> dict[int, Kv]:
    """Drop a window that hides nothing, if its layers can then share pages with the others."""
    plain = {layer: replace(kv, window=0) for layer, kv in layers.items()}
    hides_tokens = any(0 < kv.window < context for kv in layers.values())
    return layers if hides_tokens or len(set(plain.values())) > 1 else plain
