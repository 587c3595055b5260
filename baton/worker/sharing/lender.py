"""Answering other workers' reads. A read takes no slot and waits for no step and no third worker.

So two workers that read from each other cannot deadlock. What is not at hand is not given.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.engine.kv.cache.exchange import Loan
from baton.engine.kv.manager import KVManager
from baton.engine.sequence import Sequence
from baton.protocol.door import Admitted, admit_prompt
from baton.protocol.errors import Failure, invalid, overloaded, unavailable
from baton.protocol.ledger import REQUESTS
from baton.protocol.messages import Cancel, Grant, Message, Probe, Want
from baton.protocol.orders import Pull
from baton.protocol.requests import Prompt
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.pairing import ProbeResponder
from baton.transport.handoff.sender import Sender, SenderProgress
from baton.transport.links.link import Link
from baton.worker.health import Health
from baton.worker.profile import Profile

_MOST_READS = 16_384
_READER_CAP = 0.5
"""One reader's loans may pin this fraction of the pool, or one prefix if that is longer.

Pages that a running sequence holds anyway do not count.
"""

FindStream = Callable[[Grant], Sequence | None]
"""Returns the running sequence that a grant names, if it has the KV that is wanted."""


@dataclass
class _Read:
    grant: Grant
    sender: Sender
    loan: Loan | None = None


class Lender:
    """Owns a `Sender` for each read, and answers the test transfers of every receiver."""

    def __init__(self, profile: Profile, kv: KVManager, handoffs: Handoffs, health: Health) -> None:
        self._find_stream: FindStream = lambda grant: None
        self.prompt_receivers: set[Link] = set()
        """The decode workers that have paired with this one."""
        self._profile = profile
        self._kv = kv
        self._handoffs = handoffs
        self._health = health
        self._responder = ProbeResponder(handoffs.pages)
        self._reads: dict[Sequence, _Read] = {}
        """Each read's sequence only names its prefix. It never enters the scheduler."""
        self._pinned: Counter[Link] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._reads)

    def lend_streams(self, find: FindStream) -> None:
        """Also answer reads of running streams, which only the half that generates knows by id."""
        self._find_stream = find

    def on_message(self, link: Link, message: Message) -> bool:
        """Handle a message if it is a lender's, and return whether it was."""
        answer_pull = self._handoffs.pages.movers.answer_pull
        if isinstance(message, Grant) and message.is_read:
            self._on_grant(link, message)
        elif isinstance(message, Probe):
            if not message.only_reads:
                self.prompt_receivers.add(link)
            self._responder.answer(link, message)
        elif isinstance(message, Pull) and answer_pull:
            answer_pull(link, message)
        else:
            return False
        return True

    def on_lost(self, link: Link) -> None:
        self.prompt_receivers.discard(link)

    def door(self, link: Link, grant: Grant) -> Admitted[Prompt] | Failure:
        """Check what must hold of every grant, whatever it asks for."""
        name = self._profile.id
        if mismatch := grant.fingerprint.mismatch(self._handoffs.fingerprint):
            return invalid(f"{name} does not match: its {mismatch}")
        if not self._responder.offers(grant.transport, grant.tp_size):
            return invalid(f"{name} does not offer that transport")
        if (link, grant.handoff_id) in self._handoffs.live:
            return invalid("the hand-off id is in use")
        if not self._kv.leaves_pages_to_send(grant.held, len(grant.prompt.tokens) - 1):
            return invalid("the grant leaves nothing to send")
        return admit_prompt(grant.prompt, self._profile.limits)

    def poll(self) -> None:
        """Go on with the reads that wait for this worker's own host tier."""
        for sequence, succeeded in self._kv.exchange.poll_loans():
            read = self._reads[sequence]
            if succeeded and read.loan:
                self._send(read, read.loan)
            else:
                read.sender.fail("cached pages could not be loaded")
        for sequence, read in list(self._reads.items()):
            if read.loan is None:
                self._lend(sequence, read)

    def _on_grant(self, link: Link, grant: Grant) -> None:
        admitted = self._read_door(link, grant)
        if isinstance(admitted, Failure):
            link.send(Cancel(grant.handoff_id, admitted.message))
            return
        account = self._handoffs.ledger.open()
        sequence = Sequence.for_pages(admitted, account, lane=link)
        self._kv.cache.open(sequence)
        on_end = partial(self._ended, sequence)
        read = _Read(grant, Sender(self._handoffs, admitted, account, link, grant, on_end))
        self._reads[sequence] = read
        account.enter(REQUESTS, 0, partial(self._reads.pop, sequence))
        self._lend(sequence, read)

    def _read_door(self, link: Link, grant: Grant) -> Admitted[Prompt] | Failure:
        if self._health.failed:
            return unavailable(f"{self._profile.id} does not trust its pool")
        if len(self._reads) >= _MOST_READS:
            return overloaded(f"{self._profile.id} has {_MOST_READS} reads under way")
        return self.door(link, grant)

    def _lend(self, sequence: Sequence, read: _Read) -> None:
        stream = self._find_stream(read.grant) if read.grant.stream else None
        if stream is not None:
            loan: Loan | None = self._lend_stream(sequence, read.grant, stream)
        elif read.grant.want is Want.REST:
            loan = Loan(0, [])
        else:
            loan = self._lend_cached(sequence, read)
        if loan is None:
            return
        read.loan = loan
        if not loan.pages:
            sequence.account.close()  # This cancels the read.
        elif not loan.loading:
            self._send(read, loan)

    def _lend_cached(self, sequence: Sequence, read: _Read) -> Loan | None:
        kv, reader = self._kv, read.sender.link
        pinned = self._pinned[reader]
        cap = int(_READER_CAP * kv.pool.total) if pinned else kv.pool.total
        miss = kv.exchange.miss(sequence, read.grant.held, read.grant.want is Want.BULK)
        loan = kv.exchange.lend(sequence, miss, most_pinned=max(0, cap - pinned))
        if loan is not None:
            pins = Counter({reader: loan.pinned})
            self._pinned += pins
            sequence.account.enter(REQUESTS, 0, partial(self._unpin, pins))
        return loan

    def _lend_stream(self, sequence: Sequence, grant: Grant, stream: Sequence) -> Loan:
        """Lend a stream's own pages. It holds them anyway, so they count against no cap."""
        kv = self._kv
        blocks = sequence.reusable_length // kv.tables.page_size
        if grant.want is Want.REST:
            kv.seal_pages(stream, grant.held, stream.reusable_length)
            pages = kv.pages_to_transfer(stream, grant.held)
        else:
            pages = kv.tables.in_blocks(stream.pages, grant.held.full, blocks)
        kv.allocator.borrow(pages, sequence.account)
        return Loan(blocks, pages)

    def _send(self, read: _Read, loan: Loan) -> None:
        tokens = loan.blocks * self._kv.tables.page_size
        if read.grant.want is Want.REST:
            tokens = len(read.grant.prompt.tokens) - 1
        read.sender.send(SenderProgress(loan.pages, len(loan.pages), cached_tokens=tokens))

    def _unpin(self, pins: Counter[Link]) -> None:
        self._pinned -= pins

    def _ended(self, sequence: Sequence, error: str | None) -> None:
        if self._reads[sequence].sender.damaged:
            # The damage may be in this pool, where another read would give it a fresh checksum.
            self._kv.cache.distrust(sequence)
        sequence.account.close()
