"""What `baton doctor`, the launcher and a worker make of a machine's GPUs.

The cards are played by a few of torch's functions, with the messages of c10/cuda/CUDAFunctions.cpp. Triton and the C
compiler are the real ones.
"""

import logging
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from baton.cli import launcher
from baton.cli.doctor import Doctor
from baton.cli.gpus import GpuPlan, check_for_launcher
from baton.cli.options import parse
from baton.cli.ranks import first_place
from baton.decode.generator import DECODE
from baton.engine import driver, preflight
from baton.engine.loading.config import ModelConfig, Rope
from baton.protocol.errors import StartupError
from baton.worker import process
from baton.worker.card import CardOptions

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver by downloading and "
    "installing a new version from the URL: http://www.nvidia.com/Download/index.aspx"
)
MISMATCH = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling NumCudaDevices() that "
    "might have already set an error? Error 803: system has unsupported display driver / cuda driver combination"
)
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nCUDA kernel errors might be reported later"


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with two H100s on which everything works, until a test changes it. It notes the calls that need CUDA."""
    triton = pytest.importorskip("triton")
    host = SimpleNamespace(cards=[(9, 0)] * 2, targets="sm_75 sm_80 sm_90", start_error="", context_error="", calls=[])

    def init():
        host.calls.append("init")
        if host.start_error:
            raise RuntimeError(host.start_error)

    def mem_get_info(device):
        host.calls.append(f"context on {device}")
        if host.context_error:
            raise RuntimeError(host.context_error)
        return 79 << 30, 80 << 30

    functions = {
        "device_count": lambda: len(host.cards),
        "init": init,
        "get_device_capability": lambda index: host.cards[index],
        "get_device_name": lambda _: "a card",
        "get_arch_list": lambda: host.targets.split(),
        "set_device": lambda device: host.calls.append(f"set {device}"),
        "mem_get_info": mem_get_info,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "_CONTROL_DEVICE", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CC", raising=False)
    return host


@pytest.fixture
def doctor(tiny, capsys, monkeypatch):
    """The exit code, and the lines by their checks' names."""
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)

    def run(*flags):
        code = Doctor(parse(["doctor", str(tiny), "--port=0", *flags])).run()
        return code, {line[6:19].strip(): line for line in capsys.readouterr().out.splitlines()[:-2]}

    return run


def start_worker(*flags):
    """The model does not exist, so any other error was found before the worker looked for it."""
    command = parse(["decode", "/no/such/model", "--transport=zmq", *flags])
    place, card = first_place(command, None), CardOptions(("model",))
    process.WorkerProcess(DECODE, place, command.worker, command.engine, command.transport, card)


@pytest.fixture
def assert_refused(doctor):
    def check(pattern):
        with pytest.raises(StartupError, match=pattern) as by_worker:
            start_worker()
        with pytest.raises(StartupError) as by_launcher:
            check_for_launcher(parse(["serve", "/no/such/model"]))
        code, lines = doctor()
        assert str(by_launcher.value) == str(by_worker.value)
        assert code == 1 and [name for name, line in lines.items() if line.startswith("FAIL")] == ["device"]
        assert lines["device"].endswith(str(by_worker.value))

    return check


def triton_builds():
    from triton.runtime.build import compile_module_from_src

    source = """#include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "empty"};
    PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&module); }"""
    try:
        compile_module_from_src(source, "empty")
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        return False
    return True


def test_a_sound_host_passes(host, doctor):
    code, lines = doctor()
    assert code == 0 and triton_builds()
    assert lines["placement"] == "ok    placement     decode-0 on cuda:0, prefill-0 on cuda:1"


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"start_error": TOO_OLD.format(12020)}, r"up to 12\.2, .* CUDA 13\.0; .* driver 580 or later, or .* CUDA 12;"),
        ({"start_error": TOO_OLD.format(11040)}, r"up to 11\.4, .* driver 580 or later; --device cpu"),
        ({"start_error": MISMATCH}, "does not start: Error 803: .* reboot"),
        ({"start_error": "CUDA unknown error"}, "CUDA unknown error; check that nvidia-smi works"),
        ({"cards": [(7, 5)]}, r"capability 7\.5, but Baton needs 8\.0"),
        ({"cards": [(12, 0)]}, "has code only for sm_75 sm_80 sm_90; .* sm_120"),
        ({"cards": [(8, 0)], "targets": "sm_86 compute_86"}, "has code only for"),
    ],
)
def test_a_driver_or_card_that_cannot_work_is_refused_with_its_cure(host, assert_refused, change, pattern):
    vars(host).update(change)
    assert_refused(pattern)


