"""The keys that get in: those of --api-key, and those that --api-key-file has at present."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

from baton.protocol.errors import StartupError
from baton.router.settings import RouterSettings
from baton.router.tenants.key_file import parse_key_file, read_text
from baton.router.tenants.tenant import Tenant

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_SETTLE_SECONDS = 1.0
"""Half a file can be valid TOML, so a file is used only once it has been left alone this long."""


class Keys:
    """Finds a key's tenant. `on_names` is told the tenants' names, now and after each change."""

    def __init__(self, settings: RouterSettings, on_names: Callable[[list[str]], None]) -> None:
        self._path = settings.api_key_file
        self._on_names = on_names
        # A name made from the key's digest would let a reader of /metrics test guesses at it.
        self._of_flags = {
            _digest(key): Tenant(_digest(key).hex()[:32], f"api-key:{number}")
            for number, key in enumerate(settings.api_key, 1)
        }
        self._of_file: dict[bytes, Tenant] = {}
        self._text: str | None = None
        self._problem = ""
        self._looked_at = time.monotonic()
        if self._path is None:
            self._announce([])
            return
        try:
            self._load(read_text(self._path))
        except ValueError as error:
            raise StartupError(f"--api-key-file must be a file of keys, but {error}") from None

    def tenant_of(self, key: str) -> Tenant | None:
        # Only digests are compared, so the time that this takes says nothing about any key.
        digest = _digest(key.strip())
        return self._of_flags.get(digest) or self._of_file.get(digest)

    def refresh(self) -> None:
        """Take up a change to the file. It is read by its path, so it may have been replaced."""
        now = time.monotonic()
        if self._path is None or now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        try:
            text = read_text(self._path)
            if text != self._text and not _is_fresh(self._path):
                self._load(text)
        except ValueError as error:
            if str(error) != self._problem:
                facts = {"cause": str(error)}
                log.error("the key file is bad, so its last good keys stay", extra={"facts": facts})
            self._problem = str(error)
        else:
            self._problem = ""

    def _load(self, text: str) -> None:
        self._text = text
        file = parse_key_file(text)
        self._of_file = {_digest(key): tenant for key, tenant in file.by_key.items()}
        self._announce(file.names)
        facts = {"tenants": len(file.names), "keys": len(file.by_key)}
        log.info("read the key file", extra={"facts": facts})
        for digest in self._of_file.keys() & self._of_flags.keys():
            warning = "a key is also in --api-key or BATON_API_KEY, so the file does not govern it"
            log.warning(warning, extra={"facts": {"tenant": self._of_file[digest].name}})

    def _announce(self, names: list[str]) -> None:
        self._on_names([tenant.name for tenant in self._of_flags.values()] + names)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_fresh(path: str) -> bool:
    with suppress(OSError):
        return abs(time.time() - os.path.getmtime(path)) < _SETTLE_SECONDS
    return True
