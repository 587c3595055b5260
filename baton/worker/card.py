"""What a router needs to know of a model, read from its folder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from tokenizers import Tokenizer

from baton.engine.loading.config import read_json
from baton.protocol.errors import StartupError
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.messages import ModelCard

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
)
_SPECIAL_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)


class CardOptions(NamedTuple):
    """What a worker's flags add to its model's files."""

    names: tuple[str, ...]
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"


class TextFiles:
    """A model's tokenizer, chat templates and generation defaults, which routers get as its card.

    A worker reads these before the weights, so that a broken file is found at once.
    """

    def __init__(self, folder: Path) -> None:
        # The file is serialized anew, so that its whitespace does not change the digest.
        content = read_json(folder / "tokenizer.json")
        self._tokenizer = json.dumps(content, separators=(",", ":")).encode()
        self.tokenizer_digest = xxhash.xxh3_64_hexdigest(self._tokenizer)
        try:
            tokenizer = Tokenizer.from_buffer(self._tokenizer)
            settings = _optional(folder / "special_tokens_map.json")
            settings |= _optional(folder / "tokenizer_config.json")
            generation = _optional(folder / "generation_config.json")
            self.chat_templates = _chat_templates(folder, settings)
            self.special_tokens = _special_tokens(settings)
            self._defaults = _sampling_defaults(generation)
            config = _optional(folder / "config.json")
            named = generation.get("eos_token_id", config.get("eos_token_id"))
            ends = list(named) if isinstance(named, list) else [named]
            ends.append(tokenizer.token_to_id(self.special_tokens.get("eos_token", "")))
            self._eos = tuple(sorted({int(token) for token in ends if token is not None}))
        except StartupError:
            raise
        except Exception as error:  # The tokenizers library raises plain Exception.
            problem = f"the tokenizer or generation settings in {folder} are not valid ({error})"
            raise StartupError(f"{problem}; download the model again") from None

    def card(self, options: CardOptions, fingerprint: Fingerprint, vocab_size: int) -> ModelCard:
        """Make the card, whose fingerprint also covers all else that a router takes from it."""
        templates = self.chat_templates
        if options.chat_template:
            templates = {"default": options.chat_template}
        eos_token_ids = tuple(token for token in self._eos if 0 <= token < vocab_size)
        fingerprint = replace(
            fingerprint,
            template=_digest(templates, self.special_tokens),
            generation=_digest(eos_token_ids, self._defaults),
            parsers=f"{options.tool_call_parser} and {options.reasoning_parser}",
        )
        return ModelCard(
            names=options.names,
            fingerprint=fingerprint,
            tokenizer=self._tokenizer,
            chat_templates=templates,
            special_tokens=self.special_tokens,
            eos_token_ids=eos_token_ids,
            sampling_defaults=self._defaults,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
        )


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def _optional(path: Path) -> dict[str, Any]:
    """Read a JSON file that may be missing, without its null entries."""
    if not path.exists():
        return {}
    return {key: value for key, value in read_json(path).items() if value is not None}


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {name: float(generation[name]) for name in _SAMPLING_DEFAULTS if name in generation}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    return {name: _token_text(settings[name]) for name in _SPECIAL_TOKENS if name in settings}


def _token_text(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Find the chat templates. Those in files of their own win over the tokenizer's settings."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    found = {name: path.read_text("utf-8-sig") for name, path in files.items() if path.exists()}
    if found:
        return found
    template = settings.get("chat_template", [])
    if isinstance(template, list):
        return {each["name"]: str(each["template"]) for each in template if each["name"] in files}
    return {"default": str(template)}
