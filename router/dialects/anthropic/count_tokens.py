"""POST /v1/messages/count_tokens."""

from baton.router.chat.model import ServedModel
from baton.router.dialects.anthropic.body import CountTokensBody
from baton.router.grammar.constraint import Json
from baton.router.limits import TOKENIZE_CHARACTERS


def count_tokens(body: CountTokensBody, model: ServedModel, context: int) -> Json:
    prompt = body.conversation().prompt(model, context, TOKENIZE_CHARACTERS)
    return {"input_tokens": len(prompt)}
