"""A batch as the tables that the kernels' grids run over, and their way to the device."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.upload import upload
from baton.engine.kv.layout import PageLayout
from baton.engine.kv.recurrent import FRAMES
from baton.engine.runner.batch import Batch, BufferLease, Indices, scratch_rows
from baton.protocol.errors import StartupError

PAD_SLOT = -1
"""A row with this in its `slot_mapping` is only padding: it writes no KV, and attends to none."""
SHORT_SPAN = 64
"""A span of at most this many tokens is planned as splits, and a longer one as tiles."""
SPLIT_STEP = 128
"""A split's length is a multiple of this, except for a sequence's last split."""
SCORED_ROWS = 512
"""An indexer scores this many rows at a time, which bounds the memory that their scores take."""
EXPANDED_KEYS = 8192
"""Latent prefill makes this many keys and values at a time, which bounds their memory."""

_SCORING_TILE = 64
"""This many rows share one read of their index keys. It divides `SCORED_ROWS`."""
_SPARSE_SPLIT_STEP = 64
"""With this step, four rows of 2048 keys get about one split per multiprocessor of an H100."""
_LONGEST_GRID = 65_535
"""CUDA allows this many programs along a grid's second axis."""
_ALIGNMENT = 4
"""Each table starts at a multiple of this many int32s.

Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes.
"""
_NO_TABLE: Indices = np.zeros((0, 0), np.int32)
_Table = TypeVar("_Table")


class Plan(NamedTuple, Generic[_Table]):
    """One step's attention metadata: a `Batch`, and its work cut into pieces for the kernels.

    In a batch of short spans, the number of rows and of logit rows fixes every shape but that of
    `pages`, and every launch. So one CUDA graph serves any mix of short spans.
    """

    tokens: _Table
    positions: _Table
    slots: _Table
    """Its shape is [rows, tables]."""
    logit_rows: _Table
    tiles: _Table
    """Long spans are cut into tiles.

    Each is (first row, rows, first position, end key, index into `pages`). Padding has no keys.
    With latents, the index is into `long_pages`.
    """
    long_pages: _Table
    """With latents, these are the pages of the long spans' contexts, end to end."""
    decodes: _Table
    """Each row of a short span has (row, first result, results), with a result for each split."""
    splits: _Table
    """Short spans are cut into bundles of a few rows, and each bundle's context into splits.

    Empty splits fill the table. Each has these columns:

    0. the bundle's first row
    1. its number of rows
    2. the first row's position
    3. the first key
    4. the end key
    5. the sequence's index into `pages`
    6. the place of the first row's result
    7. how far apart the results of neighbouring rows are
    """
    window_decodes: _Table
    window_splits: _Table
    """These two are `decodes` and `splits` for window layers, and cover only the window."""
    chosen_decodes: _Table
    chosen_splits: _Table
    """These two are `decodes` and `splits` for sparse attention.

    There, every row is a sequence made of its top-k indices, which start at `row * top_k`.
    """
    choosers: _Table
    """Each row of a sparse model has these columns:

    0. the length of its context, which is 0 for a padding row
    1. its sequence's index into `pages`
    2. its HiSparse buffer
    3. its number within its span
    4. its span's first row of scratch
    5. whether that scratch is indexed by position, and not by claim
    """
    scorings: _Table
    """An indexer's work on each `SCORED_ROWS` rows is cut into pieces.

    Each is (first row, rows, first key, end key, index into `pages`). Empty ones fill the table.
    """
    recurrent_rows: _Table
    """With recurrent layers, this has each row's span, or -1 for padding."""
    recurrent_spans: _Table
    """Each span has (first row, rows, first position). Empty ones fill the table."""
    frames: _Table
    """Its shape is [spans, 2, pages], with as many spans as the table before."""
    pages: _Table
    """Its shape is [blocks, tables]."""


class Tiling(NamedTuple):
    """The most rows of one span that an attention kernel's program takes."""

    tile_rows: int
    bundle_rows: int


