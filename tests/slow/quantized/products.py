"""Check the CPU's products with packed weights by themselves, for whatever CPU Numba compiles for.

python -m tests.slow.quantized.products      prints the ways that were taken, as JSON
"""

import ctypes
import json

import numpy as np
import torch

from baton.engine.kernels import StepLimits
from baton.engine.kernels.cpu import program
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.cpu.packed.matrix import PackedMatrix
from baton.engine.kernels.cpu.packed.unpacking import SCRATCH_FLOATS
from baton.engine.kernels.cpu.recorder import Recorder
from benchmarks.packed_weights import FORMS, random_weight

ROWS, OUTPUTS, INPUTS = 41, 150, 1130
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.006, "int8": 0.012}
_ROUTINE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


def product(matrix, x, parts):
    """Run the operations one by one, which spares compiling the whole program."""
    recorder = Recorder(Arena(), StepLimits(ROWS, 1, 1))
    left, out, scratch = recorder.rows(INPUTS), recorder.rows(OUTPUTS), torch.zeros(SCRATCH_FLOATS)
    left.buffer.fill_(torch.nan)[: len(x), :INPUTS] = x
    out.buffer.fill_(torch.nan)
    (segment,), _ = recorder.trace(lambda _: matrix.record_product(recorder, left, out, {}), True)
    for number, op in enumerate(segment.program):
        for part in range(parts if op["code"] == program.ROUTINE else 0):
            address = segment.program[number:].ctypes.data
            _ROUTINE(int(op["routine"]))(address, 0, len(x), part, parts, scratch.data_ptr())
        if op["code"] == program.TO_BFLOAT16:
            source, target = (rows_at(op, end, kind, len(x)) for end, kind in (("x", "f4"), ("out", "i2")))
            target.copy_(source.bfloat16().view(torch.int16))
    return out.buffer[: len(x), :OUTPUTS].clone()


def rows_at(op, end, kind, rows):
    stride = int(op[f"{end}_stride"])
    memory = (ctypes.c_char * (rows * stride * np.dtype(kind).itemsize)).from_address(int(op[end]))
    return torch.from_numpy(np.frombuffer(memory, kind).reshape(rows, stride)[:, : op["width"]])


def check(kind, dtype):
    """Return the way that the product took."""
    x = torch.randn(ROWS, INPUTS, generator=torch.Generator().manual_seed(0))
    x[1], x[2, 5] = 0, torch.nan
    matrix = PackedMatrix([random_weight(kind, OUTPUTS, INPUTS)], OUTPUTS, dtype, Arena())
    expected = x.double() @ torch.cat(list(random_weight(kind, OUTPUTS, INPUTS))).double().T
    result = product(matrix, x, parts=1)
    error = ((result - expected).norm(dim=1) / expected.norm(dim=1))[3:].max()
    assert error < TOLERANCES[matrix._way], (kind, matrix._way, error)
    assert not result[1].any() and result[2].isnan().all(), (kind, matrix._way)
    for rows in range(1, 10):
        assert torch.equal(product(matrix, x[-rows:], parts=3), result[-rows:]), (kind, matrix._way, rows)
    return matrix._way


if __name__ == "__main__":
    print(json.dumps({kind: check(kind, torch.float16) for kind in FORMS}))
