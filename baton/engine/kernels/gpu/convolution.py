"""The convolution before a recurrence, and the record of its inputs in a sequence's frames.

Both kernels take one *kind* of channel at a time: the queries and keys, or else the values. A
program has one head of that kind.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engine.kernels import UNIT_LENGTH_EPS, RecurrentParameters
from baton.engine.kernels.gpu.frames import frame_constants, frame_of, span_of, vectors_at
from baton.engine.kernels.gpu.launch_configs import padded_dims
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kv.layout import PageLayout

_ROWS = 16
_EPS = tl.constexpr(UNIT_LENGTH_EPS)


class Convolution(NamedTuple):
    """One layer's convolution in one step."""

    qkv: torch.Tensor
    pool: torch.Tensor
    """This is the pool as floats."""
    layout: PageLayout
    layer: int
    plan: Plan[torch.Tensor]

    def run(self, weights: RecurrentParameters, unit_keys: bool) -> torch.Tensor:
        """Return the recurrence's queries, keys and values in float32. This changes no frame."""
        out = self.qkv.new_empty(self.qkv.shape, dtype=torch.float32)
        plan = self.plan
        for keys in (True, False):
            heads, places, constants = self._kind(keys)
            _convolve[(triton.cdiv(len(out), _ROWS), heads)](
                self.qkv,
                self.pool,
                plan.recurrent_rows,
                plan.recurrent_spans,
                plan.frames,
                weights.conv,
                weights.conv_bias,
                out,
                len(out),
                *places,
                CHANNELS=out.shape[1],
                UNIT=keys and unit_keys,
                ROWS=_ROWS,
                **constants,
            )
        return out

    def record(self) -> None:
        """Write the inputs and the tails of each span's last two blocks to its frames."""
        plan = self.plan
        for keys in (True, False):
            heads, places, constants = self._kind(keys)
            _record_inputs[(len(plan.recurrent_spans), heads)](
                self.qkv,
                self.pool,
                plan.recurrent_spans,
                plan.frames,
                *places,
                TAIL_ROWS=triton.next_power_of_2(constants["WIDTH"]),
                **constants,
            )

    def _kind(self, keys: bool) -> tuple[int, tuple[int, int], dict[str, int]]:
        """Return a kind's number of heads, where its tail and inputs start, and its constants."""
        layout = self.layout
        assert layout.frame
        share, place = layout.frame.share, layout.frame.place(self.layer)
        if keys:
            dim, heads, first_channel = share.key_dim, share.key_heads, 0
            tail, inputs = place.tail_keys, place.input_keys
        else:
            dim, heads = share.value_dim, share.value_heads
            first_channel = 2 * layout.kv_heads * share.key_heads * share.key_dim
            tail, inputs = place.tail_values, place.input_values
        constants = frame_constants(layout) | {
            "ROW": self.qkv.stride(0),
            "FIRST_CHANNEL": first_channel,
            "PARTS": 2 if keys else 1,
            "SHARES": layout.kv_heads,
            "SHARE_HEADS": heads,
            "DIM": dim,
            "DIMS": padded_dims(dim),
            "WIDTH": share.conv_width,
        }
        return constants["PARTS"] * layout.kv_heads * heads, (tail // dim, inputs // dim), constants


@triton.jit
def _own_head(SHARES: tl.constexpr, SHARE_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's head of a page, and its number among a token's vectors in there."""
    part = tl.program_id(1) // (SHARES * SHARE_HEADS)
    head = tl.program_id(1) % (SHARES * SHARE_HEADS)
    return head // SHARE_HEADS, part * SHARE_HEADS + head % SHARE_HEADS


@triton.jit
def _inputs(
    row_0: tl.tensor,
    share: tl.tensor,
    frame: tl.tensor,
    positions: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    tail_at: tl.tensor,
    inputs_at: tl.tensor,
    ROW: tl.constexpr,
    A_TOKEN: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load one head's inputs at these positions. Those before `start` come from `frame`."""
    dims = tl.arange(0, DIMS)[None, :]
    new = present & (positions >= start)
    old = present & (positions < start)
    rows = row_0 + positions.to(tl.int64) * ROW
    given = tl.load(rows[:, None] + dims, mask=new[:, None] & (dims < DIM), other=0.0)
    token = positions - start // PAGE_SIZE * PAGE_SIZE
    numbers = tl.where(token < 0, tail_at + (WIDTH - 1) * A_TOKEN, inputs_at) + token * A_TOKEN
    places = vectors_at(share, frame, numbers, old, DIM, PAGE_FLOATS, PAGE_STRIDE)
    kept = tl.load(places[:, None] + dims, mask=old[:, None] & (dims < DIM), other=0.0)
    return given.to(tl.float32) + kept


@triton.jit(do_not_specialize=["count", "tail_at", "inputs_at"])
def _convolve(
    qkv: tl.tensor,
    pool: tl.tensor,
    row_spans: tl.tensor,
    spans: tl.tensor,
    frames: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    tail_at: tl.int32,
    inputs_at: tl.int32,
    CHANNELS: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    ROW: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    PARTS: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FRAME_PAGES: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    span = tl.load(row_spans + rows, mask=rows < count, other=-1)
    present = span >= 0
    span = tl.maximum(span, 0)
    origin, start, _ = span_of(spans, span)
    frame = frame_of(frames, span, start // PAGE_SIZE, FRAME_PAGES)
    share, own = _own_head(SHARES, SHARE_HEADS)
    channel = FIRST_CHANNEL + tl.program_id(1) * DIM
    dims = tl.arange(0, DIMS)[None, :]

    total = tl.zeros([ROWS, DIMS], tl.float32)
    if bias is not None:
        total += tl.load(bias + channel + dims, mask=dims < DIM, other=0.0)
    for tap in tl.static_range(WIDTH):
        inputs = _inputs(
            qkv + origin * ROW + channel,
            pool + share * HEAD_FLOATS,
            frame,
            (rows - origin).to(tl.int32) - (WIDTH - 1 - tap),
            present,
            start,
            tail_at + own,
            inputs_at + own,
            ROW,
            PARTS * SHARE_HEADS,
            DIM,
            DIMS,
            WIDTH,
            PAGE_SIZE,
            PAGE_FLOATS,
            PAGE_STRIDE,
        )
        total += inputs * tl.load(
            weight + tap * CHANNELS + channel + dims, mask=dims < DIM, other=0.0
        )
    total = total / (1 + tl.exp(-tl.maximum(total, -80.0)))
    if UNIT:
        is_query = tl.program_id(1) < SHARES * SHARE_HEADS
        squares = (tl.sum(total * total, 1, keep_dims=True) + _EPS) * tl.where(is_query, DIM, 1)
        total *= tl.rsqrt(squares)
    places = out + rows.to(tl.int64)[:, None] * CHANNELS + channel + dims
    tl.store(places, total, mask=(rows < count)[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["tail_at", "inputs_at"])
def _record_inputs(
    qkv: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    frames: tl.tensor,
    tail_at: tl.int32,
    inputs_at: tl.int32,
    TAIL_ROWS: tl.constexpr,
    ROW: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    PARTS: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FRAME_PAGES: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    A_TOKEN: tl.constexpr = PARTS * SHARE_HEADS
    span = tl.program_id(0)
    origin, start, end = span_of(spans, span)
    if start < end:
        share, own = _own_head(SHARES, SHARE_HEADS)
        pool += share * HEAD_FLOATS
        row_0 = qkv + origin * ROW + FIRST_CHANNEL + tl.program_id(1) * DIM
        first_frame = frame_of(frames, span, start // PAGE_SIZE, FRAME_PAGES)
        dims = tl.arange(0, DIMS)[None, :]
        tail_rows = tl.arange(0, TAIL_ROWS)
        tokens = tl.arange(0, PAGE_SIZE)
        last = end // PAGE_SIZE
        for block in range(tl.maximum(last - 1, start // PAGE_SIZE), last + 1):
            frame = frame_of(frames, span, block, FRAME_PAGES)
            in_tail = (tail_rows < WIDTH - 1) & (block * PAGE_SIZE > start)
            tail = _inputs(
                row_0,
                pool,
                first_frame,
                block * PAGE_SIZE - (WIDTH - 1) + tail_rows,
                in_tail,
                start,
                tail_at + own,
                inputs_at + own,
                ROW,
                A_TOKEN,
                DIM,
                DIMS,
                WIDTH,
                PAGE_SIZE,
                PAGE_FLOATS,
                PAGE_STRIDE,
            )
            # The last block may write over the frame that this has just read.
            tl.debug_barrier()
            numbers = tail_at + own + tail_rows * A_TOKEN
            places = vectors_at(pool, frame, numbers, in_tail, DIM, PAGE_FLOATS, PAGE_STRIDE)
            tl.store(places[:, None] + dims, tail, mask=in_tail[:, None] & (dims < DIM))

            positions = block * PAGE_SIZE + tokens
            new = (positions >= start) & (positions < end)
            written = new[:, None] & (dims < DIM)
            given = tl.load(row_0 + positions.to(tl.int64)[:, None] * ROW + dims, mask=written)
            numbers = inputs_at + own + tokens * A_TOKEN
            places = vectors_at(pool, frame, numbers, new, DIM, PAGE_FLOATS, PAGE_STRIDE)
            tl.store(places[:, None] + dims, given.to(tl.float32), mask=written)
