"""Quantized weights, in the few forms that the kernels read.

    checkpoint ── loading/quantized.py ──┐
                                         ├── grouping.py ──▶ PackedWeight ──▶ a back end's `matrix`
    16-bit rows ── rounding.py ──────────┘

`packed.py` defines the forms. A model only passes weights on, and never learns theirs.
"""
