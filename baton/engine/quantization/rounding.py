"""Quantizing rows of weights, with no calibration data."""

import torch

from baton.engine.loading.config import Scheme
from baton.engine.quantization.packed import FP4_VALUES, FP8, FP8_MOST, Codes, Form

_SCALES = torch.bfloat16
"""Codes are chosen once their scale is rounded, so its range matters more than its precision."""
_LEAST_SCALE = 1e-30


def form_for(scheme: Scheme) -> Form:
    """Return the form of what `quantize` makes."""
    if not scheme.columns:
        return Form(scheme.values)
    return Form(scheme.values, scheme.columns, _SCALES, scheme.zero_points)


def quantize(rows: torch.Tensor, form: Form) -> Codes:
    height, width = rows.shape
    group = form.group or width
    padded = torch.nn.functional.pad(rows, (0, -width % group))
    groups = padded.float().view(height, -1, group)
    zeros = None
    if form.zero_points:
        codes, scales, zeros = _with_zero_points(groups, form)
    else:
        codes, scales = _symmetric(groups, form)
    codes = codes.flatten(1)[:, :width]
    if not form.group:
        return Codes(codes, scales.flatten())
    return Codes(codes, scales.new_ones(height), scales.squeeze(2).to(_SCALES), zeros)


def _symmetric(groups: torch.Tensor, form: Form) -> tuple[torch.Tensor, torch.Tensor]:
    most = {"fp8": FP8_MOST, "fp4": FP4_VALUES[-1]}.get(form.values, form.middle - 1)
    scales = _storable(groups.abs().amax(2, keepdim=True) / most)
    values = (groups / scales).clamp_(-most, most)
    if form.is_integer:
        return values.round_().add_(form.middle).to(torch.uint8), scales
    if form.values == "fp8":
        return values.to(torch.float8_e4m3fn).view(FP8), scales
    steps = values.new_tensor(FP4_VALUES)
    magnitudes = torch.bucketize(values.abs(), (steps[1:] + steps[:-1]) / 2)
    return (magnitudes + 8 * (values < 0)).to(torch.uint8), scales


def _with_zero_points(
    groups: torch.Tensor, form: Form
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Spread the codes over each group's whole range, so that its largest weight has one exactly.

    Large weights matter most. Searching for a range with less squared error clips them, and so
    gains nothing.
    """
    top = 2**form.bits - 1
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    peak = torch.maximum(high, -low)
    steps_to_peak = (top * peak / (high - low).clamp(min=_LEAST_SCALE)).round().clamp(1, top)
    scales = _storable(peak / steps_to_peak)
    zeros = torch.where(high > -low, top - steps_to_peak, steps_to_peak)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, top)
    return codes.to(torch.uint8), scales, zeros.squeeze(2).to(torch.uint8)


def _storable(scales: torch.Tensor) -> torch.Tensor:
    return scales.clamp(min=_LEAST_SCALE).to(_SCALES).float()
