"""The disk tier's files. Any number of workers may share them, with no lock and no index.

A file appears by a rename, so it is whole or absent. Its time of modification is its last use. Every
call may block, so none is for a worker's loop.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from baton.engine.kv.disk.entry import ROOT
from baton.protocol.errors import StartupError
from baton.protocol.ranks import Shard

_ALONE = Shard()
_OWNER_ONLY_FOLDER = 0o700
_OWNER_ONLY_FILE = 0o600
_DEFAULT_SHARE = 10
_DEFAULT_MOST_BYTES = 100 << 30
_RESERVE_SHARE = 20
_RESERVE_MOST_BYTES = 4 << 30
_SLACK_SHARE = 8
"""A sweep leaves this fraction of the bound free. The writers split it, and each sweeps again once
it has used up its part."""
_LEAST_WRITERS = 4
"""Room is left for this many, since one may join at any time."""
_WRITERS = "writers"
"""In this subfolder, each writer has an empty folder that it touches at each sweep."""
_WRITER_GONE_SECONDS = 3600


class Files(Protocol):
    """What a rank needs of a folder. Paths are relative, and any call may raise `OSError`."""

    limit: int
    used: int
    """About how many bytes the files take."""

    def names_in(self, path: str) -> list[str]: ...

    def exists(self, path: str) -> bool: ...

    def touch(self, path: str, used_at: int) -> None: ...

    def read_ahead(self, path: str) -> None:
        """Have the system start to read a file, without waiting for that."""

    def read(self, path: str, size: int) -> bytes:
        """Read a file, or one byte more than `size` of it."""

    def write(self, path: str, parts: Sequence[memoryview], used_at: int) -> None: ...

    def remove(self, path: str) -> None: ...

    def clear(self) -> None: ...


class Folder:
    """The `Files` of a real folder. It touches nothing outside a subfolder of its own."""

    def __init__(self, parent: Path, on_this_node: Shard = _ALONE) -> None:
        """A node's first rank keeps the bound for all of them, whose writes are as large as its."""
        self.used = 0
        self._root = parent / ROOT
        self._on_this_node = on_this_node
        self._marker = self._root / _WRITERS / secrets.token_hex(8)
        self._allowance = 0
        """This many more bytes may be written before the next sweep."""
        try:
            self._owner = self._claim_root()
            if not on_this_node.rank:
                self._count_writers()
            total = shutil.disk_usage(self._root).total
        except OSError as error:
            raise StartupError(
                f"--disk-cache-dir {parent} cannot be used: {error.strerror}"
            ) from None
        self.limit = min(total // _DEFAULT_SHARE, _DEFAULT_MOST_BYTES)
        """The most bytes that all of the files may take."""
        self._reserve = min(total // _RESERVE_SHARE, _RESERVE_MOST_BYTES)

    def names_in(self, path: str) -> list[str]:
        try:
            return os.listdir(self._root / path)
        except FileNotFoundError:
            return []

    def exists(self, path: str) -> bool:
        return os.path.exists(f"{self._root}/{path}")

    def touch(self, path: str, used_at: int) -> None:
        os.utime(f"{self._root}/{path}", ns=(used_at, used_at))

    def read_ahead(self, path: str) -> None:
        if hasattr(os, "posix_fadvise"):
            with open(f"{self._root}/{path}", "rb", buffering=0, opener=_open_private) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def read(self, path: str, size: int) -> bytes:
        with open(f"{self._root}/{path}", "rb", opener=_open_private) as file:
            if os.fstat(file.fileno()).st_uid != self._owner:
                raise PermissionError(errno.EPERM, "an entry belongs to another user")
            return file.read(size + 1) or b""

    def write(self, path: str, parts: Sequence[memoryview], used_at: int) -> None:
        size = sum(part.nbytes for part in parts) * self._on_this_node.tp_size
        if size > self._allowance and not self._on_this_node.rank:
            self._sweep(size)
        self._allowance -= size
        target = self._root / path
        if not target.parent.is_dir():
            self._make_folders(Path(path).parent)
        # There is no fsync, since an entry that a power cut has torn only fails its checksum.
        partial = target.with_name(f"{target.name}.{secrets.token_hex(8)}")
        try:
            with open(partial, "xb", opener=_open_private) as file:
                file.writelines(parts)
            os.utime(partial, ns=(used_at, used_at))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        self.used += size

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def clear(self) -> None:
        for file in _files_in(str(self._root)):
            Path(file.path).unlink(missing_ok=True)
        self.used = 0

    def _claim_root(self) -> int:
        """Make the subfolder if need be, close it to other users, and return who owns our files."""
        self._root.mkdir(_OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
        # A network file system may give our files another user's id, so a new file shows which.
        probe = self._root / f"probe.{secrets.token_hex(8)}"
        with open(probe, "xb", opener=_open_private) as file:
            owner = os.fstat(file.fileno()).st_uid
        probe.unlink(missing_ok=True)
        if self._root.lstat().st_uid != owner:
            raise PermissionError(errno.EPERM, f"{ROOT} in it belongs to another user")
        self._root.chmod(_OWNER_ONLY_FOLDER)
        return owner

    def _make_folders(self, path: Path) -> None:
        self._claim_root()  # It may have been deleted.
        for folder in (*reversed(path.parents), path):
            (self._root / folder).mkdir(_OWNER_ONLY_FOLDER, exist_ok=True)

    def _count_writers(self) -> int:
        """Count the processes that write here, after making sure that this one is among them."""
        self._make_folders(self._marker.relative_to(self._root))
        os.utime(self._marker)
        # The file system's own clock set both times.
        since = self._marker.stat().st_mtime - _WRITER_GONE_SECONDS
        writers = 0
        for marker in self._marker.parent.iterdir():
            with suppress(OSError):  # Another worker may remove it first.
                if marker.stat().st_mtime < since:
                    marker.rmdir()
                else:
                    writers += 1
        return writers

    def _sweep(self, size: int) -> None:
        """Delete the least recently used files, of any model, until there is room to go on."""
        writers = max(_LEAST_WRITERS, self._count_writers())
        paths, sizes, times = [], [], []
        for file in _files_in(str(self._root)):
            with suppress(FileNotFoundError):
                status = file.stat(follow_symlinks=False)
                paths.append(file.path)
                sizes.append(status.st_size)
                times.append(status.st_mtime_ns)
        self.used = sum(sizes)
        free = shutil.disk_usage(self._root).free - self._reserve
        limit = min(self.limit, self.used + free)
        allowance = max(size, limit // (_SLACK_SHARE * writers))
        room = max(allowance, min(writers * allowance, limit // 2)) if size <= limit else 0
        # NumPy sorts without the GIL, which a sort of many files would keep from the streams.
        for oldest in np.argsort(np.array(times, np.int64)):
            if self.used + room <= limit:
                break
            Path(paths[oldest]).unlink(missing_ok=True)
            self.used -= sizes[oldest]
        if size > limit:
            cause = "the disk is nearly full" if limit < self.limit else "its bound is too small"
            raise OSError(errno.ENOSPC, cause)
        self._allowance = allowance


def _open_private(path: str, flags: int) -> int:
    # A link must not lead out of the folder, and a pipe must not block the thread for good.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, _OWNER_ONLY_FILE)


def _files_in(folder: str) -> Iterator[os.DirEntry[str]]:
    """Walk a tree that others are changing. Unlike `os.walk`, this reports every other error."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files_in(entry.path)
            elif not entry.name.startswith(".nfs"):  # A deleted file that is still open somewhere.
                yield entry
