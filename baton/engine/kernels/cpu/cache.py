"""Compiled kernels on disk, where any file may be damaged and any folder full or read-only.

Numba's own cache runs a damaged file as machine code, raises if it cannot save one, and does not
read a folder that it cannot write.

The files are in Numba's form, which is a pickle around machine code. The checksum finds damage and
not forgery, so only those who may run code as this user may write to the folders.
"""

import hashlib
import logging
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Keeps one file for each signature of a function: a checksum, and then the compiled code.

    There is no index, so processes that compile at the same time cannot mix up their entries.
    """

    def __init__(self, function: str, folders: Sequence[Path]) -> None:
        """Every folder is read, and the first that takes a file is written."""
        self._function = function
        self._folders = folders

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the compiled function, or None to have Numba compile it."""
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in self._folders:
            try:
                content = (folder / name).read_bytes()
            except OSError:
                continue
            code = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _checksum(name, code):
                return compiler.CompileResult._rebuild(context, *serialize.loads(code))
            log.warning("%s is damaged, so it is not used", folder / name)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            return  # The code holds addresses that only this process has.
        name = self._file_name(signature, compiled.codegen)
        code = serialize.dumps(compiled._reduce())
        for folder in self._folders:
            try:
                _write_whole(folder / name, _checksum(name, code) + code)
                return
            except OSError as error:
                log.warning("cannot keep a compiled kernel in %s (%s)", folder, error.strerror)

    def _file_name(self, signature: Any, codegen: Any) -> str:
        key = (signature, codegen.magic_tuple(), numba.__version__, sys.version_info[:2])
        return f"{self._function}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write_whole(path: Path, content: bytes) -> None:
    """Write a file so that no other process sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
