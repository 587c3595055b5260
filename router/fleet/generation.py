"""A request as the router runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from baton.protocol.ledger import Account
from baton.protocol.messages import Holder, Output
from baton.protocol.requests import Request
from baton.router.fleet.attainment import TokenTimes
from baton.router.fleet.member import Member
from baton.router.fleet.version import Version

OnOutput = Callable[[Output, str], None]
"""Takes an output and its decode worker's id. The last call has a finish reason or a failure."""
MoveKind = Literal["failover", "migration"]


class Move(NamedTuple):
    """A generation that one decode worker had begun has gone on at another."""

    kind: MoveKind
    origin: str
    target: str
    after_tokens: int


@dataclass(eq=False)
class Submission:
    """What all of one API request's generations have in common."""

    model: str
    version: Version
    streamed: bool = False
    """The workers say when they have accepted the generations of a stream."""
    has_begun: bool = False
    """One of the generations has had a token, so all of them must stay within the version."""


@dataclass(eq=False)
class Generation:
    """One choice of one prompt, across however many decode workers it takes."""

    request: Request
    on_output: OnOutput
    account: Account
    submission: Submission
    times: TokenTimes
    output: list[int] = field(default_factory=list)
    member: Member | None = None
    left: Member | None = None
    """The first worker that has left it since its last token."""
    is_migrating: bool = False
    """Its latest attempt is a migration."""
    move: Move | None = None
    """How it came to the worker that made its latest token, if it came from another."""
    attempts: int = 0
    waiting_since: float = 0.0
    workers_lost: int = 0
    workers_lost_in_a_row: int = 0
    """This count starts again at each token."""
    completed: bool = False
    has_failed: bool = False
    """It has ended with an error that was the server's."""
    accepted: bool = False
    """The worker that has it now has said that it will not refuse it."""
    cached_at_first: int = 0
    """This many of its tokens were in some worker's cache when it was first placed."""
    was_interrupted: bool = False
    """A worker has left it after some of its tokens may have been computed."""
    last_source: Holder | None = None
    """A failed migration has left its KV in this worker's cache, which may not have reported it."""

    @property
    def attempt_id(self) -> str:
        """The request id that its worker sees. It is new at each attempt, so stale outputs miss."""
        return f"{self.request.id}.{self.attempts}"

    @property
    def length(self) -> int:
        """How many tokens it has so far, with its prompt."""
        return len(self.request.prompt.tokens) + len(self.output)

    @property
    def longest(self) -> int:
        """The most tokens that it can come to have."""
        return len(self.request.prompt.tokens) + self.request.sampling.max_tokens

    def as_request(self) -> Request:
        """The request for the current attempt, which goes on after the tokens so far."""
        return replace(self.request, id=self.attempt_id, output=list(self.output))

    def cancel(self) -> None:
        """End it, whether it has finished or not. A worker that still has it is told to stop."""
        self.account.close()

    def note_interruption(self, member: Member) -> None:
        self.was_interrupted = True
        self.left = self.left or member

    def note_first_token(self, member: Member) -> None:
        """Only a token makes a move real, since a worker that was tried may be lost as well."""
        left, self.left, self.move = self.left, None, None
        if left and left.status.incarnation != member.status.incarnation:
            kind: MoveKind = "migration" if self.is_migrating else "failover"
            self.move = Move(kind, left.status.id, member.status.id, len(self.output))

    def complete(self) -> None:
        """End a generation whose text is complete. Its worker may not know, as at a stop string."""
        self.completed = True
        self.account.close()
