"""Limits on memory and cores, read from control groups that the tests make of plain folders."""

import resource
from types import SimpleNamespace

import psutil
import pytest
import torch

from baton.engine import capacity, cgroups
from baton.engine.cores import usable_cores
from baton.engine.host_memory import available_host_memory
from baton.engine.kv.layout import layout_for
from baton.engine.loading.config import ModelConfig, Rope
from baton.engine.settings import EngineSettings
from baton.protocol.errors import StartupError

MIB = 1 << 20
CONFIG = ModelConfig(512, 128, 256, 8, 8, 8, 64, 16384, Rope("default", 1e4))
V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,cpu,memory"


@pytest.fixture
def confine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=65536 * MIB))

    def to(kind, group, files, root="/"):
        (tmp_path / "cgroup").write_text(f"0::{group}\n" if kind == V2 else f"4:cpu,memory:{group}\n0::/\n")
        mounts = ["20 1 0:1 / / rw - ext4  rw", f"30 20 0:2 {root} {tmp_path}/fs rw shared:4 - {kind}"]
        (tmp_path / "mountinfo").write_text("\n".join(mounts))
        for name, content in files.items():
            path = tmp_path / "fs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return to


def pool_bytes(**flags):
    settings, cpu = EngineSettings(**flags), torch.device("cpu")
    limits = capacity.choose_limits(settings, CONFIG, cpu)
    layout = layout_for(CONFIG, limits.context, 16, torch.float32, True, 1)
    return capacity.choose_pool_pages(settings, CONFIG, layout, limits, cpu) * layout.page_bytes


@pytest.mark.parametrize(
    ("kind", "group", "root", "files"),
    [
        (V2, "/", "/", {"memory.max": 900 * MIB, "memory.current": 400 * MIB}),
        (V2, "/job/step", "/", {"job/memory.max": 500 * MIB, "job/step/memory.max": "max"}),
        (V2, "/unit", "/", {"unit/memory.max": 900 * MIB, "unit/memory.high": 500 * MIB}),
        (
            V2,
            "/",
            "/",
            {
                "memory.max": 600 * MIB,
                "memory.current": 600 * MIB,
                "memory.stat": f"active_file {200 * MIB}\ninactive_file {300 * MIB}",
            },
        ),
        (V1, "/job/step", "/", {"job/memory.limit_in_bytes": 500 * MIB, "job/step/memory.limit_in_bytes": 2**63}),
        (
            V1,
            "/docker/id",
            "/docker/id",
            {
                "memory.limit_in_bytes": 800 * MIB,
                "memory.usage_in_bytes": 400 * MIB,
                "memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}",
            },
        ),
        (V1, "/", "/task/id", {"memory.stat": f"hierarchical_memory_limit {500 * MIB}"}),
    ],
    ids=["in use", "nested", "throttled", "cached files", "v1 nested", "v1 container", "v1 hidden parent"],
)
def test_the_pool_fits_in_what_the_tightest_group_has_left(confine, kind, group, root, files):
    confine(kind, group, files, root)
    assert available_host_memory() == 500 * MIB
    assert 100 * MIB < pool_bytes() < 250 * MIB
    with pytest.raises(StartupError, match="lower --kv-cache-tokens"):
        pool_bytes(kv_cache_tokens=16384)


def test_a_restarted_worker_keeps_its_share_though_its_neighbour_has_filled_its_own(confine):
    launched = {"places": 2, "memory_at_launch": 8192 * MIB}
    confine(V2, "/", {"memory.max": 8192 * MIB})
    first = pool_bytes(**launched)
    confine(V2, "/", {"memory.current": 4096 * MIB})
    assert pool_bytes(**launched) == pytest.approx(first, abs=16 * MIB)


@pytest.mark.parametrize(
    ("kind", "files", "cores"),
    [
        (V2, {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (V1, {"job/cpu.cfs_quota_us": 200000, "job/cpu.cfs_period_us": 100000}, 2),
        (V1, {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_threads_follow_the_tightest_quota(confine, monkeypatch, kind, files, cores):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    confine(kind, "/job/step", files)
    assert usable_cores() == cores


def test_every_workers_pool_fits_in_the_address_space_that_is_left(confine, monkeypatch):
    limit = psutil.Process().memory_info().vms + 2048 * MIB
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert 256 * MIB < 4 * pool_bytes(workers_here=4) < 1024 * MIB
    with pytest.raises(StartupError, match="ulimit -v"):
        pool_bytes(kv_cache_tokens=65536)
