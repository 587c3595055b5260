"""Reading a quantized matrix, however its library has spelled the tensors.

Their names, dtypes and shapes say which spelling a module has. config.json only gives the schemes
to choose from.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch

from baton.engine.loading.config import BITS, Quantization, Scheme, Values
from baton.engine.loading.tensor_files import DTYPES, Stored
from baton.engine.quantization.grouping import pack_columns
from baton.engine.quantization.packed import E8M0, FP8, Codes, Form, PackedWeight, as_float
from baton.protocol.errors import StartupError

SCALES = ("weight_scale_inv", "weight_scale", "scales")
"""A module is quantized if it has one of these. Despite its name, the first is a factor too."""
_CODES = ("weight_packed", "qweight", "weight")
_SCALE_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": FP8,
    "U8": E8M0,
    "F8_E8M0": E8M0,
}
_BLOCK_CODES = 1 << 19
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ has eight neighbouring outputs in these nibbles of a word."""


class Tensors(Protocol):
    """What this needs of a checkpoint."""

    def find(self, name: str) -> Stored | None: ...

    def mapped(self, name: str) -> torch.Tensor: ...


class _Spelling(NamedTuple):
    """One way to store a matrix's codes."""

    name: str
    dtype: str
    shape: tuple[int, int]
    unpack: Callable[[torch.Tensor, slice], torch.Tensor]
    """Given the stored tensor, this returns some rows' codes as `Codes` has them."""


