"""Every message between a router and workers. `orders.py` has those between ranks.

A router dials each worker, and a worker dials each one that it fetches pages from. Whoever is dialed
sends `Status` several times a second while that changes.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Literal

from msgspec import Struct

from baton.protocol.costs import NO_LOAD, Costs, Load
from baton.protocol.door import Limits
from baton.protocol.errors import Failure
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.orders import BetweenRanks, Offer, Tagged
from baton.protocol.prefix import NO_BLOCKS, CachedBlocks
from baton.protocol.quota import Allowance
from baton.protocol.requests import Prompt, Request, Token
from baton.protocol.timeline import Timeline, Transfer

RoleName = Literal["prefill", "decode", "flex"]
GENERATING_ROLES = ("decode", "flex")
PREFILLING_ROLES = ("prefill", "flex")
"""A flex worker is both. What is said of a decode worker or a prefill worker holds for it too."""

LOCAL = "local"
"""In place of a prefill worker's id: the decode worker computed the prompt itself."""
TOKEN_SOURCES = ("pool", "host", "disk", "peer", "computed")
"""Where the KV of a prompt's token can come from. A worker counts each as `tokens_from_<source>`."""
NO_TEST_TRANSFER = "no test transfer has passed"
"""How a `Pair`'s error starts when every transport has been tried."""


class Beat(Tagged, frozen=True):
    """Sent on a link that has been quiet, so that silence means trouble."""


class Hello(Tagged, frozen=True):
    """A dialer's first message."""


class Goodbye(Tagged, frozen=True):
    reason: str


class Pair(Struct, frozen=True):
    """Whether a decode worker can use one prefill worker, and by which transport."""

    incarnation: str
    ready: bool
    error: str | None = None
    transport: str | None = None
    passed_over: str | None = None
    """Why no better transport is in use."""


class Status(Tagged, frozen=True):
    """A worker's report on itself: the source of placement, /cluster and the metrics."""

    id: str
    role: RoleName
    incarnation: str
    pid: int
    state: Literal["ready", "draining", "stuck"]
    advertised: str | None
    transports: dict[str, str]
    """The movers that it has, best first, and how each works there."""
    names: tuple[str, ...]
    """What requests call its model."""
    fingerprint: Fingerprint
    limits: Limits
    allowance: Allowance
    steps: int
    """The steps finished so far, by which a peer tells a long queue from a stalled worker."""
    queued_tokens: int
    pages: dict[str, int]
    cache: dict[str, int]
    """What the cache has beside its pages in the pool."""
    held: dict[str, int]
    counters: dict[str, int]
    refusals: dict[str, int]
    """How many requests were refused, by error code."""
    busy_seconds: float
    serves_metrics: bool
    """Whether it has a metrics port of its own. If not, routers serve its metrics."""
    pairs: tuple[Pair, ...] = ()
    rank_pids: tuple[int, ...] = ()
    costs: Costs | None = None
    """This is None until it has timed a step."""
    load: Load = NO_LOAD
    deferred: Load = NO_LOAD
    """The prompts in `load` that are late already, and so give way to a newcomer."""
    slots: int = 1
    step_tokens: int = 1
    """The most tokens of a prompt in one of its steps."""
    overlap_from: int = 1
    """Behind a step of this many sequences, it plans the next at once."""


class Describe(Tagged, frozen=True):
    """Asks for the `ModelCard`, so that a router needs no copy of the model."""


class ModelCard(Tagged, frozen=True):
    names: tuple[str, ...]
    fingerprint: Fingerprint
    tokenizer: bytes
    chat_templates: dict[str, str]
    """The templates by name, which is "default" or, for some models, "tool_use"."""
    special_tokens: dict[str, str]
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"


class WatchCache(Tagged, frozen=True):
    """Asks for a `CacheReport` of all that the worker has, and then of each change."""


class CacheReport(Tagged, frozen=True):
    """Hints of the prefixes that the worker can now resume from, and those it no longer can."""

    stored: list[int]
    evicted: list[int]
    flushed: bool = False
    """Whether every prefix that was reported before is gone."""


