"""POST /v1/messages/count_tokens."""

from baton.router.chat.model import ServedModel
from baton.router.dialects.anthropic.body import CountTokensBody
from baton.router.dialects.tokens import room_to_tokenize
from baton.router.grammar.constraint import Json


def count_tokens(body: CountTokensBody, model: ServedModel, context: int) -> Json:
    prompt = body.conversation().prompt(model, room_to_tokenize(model, context))
    return {"input_tokens": len(prompt)}
