"""Rotary position tables."""

import math

import torch

from engine.config import Rope


def rope_table(rope: Rope, head_dim: int, positions: int) -> torch.Tensor:
    """[positions, head_dim]: each position's cosines, then its sines. In float32, as the models were trained."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.kind == "linear":
        frequencies = frequencies / rope.factor
    elif rope.kind == "llama3":
        # Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
        turns = rope.original_context * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_turns) / (rope.high_turns - rope.low_turns)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope.factor)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
