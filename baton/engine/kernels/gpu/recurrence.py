"""`Kernels.recur` in the chunked form, whose algebra is in `cpu/recurrence.py`.

A program takes some columns of one value head's matrix through a span, block by block, and keeps
them in registers. Keys and decays serve several programs, so a later kernel records those.
"""

import torch
import triton
import triton.language as tl

from baton.engine.kernels import RecurrentParameters
from baton.engine.kernels.gpu.convolution import Convolution
from baton.engine.kernels.gpu.frames import (
    as_floats,
    frame_constants,
    frame_of,
    span_of,
    vectors_at,
)
from baton.engine.kernels.gpu.launch_configs import padded_dims
from baton.engine.kernels.gpu.plan import Plan
from baton.engine.kv.layout import PageLayout

_COLUMNS = 32
"""With this many of a matrix's columns in a program, one long prompt nearly fills a large card."""


def recur(
    qkv: torch.Tensor,
    steps: torch.Tensor,
    betas: torch.Tensor | None,
    weights: RecurrentParameters,
    pool: torch.Tensor,
    layout: PageLayout,
    layer: int,
    plan: Plan[torch.Tensor],
) -> torch.Tensor:
    assert layout.frame
    share, place = layout.frame.share, layout.frame.place(layer)
    pool = as_floats(pool)
    convolution = Convolution(qkv, pool, layout, layer, plan)
    convolved = convolution.run(weights, unit_keys=betas is not None)

    heads, spans = steps.shape[1], len(plan.recurrent_spans)
    # No program writes a padding row.
    out = qkv.new_zeros((len(qkv), heads * share.value_dim))
    decays = convolved.new_empty((len(qkv), heads))
    tables = (pool, plan.recurrent_spans, plan.frames, convolved, decays)
    places = (place.keys // share.key_dim, place.decays)
    constants = frame_constants(layout) | {
        "SHARES": layout.kv_heads,
        "KEY_HEADS": share.key_heads,
        "VALUE_HEADS": share.value_heads,
        "KEY_DIM": share.key_dim,
        "KEY_DIMS": padded_dims(share.key_dim),
        "CHANNELS": qkv.shape[1],
    }
    _recur[(spans, heads, triton.cdiv(share.value_dim, _COLUMNS))](
        *tables,
        steps,
        betas,
        weights.rate,
        weights.step_bias,
        weights.skip,
        out,
        *places,
        place.matrices // share.value_dim,
        place.updates // share.value_dim,
        STEPS_ROW=steps.stride(0),
        BETAS_ROW=0 if betas is None else betas.stride(0),
        VALUE_DIM=share.value_dim,
        COLUMNS=_COLUMNS,
        TOKENS=padded_dims(layout.page_size),
        # Sums are float32 either way, and TF32 is at least as precise as a 16-bit model's rows.
        PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32",
        num_warps=8,
        num_stages=1,
        **constants,
    )
    _record_keys[(spans, heads)](*tables, *places, **constants)
    convolution.record()
    return out


@triton.jit
def _solved(
    updates: tl.tensor, overlaps: tl.tensor, first: tl.tensor, end: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """Take from each new token's update what the earlier ones add: a triangular system's solution.

    `overlaps[j, t]` is how much of update j token t sees.
    """
    tokens = tl.arange(0, TOKENS)
    for token in range(first, end):
        seen = tl.sum(tl.where(tokens[None, :] == token, overlaps, 0.0), 1)
        updates -= tl.where(
            tokens[:, None] == token, tl.sum(seen[:, None] * updates, 0)[None, :], 0.0
        )
    return updates


@triton.jit(do_not_specialize=["keys_at", "decays_at", "matrices_at", "updates_at"])
def _recur(
    pool: tl.tensor,
    spans: tl.tensor,
    frames: tl.tensor,
    convolved: tl.tensor,
    decays: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    keys_at: tl.int32,
    decays_at: tl.int32,
    matrices_at: tl.int32,
    updates_at: tl.int32,
    STEPS_ROW: tl.constexpr,
    BETAS_ROW: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    PRECISION: tl.constexpr,
    SHARES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FRAME_PAGES: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    ALL_KEYS: tl.constexpr = SHARES * KEY_HEADS * KEY_DIM
    ALL_HEADS: tl.constexpr = SHARES * VALUE_HEADS
    span, head = tl.program_id(0), tl.program_id(1)
    origin, start, end = span_of(spans, span)
    if start < end:
        key_head = head // (VALUE_HEADS // KEY_HEADS)
        own = head % VALUE_HEADS
        pool += head // VALUE_HEADS * HEAD_FLOATS
        tokens = tl.arange(0, TOKENS)
        dims = tl.arange(0, KEY_DIMS)
        columns = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
        matrix_rows = matrices_at + own * KEY_DIM + dims
        in_matrix = in_key[:, None] & in_value

        frame = frame_of(frames, span, start // PAGE_SIZE, FRAME_PAGES)
        places = vectors_at(pool, frame, matrix_rows, in_key, VALUE_DIM, PAGE_FLOATS, PAGE_STRIDE)
        matrix = tl.load(places[:, None] + columns, mask=in_matrix, other=0.0)
        for block in range(start // PAGE_SIZE, (end - 1) // PAGE_SIZE + 1):
            frame = frame_of(frames, span, block, FRAME_PAGES)
            first = tl.maximum(start - block * PAGE_SIZE, 0)
            stop = tl.minimum(end - block * PAGE_SIZE, PAGE_SIZE)
            old, new = tokens < first, (tokens >= first) & (tokens < stop)
            rows = origin + block * PAGE_SIZE + tokens
            given = convolved + rows[:, None] * CHANNELS

            # The tokens before the span are in the records, and the others in the step's rows.
            new_keys = new[:, None] & in_key[None, :]
            at = given + key_head * KEY_DIM + dims[None, :]
            queries = tl.load(at, mask=new_keys, other=0.0)
            keys = tl.load(at + ALL_KEYS, mask=new_keys, other=0.0)
            numbers = keys_at + key_head % KEY_HEADS * PAGE_SIZE + tokens
            recorded = vectors_at(pool, frame, numbers, old, KEY_DIM, PAGE_FLOATS, PAGE_STRIDE)
            keys += tl.load(
                recorded[:, None] + dims[None, :], mask=old[:, None] & in_key[None, :], other=0.0
            )
            new_values = new[:, None] & in_value
            values = tl.load(
                given + 2 * ALL_KEYS + head * VALUE_DIM + columns, mask=new_values, other=0.0
            )

            step = tl.load(steps + rows * STEPS_ROW + head, mask=new, other=0.0).to(tl.float32)
            step = _softplus(step + tl.load(step_biases + head))
            numbers = decays_at + own * PAGE_SIZE + tokens
            recorded = vectors_at(pool, frame, numbers, old, 1, PAGE_FLOATS, PAGE_STRIDE)
            earlier = tl.load(recorded, mask=old, other=0.0)
            so_far = tl.sum(tl.where(tokens == first - 1, earlier, 0.0), 0)
            decay = so_far - tl.load(rates + head) * tl.cumsum(tl.where(new, step, 0.0), 0)
            decay = tl.where(old, earlier, decay)
            tl.store(decays + rows * ALL_HEADS + head, decay, mask=new & (tl.program_id(2) == 0))
            # Entry [t, j] is the decay from token j to token t.
            between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))

            numbers = updates_at + own * PAGE_SIZE + tokens
            records = vectors_at(
                pool, frame, numbers, tokens < stop, VALUE_DIM, PAGE_FLOATS, PAGE_STRIDE
            )
            updates = tl.load(records[:, None] + columns, mask=old[:, None] & in_value, other=0.0)
            if betas is None:
                updates += step[:, None] * values
            else:
                beta = tl.load(betas + rows * BETAS_ROW + head, mask=new, other=0.0).to(tl.float32)
                beta = tl.where(new, 1 / (1 + tl.exp(-tl.maximum(beta, -80.0))), 0.0)
                recalled = tl.dot(keys, matrix, input_precision=PRECISION) * tl.exp(decay)[:, None]
                updates += beta[:, None] * (values - recalled)
                overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
                overlaps *= tl.trans(between) * beta[None, :]
                overlaps = tl.where(tokens[:, None] < tokens[None, :], overlaps, 0.0)
                updates = _solved(updates, overlaps, first, stop, TOKENS)

            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * between
            scores = tl.where(tokens[:, None] >= tokens[None, :], scores, 0.0)
            output = tl.dot(queries, matrix, input_precision=PRECISION) * tl.exp(decay)[:, None]
            output = tl.dot(scores, updates, output, input_precision=PRECISION)
            if skips is not None:
                output += tl.load(skips + head) * values
            at = out + (rows[:, None] * ALL_HEADS + head) * VALUE_DIM + columns
            tl.store(at, output, mask=new_values)

            # Only the last two blocks' frames are written, and one of them may be the first one's.
            tl.debug_barrier()
            tl.store(
                records[:, None] + columns,
                updates,
                mask=new_values & (block + 1 >= end // PAGE_SIZE),
            )
            if stop == PAGE_SIZE:
                whole = tl.sum(tl.where(tokens == PAGE_SIZE - 1, decay, 0.0), 0)
                faded = updates * tl.exp(tl.minimum(whole - decay, 0.0))[:, None]
                matrix = tl.dot(
                    tl.trans(keys), faded, matrix * tl.exp(whole), input_precision=PRECISION
                )
                if block + 2 >= end // PAGE_SIZE:
                    following = frame_of(frames, span, block + 1, FRAME_PAGES)
                    snapshot = vectors_at(
                        pool, following, matrix_rows, in_key, VALUE_DIM, PAGE_FLOATS, PAGE_STRIDE
                    )
                    tl.store(snapshot[:, None] + columns, matrix, mask=in_matrix)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # A step is often near 0.001, where adding 1 first would cost it most of its digits.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["keys_at", "decays_at"])
def _record_keys(
    pool: tl.tensor,
    spans: tl.tensor,
    frames: tl.tensor,
    convolved: tl.tensor,
    decays: tl.tensor,
    keys_at: tl.int32,
    decays_at: tl.int32,
    SHARES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FRAME_PAGES: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    """Record a head's decays in a span's last two blocks. A key's first head records the key."""
    RATIO: tl.constexpr = VALUE_HEADS // KEY_HEADS
    span, head = tl.program_id(0), tl.program_id(1)
    origin, start, end = span_of(spans, span)
    pool += head // VALUE_HEADS * HEAD_FLOATS
    positions = tl.maximum(end // PAGE_SIZE - 1, 0) * PAGE_SIZE + tl.arange(0, 2 * PAGE_SIZE)
    new = (positions >= start) & (positions < end)
    rows = origin + positions
    frame = frame_of(frames, span, positions // PAGE_SIZE, FRAME_PAGES)

    numbers = decays_at + head % VALUE_HEADS * PAGE_SIZE + positions % PAGE_SIZE
    decay = tl.load(decays + rows * (SHARES * VALUE_HEADS) + head, mask=new)
    tl.store(vectors_at(pool, frame, numbers, new, 1, PAGE_FLOATS, PAGE_STRIDE), decay, mask=new)
    if head % RATIO == 0:
        dims = tl.arange(0, KEY_DIMS)[None, :]
        written = new[:, None] & (dims < KEY_DIM)
        channel = (SHARES * KEY_HEADS + head // RATIO) * KEY_DIM
        keys = tl.load(convolved + rows[:, None] * CHANNELS + channel + dims, mask=written)
        key_numbers = keys_at + head // RATIO % KEY_HEADS * PAGE_SIZE + positions % PAGE_SIZE
        places = vectors_at(pool, frame, key_numbers, new, KEY_DIM, PAGE_FLOATS, PAGE_STRIDE)
        tl.store(places[:, None] + dims, keys, mask=written)
