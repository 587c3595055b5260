"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import sys
import threading

import pytest
import torch

from tests.unit.engine.kernels.gpu.interpreter import quicken_interpreter

if sys.platform != "linux":
    collect_ignore_glob = ["*.py"]  # Triton is for Linux only
elif not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    # Triton chooses between compiling and interpreting once, as it is imported.
    assert "triton" not in sys.modules, "a test module imports Triton too early: import transformers inside functions"
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    return torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else torch.device("cuda", 0)


@pytest.fixture
def ranks_as_threads(device, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    if device.type == "cuda":
        pytest.skip("a CUDA graph cannot capture a sum between threads")
    launch, turn = InterpretedFunction.run, threading.Lock()

    def launch_in_turn(*args, **kwargs):
        # The interpreter keeps its place in the grid in a global.
        # It also parses a kernel at its first launch, and before Python 3.11.8 two threads cannot parse at once.
        with turn:
            return launch(*args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch_in_turn)


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    quicken_interpreter()
