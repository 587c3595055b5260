"""One API request in any dialect: its prompts, how to sample, and how to turn tokens into text."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from baton.protocol.errors import invalid
from baton.protocol.requests import Prompt, Request, Sampling
from baton.router.budget import charge
from baton.router.chat.model import ServedModel
from baton.router.dialects.fields import GenerationBody
from baton.router.errors import ApiError
from baton.router.formats.reader import Expected
from baton.router.grammar.checks import Checks
from baton.router.grammar.plan import GrammarPlan
from baton.router.limits import MAX_CHOICES, MAX_TOTAL_GRAMMAR_BYTES, MAX_TOTAL_PROMPT_TOKENS
from baton.router.tenants.tenant import Tenant

_MODEL_MAY_SET = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_AS_GIVEN = ("min_tokens", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class Job:
    """What a dialect makes of a request's body. Making one checks the limits on its total size."""

    model: ServedModel
    body: GenerationBody
    prompts: list[list[int]]
    max_tokens: int | None
    default_max_tokens: int | None = None
    logprobs: int | None = None
    score_prompts: bool = False
    grammar: GrammarPlan | None = None
    checks: Checks = field(default_factory=Checks)
    expected: Expected | None = None
    """For a chat reply, this says what reasoning and tool calls to look for."""
    continues_prompt: bool = True

    def __post_init__(self) -> None:
        choices = len(self.prompts) * self.body.n
        weight = 1 + (self.logprobs or 0) if self.score_prompts else 1
        if choices > MAX_CHOICES:
            message = f"The number of prompts times n may be at most {MAX_CHOICES}."
            raise ApiError(invalid(message, "n"))
        if self.prompt_tokens * self.body.n * weight > MAX_TOTAL_PROMPT_TOKENS:
            what = "Prompt tokens times n"
            if weight > 1:
                what += " times (logprobs + 1)"
            raise ApiError(invalid(f"{what} may be at most {MAX_TOTAL_PROMPT_TOKENS}.", "n"))
        if self.grammar:
            self._check_grammar(self.grammar, choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def requests(
        self, tenant: Tenant, log_id: str, grammar: str | None, room_after: Callable[[int], int]
    ) -> list[Request]:
        """Make a request for each choice, in the order of their indices."""
        name = secrets.token_hex(12)
        shared = self._sampling_fields(grammar)
        prompt_logprobs = self.logprobs if self.score_prompts else None
        salt = self.body.cache_salt
        if salt:
            salt = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
        requests: list[Request] = []
        for tokens in self.prompts:
            prompt = Prompt(
                tokens, tenant.id, salt, prompt_logprobs, log_id, tenant.weight, self.body.priority
            )
            max_tokens = self.max_tokens
            if max_tokens is None:
                max_tokens = min(room_after(len(tokens)), self._usual_max_tokens())
            for choice in range(self.body.n):
                sampling = Sampling(max_tokens, choice=choice, **shared)
                requests.append(Request(f"{name}-{len(requests)}", prompt, sampling))
        return requests

    def _check_grammar(self, plan: GrammarPlan, choices: int) -> None:
        if len(plan.grammar.encode()) * choices > MAX_TOTAL_GRAMMAR_BYTES:
            mebibytes = MAX_TOTAL_GRAMMAR_BYTES >> 20
            message = f"{plan.param}, times the number of choices, may be {mebibytes} MiB."
            raise ApiError(invalid(message, plan.param))
        # Copies go to the compiler, and with each choice to the worker.
        charge(len(plan.grammar))
        charge(len(plan.grammar) * (2 + choices), passing=True)
        if not self.model.card.eos_token_ids:
            message = f"{plan.param} cannot be enforced: this model has no end-of-sequence token."
            raise ApiError(invalid(message, plan.param, "invalid_grammar"))

    def _sampling_fields(self, grammar: str | None) -> dict[str, Any]:
        """The fields of `Sampling` that all choices share. The body's win over the model's."""
        body = self.body
        card = self.model.card
        defaults = card.sampling_defaults
        fields: dict[str, Any] = {key: defaults[key] for key in _MODEL_MAY_SET if key in defaults}
        for key in _MODEL_MAY_SET + _AS_GIVEN:
            if getattr(body, key) is not None:
                fields[key] = getattr(body, key)
        # A grammar can end only by an end-of-sequence token.
        eos_token_ids = () if body.ignore_eos and grammar is None else card.eos_token_ids
        return fields | {
            "top_k": max(0, int(fields.get("top_k", 0))),
            "seed": secrets.randbits(63) if body.seed is None else body.seed,
            "stop_token_ids": (*body.stop_token_ids, *eos_token_ids),
            "logprobs": self.logprobs,
            "grammar": grammar,
        }

    def _usual_max_tokens(self) -> int:
        """The limit of a request that gives none, if the context has room for it."""
        models_own = int(self.model.card.sampling_defaults.get("max_new_tokens", 2**31))
        return max(self.default_max_tokens or models_own, self.body.min_tokens)
