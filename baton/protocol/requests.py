"""One generation, as the router hands it to a decode worker: token ids in, token ids out."""

from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(frozen=True)
class Sampling:
    """How tokens are sampled, and when to stop. Only the router sees text, and so stop strings."""

    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    """Which of a request's `n` choices this is. Noise is keyed by (seed, choice, position)."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: tuple[int, ...] = ()
    """The model's end-of-sequence tokens are among these unless the client said `ignore_eos`."""
    logprobs: int | None = None
    """How many alternatives to report at each position; None reports no logprobs at all."""
    grammar: str | None = None
    """What the output must match, in llguidance's Lark. Its end is an end-of-sequence token."""


@dataclass(frozen=True)
class Prompt:
    """All that it takes to compute a prompt's pages, and so all that a prefill worker is told."""

    tokens: list[int]
    tenant: str = ""
    """This stands for the API key, which never leaves the router."""
    cache_salt: str = ""
    """A digest of the client's salt. Only prompts of one tenant and salt share cached pages."""
    logprobs: int | None = None
    """Report the logprob of each token but the first, with this many alternatives."""
    log_id: str = ""
    """The API request's x-request-id. A client may choose it, so it is only ever logged."""
    weight: float = 1.0
    """Tenants that all want more get shares in proportion to their weights."""
    priority: int = 0
    """Among one tenant's requests, a lower number goes first."""


@dataclass(frozen=True)
class Request:
    """One choice of one prompt."""

    id: str
    """This is made by Baton and never by a client, so it is unique."""
    prompt: Prompt
    sampling: Sampling
    output: list[int] = field(default_factory=list)
    """The tokens already generated, when a stream resumes on another worker."""


class Token(Struct, frozen=True, gc=False):
    """A token and its logprobs. Each token makes one, and a dataclass would be ten times slower."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
