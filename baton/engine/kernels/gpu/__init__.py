"""Kernels for NVIDIA GPUs, in Triton. With TRITON_INTERPRET=1 they run, slowly, on CPU tensors.

Start with `backend.py`. For each step, `plan.py` turns the batch into tables on the device, and
`steps.py` replays a CUDA graph or launches the kernels, whose grids run over those tables. Then
`sampler.py` replays a second graph, which makes tokens of the logits.

Attention starts at `attention.py`, and quantized weights at `packed_product.py`. Block sizes come
from `launch_table.py`.
"""
