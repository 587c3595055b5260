"""CPU kernels, compiled by Numba for the machine that runs them.

Start with `backend.py`. Its methods compute nothing: they record a forward pass (`recorder.py`) as
a table of operations (`program.py`), which a team of threads (`team.py`) replays at each step.

Matrix products and attention have two forms. `matmul.py` and `attention.py` run on any CPU, through
the inner loop in `tile.py`. The `panel*.py` files use a bfloat16 unit, where the CPU has one: AMX
(`amx.py`) or AVX-512's dot product (`paired_dots.py`). Products with quantized weights are in
`packed/`.
"""
