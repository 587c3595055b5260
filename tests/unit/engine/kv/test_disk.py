"""The disk tier's files, on a real file system."""

import os
import shutil
import stat
import threading
from collections import namedtuple

import numpy as np
import pytest

from baton.engine.kv.disk import entry
from baton.engine.kv.disk.folder import Folder
from baton.engine.kv.disk.jobs import DiskJob
from baton.protocol.errors import StartupError

SHAPE = entry.Shape(checksum_bytes=8, head_bytes=24)
ENTRY = entry.Entry(*(np.random.default_rng(size).integers(0, 256, (3, 2, size), np.uint8) for size in SHAPE))
PATH = entry.path_of("model", range(2), b"\x01" * 32)
CONTENT = b"".join(entry.encode(PATH, ENTRY))


def path(number):
    return entry.path_of("model", range(2), number.to_bytes(32))


def write(folder, number, size=100):
    folder.write(path(number), [memoryview(bytes(size))], used_at=number * 10**9)


def files_in(parent):
    return [each for each in parent.rglob("*") if each.is_file()]


def test_an_entry_comes_back_as_it_was():
    decoded = entry.decode(PATH, CONTENT, 3, 2, SHAPE)
    assert all(map(np.array_equal, decoded, ENTRY))


def test_every_changed_bit_every_other_length_and_another_place_are_noticed():
    flipped = (CONTENT[:at] + bytes([CONTENT[at] ^ 1 << at % 8]) + CONTENT[at + 1 :] for at in range(len(CONTENT)))
    cut = (CONTENT[:length] for length in range(len(CONTENT)))
    cases = [(PATH, each) for each in (*flipped, *cut, CONTENT + b"\0", bytes(len(CONTENT)))]
    cases += [(path(2), CONTENT), (PATH.replace("model", "other"), CONTENT), (PATH.replace("0-2", "2-4"), CONTENT)]
    for place, content in cases:
        with pytest.raises(entry.DamagedEntry):
            entry.decode(place, content, 3, 2, SHAPE)


def test_only_the_owner_can_read_whatever_the_umask_and_the_folders_modes_were(tmp_path):
    (tmp_path / entry.ROOT).mkdir(0o777)
    umask = os.umask(0)
    try:
        write(Folder(tmp_path), 1)
    finally:
        os.umask(umask)
    assert {(each.is_dir(), stat.S_IMODE(each.stat().st_mode)) for each in tmp_path.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }


def test_what_belongs_to_another_user_is_refused(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    write(folder, 1)
    real = os.fstat
    monkeypatch.setattr(os, "fstat", lambda fd: os.stat_result([*real(fd)[:4], 12345, *real(fd)[5:]]))
    with pytest.raises(PermissionError):
        folder.read(path(1), 100)
    with pytest.raises(StartupError, match="belongs to another user"):
        Folder(tmp_path)


def test_a_folder_that_cannot_be_used_is_named_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--disk-cache-dir .*file cannot be used: Not a directory"):
        Folder(tmp_path / "file")


def test_a_link_or_a_pipe_in_an_entrys_place_is_not_followed_and_does_not_block(tmp_path):
    folder = Folder(tmp_path)
    write(folder, 1)
    (file,) = files_in(tmp_path)
    (tmp_path / "secret").write_text("secret")
    file.unlink()
    file.symlink_to(tmp_path / "secret")
    with pytest.raises(OSError, match="symbolic links"):
        folder.read(path(1), 100)
    file.unlink()
    os.mkfifo(file)
    assert folder.read(path(1), 100) == b""


@pytest.mark.parametrize("writers", [1, 4, 32])
def test_writers_that_share_a_folder_keep_its_bound_and_the_recently_used(tmp_path, writers):
    folders = [Folder(tmp_path) for _ in range(writers)]
    for folder in folders:
        folder.limit = 40_000
    for number in range(1, 900):
        write(folders[number % writers], number)
        folders[0].touch(path(1), number * 10**9 + 1)
        assert len(files_in(tmp_path)) <= 400
    assert all(folders[0].exists(path(number)) for number in (1, *range(570, 900)))


def test_other_models_and_what_a_kill_left_count_against_the_bound_but_the_users_files_are_left(tmp_path):
    folder = Folder(tmp_path)
    folder.limit = 1000
    old = tmp_path / entry.ROOT / "old model"
    old.mkdir()
    for file in (old / "entry", old / "entry.0123", tmp_path / "notes.txt"):
        file.write_bytes(bytes(1000))
        os.utime(file, (0, 0))
    write(folder, 1)
    assert len(files_in(tmp_path)) == 2
    folder.clear()
    assert files_in(tmp_path) == [tmp_path / "notes.txt"]


def test_the_default_bound_is_a_tenth_and_a_nearly_full_disk_is_left_alone(tmp_path, monkeypatch):
    usage = namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(100_000, 5050))
    folder = Folder(tmp_path)
    assert folder.limit == 10_000
    with pytest.raises(OSError, match="nearly full"):
        write(folder, 1)
    assert not files_in(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(1 << 50, 1 << 49))
    assert Folder(tmp_path).limit == 100 << 30


def test_a_write_that_fails_leaves_nothing_and_a_deleted_folder_is_made_again(tmp_path):
    folder = Folder(tmp_path / "cache")
    with pytest.raises(BufferError):
        folder.write(path(1), [memoryview(b"half"), memoryview(b"not contiguous")[::2]], 0)
    assert not files_in(tmp_path)
    shutil.rmtree(tmp_path / "cache")
    assert folder.names_in("model") == [] and not folder.exists(path(1))
    folder.clear()
    write(folder, 1)
    assert folder.read(path(1), 100) == bytes(100)


def test_a_job_that_is_given_up_keeps_its_pages_only_while_it_is_in_the_pool():
    job, inside, go_on, visits = DiskJob([7]), threading.Event(), threading.Event(), []

    def work(own):
        for _ in range(2):
            with own.in_pool():
                visits.append(1)
                inside.set()
                go_on.wait()

    thread = threading.Thread(target=job.run, args=[work])
    thread.start()
    inside.wait()
    assert job.abandon() == [7] and not job.done
    go_on.set()
    thread.join()
    assert job.done and job.error and visits == [1]
    waiting = DiskJob([7])
    assert waiting.abandon() == () and waiting.done
