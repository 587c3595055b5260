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

_OWNER_ONLY_FOLDER = 0o700
_OWNER_ONLY_FILE = 0o600
_DEFAULT_SHARE = 10
_DEFAULT_MOST_BYTES = 100 << 30
_RESERVE_SHARE = 20
_RESERVE_MOST_BYTES = 4 << 30
_SWEEPS_PER_FILL = 32
"""A writer looks at the whole folder each time that it has written this fraction of the bound."""
_WRITERS = 4
"""A sweep leaves room for this many writers to go on until their next."""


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

    def __init__(self, parent: Path, ranks: int = 1) -> None:
        """This process counts the writes of so many `ranks`, which may be none, and sweeps for them."""
        self.used = 0
        self._root = parent / ROOT
        self._ranks = ranks
        self._allowance = 0
        """This many more bytes may be written before the next sweep."""
        try:
            self._owner = self._claim_root()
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
        size = sum(part.nbytes for part in parts) * self._ranks
        if size > self._allowance:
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

    def _sweep(self, size: int) -> None:
        """Delete the least recently used files, of any model, until there is room to go on."""
        self._claim_root()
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
        if size > limit:
            cause = "the disk is nearly full" if limit < self.limit else "its bound is too small"
            raise OSError(errno.ENOSPC, cause)
        allowance = max(size, limit // _SWEEPS_PER_FILL)
        room = max(allowance, min(_WRITERS * allowance, limit // 2))
        # NumPy sorts without the GIL, which a sort of many files would keep from the streams.
        for oldest in np.argsort(np.array(times, np.int64)):
            if self.used + room <= limit:
                break
            Path(paths[oldest]).unlink(missing_ok=True)
            self.used -= sizes[oldest]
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
