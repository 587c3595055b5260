"""The model being served, as far as the router needs it: its names, its text handling and its defaults."""

from collections.abc import Sequence

from protocol.errors import Failure, too_long
from protocol.messages import ModelCard
from router.errors import ApiError
from router.template import ChatTemplate
from router.vocabulary import Vocabulary


class ServedModel:
    def __init__(self, card: ModelCard, names: Sequence[str]) -> None:
        self.card = card
        self.names = tuple(names) or (card.name,)
        self.vocabulary = Vocabulary(card.tokenizer)
        self.template = ChatTemplate(card.chat_template, card.special_tokens)

    def check_name(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist. This server has {self.names[0]!r}."
            raise ApiError(Failure(404, message, "model_not_found", "model"))
        return name or self.names[0]

    def check_could_fit(self, text: str, context: int, param: str) -> str:
        """Refuse text that is surely too long, without the seconds and gigabytes of tokenizing it."""
        if len(text) > context * self.vocabulary.longest_token:
            message = f"This model's maximum context length is {context} tokens; {len(text)} characters cannot fit."
            raise ApiError(too_long(message, param))
        return text
