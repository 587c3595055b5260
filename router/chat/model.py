"""The model being served, as far as the router needs it."""

import json
import logging
from dataclasses import replace
from typing import Any

from baton.protocol.messages import ModelCard
from baton.router.chat.chat_format import ChatFormat, chat_formats, template_sources
from baton.router.chat.settings import ChatSettings
from baton.router.chat.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class ServedModel:
    """Owns the model's served names, tokenizer and chat templates.

    They come from the card that a decode worker sends, so a router needs no copy of the model.
    """

    def __init__(
        self, card: ModelCard, settings: ChatSettings, variables: str | None = None
    ) -> None:
        """`settings` are the router's own, which win over the worker's."""
        self.card = card
        self.variables: dict[str, Any] = json.loads(variables or "{}")
        """The template gets these, unless a request gives its own."""
        self.names = settings.served_model_name or card.names
        if settings.tool_call_parser == "auto":
            settings = replace(settings, tool_call_parser=card.tool_call_parser)
        if settings.reasoning_parser == "auto":
            settings = replace(settings, reasoning_parser=card.reasoning_parser)
        sources = template_sources(card.chat_templates, settings)
        self.vocabulary = Vocabulary(card.tokenizer, " ".join(sources.values()))
        self._plain, self._with_tools = chat_formats(sources, card.special_tokens, settings)
        level = logging.WARNING if self._with_tools.is_unreadable else logging.INFO
        log.log(level, "chats with %s: %s", self.names[0], self._with_tools.summary())

    def chat_format(self, with_tools: bool) -> ChatFormat:
        return self._with_tools if with_tools else self._plain
