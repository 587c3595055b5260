"""Each packed form's products on this CPU, and compiled for others whose instructions it has."""

import json
import os
import subprocess
import sys

import pytest
import torch
from numba.core import codegen

from benchmarks.packed_weights import FORMS
from tests.slow.quantized.products import check

AVX2 = "+avx,+avx2,+fma,+f16c"


@pytest.mark.parametrize("kind", FORMS)
def test_a_product_is_right_and_does_not_depend_on_its_batch_or_threads(kind):
    assert check(kind, torch.float32) == "float32"
    check(kind, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "features", "integers_way"),
    [
        ("nehalem", "+sse4.2", "float32"),
        ("haswell", AVX2, "int8"),
        ("haswell", f"{AVX2},+avxvnni", "int8"),
        ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq", "int8"),
    ],
    ids=["four lanes", "AVX2", "AVX-VNNI", "AVX-512 without VNNI"],
)
def test_so_it_is_on_narrower_cpus(tmp_path, name, features, integers_way):
    if lacking := set(features.split(",")) - set(codegen.get_host_cpu_features().split(",")):
        pytest.skip(f"this CPU cannot run code for {', '.join(sorted(lacking))}")
    variables = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.slow.quantized.products"]
    ways = json.loads(subprocess.check_output(command, env=os.environ | variables))
    assert ways == {kind: integers_way if FORMS[kind].is_integer else "float32" for kind in FORMS}