class QuantizedModule:
    """One module's tensors. Making one checks them, and reads nothing."""

    def __init__(
        self, tensors: Tensors, module: str, shape: tuple[int, ...], quantization: Quantization
    ) -> None:
        self._tensors = tensors
        self._module = module
        self._outputs, self._inputs = shape
        self._zero_offset = quantization.zero_offset
        self._scales_name = next(name for name in SCALES if self._find(name))
        self._scheme, self._spelling = self._identify(quantization)

    def weight(self, rows: range, columns: range) -> PackedWeight:
        scheme = self._scheme
        form = Form(scheme.values)
        if scheme.columns or scheme.zero_points:
            dtype = _SCALE_DTYPES[self._stored(self._scales_name).dtype]
            form = Form(scheme.values, scheme.columns or self._inputs, dtype, scheme.zero_points)
        gains = None
        if self._find("pre_quant_scale"):
            gains = self._read("pre_quant_scale", self._inputs).float()
        return pack_columns(form, self._blocks(form, rows), columns, self._groups(), gains)

    def _identify(self, quantization: Quantization) -> tuple[Scheme, _Spelling]:
        codes_name = next((name for name in _CODES if self._find(name)), "weight")
        codes, scales = self._stored(codes_name), self._stored(self._scales_name)
        fitting = [
            (scheme, spelling)
            for scheme in quantization.schemes
            for spelling in _spellings(scheme.values, self._outputs, self._inputs)
            if spelling[:3] == (codes_name, codes.dtype, codes.shape) and self._fits(scheme)
        ]
        if len(fitting) > 1:
            named = quantization.scheme_of(self._module)
            fitting.sort(key=lambda each: each[0] != named)
        if fitting:
            return fitting[0]
        raise StartupError(
            f"{self._module}.{codes_name} is {codes.dtype} {list(codes.shape)} and its {self._scales_name} is "
            f"{scales.dtype} {list(scales.shape)}, but config.json implies {self._outputs} x {self._inputs} weights "
            f"in {quantization}; check that it fits the weights"
        )

    def _fits(self, scheme: Scheme) -> bool:
        scales = self._stored(self._scales_name)
        lengths = [length for length in scales.shape if length > 1]
        if self._scales_name == "scales":
            lengths.reverse()  # AWQ and GPTQ store everything transposed.
        wanted = [length for length in self._grid(scheme) if length > 1]
        one_for_all = not lengths and not scheme.columns
        return scales.dtype in _SCALE_DTYPES and (lengths == wanted or one_for_all)

    def _grid(self, scheme: Scheme) -> tuple[int, int]:
        columns = scheme.columns or self._inputs
        return -(-self._outputs // scheme.rows), -(-self._inputs // columns)

    def _blocks(self, form: Form, rows: range) -> Iterator[Codes]:
        stored = self._tensors.mapped(f"{self._module}.{self._spelling.name}")
        scales, factor = self._scales(), self._factor()
        zeros = self._zeros() if form.zero_points else None
        height = 1 << max(3, (_BLOCK_CODES // self._inputs).bit_length() - 1)
        for first in range(rows.start, rows.stop, height):
            own = slice(first, min(first + height, rows.stop))
            codes = self._spelling.unpack(stored, own)[:, : self._inputs]
            bands = torch.arange(own.start, own.stop) // self._scheme.rows
            if form.group:
                factors = torch.full((len(codes),), factor)
                yield Codes(codes, factors, scales[bands], None if zeros is None else zeros[bands])
            else:
                yield Codes(codes, factor * as_float(scales[bands, 0]))

    def _scales(self) -> torch.Tensor:
        scales = self._tensors.mapped(f"{self._module}.{self._scales_name}")
        if scales.dtype == torch.uint8:
            scales = scales.view(E8M0)
        elif scales.dtype == torch.float8_e4m3fn and self._scheme.columns:
            scales = scales.view(FP8)
        return self._on_grid(scales.T if self._scales_name == "scales" else scales)

    def _on_grid(self, numbers: torch.Tensor) -> torch.Tensor:
        grid = self._grid(self._scheme)
        return numbers.reshape(1, 1).expand(grid) if numbers.numel() == 1 else numbers.reshape(grid)

    def _factor(self) -> float:
        """Return NVFP4's scale for the whole matrix. compressed-tensors stores its inverse."""
        if self._scheme.values == "fp4" and self._find("weight_scale_2"):
            return float(self._read("weight_scale_2", 1))
        if self._find("weight_global_scale"):
            return float(1 / self._read("weight_global_scale", 1).float())
        return 1.0

    def _zeros(self) -> torch.Tensor:
        bits = BITS[self._scheme.values]
        bands, groups = self._grid(self._scheme)
        words = -(-bands * bits // 32)
        if self._scales_name == "scales":
            zeros = _split(self._read("qzeros", groups, words, dtype="I32"), bits)
            if self._spelling.unpack is _awq:
                zeros = _in_awq_order(zeros)
            return (zeros[:, :bands].T + self._zero_offset) & ((1 << bits) - 1)
        if self._stored("weight_zero_point").dtype == "I32":
            return _split(self._read("weight_zero_point", words, groups).T, bits)[:, :bands].T
        shape = self._stored(self._scales_name).shape
        return self._on_grid(_unsigned(self._read("weight_zero_point", *shape, dtype="I8"), bits))

    def _groups(self) -> torch.Tensor | None:
        """Return each column's group, if the checkpoint has an activation order."""
        name = next((name for name in ("g_idx", "weight_g_idx") if self._find(name)), None)
        if name is None or not self._scheme.columns:
            return None
        groups = self._read(name, self._inputs).long()
        if groups.min() < 0 or groups.max() >= self._grid(self._scheme)[1]:
            raise StartupError(
                f"{self._module}.{name} names a group that has no scale; download the model again"
            )
        in_order = torch.arange(self._inputs) // self._scheme.columns
        return None if torch.equal(groups, in_order) else groups

    def _read(self, name: str, *shape: int, dtype: str = "") -> torch.Tensor:
        stored = self._stored(name)
        if stored.shape != shape or stored.dtype not in ([dtype] if dtype else DTYPES):
            raise StartupError(
                f"{self._module}.{name} is {stored.dtype} {list(stored.shape)}, but config.json implies "
                f"{dtype or 'the shape'} {list(shape)}; check that it fits the weights"
            )
        return self._tensors.mapped(f"{self._module}.{name}")

    def _find(self, name: str) -> Stored | None:
        return self._tensors.find(f"{self._module}.{name}")

    def _stored(self, name: str) -> Stored:
        stored = self._find(name)
        if stored is None:
            raise StartupError(
                f"the model has no tensor {self._module}.{name}; check that its config.json fits its weights"
            )
        return stored


def _spellings(values: Values, outputs: int, inputs: int) -> list[_Spelling]:
    bits = BITS[values]
    in_rows = partial(_in_rows, bits=bits)
    if values == "fp8":
        return [_Spelling("weight", "F8_E4M3", (outputs, inputs), in_rows)]
    if values == "fp4":
        shape = (outputs, inputs // 2)
        return [_Spelling(name, "U8", shape, in_rows) for name in ("weight", "weight_packed")]
    words = -(-inputs * bits // 32)
    spellings = [
        _Spelling("weight", "I8", (outputs, inputs), partial(_signed_bytes, bits=bits)),
        _Spelling("weight_packed", "I32", (outputs, words), in_rows),
        _Spelling("qweight", "I32", (words, outputs), partial(_gptq, bits=bits)),
    ]
    if bits == 4:
        spellings.append(_Spelling("qweight", "I32", (inputs, outputs // 8), _awq))
        spellings.append(_Spelling("weight", "U8", (outputs // 2, inputs), _modelopt_int4))
    return spellings


def _in_rows(stored: torch.Tensor, rows: slice, bits: int) -> torch.Tensor:
    return _split(stored[rows], bits)


def _signed_bytes(stored: torch.Tensor, rows: slice, bits: int) -> torch.Tensor:
    return _unsigned(stored[rows], bits)


def _gptq(stored: torch.Tensor, rows: slice, bits: int) -> torch.Tensor:
    return _split(stored[:, rows].T, bits)


def _awq(stored: torch.Tensor, rows: slice) -> torch.Tensor:
    first, skipped = divmod(rows.start, 8)
    codes = _in_awq_order(_split(stored[:, first : -(-rows.stop // 8)], 4))
    return codes[:, skipped : skipped + rows.stop - rows.start].T


def _modelopt_int4(stored: torch.Tensor, rows: slice) -> torch.Tensor:
    """A byte holds two neighbouring outputs, each as a signed number."""
    first, skipped = divmod(rows.start, 2)
    pairs = stored[first : -(-rows.stop // 2)]
    codes = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1) ^ 8
    return codes[skipped : skipped + rows.stop - rows.start]


def _split(stored: torch.Tensor, bits: int) -> torch.Tensor:
    """Give each code in a row a byte of its own. The lowest bits come first."""
    octets = stored.flatten().view(torch.uint8).view(len(stored), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], 2).flatten(1)


def _unsigned(signed: torch.Tensor, bits: int) -> torch.Tensor:
    return signed.view(torch.uint8) + (1 << (bits - 1))


def _in_awq_order(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(len(codes), -1, 8)[:, :, _AWQ_PLACES].flatten(1)
