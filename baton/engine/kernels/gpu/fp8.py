"""FP8 (e4m3) and FP4 (e2m1) codes, held as bytes.

Cards before Ada have no instruction for them, so these work on the bits.
"""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Return float16s. With its bits in a float16's places, a code is a 256th of its value."""
    bits = codes.to(tl.uint16)
    moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return (moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)


@triton.jit
def from_fp4(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    moved = ((bits & 8) << 12) | ((bits & 7) << 9)
    return (moved.to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0).to(tl.float16)


@triton.jit
def to_fp8(numbers: tl.tensor) -> tl.tensor:
    """Return the nearest codes. Beyond the largest, which is 448, that is the largest."""
    wide = numbers.to(tl.float32)
    size = tl.where(tl.abs(wide) < 448.0, tl.abs(wide), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # In a sum with 2**14, the last bit is worth 2**-9, which is the step between the least codes.
    least = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, least, normal) | sign).to(tl.uint8)


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return what was loaded from a page as DTYPE, which it has already unless it is FP8."""
    if stored.dtype == tl.uint8:
        stored = from_fp8(stored).to(tl.float32).to(DTYPE)
    return stored


@triton.jit
def store_in_page(places: tl.tensor, numbers: tl.tensor, mask: tl.tensor) -> None:
    if places.dtype.element_ty == tl.uint8:
        numbers = to_fp8(numbers)
    tl.store(places, numbers, mask=mask)
