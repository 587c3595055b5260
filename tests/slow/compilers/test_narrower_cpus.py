"""The CPU kernels, compiled for CPUs with narrower vectors than this one's."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.support.models.accuracy import TOLERANCE, question


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the narrower CPUs here are x86")
@pytest.mark.parametrize(
    ("name", "features", "lanes", "dtype"),
    [("haswell", "+avx,+avx2,+fma,+f16c", 8, "float32"), ("nehalem", "+sse4.2", 4, "bfloat16")],
)
def test_code_for_narrower_vectors_matches_transformers_whether_just_compiled_or_loaded(
    tiny, gemma3, unswayed, tmp_path, name, features, lanes, dtype
):
    variables = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.models.forward", dtype]
    options = {"input": question(tiny, gemma3, unswayed), "text": True, "env": os.environ | variables}
    compiled, loaded = (json.loads(subprocess.check_output(command, **options)) for _ in range(2))
    assert compiled == loaded and any(tmp_path.rglob("*.run_program-*"))
    assert compiled["lanes"] == lanes and compiled["same_bits_in_any_chunks"] and compiled[dtype] < TOLERANCE[dtype]
