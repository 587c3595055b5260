import pytest
import torch

from benchmarks.gpu_cases import TOLERANCES, row_error
from engine.kernels.gpu.rowwise import rms_norm, silu_gate

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("dtype", TOLERANCES, ids=str)]


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def test_rms_norm(device, dtype):
    # One row is small enough for eps to matter, and one's squares overflow float16.
    x = (noise(device, 3, 72) * torch.tensor([[0.003], [1], [1000]], device=device)).to(dtype)
    weight = noise(device, 72)
    expected = torch.nn.functional.rms_norm(x.double(), [72], weight.double(), 1e-5)
    assert row_error(rms_norm(x, weight, 1e-5), expected) < TOLERANCES[dtype]


def test_silu_gate(device, dtype):
    gate_up = (3 * noise(device, 3, 2 * 1100)).to(dtype)
    gate, up = gate_up.double().chunk(2, 1)
    assert row_error(silu_gate(gate_up), torch.nn.functional.silu(gate) * up) < TOLERANCES[dtype]
