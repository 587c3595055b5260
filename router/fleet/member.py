"""One worker, as a router knows it."""

from collections import Counter
from collections.abc import Callable

from baton.protocol.costs import Load
from baton.protocol.messages import CacheReport, Flush, Holder, Needed, Status
from baton.transport.links.contact import Contact
from baton.transport.links.link import Link

_REPORTED_WITHIN_SECONDS = 0.4


class Member:
    """What the router knows of one incarnation of a worker, for as long as their link lasts."""

    def __init__(self, contact: Contact, link: Link, status: Status, now: float) -> None:
        self.contact = contact
        self.link = link
        self.status = status
        self.status_at = self.stepped_at = now
        """When its last status came, and when the last that told of a new step."""
        self.load = status.load
        """What it has reported, and what has been sent to it since."""
        self.state = ""
        """The worker's own state, or "silent" or "leaving". The fleet keeps this up to date."""
        self.paired: frozenset[str] = frozenset()
        """A decode worker can use the prefill workers that have these incarnations."""
        self.introduced: dict[str, str] = {}
        """A decode worker was last told of these prefill workers' addresses, by incarnation."""
        self.is_needed = False
        """A decode worker was last told that no other could take over its streams."""
        self.tokens_sent = 0
        """These tokens were sent to the worker after its last status, which cannot show them."""
        self.last_chosen = 0
        self._last_choice_seen = (0, 0.0)
        self.cached: set[int] = set()
        """The worker has reported the prefixes with these hints (short hashes) as cached."""
        self.expected: Counter[int] = Counter()
        """Prompts with these hints are on their way to the worker, which will soon cache them."""
        self.recent_tokens = 0.0
        """This is a decaying sum of the uncached tokens that this router has sent the worker."""
        self.flushes_asked = self.flushes_done = 0
        self.flush_error: str | None = None
        """This says why the last flush left something on the worker's disk."""

    @property
    def address_for_peers(self) -> str:
        return self.status.advertised or self.contact.address

    @property
    def room(self) -> int:
        """About how many more tokens the worker could hold."""
        pages = self.status.pages
        unused = (pages["free"] + pages["cached"]) / pages["total"]
        return max(0, int(unused * self.status.limits.pool_tokens) - self.queued_tokens)

    @property
    def queued_tokens(self) -> int:
        return self.status.queued_tokens + self.tokens_sent

    def pool_share(self, tokens: int) -> float:
        """About what share of its pool would be taken, with its queue and so many tokens more."""
        status = self.status
        taken = (status.pages["used"] + status.pages["quarantined"]) / status.pages["total"]
        return taken + (self.queued_tokens + tokens) / status.limits.pool_tokens

    def note_status(self, status: Status, now: float) -> None:
        if status.steps != self.status.steps:
            self.stepped_at = now
        self.status, self.status_at = status, now
        self.load, self.tokens_sent = status.load, 0

    def note_sent(self, load: Load, tokens: int) -> None:
        self.load += load
        self.tokens_sent += tokens

    def as_holder(self, blocks: int, stream: str = "") -> Holder:
        return Holder(self.status.incarnation, self.address_for_peers, blocks, stream)

    def forget_unreported(self, now: float) -> None:
        """Stop counting tokens that never reached the worker, since no new status will come."""
        choice, seen_at = self._last_choice_seen
        if choice != self.last_chosen:
            self._last_choice_seen = (self.last_chosen, now)
        elif now - seen_at > _REPORTED_WITHIN_SECONDS:
            self.load, self.tokens_sent = self.status.load, 0

    def tell_if_needed(self, is_needed: bool) -> None:
        if is_needed != self.is_needed:
            self.is_needed = is_needed
            self.link.send(Needed(is_needed))

    def note(self, report: CacheReport) -> None:
        """Bring `cached` up to date with the worker's report."""
        if report.flushed:
            self.cached.clear()
        self.cached.difference_update(report.evicted)
        self.cached.update(report.stored)

    def flush_cache(self) -> Callable[[], bool]:
        """Ask the worker to flush its cache, and return a function that says whether it has."""
        self.flushes_asked += 1
        number = self.flushes_asked
        self.link.send(Flush())
        return lambda: self.flushes_done >= number
