"""One step's work as flat arrays, which is all that a kernel knows about requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]


class BufferLease(NamedTuple):
    """What a span may use on the device under HiSparse, where its pages are on the host."""

    buffer: int = 0
    number: int = 0
    """This changes when the buffer passes to another sequence, or its sequence to other pages."""
    scratch: int = 0
    """The span's first row of scratch. `scratch_rows` says how many it has."""


NO_LEASES: Indices = np.zeros((0, len(BufferLease._fields)), np.int32)
NO_FRAMES: Indices = np.zeros((0, 0, 0), np.int32)


def scratch_rows(start: int, tokens: int, top_k: int) -> int:
    """How many rows of scratch a span needs under HiSparse.

    They hold one layer's latents that the span attends to. Those of its first token are in the
    buffer instead.
    """
    return min(start + tokens, (tokens - 1) * top_k)


class Batch(NamedTuple):
    """Spans laid end to end, one row a token.

    Span i owns rows `row_starts[i]:row_starts[i + 1]` and the pages
    `pages[page_starts[i]:page_starts[i + 1]]`.
    """

    tokens: Indices
    """An entry `~row`, which is negative, stands for that row's token in the last sampling.

    So a step can be launched before the host has the tokens of the step before it.
    """
    positions: Indices
    slot_mapping: Indices
    """[rows, tables]: where each row's KV goes, as page * page_size + offset."""
    row_starts: Indices
    page_starts: Indices
    pages: Indices
    """The spans' page tables end to end, as [blocks, tables]."""
    logit_rows: Indices
    """The numbers of the rows whose logits are wanted."""
    leases: Indices
    """A `BufferLease` for each span under HiSparse, and otherwise no rows."""
    frames: Indices = NO_FRAMES
    """[spans, 2, pages]: each span's frames (`kv/recurrent.py`), if the model has a recurrence."""


def lay_out(
    tokens: Indices,
    starts: Indices,
    lengths: Indices,
    logit_counts: Indices,
    page_tables: Sequence[Indices],
    leases: Indices,
    page_size: int,
    frames: Sequence[Indices] = (),
) -> Batch:
    """Make a batch from its tokens, and from arrays that have an entry for each span."""
    row_starts = _offsets(lengths)
    page_starts = _offsets(np.fromiter(map(len, page_tables), np.int32, len(page_tables)))
    pages = np.concatenate(page_tables, dtype=np.int32).reshape(page_starts[-1], -1)
    pages = np.ascontiguousarray(pages)

    rows = np.arange(len(tokens), dtype=np.int32)
    positions = rows + (starts - row_starts[:-1]).repeat(lengths)
    blocks, offsets = np.divmod(positions, page_size)
    slots = pages[page_starts[:-1].repeat(lengths) + blocks] * page_size + offsets[:, None]
    with_logits = rows[rows >= (row_starts[1:] - logit_counts).repeat(lengths)]
    stacked = np.array(frames, np.int32) if len(frames) else NO_FRAMES
    return Batch(
        tokens, positions, slots, row_starts, page_starts, pages, with_logits, leases, stacked
    )


@dataclass
class Span:
    """One span by itself, for running a model by hand. The scheduler makes arrays instead."""

    tokens: list[int]
    start: int
    """The first token's position. `pages` already has the KV of earlier ones that it sees."""
    pages: Indices
    """[blocks, tables]: each table's page for the tokens from block * page_size on.

    With one table, the array may be flat. In a window table, a block wholly before the first
    token's window may name any page, whatever that holds.
    """
    logit_rows: int
    """For how many of the tokens, counted from the end, the step returns logits."""
    lease: BufferLease | None = None
    frames: Indices | None = None
    """[2, pages]: where a model with recurrent layers keeps their state."""


def make_batch(spans: Sequence[Span], page_size: int) -> Batch:
    leases = [span.lease for span in spans if span.lease]
    return lay_out(
        tokens=np.array([token for span in spans for token in span.tokens], np.int32),
        starts=np.array([span.start for span in spans], np.int32),
        lengths=np.array([len(span.tokens) for span in spans], np.int32),
        logit_counts=np.array([span.logit_rows for span in spans], np.int32),
        page_tables=[span.pages for span in spans],
        leases=np.array(leases, np.int32) if leases else NO_LEASES,
        page_size=page_size,
        frames=[span.frames for span in spans if span.frames is not None],
    )


def _offsets(lengths: Indices) -> Indices:
    """Where each of several things starts when they lie end to end, then where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets
