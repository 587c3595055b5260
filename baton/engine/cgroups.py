"""The limits that Linux's control groups put on this process, in version 1 or 2.

A container, a systemd unit or a Slurm job may set its limit on any ancestor of the process's group.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def memory_left() -> Iterator[int]:
    """Yield the bytes that are left under each limit. Cached files count as free."""
    for folder in _folders("memory"):
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        # Version 1 has the prefix on the figures that include a group's descendants.
        cached = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        charged = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
        used = max(0, charged - cached)
        limits = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        if "hierarchical_memory_limit" in stat:
            # This also covers the ancestors that a container cannot see.
            limits.append(stat["hierarchical_memory_limit"])
        yield from (max(0, limit - used) for limit in limits)


def core_quotas() -> Iterator[int]:
    """Yield each quota of CPU time, rounded up to whole cores."""
    for folder in _folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield math.ceil(quota / period)


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of all its ancestors that are mounted."""
    groups: dict[str, PurePosixPath] = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _text(_PROC / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            group = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            continue
        # A container may mount its own group under a name that this process does not know it by.
        below = group.relative_to(root) if group and group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, each) for each in (below, *below.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read the numbers in those of the files that exist. No limit is spelled "max" or -1."""
    return [int(word) for name in names for word in _words(folder / name) if word.isdigit()]


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""  # Only Linux has these files, and each version has only its own.
