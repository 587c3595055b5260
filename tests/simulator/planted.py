"""Bugs planted in the production code, to show that the simulator can catch them."""

from unittest.mock import patch

from engine.scheduler import Scheduler
from protocol.ledger import HANDOFF_SLOTS, PAGES, Account
from tests.simulator.model import StandIn
from tests.simulator.world import Flight
from transport.quarantine import Quarantine


def skipped_release():
    """An exit in the middle of a hand-off forgets the pages."""
    close = Account.close

    def forgetful(account):
        if any(entry.kind == HANDOFF_SLOTS for entry in account._entries):
            account._entries = [entry for entry in account._entries if entry.kind != PAGES]
        close(account)

    return patch.object(Account, "close", forgetful)


def double_release():
    """A preemption frees pages by hand as well as through the ledger, and the pool does not object."""
    unseat = Scheduler.unseat

    def twice(scheduler, sequence):
        scheduler.pool._free.extend(sequence.pages.tolist())
        unseat(scheduler, sequence)

    return patch.object(Scheduler, "unseat", twice)


def no_checksum():
    return patch.object(StandIn, "checksums", lambda store, pages: b"")


def page_reused_during_transfer():
    pin = Account.pin
    return patch.object(Account, "pin", lambda account, user: isinstance(user, Flight) or pin(account, user))


def no_quarantine():
    return patch.object(Quarantine, "abandon", lambda quarantine, landing: landing.abandon())


def aborted_result_cached():
    """The pages of a step whose request was aborted are remembered, and a later prompt starts from them."""
    complete, seat = Scheduler.complete, Scheduler.seat

    def remember(scheduler, step, tokens):
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            if sequence.account.closed and span.start + len(span.tokens) >= scheduler.pool.page_size:
                scheduler.cached = (sequence.tokens[: scheduler.pool.page_size], span.pages[0])
        return complete(scheduler, step, tokens)

    def reuse(scheduler, *allowed, **shared):
        seated = seat(scheduler, *allowed, **shared)
        tokens, page = getattr(scheduler, "cached", (None, None))
        for sequence in seated:
            if sequence.tokens[:-1][: scheduler.pool.page_size] == tokens:
                sequence.pages[0], sequence.computed = page, len(tokens)
        return seated

    return patch.multiple(Scheduler, complete=remember, seat=reuse)


_BUGS = (
    skipped_release,
    double_release,
    no_checksum,
    page_reused_during_transfer,
    no_quarantine,
    aborted_result_cached,
)
PLANTED = {bug.__name__: bug for bug in _BUGS}
