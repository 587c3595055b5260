"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation

from protocol.door import MAX_LOGPROBS
from router.dialects.common import Dialect, GenerationBody, Json
from router.limits import MAX_PROMPTS
from router.reply import Delta

_DEFAULT_MAX_TOKENS = 16


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _as_prompt_list(prompt: Any) -> list[str | list[int]]:
    if isinstance(prompt, str) or _is_token_ids(prompt):
        return [prompt]
    if isinstance(prompt, list) and len(prompt) > MAX_PROMPTS:
        raise ValueError(f"at most {MAX_PROMPTS} prompts are allowed, and token ids must be whole numbers")
    if isinstance(prompt, list) and all(isinstance(each, str) or _is_token_ids(each) for each in prompt):
        return prompt
    raise ValueError("must be a string, a list of token ids, or a list of either")


class CompletionBody(GenerationBody):
    prompt: Annotated[SkipValidation[list[str | list[int]]], BeforeValidator(_as_prompt_list)]
    logprobs: Annotated[
        Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None, BeforeValidator(lambda n: None if n is False else n)
    ] = None
    add_special_tokens: bool = True


class Completions(Dialect[CompletionBody]):
    schema = CompletionBody
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    continues_prompt = True

    def _read_prompts(self, context: int) -> list[list[int]]:
        def encode(text: str) -> list[int]:
            self.model.check_could_fit(text, context, "prompt")
            return self.model.vocabulary.encode(text, self.body.add_special_tokens)

        return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in self.body.prompt]

    def _default_max_tokens(self) -> int:
        return _DEFAULT_MAX_TOKENS

    def _logprobs(self) -> int | None:
        return self.body.logprobs

    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _format_logprobs(self, deltas: Sequence[Delta]) -> Json:
        tokens = [delta.token for delta in deltas]
        return {
            "tokens": [self._token_name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {self._token_name(each): logprob for each, logprob in (*token.alternatives, (token.id, token.logprob))}
                for token in tokens
            ],
            "text_offset": [delta.offset for delta in deltas],
        }
