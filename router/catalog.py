"""The models that the API serves: each version's tokenizer and chat formats, loaded when it appears."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from baton.protocol.door import Limits
from baton.protocol.errors import Failure, unavailable
from baton.router.chat.model import ServedModel
from baton.router.errors import ApiError
from baton.router.fleet import models
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.version import Version
from baton.router.settings import RouterSettings

log = logging.getLogger(__name__)


class Chosen(NamedTuple):
    """The model and the version that one request gets."""

    name: str
    version: Version
    model: ServedModel
    limits: Limits
    """These are the limits of the version's roomiest decode worker."""


class Catalog:
    """Owns the loaded models. Versions that differ only in their weights share one."""

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._loader = ThreadPoolExecutor(1, "models")
        self._loads: dict[object, asyncio.Future[ServedModel | None]] = {}

    @property
    def is_loaded(self) -> bool:
        """Whether some ready version could serve a request without waiting for its tokenizer."""
        return any(self._load(each).done() for each in self._fleet.versions if each.is_ready)

    def refresh(self) -> None:
        """Start loading what is new, so that no request waits for it, and drop what has gone."""
        described = [version for version in self._fleet.versions if version.card]
        self._loads = {_text_of(version): self._load(version) for version in described}

    def context_lengths(self) -> dict[str, int]:
        """Return each name, with the longest context that all of its versions have."""
        lengths = {}
        for name in models.by_name(self._fleet.versions):
            _, versions = self.find(name)
            lengths[name] = min(version.door_limits(0)[0].max_model_len for version in versions)
        return lengths

    def find(self, name: str | None) -> tuple[str, list[Version]]:
        found = models.find(self._fleet.versions, name, self._settings.default_model)
        if isinstance(found, Failure):
            raise ApiError(found)
        return found

    async def choose(self, name: str | None) -> Chosen:
        name, versions = self.find(name)
        loads = {version: self._load(version) for version in versions}
        usable = [version for version, load in loads.items() if load.done() and load.result()]
        version = models.take_turn(usable or versions)
        model = await asyncio.shield(loads[version])
        if model is None:
            raise ApiError(unavailable(f"The tokenizer of {name!r} could not be loaded."))
        return Chosen(name, version, model, version.door_limits(0)[0])

    def _load(self, version: Version) -> asyncio.Future[ServedModel | None]:
        key = _text_of(version)
        if key not in self._loads:
            # A large tokenizer takes seconds, for which the streams of other versions must not wait.
            loop = asyncio.get_running_loop()
            self._loads[key] = loop.run_in_executor(self._loader, self._build, version)
        return self._loads[key]

    def _build(self, version: Version) -> ServedModel | None:
        assert version.card is not None
        try:
            settings = self._settings
            return ServedModel(version.card, settings, settings.default_chat_template_kwargs)
        except Exception:  # The tokenizers library raises plain Exception.
            log.exception("cannot load the tokenizer of %s", version.names[0])
            return None


def _text_of(version: Version) -> object:
    """All that a `ServedModel` depends on."""
    each = version.fingerprint
    return (version.names, each.tokenizer, each.template, each.generation, each.parsers)