class Flush(Tagged, frozen=True):
    """Router to worker: empty every tier of the cache. The worker sends it back when it has."""

    error: str | None = None
    """On the way back: why the disk tier could not be emptied."""


class Introduce(Tagged, frozen=True):
    """Router to decode: each prefill worker's address, by incarnation.

    It replaces this router's last list.
    """

    prefill: dict[str, str]


class Targets(Tagged, frozen=True):
    """Router to flex: its --target-ttft and --target-itl in seconds, or None for the default.

    The worker keeps to the least of all routers'.
    """

    first_token: float | None = None
    gap: float | None = None


class Needed(Tagged, frozen=True):
    """Router to decode: whether this router's streams would have nowhere else to go.

    While that holds, a draining worker finishes them, and does not hand them back. It also stays
    until the router has their last tokens and says otherwise, since no one could make those again.
    """

    is_needed: bool


class Holder(Struct, frozen=True):
    """A worker that is thought to have the first `blocks` of a prompt."""

    incarnation: str
    address: str
    blocks: int
    stream: str = ""
    """In a migration, the request on that worker that has them. Otherwise they are in its cache."""


class Submit(Tagged, frozen=True):
    """Router to decode: requests to admit together or not at all.

    `prefill` lists the incarnations of the prefill workers to use, best first. If it has `LOCAL`,
    the worker computes the prompt itself once those before that are of no use.
    """

    requests: list[Request]
    prefill: list[str]
    resumed: bool = False
    """They were admitted once already, so a full queue does not refuse them."""
    streamed: bool = False
    """They are a stream's, so the router wants to hear when they are accepted."""
    holders: tuple[Holder, ...] = ()
    """The other workers that have the most of the first request's tokens, best first."""
    address: str = ""
    """Where other workers reach this one, should it be the best holder itself."""
    prepared: str = ""
    """In a migration of the one request, the id under which it was prepared."""
    source: Holder | None = None
    """The worker that has stopped it for that, if it keeps the pages."""


class Prepare(Tagged, frozen=True):
    """Router to decode: fetch the bulk of a stream that is still running on `source`."""

    request: Request
    source: Holder
    is_optional: bool
    """The stream could also stay where it is, so take it only with room to spare."""


class Prepared(Tagged, frozen=True):
    """Decode to router: the answer to `Prepare`. The room is promised until an `Abort`."""

    request_id: str
    is_ready: bool


class Release(Tagged, frozen=True):
    """Router to decode: stop a stream and hand it back, but keep its pages until an `Abort`."""

    request_id: str


class Abort(Tagged, frozen=True):
    """Router to decode: stop, because the client has left or the text is complete."""

    request_id: str
    completed: bool = False
    """What was generated is worth keeping: its text is complete, or its migration has failed."""


class Output(Struct, frozen=True, omit_defaults=True, gc=False):
    request_id: str
    token: Token | None = None
    finish_reason: str | None = None
    prefill: str | None = None
    """With a worker's first token for a request: who computed the prompt."""
    failure: Failure | None = None
    handed_back: bool = False
    """The worker makes no more tokens for the request, which should go on elsewhere."""
    unstarted: bool = False
    """With `handed_back`: the request never ran, so nothing was computed for it."""
    keeps_pages: bool = False
    """With `handed_back`, after a `Release`: another worker can fetch all of the stream's KV."""
    wants_to_move: bool = False
    """The worker is draining or short of pages, and asks for this stream to be migrated."""
    prompt_logprobs: list[Token] = []
    """With a request's very first output: its prompt's logprobs, if it asked for them."""
    timeline: Timeline | None = None
    transfers: list[Transfer] = []
    cached_tokens: int = 0
    """This and the two before it come with a worker's first token for a request."""
    accepted: bool = False
    """The request has no token yet, but the worker will not refuse it."""


