"""POST /tokenize and /detokenize, as vLLM has them."""

from typing import Any, ClassVar

from pydantic import Field

from baton.protocol.errors import invalid
from baton.router.budget import charge
from baton.router.chat.model import ServedModel
from baton.router.chat.room import Room
from baton.router.dialects.fields import Body
from baton.router.dialects.messages import Messages, TemplateFields
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.limits import MAX_TOTAL_PROMPT_TOKENS, TOKENIZE_CHARACTERS

_BYTES_PER_PIECE = 80


class TokenizeBody(TemplateFields, Body):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"chat_template": ()}
    meaningful_when_empty: ClassVar[tuple[str, ...]] = ("prompt",)

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(max_length=MAX_TOTAL_PROMPT_TOKENS, fail_fast=True)
    skip_special_tokens: bool = False


def tokenize(body: TokenizeBody, model: ServedModel, context: int) -> Json:
    # Clients tokenize to find out whether a text is too long, so the context is not the limit.
    if body.prompt is not None and body.messages is None:
        room = Room(context, characters=TOKENIZE_CHARACTERS)
        tokens = model.vocabulary.encode(body.prompt, body.add_special_tokens, room)
    elif body.messages is not None and body.prompt is None:
        tokens = body.conversation(body.messages).prompt(model, context, TOKENIZE_CHARACTERS)
    else:
        raise ApiError(invalid("Give either prompt or messages.", "prompt"))
    if body.return_token_strs:
        charge(_BYTES_PER_PIECE * len(tokens))
    pieces = model.vocabulary.pieces(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}


def detokenize(body: DetokenizeBody, model: ServedModel, vocab_size: int) -> Json:
    if stray := [token for token in body.tokens if not 0 <= token < vocab_size]:
        valid = f"this model's ids run from 0 to {vocab_size - 1}"
        raise ApiError(invalid(f"tokens holds token id {stray[0]}; {valid}.", "tokens"))
    charge(_BYTES_PER_PIECE * len(body.tokens))
    return {"prompt": model.vocabulary.decode(body.tokens, body.skip_special_tokens)}
