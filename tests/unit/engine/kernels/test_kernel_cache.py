"""The cache of compiled kernels, on a disk that cannot be trusted."""

import errno
import os
import resource

import pytest

from baton.engine.kernels.cpu import target


def double(number):
    return 2 * number


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "CACHE_FOLDER", str(tmp_path / "kernels"))
    monkeypatch.setattr(target, "_SPARE_FOLDER", tmp_path / "spare", raising=False)
    return tmp_path / "kernels"


def start(number=21):
    """Run the kernel as a new process would, and say where its code came from."""
    kernel = target.entry_point(double)
    assert kernel(number) == 2 * number
    return "loaded" if kernel.stats.cache_hits else "compiled"


def zero_the_machine_code(content):
    code = content.index(b"\x7fELF") + 64
    return content[:code] + bytes(16) + content[code + 16 :]


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda _: b"", zero_the_machine_code])
def test_a_damaged_kernel_is_compiled_again_and_replaced(folder, damage):
    start()
    path = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == ["compiled", "loaded"]


def test_one_signatures_file_does_not_pass_for_anothers(folder):
    assert [start(21), start(0.25)] == ["compiled", "compiled"]
    *_, one, other = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    one.write_bytes(contents[1])
    assert [start(21), start(0.25)] == ["compiled", "compiled"]


def test_a_full_disk_costs_only_a_compilation(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        outcome = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome == "compiled" and not list(folder.iterdir())


def test_a_read_only_cache_is_used(folder, monkeypatch):
    def open_read_only(path, flags, *rest, real=os.open, **options):
        if str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *rest, **options)

    start()
    folder.chmod(0o555)
    monkeypatch.setattr(os, "open", open_read_only)  # Root ignores the mode.
    assert start() == "loaded"
    folder.chmod(0o755)


def test_without_a_cache_folder_kernels_are_kept_beside_the_source(folder):
    folder.touch()
    start()
    assert start() == "loaded"
