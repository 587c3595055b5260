"""What the generator keeps for each request, beside its sequence."""

from dataclasses import dataclass, field

from baton.engine.sequence import Sequence
from baton.protocol.door import Admitted
from baton.protocol.messages import LOCAL, Holder
from baton.protocol.requests import Request
from baton.transport.links.link import Link


@dataclass(eq=False)
class Family:
    """What the choices of one prompt have in common."""

    prefill_choices: list[str]
    """The incarnations of the prefill workers that the router suggests, best first."""
    holders: tuple[Holder, ...] = ()
    """The other workers that the router thinks have the most of the prompt."""
    own_address: str = ""
    """Where the router says that other workers reach this one."""
    failed_on: list[str] = field(default_factory=list)
    """The incarnations on which a hand-off has failed since a choice last started to stream."""
    turned_away_by: list[str] = field(default_factory=list)
    """These flex workers had no room for the prompt, and are not asked again."""


@dataclass(eq=False)
class PromptOrigin:
    """Where a prompt's KV came from. A fork has its parent's."""

    prefilled_by: str = LOCAL
    cached_tokens: int | None = None

    def note_cached(self, tokens: int) -> None:
        """Keep the fewest cached tokens of any attempt, as a retry may hit an earlier one's KV."""
        self.cached_tokens = (
            tokens if self.cached_tokens is None else min(tokens, self.cached_tokens)
        )


@dataclass(eq=False, slots=True)
class DecodeJob:
    """One request on this worker."""

    admitted: Admitted[Request]
    sequence: Sequence
    router: Link
    family: Family
    origin: PromptOrigin = field(default_factory=PromptOrigin)
    reported: bool = False
    """Whether its router has had its first output from this worker."""
    prepared: str = ""
    """If this worker has prepared for the stream, the id under which it did."""
    source: Holder | None = None
    """The worker that it is migrating from, until its pages have been asked for."""

    @property
    def id(self) -> str:
        return self.admitted.work.id
