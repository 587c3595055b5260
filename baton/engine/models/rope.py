"""Rotary position tables."""

import math

import torch

from baton.engine.loading.config import Rope


def rope_table(rope: Rope, head_dim: int, positions: int) -> torch.Tensor:
    """Return [positions, head_dim], with each position's cosines and then its sines.

    `head_dim` counts only the dimensions that turn. It is computed in float32, as when the models
    were trained.
    """
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.kind == "proportional":
        frequencies[int(rope.share * head_dim // 2) :] = 0
    if rope.kind in ("linear", "proportional"):
        frequencies = frequencies / rope.factor
    elif rope.kind != "default":
        # Waves that turn often in the original context stay, slow ones stretch, and others blend.
        llama3 = rope.kind == "llama3"
        kept = _kept_by_turns(rope, frequencies) if llama3 else _kept_by_dimension(rope, head_dim)
        frequencies = frequencies * (kept + (1 - kept) / rope.factor)
    table = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies.repeat(2))
    table[:, : head_dim // 2].cos_()
    table[:, head_dim // 2 :].sin_()
    return table.mul_(rope.amplitude)


def paired_by_halves(head: torch.Tensor, rotary_dim: int) -> torch.Tensor:
    """Reorder a head's rows from interleaved (GPT-J) RoPE pairs to the kernels' halves (NeoX).

    If queries and keys are reordered alike, no score changes.
    """
    return torch.cat([head[0:rotary_dim:2], head[1:rotary_dim:2], head[rotary_dim:]])


def _kept_by_turns(rope: Rope, frequencies: torch.Tensor) -> torch.Tensor:
    """Return Llama 3's blend, which is linear in how often a wave turns in the original context."""
    turns = rope.original_context * frequencies / (2 * math.pi)
    return ((turns - rope.low_turns) / (rope.high_turns - rope.low_turns)).clamp(0, 1)


def _kept_by_dimension(rope: Rope, head_dim: int) -> torch.Tensor:
    """Return YaRN's blend, which is linear in the dimension from `high_turns` to `low_turns`."""

    def dimension_with(turns: float) -> float:
        return head_dim / 2 * math.log(rope.original_context / (2 * math.pi * turns), rope.theta)

    first = dimension_with(rope.high_turns)
    last = dimension_with(rope.low_turns)
    if rope.whole_dims:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
