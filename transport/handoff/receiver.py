"""The end of a hand-off that fetches the pages."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from baton.protocol.door import Admitted
from baton.protocol.ledger import TRANSFERS, Account, Entry
from baton.protocol.messages import Ack, Cancel, Chunk, Grant, Landed
from baton.protocol.requests import Prompt, Request, Token
from baton.protocol.timeline import Timeline
from baton.transport.handoff.connection import RankConnection
from baton.transport.handoff.ends import End, Handoffs
from baton.transport.handoff.machine import Event, State
from baton.transport.handoff.transfer import DAMAGED, Transfer
from baton.transport.links.link import Link, Payload
from baton.transport.movers import Parcel


class Receiver(End):
    """Sends a grant, then fetches and verifies each chunk that the sender announces.

    Each transfer is a ledger entry whose release quarantines what may still be written. So after a
    failure the pages must be given back, and not used for another attempt.
    """

    def __init__(
        self,
        handoffs: Handoffs,
        admitted: Admitted[Request] | Admitted[Prompt],
        account: Account,
        link: Link,
        connection: RankConnection,
        grant: Grant,
        pages: Sequence[int],
        on_end: Callable[["Receiver", str | None], None],
        count_pages: Callable[[int], int] | None = None,
    ) -> None:
        """`pages` are where the KV goes, in the order in which it comes.

        If the sender may have only a prefix, `count_pages` says how many of them so many tokens fill.
        """
        super().__init__(handoffs, admitted, account, link, grant, partial(on_end, self))
        handoffs.counters["receivers_created"] += 1
        self.waiting_since = self.started
        self.was_declined = False
        """Whether the sender cancelled before it had announced any page."""
        self.prompt_logprobs: list[Token] = []
        self.sender_timeline = Timeline()
        self.sender_cached_tokens: int | None = None
        """How much of the prompt the sender did not compute. It is None until a chunk has come."""
        self._connection = connection
        self._pages = pages
        self._count_pages = count_pages
        self._pages_fetched = 0
        self._transfers: deque[tuple[Transfer, Entry, float]] = deque()
        """The transfers under way, oldest first, each with its ledger entry and start time."""
        link.send(grant)

    def on_message(self, message: Chunk | Landed | Ack | Cancel, payload: Payload) -> None:
        if isinstance(message, Chunk):
            self._fetch(message, payload)
        elif isinstance(message, Ack):
            self._apply(Event.ACK)
        else:
            self.was_declined = isinstance(message, Cancel) and not self._pages_fetched
            super().on_message(message, payload)

    def poll(self) -> None:
        while self._transfers and self.state is State.OPEN:
            transfer, entry, started = self._transfers[0]
            done = transfer.done  # This verifies the pages, so it must come before `error`.
            if not done or transfer.error:
                self._fail_if_lost(transfer, started)
                return
            self._transfers.popleft()
            self._account.give_back_entry(entry)
            self._landed(len(transfer.pages))
        self._handoffs.waiting_on_mover.pop(self, None)

    def _fetch(self, chunk: Chunk, payload: Payload) -> None:
        if self._count_pages and not self._pages_fetched:
            self._pages = self._pages[: self._count_pages(chunk.cached_tokens)]
        pages = self._pages[chunk.first : chunk.first + chunk.count]
        if problem := self._problem_with(chunk, pages):
            self.fail(problem)
            return
        self._pages_fetched += len(pages)
        self.prompt_logprobs += chunk.prompt_logprobs
        self.sender_timeline = chunk.timeline or Timeline()
        self.sender_cached_tokens = chunk.cached_tokens

        parcel = Parcel(chunk.count, chunk.places, payload, checksums=chunk.checksums)
        transfer = self._connection.fetch(parcel, pages)
        # Transfers go back before pages do, so the quarantine takes its hold while ours still
        # lasts. For a transfer that has ended, this release does nothing.
        entry = self._account.enter(
            TRANSFERS, 1, partial(self._handoffs.quarantine.abandon, transfer)
        )
        self._transfers.append((transfer, entry, self._handoffs.clock()))
        self._handoffs.waiting_on_mover[self] = None
        self.poll()

    def _problem_with(self, chunk: Chunk, pages: Sequence[int]) -> str | None:
        if chunk.first != self._pages_fetched or not 0 < chunk.count == len(pages):
            return "a chunk is out of place"
        if self.is_read and self.sender_cached_tokens not in (None, chunk.cached_tokens):
            return "the read has changed its length"
        if self._grant.checksums and not chunk.checksums:
            return "a chunk has no checksums"
        prompt = self._grant.prompt
        wanted = 0 if prompt.logprobs is None else len(prompt.tokens) - 1
        got = len(self.prompt_logprobs) + len(chunk.prompt_logprobs)
        is_last = chunk.first + chunk.count == len(self._pages)
        if got > wanted or (is_last and got < wanted):
            return "the prompt's logprobs do not match its length"
        return None

    def _fail_if_lost(self, transfer: Transfer, started: float) -> None:
        timeout = self._handoffs.timeout
        error = transfer.error
        if error is None and self._handoffs.clock() - started > timeout:
            error = f"pages did not arrive in {timeout:g} s"
        if error is None:
            return
        if error == DAMAGED:
            self._handoffs.counters["checksum_failures"] += 1
            self.damaged = True
        else:
            self._connection.fail(error)
        self.fail(error)

    def _landed(self, pages: int) -> None:
        self._moved(pages, len(self._pages), "kv_bytes_received")
        self.link.send(Ack(self._id) if self.state is State.COMPLETE else Landed(self._id))
        # Without checksums, only the sender's own Ack shows that it had not given up and reused the
        # pages while they were being read.
        if self.state is State.COMPLETE and self._grant.checksums:
            self._apply(Event.ACK)