@pytest.mark.parametrize(("card", "targets"), [((8, 9), "sm_80"), ((10, 3), "sm_100f"), ((12, 0), "sm_90 compute_90")])
def test_a_card_runs_code_of_its_generation_and_older_ptx(host, doctor, card, targets):
    host.cards, host.targets = [card], targets
    assert doctor()[0] == 0


def test_only_the_cards_in_use_are_checked(host, doctor):
    host.cards = [(9, 0), (6, 1)]
    assert "cuda:1 (a card) has compute capability 6.1" in doctor()[1]["device"]
    assert doctor("--prefill=0")[0] == 0


@pytest.mark.parametrize(
    ("variable", "value", "pattern"),
    [
        ("PATH", "/nowhere", "neither gcc nor clang is on PATH; install gcc"),
        ("CC", "/no/such/cc", "'/no/such/cc', does not run"),
        ("CC", "false", "cannot compile Python.h"),
    ],
)
def test_a_compiler_that_triton_cannot_use_is_refused(host, assert_refused, monkeypatch, variable, value, pattern):
    monkeypatch.setenv(variable, value)
    assert not triton_builds()
    assert_refused(pattern)


def test_missing_python_headers_are_refused(host, assert_refused, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert not triton_builds()
    assert_refused(r"needs Python\.h, which is not in .*; install python3\.\d+-dev")


def test_missing_triton_is_refused(host, assert_refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_refused("pip install triton")


def test_a_driver_library_that_triton_cannot_find_is_refused(host, assert_refused, monkeypatch):
    import triton
    from triton.backends.nvidia import driver as nvidia

    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    monkeypatch.setattr(triton.runtime.driver, "_default", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(nvidia, "subprocess", SimpleNamespace(check_output=lambda _: b""))  # ldconfig lists nothing
    monkeypatch.setattr(nvidia, "library_dirs", nvidia.libcuda_dirs.__wrapped__)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert_refused("libcuda.so cannot found.*TRITON_LIBCUDA_PATH")


def test_a_card_that_gives_no_context_is_refused(host):
    host.context_error = BUSY
    with pytest.raises(StartupError, match=r"cuda:0 cannot be used: .* unavailable; give each worker its own card"):
        start_worker()


def test_a_worker_sets_its_device_before_it_makes_a_context_and_the_launchers_check_makes_none(host, tiny):
    check_for_launcher(parse(["serve", str(tiny)]))
    assert host.calls == ["init"]
    with pytest.raises(StartupError, match="is not a folder"):
        start_worker("--device=cuda:1")
    assert host.calls[1:] == ["init", "set cuda:1", "context on cuda:1"]


def test_device_cpu_asks_nothing_of_cuda(host, doctor, monkeypatch):
    monkeypatch.delattr(torch.cuda, "device_count")
    with pytest.raises(StartupError, match="is not a folder"):
        start_worker("--device=cpu")
    assert doctor("--device=cpu", "--tensor-parallel-size=2")[0] == 0 and host.calls == []


@pytest.mark.parametrize(("cuda", "cause"), [(None, "install its CUDA build"), ("13.0", "Error 803")])
def test_auto_says_why_it_takes_the_cpu_beside_a_driver(host, doctor, monkeypatch, caplog, cuda, cause):
    host.cards, host.start_error = [], MISMATCH
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(StartupError, match="is not a folder"):
        start_worker()
    assert "running on the CPU" in caplog.text and cause in caplog.text
    code, lines = doctor()
    assert code == 0 and lines["device"].startswith("note") and cause in lines["device"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert preflight.unseen_gpu(parse(["serve"]).engine) is None


@pytest.mark.parametrize(
    ("device", "has_driver", "checks"),
    [("auto", False, False), ("cpu", True, False), ("auto", True, True), ("cuda", False, True)],
)
def test_the_launcher_checks_only_where_there_may_be_a_gpu_and_before_the_download(
    monkeypatch, device, has_driver, checks
):
    def spawn(arguments, _):
        raise StartupError(" ".join(arguments))

    monkeypatch.setattr(launcher, "has_nvidia_driver", lambda: has_driver)
    monkeypatch.setattr(launcher, "spawn", spawn)
    with pytest.raises(StartupError, match="=gpus" if checks else "=files"):
        launcher.Launcher(parse(["serve", "--port=0", f"--device={device}"]), None).run()


def test_a_check_of_the_gpus_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(launcher, "_GPU_CHECK_SECONDS", 0.001)
    with pytest.raises(StartupError, match=r"the check of the GPUs took over .*nvidia-smi"):
        launcher.Launcher(parse(["serve", "--port=0", "--device=cuda"]), None).run()


@pytest.mark.parametrize(
    ("gpus", "heads", "flags", "cure"),
    [
        (8, (32, 8), "--tensor-parallel-size=8", "--prefill-tp 4 --decode-tp 4"),
        (8, (32, 8), "--tensor-parallel-size=4 --prefill=2", "--prefill-tp 2 --decode-tp 4"),
        (4, (9, 3), "--tensor-parallel-size=3", "--prefill-tp 1 --decode-tp 3"),
        (6, (32, 8), "--tensor-parallel-size=4", "--prefill-tp 2 --decode-tp 4"),
        (2, (32, 8), "--prefill=2 --decode=2", "--prefill 1 --decode 1 --prefill-tp 1 --decode-tp 1"),
        (1, (32, 8), "--decode=2", "--prefill 0 --decode 1 --decode-tp 1"),
        (4, (32, 8), "--device=cuda:1", "--prefill-tp 1 --decode-tp 1 --device cuda"),
    ],
)
def test_workers_that_share_gpus_are_given_a_split_that_shares_none(host, gpus, heads, flags, cure):
    host.cards = [(9, 0)] * gpus
    config = ModelConfig(512, 128, 256, 2, *heads, 64, 1024, Rope("default", 1e4))
    advice = GpuPlan(parse(["serve", *flags.split()])).sharing_advice(config)
    assert advice.rpartition(" use ")[2].partition(",")[0] == cure
    assert GpuPlan(parse(["serve", *flags.split(), *cure.split()])).sharing_advice(config) is None


@pytest.mark.parametrize(("gpus", "level", "verdict"), [(1, "INFO", "ok"), (2, "WARNING", "note")])
def test_sharing_is_a_warning_unless_there_is_one_gpu(host, doctor, tiny, caplog, gpus, level, verdict):
    host.cards = [(9, 0)] * gpus
    caplog.set_level(logging.INFO, "baton")
    check_for_launcher(parse(["serve", str(tiny), "--decode=1", f"--tensor-parallel-size={gpus}"]))
    (record,) = caplog.records
    line = doctor("--decode=1", f"--tensor-parallel-size={gpus}")[1]["placement"]
    assert record.levelname == level and line.startswith(verdict) and line.endswith(record.message)


@pytest.mark.parametrize(
    ("cards", "flags", "reason"),
    [
        (2, "-tp 2", "--tensor-parallel-size 2 leaves no GPUs for a second copy"),
        (1, "--gpu-memory-utilization 0.04", "the GPU has no room for a second copy"),
        (4, "-tp 2", None),
        (4, "-tp 2 --device cuda:0", None),
        (1, "", None),
        (2, "-tp 2 --decode 1", None),
    ],
)
def test_one_flex_worker_starts_if_none_was_asked_for_and_two_do_not_fit(host, doctor, tiny, cards, flags, reason):
    host.cards = [(9, 0)] * cards
    found = check_for_launcher(parse(["serve", str(tiny), *flags.split()]))
    assert (found and found.partition(" of the model")[0]) == reason
    if reason:
        code, lines = doctor(*flags.split())
        assert code == 0 and reason in lines["placement"]
