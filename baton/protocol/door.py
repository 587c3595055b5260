"""The admission door: a request leaves it as an `Admitted` or as a `Failure`.

Sequences, senders and receivers are built from an `Admitted`, and only this module can make one. So
a refused request cannot have touched a page, a slot, a sender or a receiver.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.protocol.errors import Failure, invalid, too_long
from baton.protocol.requests import Prompt, Request, Sampling

MAX_LOGPROBS = 20
MAX_GIVEN_STOP_TOKEN_IDS = 256
MAX_STOP_TOKEN_IDS = 2 * MAX_GIVEN_STOP_TOKEN_IDS
"""The router adds the model's end-of-sequence tokens to those that the client gave."""
MAX_BIASED_TOKENS = 1024

RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "choice": (0, 2**31 - 1),
}
TURN_RANGES = {"weight": (1e-6, 1e6), "priority": (-(2**63), 2**63 - 1)}
"""The ranges of the fields by which a prompt takes its turn."""
_DOOR_KEY = object()

Work = TypeVar("Work", Request, Prompt)


@dataclass(frozen=True)
class Limits:
    """What one worker could ever serve, however idle."""

    role: str
    vocab_size: int
    max_model_len: int
    pool_tokens: int
    local_prefill_tokens: int = 0
    """A decode worker always computes a prompt itself if at most this many tokens are uncached."""
    caches_prefixes: bool = False
    pool_flag: str = "--kv-cache-tokens"
    """The flag that would make the pool larger, for error messages."""
    outgrows_prefill: bool = False
    """Whether a decode worker takes, and computes, prompts that no prefill worker has room for."""

    @property
    def longest_sequence(self) -> int:
        # The last token of a sequence is never fed to the model, so it needs no room in the pool.
        return min(self.max_model_len, self.pool_tokens + 1)


class Admitted(Generic[Work]):
    """Proof that a request, or a prompt whose pages are asked for, has passed the door."""

    __slots__ = ("work",)

    def __init__(self, work: Work, key: object) -> None:
        if key is not _DOOR_KEY:
            raise TypeError("only the door makes an Admitted")
        self.work: Work = work


def admit(request: Request, *workers: Limits) -> Admitted[Request] | Failure:
    """Check a request for tokens against each worker that it would pass through."""
    vocab_size = min(limits.vocab_size for limits in workers)
    failure = (
        _check_prompt(request.prompt, vocab_size)
        or _check_sampling(request.sampling, vocab_size)
        or _check_resumed_output(request, vocab_size)
        or _check_logprobs(request.prompt)
    )
    for limits in workers:
        max_tokens = None if limits.role == "prefill" else request.sampling.max_tokens
        failure = failure or _check_length(len(request.prompt.tokens), max_tokens, limits)
    return failure or Admitted(request, _DOOR_KEY)


def admit_prompt(prompt: Prompt, limits: Limits) -> Admitted[Prompt] | Failure:
    """Check a request for a prompt's pages against the worker that is to compute them."""
    if len(prompt.tokens) == 1:
        return invalid(
            "A prompt's last token is left to decode, so a prompt of one has no KV to make.",
            "prompt",
        )
    failure = (
        _check_prompt(prompt, limits.vocab_size)
        or _check_logprobs(prompt)
        or _check_length(len(prompt.tokens), None, limits)
    )
    return failure or Admitted(prompt, _DOOR_KEY)


def _check_prompt(prompt: Prompt, vocab_size: int) -> Failure | None:
    if not prompt.tokens:
        return invalid("The prompt is empty.", "prompt")
    if failure := _check_ranges(prompt, TURN_RANGES):
        return failure
    return _check_token_ids(prompt.tokens, vocab_size, "prompt")


def _check_logprobs(prompt: Prompt) -> Failure | None:
    if prompt.logprobs is not None and not 0 <= prompt.logprobs <= MAX_LOGPROBS:
        return invalid(f"logprobs must be between 0 and {MAX_LOGPROBS}.", "logprobs")
    return None


def _check_resumed_output(request: Request, vocab_size: int) -> Failure | None:
    if request.output and len(request.output) >= request.sampling.max_tokens:
        return invalid("The stream to resume has already ended.", "max_tokens")
    return _check_token_ids(request.output, vocab_size, "prompt")


def _check_token_ids(ids: Collection[int], vocab_size: int, param: str) -> Failure | None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        stray = min(ids) if min(ids) < 0 else max(ids)
        return invalid(
            f"{param} holds token id {stray}; this model's ids run from 0 to {vocab_size - 1}.",
            param,
        )
    return None


def _check_ranges(fields: object, ranges: Mapping[str, tuple[float, float]]) -> Failure | None:
    for name, (low, high) in ranges.items():
        value = getattr(fields, name)
        if not low <= value <= high:
            return invalid(f"{name} must be between {low} and {high}, not {value}.", name)
    return None


def _check_sampling(sampling: Sampling, vocab_size: int) -> Failure | None:
    if failure := _check_ranges(sampling, RANGES):
        return failure
    if sampling.max_tokens < 0:
        return invalid(f"max_tokens cannot be {sampling.max_tokens}.", "max_tokens")
    if not 0 <= sampling.min_tokens <= sampling.max_tokens:
        return invalid(
            f"min_tokens must be between 0 and max_tokens ({sampling.max_tokens}).", "min_tokens"
        )
    if sampling.logprobs is not None and not 0 <= sampling.logprobs <= MAX_LOGPROBS:
        return invalid(
            f"logprobs must be between 0 and {MAX_LOGPROBS}, not {sampling.logprobs}.", "logprobs"
        )
    if not all(-100 <= bias <= 100 for bias in sampling.logit_bias.values()):
        return invalid("Each logit_bias value must be between -100 and 100.", "logit_bias")
    if len(sampling.logit_bias) > MAX_BIASED_TOKENS:
        return invalid(f"logit_bias may name at most {MAX_BIASED_TOKENS} tokens.", "logit_bias")
    if len(sampling.stop_token_ids) > MAX_STOP_TOKEN_IDS:
        return invalid(
            f"At most {MAX_STOP_TOKEN_IDS} stop_token_ids are allowed.", "stop_token_ids"
        )
    failure = _check_token_ids(sampling.logit_bias, vocab_size, "logit_bias")
    return failure or _check_token_ids(sampling.stop_token_ids, vocab_size, "stop_token_ids")


def _check_length(prompt: int, max_tokens: int | None, limits: Limits) -> Failure | None:
    """Check that a request fits a worker. `max_tokens` is None if that only computes pages."""
    generated = max_tokens or 0
    # A worker that generates feeds the prompt's last token to the model, even if max_tokens is 0.
    prompt_fits = max_tokens is None or prompt <= limits.pool_tokens
    if prompt_fits and prompt + generated <= limits.longest_sequence:
        return None

    need = f"{prompt} in the prompt"
    if generated:
        need += f" and {generated} to generate"
    if prompt + generated > limits.max_model_len:
        room = f"This model's maximum context length is {limits.max_model_len} tokens"
    else:
        room = f"The {limits.role} worker's pool holds {limits.pool_tokens} tokens ({limits.pool_flag})"
    if prompt >= limits.longest_sequence:
        return too_long(f"{room}, but the request has {need}. Shorten the prompt.")
    return too_long(
        f"{room}, but the request has {need}. Lower max_tokens or shorten the prompt.", "max_tokens"
    )
