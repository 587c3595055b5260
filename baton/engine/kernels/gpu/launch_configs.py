"""Launch parameters, and their defaults for each kind of card.

The defaults are chosen from what the compiler reports: they fit the shared memory, spill no
register, and keep at least two blocks of the loop's operands in flight. None comes from a timing.
"""

from typing import NamedTuple

import torch

from baton.engine.kv.layout import PageLayout
from baton.engine.quantization.packed import Form

_KIB = 1024
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99
"""Every other card since Ampere gives a program this much."""
_PAGED_STAGES = 5
"""Triton divides the stages between the page table's load and the KV's, so 3 prefetch nothing."""
_ADA = 89
FP8_BLOCK = 128
"""In a product of two FP8 operands, this many neighbouring inputs share a scale."""


class Card(NamedTuple):
    name: str
    capability: int
    """Compute capability 9.0 is 90."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may have."""
        return _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB) * _KIB


class LaunchConfig(NamedTuple):
    """How a kernel's work is blocked. It changes the speed and the rounding, but not the result."""

    rows: int
    """A program's products have this many rows."""
    step: int
    """One turn of its loop takes this many keys, or this many of a matrix's inputs."""
    warps: int
    stages: int
    columns: int = 0
    """A matrix's program makes this many outputs for each row. Attention leaves it 0."""

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Problem(NamedTuple):
    """One kernel on one shape."""

    name: str
    """A tuning file lists the problem under this name."""
    default: LaunchConfig


def padded_dims(head_dim: int) -> int:
    """Round up to a power of two, for a Triton block, and to at least 16, for `tl.dot`."""
    return max(16, 1 << (head_dim - 1).bit_length())


def decode_problem(card: Card, layout: PageLayout) -> Problem:
    """Describe attention for short spans, and sparse attention, which shares the latent kernel."""
    if layout.dtype == torch.float32:
        default = LaunchConfig(16, _keys(layout, 2048), 8 if layout.latent else 4, 2)
    elif layout.latent:
        default = LaunchConfig(16, 16 if _is_small(card) else 32, 8, _PAGED_STAGES)
    elif layout.head_dim > 256:
        default = LaunchConfig(16, 16, 8, _PAGED_STAGES)
    else:
        default = LaunchConfig(16, _keys(layout, 4096), 4, _PAGED_STAGES)
    return Problem(_attention_name("decode", layout), default)


def prefill_problem(card: Card, layout: PageLayout) -> Problem:
    """Describe attention for long spans."""
    if layout.dtype == torch.float32:
        # float32 products run outside the tensor cores, with their operands in registers.
        default = LaunchConfig(32, _keys(layout, 2048), 8, 2)
    elif layout.latent:
        # Expanded keys are not paged, so all of the stages go to them.
        default = LaunchConfig(128, 64 if _is_large(card) else 32, 8, 3)
    elif layout.head_dim > 256:
        default = LaunchConfig(32, 16, 8, 2 if _is_small(card) else _PAGED_STAGES)
    elif layout.head_dim > 128 and _is_large(card):
        default = LaunchConfig(128, 32, 8, _PAGED_STAGES)
    elif layout.head_dim > 128:
        default = LaunchConfig(64, 16 if _is_small(card) else 32, 8, _PAGED_STAGES)
    elif layout.head_dim <= 64 and _is_large(card):
        default = LaunchConfig(128, 128, 8, _PAGED_STAGES)
    elif _is_small(card) or (layout.fp8 and not _is_large(card)):
        # Ampere has too few registers to widen a longer block of FP8 keys.
        default = LaunchConfig(128, 32, 8, _PAGED_STAGES)
    else:
        default = LaunchConfig(128, 64, 8, _PAGED_STAGES)
    return Problem(_attention_name("prefill", layout), default)


def expert_problem(card: Card, stack: torch.Tensor, gated: bool, large: bool) -> Problem:
    """Describe the product with the experts' `gate_up` or `down`, in a small or a large batch."""
    # A gated program multiplies twice: by the gate's columns and by as many of the other half's.
    halves = 2 if gated else 1
    if stack.dtype == torch.float32:
        default = LaunchConfig(32 if large else 16, 32, 4, 2, 64 // halves)
    elif not large:
        default = LaunchConfig(16, 128, 4, 4, 64 // halves)
    else:
        default = LaunchConfig(128, 64, 8, 3 if _is_small(card) else 4, 128 // halves)
    kernel = f"experts_{'gate_up' if gated else 'down'}_{'large' if large else 'small'}"
    shape = "x".join(map(str, stack.shape))
    return Problem(f"{kernel} {_dtype_name(stack.dtype)} {shape}", default)


def multiplies_fp8(card: Card, form: Form, dtype: torch.dtype) -> bool:
    """Say whether weights go to the tensor cores as FP8. Rows of float32 are never rounded."""
    suits = form.values == "fp8" and form.group in (0, FP8_BLOCK)
    return suits and card.capability >= _ADA and dtype != torch.float32


def packed_problem(
    card: Card, form: Form, shape: tuple[int, ...], dtype: torch.dtype, large: bool
) -> Problem:
    """Describe a product with quantized weights, in a small or a large batch."""
    if dtype == torch.float32:
        default = LaunchConfig(32 if large else 16, 32, 4, 2, 64)
    elif not large:
        default = LaunchConfig(16, 128, 4, 4, 32)
    elif multiplies_fp8(card, form, dtype):
        default = LaunchConfig(64, FP8_BLOCK, 4, 3, 64 if card.capability == _ADA else 128)
    else:
        default = LaunchConfig(128, 64, 8, 3, 64)
    kernel = f"packed_{form}_{'large' if large else 'small'}"
    return Problem(f"{kernel} {_dtype_name(dtype)} {'x'.join(map(str, shape))}", default)


def _is_small(card: Card) -> bool:
    return card.shared_bytes == _LEAST_SHARED_KIB * _KIB


def _is_large(card: Card) -> bool:
    """Say whether it is a Hopper or a large Blackwell, whose products need fewer registers."""
    return card.shared_bytes == max(_SHARED_KIB.values()) * _KIB


def _keys(layout: PageLayout, elements: int) -> int:
    """Return how many keys have about this many elements."""
    return max(16, min(64, elements // padded_dims(layout.head_dim)))


def _attention_name(kernel: str, layout: PageLayout) -> str:
    kind = "latent_" if layout.latent else ""
    dtype = _dtype_name(layout.dtype) + "+fp8" * layout.fp8
    heads = f"heads={layout.kv_heads}x{layout.group}x{layout.head_dim}"
    return f"{kind}{kernel} {dtype} {heads} page={layout.page_size}"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
