"""From a checkpoint's groups of columns to those of a packed form.

A kernel wants groups of one size, with their columns side by side. A checkpoint's need not be so:
GPTQ's activation order scatters them, and a rank's columns may begin in the middle of one.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from baton.engine.quantization.packed import Codes, Form, InputMap, PackedWeight

_GROUP_SIZES = (128, 64, 32, 16)
_DEPTH_STEP = 32
_BITS_OF_A_GROUP = 32
"""A scale and a zero point take about this much, which speaks for large groups."""


class _Grouping(NamedTuple):
    """Where some columns of a checkpoint go."""

    size: int
    sources: torch.Tensor
    """Each packed group takes the scale of this group of the checkpoint's."""
    columns: InputMap
    keeps_order: bool


def pack_columns(
    form: Form,
    blocks: Iterable[Codes],
    columns: range,
    group_of_column: torch.Tensor | None = None,
    gains: torch.Tensor | None = None,
) -> PackedWeight:
    """Make a weight of some columns of `blocks`, whose `form` may have a group of any size.

    `group_of_column` is GPTQ's `g_idx`, and the inputs are to be multiplied by `gains`. Both are for
    all of the checkpoint's columns.
    """
    own = slice(columns.start, columns.stop)
    if group_of_column is None:
        grouping = _in_order(columns, form.group, form.bits)
    else:
        grouping = _scattered(group_of_column[own], form)
    order, own_gains = grouping.columns
    input_map = None if grouping.keeps_order else grouping.columns
    if gains is not None:
        input_map = InputMap(order, own_gains * gains[own][order])

    def regrouped(block: Codes) -> Codes:
        codes = block.codes[:, own]
        if not grouping.keeps_order:
            codes = codes[:, order]
        elif len(order) > len(columns):
            codes = torch.nn.functional.pad(codes, (0, len(order) - len(columns)))
        scales, zeros = (None if each is None else each[:, grouping.sources] for each in block[2:])
        return Codes(codes, block.factors, scales, zeros)

    packed_form = replace(form, group=grouping.size)
    return PackedWeight(packed_form, len(columns), len(order), map(regrouped, blocks), input_map)


@lru_cache(maxsize=32)
def _in_order(columns: range, group: int, bits: int) -> _Grouping:
    if not group:
        straight = InputMap.straight(len(columns), _rounded_up(len(columns), _DEPTH_STEP))
        return _Grouping(0, torch.zeros(0), straight, keeps_order=True)
    groups = torch.arange(columns.start, columns.stop) // group
    return _smallest(groups, bits)


def _scattered(groups: torch.Tensor, form: Form) -> _Grouping:
    members = groups.bincount()
    if int(((members > 0) & (members < form.group)).sum()) <= 2:
        return _smallest(groups, form.bits)
    # A rank has a few columns of every group. The depth allows for the worst case, so that all of
    # a layer's experts come out alike.
    size = _GROUP_SIZES[-1]
    most_groups = _rounded_up(len(members), 8)
    return _cut(groups, size, len(groups) + most_groups * (size - 1))


def _smallest(groups: torch.Tensor, bits: int) -> _Grouping:
    members = groups.bincount()

    def cost(size: int) -> int:
        return int(((members + size - 1) // size).sum()) * (size * bits + _BITS_OF_A_GROUP)

    return _cut(groups, min(_GROUP_SIZES, key=cost))


def _cut(groups: torch.Tensor, size: int, least_depth: int = 0) -> _Grouping:
    """Sort the columns by group, and cut each group into pieces of `size`, padding its last."""
    members = groups.bincount()
    pieces = (members + size - 1) // size
    depth = _rounded_up(max(least_depth, int(pieces.sum()) * size), max(size, _DEPTH_STEP))
    sources = torch.arange(len(members)).repeat_interleave(pieces)
    sources = torch.nn.functional.pad(sources, (0, depth // size - len(sources)))

    by_group = groups.argsort(stable=True)
    padding = pieces * size - members
    padding_before = padding.cumsum(0) - padding
    places = torch.arange(len(groups)) + padding_before[groups[by_group]]
    columns = InputMap(torch.zeros(depth, dtype=torch.int64), torch.zeros(depth))
    columns.order[places] = by_group
    columns.gains[places] = 1
    return _Grouping(size, sources, columns, keeps_order=torch.equal(places, by_group))


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