class _Runs(NamedTuple):
    """Tiles or bundles: runs of consecutive rows of one span. Each array has an entry a run."""

    first_rows: Indices
    counts: Indices
    first_positions: Indices
    ends: Indices
    """A run's last row sees the keys before this position. For padding it is 0."""
    page_starts: Indices


def position_table_shape(limits: StepLimits) -> tuple[int, int]:
    """Return the shape of sparse attention's int32 scratch, which has a column for each position.

    It holds the indexer's scores for a group of rows, and later a map for each device buffer.
    """
    return max(limits.sequences, min(limits.tokens, SCORED_ROWS)), limits.context


class Planner:
    """Owns the device buffer that each step's `Plan` is uploaded to, in one copy.

    Tables of the same shapes land at the same addresses, which CUDA graphs rely on.
    """

    def __init__(
        self, device: torch.device, layout: PageLayout, limits: StepLimits, tiling: Tiling
    ) -> None:
        self.page_tables = layout.tables
        self._tiling = tiling
        self._window = layout.window
        self._top_k = layout.top_k
        self._layout = layout
        self._most_spans = limits.sequences
        processors = 1
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        # Each multiprocessor gets several programs, so that stragglers do not leave the card idle.
        self._spare_splits = max(1, 8 * processors // layout.kv_heads)
        self._require_small_grids(limits)
        rows = limits.tokens
        # A row has 3 numbers and its slots, then twice a decode's 3 and a split's 8.
        tables = (25 + layout.tables) * rows + 16 * self._spare_splits
        tables += len(Plan._fields) * _ALIGNMENT
        if layout.top_k:
            # A row has one more decode and split, and 6 numbers in `choosers`.
            tables += 17 * rows + 8 * self._spare_splits
            groups = rows // SCORED_ROWS + 1
            tables += 5 * groups * (SCORED_ROWS + self._spare_splits)
        if layout.frame:
            tables += rows + limits.sequences * (3 + layout.frame_pages)
        pages = (limits.sequences * layout.pages_for(limits.context) + 2) * layout.tables
        if layout.latent:
            long_spans = min(limits.sequences, rows // (SHORT_SPAN + 1))
            tables += long_spans * layout.pages_for(limits.context)
        self._buffer = torch.zeros(tables + pages, dtype=torch.int32, device=device)

    def upload(self, batch: Batch) -> Plan[torch.Tensor]:
        """Plan `batch` and copy the plan to the device, where it lasts until the next call.

        Its `pages` is flat, and runs on to the end of the buffer.
        """
        plan = self._plan(batch)
        aligned_sizes = [table.size + -table.size % _ALIGNMENT for table in plan]
        starts = np.cumsum([0, *aligned_sizes]).tolist()
        packed = np.zeros(starts[-1], np.int32)
        views = []
        for start, table in zip(starts, plan, strict=False):
            packed[start : start + table.size] = table.ravel()
            views.append(self._buffer[start : start + table.size].view(table.shape))
        upload(packed, self._buffer)
        return Plan(*views)._replace(pages=self._buffer[starts[-2] :])

    def _require_small_grids(self, limits: StepLimits) -> None:
        """Each row of a short span, or under sparse attention each row, may have its own split."""
        rows = limits.tokens if self._top_k else min(limits.tokens, limits.sequences * SHORT_SPAN)
        most = _LONGEST_GRID - self._spare_splits
        if rows > most:
            raise StartupError(
                f"a step of {rows} tokens is more than CUDA can launch attention for; "
                f"lower --max-num-batched-tokens to {most} or less"
            )

    def _plan(self, batch: Batch) -> Plan[Indices]:
        short = np.diff(batch.row_starts) <= SHORT_SPAN
        tiles, long_pages = self._tiles(batch, np.flatnonzero(~short))
        spans = np.flatnonzero(short)
        bundles = _runs(batch, spans, batch.page_starts[spans], self._tiling.bundle_rows)
        whole = self._splits(bundles, np.zeros_like(bundles.ends))
        windowed = whole[0][:0], whole[1][:0]
        if self._window:
            begins = np.maximum(bundles.first_positions + 1 - self._window, 0)
            windowed = self._splits(bundles, begins)
        sparse = self._sparse(batch) if self._top_k else (_NO_TABLE,) * 4
        by_row = batch.tokens, batch.positions, batch.slot_mapping, batch.logit_rows
        recurrent = self._recurrent(batch) if self._layout.frame else (_NO_TABLE,) * 3
        return Plan(*by_row, tiles, long_pages, *whole, *windowed, *sparse, *recurrent, batch.pages)

    def _recurrent(self, batch: Batch) -> tuple[Indices, Indices, Indices]:
        """Return the `Plan`'s three tables from `recurrent_rows` on. Padding has no frames."""
        assert self._layout.frame
        real, rows = len(batch.frames), len(batch.tokens)
        firsts, counts = batch.row_starts[:real], np.diff(batch.row_starts[: real + 1])
        row_spans = np.full(rows, -1, np.int32)
        row_spans[: batch.row_starts[real]] = np.arange(real).repeat(counts)
        spans = np.zeros((min(rows, self._most_spans), 3), np.int32)
        frames = np.zeros((len(spans), FRAMES, self._layout.frame.pages), np.int32)
        if real:
            spans[:real] = np.stack([firsts, counts, batch.positions[firsts]], axis=1)
            frames[:real] = batch.frames
        return row_spans, spans, frames

    def _sparse(self, batch: Batch) -> tuple[Indices, Indices, Indices, Indices]:
        """Return the `Plan`'s four tables from `chosen_decodes` to `scorings`."""
        rows = np.arange(len(batch.tokens), dtype=np.int32)
        firsts = batch.row_starts[:-1]
        counts = np.diff(batch.row_starts)
        span = np.repeat(np.arange(len(counts)), counts)
        lengths = np.where(batch.slot_mapping[:, 0] == PAD_SLOT, 0, batch.positions + 1)
        page_starts = batch.page_starts[span]
        leases = batch.leases if len(batch.leases) else np.tile(BufferLease(), (len(counts), 1))
        buffer, _, scratch = leases[span].T
        by_position = np.zeros_like(counts)
        for index in np.flatnonzero(counts > 1):
            start = int(batch.positions[firsts[index]])
            tokens = int(counts[index])
            by_position[index] = scratch_rows(start, tokens, self._top_k) == start + tokens
        within = rows - firsts[span]
        columns = [lengths, page_starts, buffer, within, scratch, by_position[span]]
        choosers = np.stack(columns, axis=1, dtype=np.int32)
        seen = np.minimum(lengths, self._top_k)
        alone = _Runs(rows, np.ones_like(rows), seen - 1, seen, rows * self._top_k)
        decodes, splits = self._splits(alone, np.zeros_like(seen), _SPARSE_SPLIT_STEP)
        return decodes, splits, choosers, self._scorings(firsts, lengths, page_starts)

    def _scorings(self, span_starts: Indices, lengths: Indices, page_starts: Indices) -> Indices:
        """Cut each tile's keys so that the pieces of a group have about as many scores each."""
        rows = len(lengths)
        firsts = np.union1d(span_starts, np.arange(0, rows, _SCORING_TILE))
        counts = np.diff(firsts, append=rows)
        ends = lengths[firsts + counts - 1]
        ends[ends <= self._top_k] = 0  # So short a context is kept whole, and needs no scores.
        groups = -(-rows // SCORED_ROWS)
        scorings = np.zeros((groups, min(rows, SCORED_ROWS) + self._spare_splits, 5), np.int32)
        for group, pieces in enumerate(scorings):
            in_group = firsts // SCORED_ROWS == group
            first = firsts[in_group]
            count = counts[in_group]
            keys = ends[in_group]
            scores = (count * keys).sum()
            sizes = (scores // (count * self._spare_splits * SPLIT_STEP) + 1) * SPLIT_STEP
            tile, begin, end = _cut(keys, sizes)
            columns = [first[tile], count[tile], begin, end, page_starts[first[tile]]]
            pieces[: len(tile)] = np.stack(columns, axis=1)
        return scorings

    def _tiles(self, batch: Batch, spans: NDArray[np.intp]) -> tuple[Indices, Indices]:
        """Return the `Plan`'s `tiles` and `long_pages` for the spans of these numbers."""
        if not len(spans):
            return _NO_TABLE, _NO_TABLE
        page_starts = batch.page_starts[spans]
        long_pages = _NO_TABLE
        if self._layout.latent:
            page_starts, long_pages = self._contexts(batch, spans)
        runs = _runs(batch, spans, page_starts, self._tiling.tile_rows)
        # The tiles with the most keys go first, so that the card does not end up waiting for one.
        tiles = np.stack(runs, axis=1, dtype=np.int32)[np.argsort(-runs.ends)]
        return tiles, long_pages

    def _contexts(self, batch: Batch, spans: NDArray[np.intp]) -> tuple[Indices, Indices]:
        """Lay the pages that these spans see end to end. Return where each begins, and them all."""
        last_rows = batch.row_starts[spans + 1] - 1
        real = batch.slot_mapping[last_rows, 0] != PAD_SLOT
        counts = np.where(real, batch.positions[last_rows] // self._layout.page_size + 1, 1)
        span, block, _ = _cut(counts, 1)
        # Padding may have no page table. It gets page 0, so that warm-up reaches every kernel.
        entries = np.where(real[span], batch.page_starts[spans[span]] + block, 0)
        return np.cumsum(counts) - counts, np.where(real[span], batch.pages[entries, 0], 0)

    def _splits(
        self, bundles: _Runs, begins: Indices, step: int = SPLIT_STEP
    ) -> tuple[Indices, Indices]:
        """Return a table of decodes and one of their splits, for the keys from `begins` on.

        All contexts are cut to one length, so that a long sequence among short ones gets its share
        of the card.
        """
        lengths = bundles.ends - begins
        size = (int(lengths.sum()) // (self._spare_splits * step) + 1) * step
        split_counts = -(-lengths // size)
        result_counts = split_counts * bundles.counts
        first_results = np.cumsum(result_counts) - result_counts

        bundle, within, _ = _cut(bundles.counts, 1)
        columns = [
            bundles.first_rows[bundle] + within,
            first_results[bundle] + within * split_counts[bundle],
            split_counts[bundle],
        ]
        decodes = np.stack(columns, axis=1, dtype=np.int32)

        bundle, begin, end = _cut(lengths, size)
        columns = [
            bundles.first_rows[bundle],
            bundles.counts[bundle],
            bundles.first_positions[bundle],
            begins[bundle] + begin,
            begins[bundle] + end,
            bundles.page_starts[bundle],
            first_results[bundle] + begin // size,
            split_counts[bundle],
        ]
        splits = np.zeros((len(decodes) + self._spare_splits, len(columns)), np.int32)
        splits[: len(bundle)] = np.stack(columns, axis=1)
        return decodes, splits


def _runs(batch: Batch, spans: NDArray[np.intp], page_starts: Indices, most_rows: int) -> _Runs:
    """Cut the spans of these numbers into runs of at most `most_rows` rows."""
    starts = batch.row_starts[spans]
    owner, begin, end = _cut(batch.row_starts[spans + 1] - starts, most_rows)
    first_rows = starts[owner] + begin
    counts = end - begin
    real = batch.slot_mapping[first_rows, 0] != PAD_SLOT
    positions = np.where(real, batch.positions[first_rows], 0)
    ends = np.where(real, positions + counts, 0)
    return _Runs(first_rows, counts, positions, ends, page_starts[owner])


def _cut(lengths: Indices, size: int | Indices) -> tuple[Indices, Indices, Indices]:
    """Cut each length into pieces of at most `size`.

    For each piece, return which length it is of, where it begins and where it ends.
    """
    counts = -(-lengths // size)
    owner = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)
    sizes = np.broadcast_to(size, lengths.shape)[owner]
    begin = (np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]) * sizes
    return owner, begin, np.minimum(begin + sizes, lengths[owner])
