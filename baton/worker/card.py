"""What a router needs to know of a model, read from its folder."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from baton.engine.loading.config.keys import Keys, blaming, read_optional
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import ModelCard
from baton.worker.settings import SAMPLING_DEFAULTS
from baton.worker.tokenizer import read_tokenizer

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class CardOptions(NamedTuple):
    """What a worker's flags add to its model's files."""

    names: tuple[str, ...]
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    generation_config: str = "auto"
    override_generation_config: str | None = None


class TextFiles:
    """A model's tokenizer, chat templates and generation defaults, which routers get as its card.

    A worker reads these before the weights, so that a broken file is found at once.
    """

    def __init__(self, folder: Path) -> None:
        self._tokenizer, self.special_tokens, eos = read_tokenizer(folder)
        self.tokenizer_digest = xxhash.xxh3_64_hexdigest(self._tokenizer)
        self.chat_templates = _chat_templates(folder)
        with blaming(folder / "generation_config.json"):
            self._defaults = _sampling_defaults(read_optional(folder / "generation_config.json"))
        ends = {*_end_ids(folder), eos}
        self._eos = tuple(sorted(token for token in ends if token is not None))

    def card(self, options: CardOptions, fingerprint: Fingerprint, vocab_size: int) -> ModelCard:
        """Make the card, whose fingerprint also covers all else that a router takes from it."""
        templates = self.chat_templates
        if options.chat_template:
            templates = {"default": options.chat_template}
        eos_token_ids = tuple(token for token in self._eos if 0 <= token < vocab_size)
        defaults = self._defaults if options.generation_config == "auto" else {}
        defaults = defaults | _sampling_defaults(
            json.loads(options.override_generation_config or "{}")
        )
        fingerprint = replace(
            fingerprint,
            template=_digest(templates, self.special_tokens),
            generation=_digest(eos_token_ids, defaults),
            parsers=f"{options.tool_call_parser} and {options.reasoning_parser}",
        )
        return ModelCard(
            names=options.names,
            fingerprint=fingerprint,
            tokenizer=self._tokenizer,
            chat_templates=templates,
            special_tokens=self.special_tokens,
            eos_token_ids=eos_token_ids,
            sampling_defaults=defaults,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
        )


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def _sampling_defaults(generation: Keys) -> dict[str, float]:
    defaults = {name: float(generation[name]) for name in SAMPLING_DEFAULTS if name in generation}
    for name, value in defaults.items():
        if not math.isfinite(value):
            raise ValueError(f"{name} is {value}")
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _end_ids(folder: Path) -> list[int | None]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        named = read_optional(path).get("eos_token_id")
        if named is not None:
            with blaming(path):
                ids = named if isinstance(named, list) else [named]
                return msgspec.convert(ids, list[int | None], strict=False)
    return []


def _chat_templates(folder: Path) -> dict[str, str]:
    """Find the chat templates. Those in files of their own win over the tokenizer's settings."""
    found = {}
    for name, file in _TEMPLATE_FILES.items():
        if os.path.lexists(folder / file):
            with blaming(folder / file):
                found[name] = _undamaged((folder / file).read_text("utf-8-sig"))
    # Models that also take images may have their template only in their processor's file.
    return (
        found
        or _templates_in(folder / "tokenizer_config.json")
        or _templates_in(folder / "chat_template.json")
    )


def _templates_in(path: Path) -> dict[str, str]:
    with blaming(path):
        given = read_optional(path).get("chat_template") or {}
        if isinstance(given, str):
            given = {"default": given}
        elif isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        named = msgspec.convert(given, dict[str, str | None])
        return {
            name: _undamaged(source)
            for name, source in named.items()
            if source and name in _TEMPLATE_FILES
        }


def _undamaged(template: str) -> str:
    """Refuse what a crash leaves of a file. Jinja would take it for text, and drop the messages."""
    if "\0" in template or not template.strip():
        raise ValueError("the chat template is blank, or has zero bytes in it")
    return template
