"""The attention and expert kernels, compiled for each kind of card with its defaults."""

import json

import pytest

from tests.slow.compilers.test_programs import python

pytestmark = pytest.mark.slow
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}
"""The most that a program may have, by compute capability. sm_86 stands for all of the 99 KiB cards."""
TENSOR_MEMORY_COLUMNS = 512
PAGED = {"_attend_to_split": 1, "_prefill_attention": 1}
PREFETCHING = {
    "llama": PAGED,
    "small_qwen": PAGED,
    "gemma": {"_attend_to_split": 2, "_prefill_attention": 2},  # with the window and without
    "latent": {"_attend_to_latents": 1, "_attend_to_expanded": 1},
    "sparse": {"_attend_to_latents": 1},
    "deepseek_experts": {"_multiply_by_expert": 4},  # into the experts and out, in a small batch and a large
    "qwen_experts": {"_multiply_by_expert": 4},
}
"""For each model, how many variants it has of each kernel that must prefetch."""
BUILDS = [f"bfloat16 {model}" for model in PREFETCHING]
BUILDS += [f"float16 {model}" for model in ("llama", "latent", "qwen_experts")]
QUANTIZED = ["bfloat16 packed", "bfloat16 llama_fp8_kv", "bfloat16 latent_fp8_kv"]


def compile_for(capability, builds, tmp_path_factory):
    variables = {"TRITON_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
    result = python("-m", "tests.slow.compilers.compile_for_card", str(capability), *builds, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def prefetches(kernel):
    """Each loop with a product gets all of its 16-bit operands by asynchronous copies, into several buffers each."""
    loops = kernel["loops"]
    in_source = all(min(loop["buffers"], default=0) >= 2 and not loop["waited_loads"] for loop in loops)
    # An expert's loop has a constant length, and a short one is unrolled into its copies and products.
    unrolled = kernel["name"] == "_multiply_by_expert" and not kernel["looped_products"]
    return bool(loops and in_source and kernel["copies" if unrolled else "looped_copies"])


@pytest.fixture(scope="module", params=SHARED_KIB, ids="sm_{}".format)
def compiled(request, tmp_path_factory):
    builds = compile_for(request.param, BUILDS + QUANTIZED, tmp_path_factory)
    (tmp_path_factory.getbasetemp() / f"sm_{request.param}.json").write_text(json.dumps(builds, indent=1))
    return request.param, builds


@pytest.mark.parametrize("build", BUILDS + QUANTIZED)
def test_kernels_fit_the_card_and_spill_nothing(compiled, build):
    capability, builds = compiled
    assert builds[build]
    for kernel in builds[build]:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel
        assert kernel["tensor_memory_columns"] <= TENSOR_MEMORY_COLUMNS, kernel


@pytest.mark.parametrize("build", BUILDS)
def test_loops_prefetch(compiled, build):
    for name, variants in PREFETCHING[build.split()[1]].items():
        kernels = [kernel for kernel in compiled[1][build] if kernel["name"] == name]
        assert len(kernels) == variants
        for kernel in kernels:
            assert prefetches(kernel), kernel


def test_packed_weights_are_copied_ahead_and_fp8_takes_the_tensor_cores_where_there_are_such(compiled):
    capability, builds = compiled
    kernels = builds["bfloat16 packed"]
    products = [kernel for kernel in kernels if kernel["name"] == "_multiply_packed"]
    assert len(products) == 8 and all(kernel["copies"] for kernel in products)
    assert ("_round_to_fp8" in [kernel["name"] for kernel in kernels]) == (capability >= 90)


@pytest.mark.parametrize("capability", [86, 90])
def test_the_kernels_of_unlike_layers_fit_the_card_at_published_shapes(capability, tmp_path_factory):
    families = ("qwen3_5", "nemotron_h", "gpt_oss", "gemma4")
    builds = compile_for(capability, [f"bfloat16 {family}" for family in families], tmp_path_factory)
    for build, kernels in builds.items():
        names = {kernel["name"] for kernel in kernels}
        assert names >= {"_write_kv", *PAGED} and ("_recur" in names) == build.endswith(families[:2])
        for kernel in kernels:
            assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024 and not kernel["spilled_bytes"], (
                build,
                kernel,
            )


def test_the_checks_fail_for_too_few_stages_or_warps(tmp_path_factory):
    builds = [f"bfloat16 llama {change}" for change in ("stages=1", "stages=3", "warps=2")]
    single, three, crowded = (
        {kernel["name"]: kernel for kernel in kernels} for kernels in compile_for(80, builds, tmp_path_factory).values()
    )
    for name in PAGED:
        assert not prefetches(single[name]) and not single[name]["looped_copies"]
    # At 3 stages the copies are asynchronous, but each has one buffer.
    assert three["_attend_to_split"]["looped_copies"] and not prefetches(three["_attend_to_split"])
    assert crowded["_prefill_attention"]["spilled_bytes"]
