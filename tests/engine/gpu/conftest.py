"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import sys

import pytest
import torch

if sys.platform != "linux":
    collect_ignore_glob = ["*.py"]  # Triton is for Linux only
elif not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    # Triton chooses between compiling and interpreting once, as it is imported.
    assert "triton" not in sys.modules, "a test module imports Triton too early: import transformers inside functions"
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    return torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """The interpreter spends half its time swapping its own builtins in at every call. Once a launch is enough."""
    from triton.runtime import interpreter

    swap, launch, swapped_for = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if function.__module__ in swapped_for:
            return None
        swapped_for.add(function.__module__)
        return swap(function)

    def launch_afresh(*args, **kwargs):
        swapped_for.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", swap_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
