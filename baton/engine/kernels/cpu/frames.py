"""A recurrent layer's frames as the CPU's kernels see them, and the convolution that fills them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from baton.engine.kernels import RecurrentParameters
from baton.engine.kernels.cpu import rowwise
from baton.engine.kernels.cpu.matmul import padded
from baton.engine.kernels.cpu.primitives import advance, pointer
from baton.engine.kernels.cpu.target import inlined, kernel
from baton.engine.kv.layout import PageLayout
from baton.engine.kv.recurrent import FRAMES, FramePlace

_SIZES = (
    "page_heads",
    "key_heads",
    "ratio",
    "key_dim",
    "value_dim",
    "padded_dim",
    "conv_width",
    "channels",
    "page_size",
    "page_floats",
    "head_floats",
    "frame_pages",
)
_ROWS = ("steps", "steps_stride", "betas", "betas_stride")
LAYER = np.dtype(
    [
        (name, np.int64)
        for name in (*_SIZES, *_ROWS, *RecurrentParameters._fields, *FramePlace._fields)
    ]
)
"""All that the kernel must know of one layer, which an operation names by its `places`.

`key_heads` are those of one head of a page, and each has `ratio` value heads. The rows and the
parameters are addresses, or 0 if absent. `conv` is [conv_width, channels].
"""


def describe(layout: PageLayout, layer: int, **addresses: int) -> torch.Tensor:
    """Return a layer's `LAYER` as integers."""
    frame = layout.frame
    assert frame is not None
    share = frame.share
    fields = frame.place(layer)._asdict() | addresses
    fields |= {
        "page_heads": layout.kv_heads,
        "key_heads": share.key_heads,
        "ratio": share.value_heads // share.key_heads,
        "key_dim": share.key_dim,
        "value_dim": share.value_dim,
        "padded_dim": padded(share.value_dim),
        "conv_width": share.conv_width,
        "channels": layout.kv_heads * share.channels,
        "page_size": frame.page_size,
        "page_floats": frame.page_floats,
        "head_floats": layout.page_bytes // layout.kv_heads // 4,
        "frame_pages": frame.pages,
    }
    return torch.tensor([fields.get(name, 0) for name in LAYER.names or ()])


class Frame(NamedTuple):
    """One head of a frame's pages."""

    pages: Any
    origin: Any
    """This is where that head starts in page 0."""
    page_stride: int
    page_floats: int


class Chunk(NamedTuple):
    """The tokens from `first` to `end` of one block, for one key head."""

    frame: Frame
    following: Frame
    """The next block's frame gets a snapshot if this block is completed."""
    first: int
    end: int
    row: int
    """This is the batch's row of the token `first`."""
    head: int
    """This is the key head's number on this rank."""


@kernel
def float_at(frame: Frame, index: int) -> Any:
    page = frame.pages[index // frame.page_floats]
    return advance(frame.origin, page * frame.page_stride + index % frame.page_floats)


@inlined
def frame_of(layer: Any, pool: int, frames: Any, block: int, head: int) -> Frame:
    pages = advance(frames, block % FRAMES * layer.frame_pages)
    origin = advance(pointer(pool, np.float32), head // layer.key_heads * layer.head_floats)
    return Frame(pages, origin, layer.page_heads * layer.head_floats, layer.page_floats)


@kernel
def convolve(
    op: Any,
    layer: Any,
    chunk: Chunk,
    channel: int,
    dim: int,
    kept: tuple[int, int, int],
    out: Any,
    stride: int,
) -> None:
    """Record one head's inputs, and put silu of their convolution in the chunk's rows of `out`.

    `kept` says where its inputs are in a frame: in the tail, in the block, and how far apart.
    """
    tail_at, inputs_at, step = kept
    tail = layer.conv_width - 1
    x = advance(pointer(op.x, np.float32), (chunk.row - chunk.first) * op.x_stride + channel)
    for token in range(chunk.first, chunk.end):
        rowwise.copy(
            advance(x, token * op.x_stride), float_at(chunk.frame, inputs_at + token * step), dim
        )
        own = advance(out, token * stride)
        rowwise.copy(advance(pointer(layer.conv_bias, np.float32), channel), own, dim)
        for tap in range(layer.conv_width):
            seen = token - tail + tap
            source = float_at(
                chunk.frame, tail_at + (tail + seen) * step if seen < 0 else inputs_at + seen * step
            )
            weight = advance(pointer(layer.conv, np.float32), tap * layer.channels + channel)
            for i in range(dim):
                own[i] += weight[i] * source[i]
        for i in range(dim):
            own[i] *= rowwise.sigmoid(own[i])
    for index in range(tail if chunk.end == layer.page_size else 0):
        seen = chunk.end - tail + index
        source = float_at(
            chunk.frame, tail_at + (tail + seen) * step if seen < 0 else inputs_at + seen * step
        )
        rowwise.copy(source, float_at(chunk.following, tail_at + index * step), dim)
