"""What this CPU offers, and where the code compiled for it is kept."""

import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import ccallback, codegen, config

from baton.engine.kernels.cpu.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])


def _cpu_features() -> set[str]:
    # Numba's own override comes first, so that one machine can run a narrower one's code.
    if config.CPU_FEATURES is not None:
        return set(config.CPU_FEATURES.split(","))
    return set(codegen.get_host_cpu_features().split(","))


def _lanes(features: set[str]) -> int:
    if "+avx512f" in features:
        return 16
    return 8 if "+avx" in features else 4


_FEATURES = _cpu_features()

LANES = _lanes(_FEATURES)
"""One vector register holds this many float32 values."""
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES
HAS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES
HAS_BYTE_PRODUCTS = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES
"""Whether one instruction multiplies two vectors of bytes, and sums the products in pairs."""
HAS_BYTE_DOT = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES
"""Whether one also adds them, four at a time, to 32-bit sums (VNNI)."""


def _may_use_matrix_unit() -> bool:
    """Ask Linux for permission to use AMX.

    Elsewhere, or in a sandbox that refuses, AMX stays unused.
    """
    arch_prctl = 158
    request_permission = 0x1023
    tile_data = 18
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


HAS_MATRIX_UNIT = HAS_BFLOAT16_DOT and "+amx-bf16" in _FEATURES and _may_use_matrix_unit()

# No kernel uses fastmath. Numba optimizes a cached kernel's callees once more than those of one
# just compiled, and with that freedom a first start would round differently from all later ones.


def _cache_folder() -> str:
    """Name a folder after all of the kernels' source.

    Numba alone would miss a change in a callee's file.
    """
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    # Numba knows the CPU's features, but not what the system allows.
    source += bytes([HAS_MATRIX_UNIT])
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = config.CACHE_DIR or user_cache.expanduser() / "baton"
    return str(Path(root) / f"kernels-{hashlib.sha256(source).hexdigest()[:16]}")


CACHE_FOLDER = _cache_folder()
_SPARE_FOLDER = Path(__file__).parent / "__pycache__" / Path(CACHE_FOLDER).name
"""This serves a user who has no home to write to."""


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def inlined(function: Function) -> Function:
    """Compile a kernel as part of its caller.

    That compiles faster, since Numba optimizes all that a function calls again at every level.
    """
    return cast(Function, numba.njit(error_model="numpy", inline="always")(function))


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls.

    It runs without the GIL, and is cached on disk where that is possible.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = _cache_of(function)
    return cast(Function, compiled)


def routine(name: str, function: Callable[..., None], *arguments: Any) -> int:
    """Compile a function that a kernel calls by its address, and return that.

    So it is compiled only for a model that needs it. `name` must tell it from every other closure
    of the same code, since it names the machine code.
    """
    function.__name__ = function.__qualname__ = name
    options = {"error_model": "numpy", "_nrt": False}
    compiled: Any = ccallback.CFunc(function, (arguments, numba.types.void), {}, options)
    compiled._cache = _cache_of(function)
    compiled.compile()
    _ROUTINES.append(compiled)
    return int(compiled.address)


_ROUTINES: list[object] = []
"""A routine's code lasts only as long as its object."""


def _cache_of(function: Callable[..., Any]) -> KernelCache:
    name = f"{function.__module__}.{function.__name__}"
    return KernelCache(name, [Path(CACHE_FOLDER), _SPARE_FOLDER])
