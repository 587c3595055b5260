"""The model being served, as far as the router needs it."""

import logging

from baton.protocol.errors import Failure
from baton.protocol.messages import ModelCard
from baton.router.chat.chat_format import ChatFormat, chat_formats, template_sources
from baton.router.chat.vocabulary import Vocabulary
from baton.router.errors import ApiError
from baton.router.settings import RouterSettings

log = logging.getLogger(__name__)


class ServedModel:
    """Owns the model's served names, tokenizer and chat templates.

    They come from the card that a decode worker sends, so a router needs no copy of the model.
    """

    def __init__(self, card: ModelCard, settings: RouterSettings) -> None:
        self.card = card
        self.names = settings.served_model_name or (card.name,)
        sources = template_sources(card.chat_templates, settings)
        self.vocabulary = Vocabulary(card.tokenizer, " ".join(sources.values()))
        self._plain, self._with_tools = chat_formats(sources, card.special_tokens, settings)
        level = logging.WARNING if self._with_tools.is_unreadable else logging.INFO
        log.log(level, "chats: %s", self._with_tools.summary())

    def chat_format(self, with_tools: bool) -> ChatFormat:
        return self._with_tools if with_tools else self._plain

    def check_name(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist. This server has {self.names[0]!r}."
            raise ApiError(Failure(404, message, "model_not_found", "model"))
        return name or self.names[0]
