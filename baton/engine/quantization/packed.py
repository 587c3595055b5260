"""The packed forms of a matrix, and such a matrix on its way to a back end.

In every form, the weight in a row and a column is

    factors[row] * scales[row, group] * (the value of codes[row, column] - zeros[row, group])

where `group` is the column's number divided by the form's `group`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch

from baton.engine.loading.config import BITS, Values

Blocks = Iterable[torch.Tensor]
"""A matrix arrives as blocks of rows, in order, of any height and in any float dtype.

If it is a `PackedWeight`, a back end keeps it packed.
"""

FP8 = torch.uint8
"""FP8 (e4m3) is held as bytes, since torch has few operations on its own dtype for it."""
E8M0 = torch.int8
"""The MX formats' scales are powers of two, held as a float32's exponent byte under this dtype."""
FP8_MOST = 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""These are FP4's (e2m1) codes 0 to 7. Codes 8 to 15 are their negatives."""


@dataclass(frozen=True)
class Form:
    """All that a kernel must know of how a matrix is packed."""

    values: Values
    group: int = 0
    """This many neighbouring columns share a scale. With 0, a row has only its factor."""
    scales: torch.dtype = torch.float32
    """Scales stay as narrow as the checkpoint has them."""
    zero_points: bool = False
    """Without these, the middle code of an integer form stands for 0."""

    @property
    def bits(self) -> int:
        return BITS[self.values]

    @property
    def is_integer(self) -> bool:
        return self.values.startswith("int")

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def __str__(self) -> str:
        scales = str(self.scales).removeprefix("torch.")
        groups = f"_by_{self.group}_{scales}" if self.group else ""
        return self.values + groups + "_with_zeros" * self.zero_points


class Codes(NamedTuple):
    """Some rows of a packed matrix."""

    codes: torch.Tensor
    """Each code has a byte of its own here. An integer's code is unsigned."""
    factors: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None

    def rows(self, which: int | slice | torch.Tensor) -> "Codes":
        scales, zeros = (None if each is None else each[which] for each in self[2:])
        return Codes(self.codes[which], self.factors[which], scales, zeros)


class InputMap(NamedTuple):
    """What each packed column multiplies: the input `order[column]`, times `gains[column]`."""

    order: torch.Tensor
    gains: torch.Tensor

    @classmethod
    def straight(cls, inputs: int, depth: int) -> "InputMap":
        columns = torch.arange(depth)
        return cls(columns.clamp(max=inputs - 1), (columns < inputs).float())


@dataclass(frozen=True)
class PackedWeight:
    """A quantized matrix that has yet to be read. It can be read once, packed or widened."""

    form: Form
    inputs: int
    depth: int
    """It has this many packed columns: the inputs, padded to whole groups and a multiple of 32."""
    blocks: Iterable[Codes]
    input_map: InputMap | None = None

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Yield the weights that the codes stand for, as float32."""
        for block in self.blocks:
            wide = widen(self.form, block)
            if self.input_map is None:
                yield wide[:, : self.inputs]
            else:
                order, gains = (each.to(wide.device) for each in self.input_map)
                yield wide.new_zeros(len(wide), self.inputs).index_add_(1, order, wide * gains)


def widen(form: Form, block: Codes) -> torch.Tensor:
    """Return the float32 weights of a block's packed columns."""
    if form.is_integer:
        wide = block.codes.float()
    elif form.values == "fp8":
        wide = as_float(block.codes)
    else:
        # An FP4 code is the FP8 code of a 64th of its value, but for the places of its bits.
        wide = 64 * as_float((block.codes & 8) << 4 | (block.codes & 7) << 2)
    if block.zeros is not None:
        wide -= block.zeros.repeat_interleave(form.group, 1)
    elif form.is_integer:
        wide -= form.middle
    if block.scales is not None:
        wide *= as_float(block.scales).repeat_interleave(form.group, 1)
    return wide * block.factors[:, None]


def as_float(stored: torch.Tensor) -> torch.Tensor:
    if stored.dtype == E8M0:
        return ((stored.int() & 0xFF) << 23).view(torch.float32)
    return (stored.view(torch.float8_e4m3fn) if stored.dtype == FP8 else stored).float()


def all_packed_alike(weights: Sequence[Blocks]) -> list[PackedWeight]:
    """Return the weights if all have one packed form, and otherwise nothing."""
    packed = [weight for weight in weights if isinstance(weight, PackedWeight)]
    alike = len({(weight.form, weight.depth) for weight in packed}) == 1
    return packed if alike and len(packed) == len(weights) else []


def stacked_input_maps(weights: Sequence[PackedWeight]) -> InputMap | None:
    """Return the weights' maps as [weights, depth], unless none of them has one."""
    if all(weight.input_map is None for weight in weights):
        return None
    straight = InputMap.straight(weights[0].inputs, weights[0].depth)
    orders, gains = zip(*(weight.input_map or straight for weight in weights), strict=True)
    return InputMap(torch.stack(orders), torch.stack(gains))


def join_rows(*parts: Blocks) -> Blocks:
    """Make one matrix of several that have the same inputs. It is widened if their forms differ."""
    packed = all_packed_alike(parts)
    maps = stacked_input_maps(packed) if packed else None
    if not packed or (maps and any((each != each[0]).any() for each in maps)):
        return chain(*parts)
    return replace(packed[0], blocks=chain(*(part.blocks for part in packed)))


def reorder_rows(weight: Blocks, order: torch.Tensor) -> Blocks:
    """Return the matrix whose rows are `weight[order]`. It is whole in memory while it is read."""

    def wide() -> Iterator[torch.Tensor]:
        yield torch.cat(list(weight))[order]

    def packed(blocks: Iterable[Codes]) -> Iterator[Codes]:
        fields = zip(*blocks, strict=True)
        codes, factors, scales, zeros = (
            None if each[0] is None else torch.cat(each) for each in fields
        )
        assert codes is not None and factors is not None
        yield Codes(codes, factors, scales, zeros).rows(order)

    return (
        replace(weight, blocks=packed(weight.blocks))
        if isinstance(weight, PackedWeight)
        else wide()
    )
