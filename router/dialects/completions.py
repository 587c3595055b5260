"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from baton.protocol.door import MAX_LOGPROBS
from baton.protocol.errors import invalid
from baton.protocol.requests import Token
from baton.router.chat.room import Room
from baton.router.chat.text import Detokenizer
from baton.router.dialects.choices import ChoicesBody, ChoicesDialect
from baton.router.errors import ApiError
from baton.router.grammar.checks import Checks
from baton.router.grammar.constraint import Json
from baton.router.grammar.lark import grammar_of
from baton.router.grammar.plan import GrammarPlan
from baton.router.job import Job
from baton.router.limits import MAX_PROMPTS, MAX_TOTAL_PROMPT_TOKENS
from baton.router.reply import Delta, join_parsed

_DEFAULT_MAX_TOKENS = 16
_Prompts = list[str | list[int]]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _as_prompt_list(prompt: Any) -> _Prompts:
    if isinstance(prompt, str) or _is_token_ids(prompt):
        return [prompt]
    if isinstance(prompt, list):
        if len(prompt) > MAX_PROMPTS:
            limit = f"at most {MAX_PROMPTS} prompts are allowed"
            raise ValueError(f"{limit}, and token ids must be whole numbers")
        if all(isinstance(each, str) or _is_token_ids(each) for each in prompt):
            return prompt
    raise ValueError("must be a string, a list of token ids, or a list of either")


def _false_as_none(given: Any) -> Any:
    return None if given is False else given


_LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class CompletionBody(ChoicesBody):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = ChoicesBody.refused | {
        "suffix": (),
        "tools": (),
    }

    prompt: Annotated[
        SkipValidation[_Prompts], BeforeValidator(_as_prompt_list, str | list[int] | _Prompts)
    ]
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: Annotated[_LogprobCount | None, BeforeValidator(_false_as_none)] = None
    echo: bool = False
    add_special_tokens: bool = True


class Completions(ChoicesDialect[CompletionBody]):
    """A text completion. With `echo`, a choice's text and logprobs start with the prompt's."""

    schema = CompletionBody
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def _job(self, context: int) -> Job:
        body = self.body
        if body.max_tokens == 0 and not body.echo:
            message = "max_tokens must be at least 1, unless echo is true."
            raise ApiError(invalid(message, "max_tokens"))
        prompts = self._prompts(Room(context))
        self._echoes: dict[int, str] = {}
        constraint = body.constraint(body.response_format.constraint())
        return Job(
            self.model,
            body,
            prompts,
            body.max_completion_tokens or body.max_tokens,
            _DEFAULT_MAX_TOKENS,
            body.logprobs,
            score_prompts=body.echo,
            grammar=GrammarPlan(constraint.param, grammar_of(constraint)) if constraint else None,
            checks=Checks(constraint),
        )

    def _prompts(self, room: Room) -> list[list[int]]:
        prompts = []
        tokens = 0
        for prompt in self.body.prompt:
            if isinstance(prompt, str):
                prompt = self.model.vocabulary.encode(prompt, self.body.add_special_tokens, room)
            prompts.append(prompt)
            tokens += len(prompt)
            if tokens > MAX_TOTAL_PROMPT_TOKENS:
                break  # The job refuses these, so the rest need not be tokenized.
        return prompts

    def _echo(self, delta: Delta) -> str:
        index = delta.index // self.body.n
        if self.body.echo and index not in self._echoes:
            prompt = self.body.prompt[index]
            if not isinstance(prompt, str):
                prompt = self.model.vocabulary.decode(prompt, skip_special_tokens=False)
            self._echoes[index] = prompt
        return self._echoes.get(index, "")

    def _content(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        echo = self._echo(deltas[0]) if deltas[0].first else ""
        return {"text": echo + join_parsed(deltas).text}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        echo = self._echo(deltas[0])
        tokens = [delta.token for delta in deltas if delta.token]
        offsets = [len(echo) + delta.offset for delta in deltas if delta.token]
        if self.body.echo and deltas[0].first:
            prompt = self.job.prompts[deltas[0].index // self.body.n]
            # Nothing precedes the prompt's first token, so it has no logprob.
            tokens = [Token(prompt[0]), *deltas[0].prompt_logprobs, *tokens]
            offsets = self._offsets(prompt, echo) + offsets
        top = [None if token.logprob is None else self._alternatives(token) for token in tokens]
        return {
            "tokens": [self._token_name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> Json:
        pairs = (*token.alternatives, (token.id, token.logprob))
        return {self._token_name(token_id): logprob for token_id, logprob in pairs}

    def _offsets(self, prompt: list[int], text: str) -> list[int]:
        """Return where each of the prompt's tokens starts in its text."""
        vocabulary = self.model.vocabulary
        detokenizer = Detokenizer(vocabulary, (), skip_special_tokens=False)
        offsets = [0]
        for token_id in prompt[:-1]:
            piece = detokenizer.add(token_id)
            start = offsets[-1]
            if vocabulary.added_token(piece) is not None and not text.startswith(piece, start):
                piece = ""  # A token that the tokenizer added, such as a BOS, is not in the text.
            offsets.append(min(len(text), start + len(piece)))
        return offsets