class Outputs(Tagged, frozen=True):
    """Decode to router: everything from one step, in order, as two columns."""

    request_ids: list[str]
    items: list[int | Output]
    """Nearly every output is just a token, and travels as its id."""

    def __post_init__(self) -> None:
        if len(self.request_ids) != len(self.items):
            raise ValueError("the columns differ in length")

    def __iter__(self) -> Iterator[Output]:
        for request_id, item in zip(self.request_ids, self.items, strict=True):
            yield Output(request_id, Token(item)) if isinstance(item, int) else item


class Probe(Tagged, frozen=True):
    """Receiver to sender: asks for a test transfer."""

    transport: str
    tp_size: int = 1
    """The number of the receiver's ranks."""
    only_reads: bool = False
    """The receiver will never ask for a prompt to be computed."""


class ProbeAnswer(Tagged, frozen=True):
    """Sender to receiver: the page for a test transfer, or why there is none."""

    transport: str
    offers: tuple[Offer, ...] = ()
    places: tuple[int, ...] = ()
    checksums: tuple[bytes, ...] = ()
    """Like `offers`, this has one entry for each of the sender's ranks."""
    error: str | None = None


class Want(Enum):
    """Which of a prompt's KV a grant asks for. All but `PROMPT` are *reads*: nothing is computed."""

    PROMPT = "prompt"
    """All of it, computed as far as the sender does not have it."""
    CACHED = "cached"
    """As many of the first blocks as the sender's cache has, and any checkpoint at their end."""
    BULK = "bulk"
    """As many whole blocks as a running stream has, without the state that it still changes."""
    REST = "rest"
    """All of it, from a stream that has been stopped."""


class Grant(Tagged, frozen=True):
    """Receiver to sender: pages are reserved for the KV of a prompt, all but its last token."""

    handoff_id: str
    prompt: Prompt
    fingerprint: Fingerprint
    checksums: bool
    transport: str
    held: CachedBlocks = NO_BLOCKS
    """The first blocks, which the receiver has already and which are not to be sent."""
    tp_size: int = 1
    """The number of the receiver's ranks."""
    on_device: bool = False
    """Whether the receiver's pool is on a GPU, which can take larger chunks."""
    want: Want = Want.PROMPT
    holders: tuple[Holder, ...] = ()
    """With `PROMPT`: the workers that the sender may read from before it computes."""
    stream: str = ""
    """With `BULK` and `REST`: the request on the sender that has the pages."""

    @property
    def is_read(self) -> bool:
        return self.want is not Want.PROMPT


class Chunk(Tagged, frozen=True):
    """Sender to receiver: the hand-off's next pages."""

    handoff_id: str
    first: int
    count: int
    checksums: tuple[bytes, ...]
    """One entry for each of the sender's ranks, or none if checksums are off."""
    places: tuple[int, ...] = ()
    """Where to fetch the pages, unless their bytes follow this message."""
    prompt_logprobs: tuple[Token, ...] = ()
    """The prompt's next logprobs, if the grant asked for them."""
    timeline: Timeline | None = None
    """Where the sender's time has gone so far."""
    cached_tokens: int = 0
    """How much of the prompt the sender did not compute. A read brings just that much."""


class Landed(Tagged, frozen=True):
    """Receiver to sender: one more chunk has landed and is verified."""

    handoff_id: str


class Ack(Tagged, frozen=True):
    """Receiver to sender: every page has landed and is verified.

    With checksums off, the sender sends it back.
    """

    handoff_id: str


class Cancel(Tagged, frozen=True):
    """Either way: the hand-off is over."""

    handoff_id: str
    reason: str
    damaged: bool = False
    """A page failed its checksum, and may have been damaged in the sender's own pool."""
    turned_away: bool = False
    """Nothing went wrong: the sender has no room to start the prompt."""


Message = (
    Beat
    | Hello
    | Goodbye
    | Status
    | Describe
    | ModelCard
    | WatchCache
    | CacheReport
    | Flush
    | Introduce
    | Targets
    | Needed
    | Submit
    | Prepare
    | Prepared
    | Release
    | Abort
    | Outputs
    | Probe
    | ProbeAnswer
    | Grant
    | Chunk
    | Landed
    | Ack
    | Cancel
    | BetweenRanks
)
