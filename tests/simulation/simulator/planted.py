"""Bugs planted in the production code, to show that the simulator can catch them."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest.mock import patch

from baton.decode.fetcher import PromptFetcher
from baton.engine.kv.allocator import PageAllocator
from baton.engine.kv.cache import is_checkpoint
from baton.engine.kv.cache.host import HostTier
from baton.engine.kv.cache.host_memory import HostMemory
from baton.engine.kv.cache.loads import Load
from baton.engine.kv.hisparse.allocator import BufferAllocator
from baton.engine.kv.manager import KVManager
from baton.engine.kv.tables import Tables
from baton.engine.runner.tokens import TokenSelector
from baton.engine.scheduler.planner import StepPlanner
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.shares import Shares
from baton.protocol.ledger import CHECKPOINTS, HANDOFF_SLOTS, PAGES, RECURRENT_PAGES, TRANSFERS, Account
from baton.protocol.prefix import extend_keys
from baton.transport.handoff.pages import Exposure
from baton.transport.handoff.quarantine import Quarantine
from baton.transport.handoff.receiver import Receiver
from baton.transport.movers import Copying
from baton.worker.health import Health
from baton.worker.sharing.lender import Lender
from baton.worker.tp.group import PendingOperation
from baton.worker.tp.pages import GroupPages
from tests.simulation.simulator.model import PAGE_SIZE, StandIn
from tests.simulation.simulator.movers import RemoteConnection
from tests.simulation.simulator.world import Flight


def skipped_release():
    """An exit in the middle of a hand-off forgets the pages."""
    close = Account.close

    def forgetful(account):
        if any(entry.kind is HANDOFF_SLOTS for entry in account._entries):
            account._entries = {entry: None for entry in account._entries if entry.kind is not PAGES}
        close(account)

    return patch.object(Account, "close", forgetful)


def double_release():
    """A preemption frees pages by hand as well as through the ledger, and the pool does not object."""
    preempt = Scheduler.preempt

    def twice(scheduler, sequence):
        scheduler.kv.pool._free.extend(sequence.pages.ravel().tolist())
        preempt(scheduler, sequence)

    return patch.object(Scheduler, "preempt", twice)


def transfers_share_a_release():
    """A receiver abandons all of its transfers in one callback, so one that raises lets the rest escape."""
    fetch = Receiver._fetch

    def lumped(receiver, chunk, payload):
        def abandon_all():
            transfers = [transfer for transfer, _, _ in receiver._transfers]
            receiver._transfers.clear()
            for transfer in transfers:
                receiver._handoffs.quarantine.abandon(transfer)

        fetch(receiver, chunk, payload)
        for _, entry, _ in receiver._transfers:
            entry.release = lambda: None
        if receiver._transfers:
            receiver._account.enter(TRANSFERS, 0, abandon_all)

    return patch.object(Receiver, "_fetch", lumped)


def failed_release_only_logged():
    return patch.object(Health, "failed", False)


def no_checksum():
    return patch.object(StandIn, "checksums", lambda store, pages: b"")


def page_reused_during_transfer():
    pin = Account.pin
    return patch.object(Account, "pin", lambda account, user: isinstance(user, Flight) or pin(account, user))


def no_quarantine():
    return patch.object(Quarantine, "abandon", lambda quarantine, transfer: transfer.abandon())


def aborted_result_cached():
    """A sequence that loses its slot leaves its prompt in the cache, finished or not."""
    vacate = Scheduler._vacate

    def hoarding(scheduler, sequence):
        kv = scheduler.kv
        state = kv.cache._states[sequence]
        for block in state.prefill.blocks if state.prefill and kv.tables.full else ():
            kv.index.put(state.keys[block], sequence.pages[block, : kv.tables.full].tolist())
        vacate(scheduler, sequence)

    return patch.object(Scheduler, "_vacate", hoarding)


def tenants_share():
    def keyed_alike(keys, prompt, *rest):
        extend_keys(keys, replace(prompt, tenant=""), *rest)

    return patch("baton.engine.kv.cache.prefix.extend_keys", keyed_alike)


def load_unverified():
    def trusting(tier, copies):
        with suppress(ValueError):
            load(tier, copies)

    load = HostMemory._load
    return patch.object(HostMemory, "_load", trusting)


def page_reused_during_load():
    pin = Account.pin
    return patch.object(Account, "pin", lambda account, user: isinstance(user, Load) or pin(account, user))


def short_ring():
    """A window's ring has no room for a whole step."""
    return patch.object(Tables, "ring", property(lambda tables: tables.reach + 1))


def stale_state():
    """A sequence starts from the recurrent state that its pages' last owner left."""
    return patch.object(GroupPages, "clear", lambda pages, numbers: None)


def frame_overrun():
    """A step may write over the frame that a rejected draft or a checkpoint still needs."""
    return patch.object(Tables, "furthest_end", lambda tables, position: 10**6)


def leaked_checkpoint():
    """An exit in mid-prompt forgets the checkpoints of recurrent state that were not cached yet."""
    close = Account.close

    def forgetful(account):
        if any(entry.kind is RECURRENT_PAGES for entry in account._entries):
            account._entries = {entry: None for entry in account._entries if entry.kind is not CHECKPOINTS}
        close(account)

    return patch.object(Account, "close", forgetful)


def row_counts_without_its_token():
    """A row that was planned on a token whose mask came late is sampled all the same."""
    return patch.object(TokenSelector, "_continuing", lambda selector, step, spans, statuses: spans >= 0)


def checkpoints_outlive_flush():
    def sparing(tier):
        for name in [name for name in tier if not is_checkpoint(name)]:
            tier.drop(name)

    return patch.object(HostTier, "clear", sparing)


def rank_0_decides_alone():
    """It takes a transfer or a load for done when its own part is."""
    return patch.object(PendingOperation, "done", property(lambda operation: operation._own.done))


def draft_pushes_window_out():
    """A draft may be longer than a ring has room for."""
    add_drafts = StepPlanner._add_drafts

    def unbounded(planner, plan, speculation):
        def longer(rooms):
            return {sequence: draft and draft + [1] * 8 for sequence, draft in propose(rooms).items()}

        propose = speculation.propose
        plan.spare_logit_rows += 20
        with (
            patch.object(KVManager, "most_in_flight", 100),
            patch.multiple(speculation, propose=longer, share=lambda tokens: 20),
        ):
            add_drafts(planner, plan, speculation)

    return patch.object(StepPlanner, "_add_drafts", unbounded)


def buffer_keeps_its_lease():
    """A device buffer passes to another sequence with the last one's latents in it."""
    attach = BufferAllocator.attach

    def same_number(buffers, slot, account):
        buffers._lease_numbers = iter([0])
        attach(buffers, slot, account)

    return patch.object(BufferAllocator, "attach", same_number)


def scratch_overrun():
    return patch.object(BufferAllocator, "longest_span", lambda buffers, slot, start: 100)


def device_copy_not_quarantined():
    return patch.object(Copying, "abandon", lambda copying: ())


def page_reused_while_device_reads():
    pin = Account.pin
    return patch.object(Account, "pin", lambda account, user: isinstance(user, Exposure) or pin(account, user))


def announced_before_ready():
    """A sender does not wait for its own device."""
    return patch.object(Exposure, "done", True)


def remote_read_not_fenced():
    return patch.object(RemoteConnection, "bypasses_store", False)


def heaviest_tenant_first():
    """The order of turns is upside down, so whoever has the most running gets more."""
    in_turn = Shares.in_turn
    return patch.object(Shares, "in_turn", lambda shares, heads, running: in_turn(shares, heads, running)[::-1])


def priority_never_yields():
    return patch("baton.engine.scheduler.waiting.MOST_OVERTAKES", 10**9)


def workers_wait_on_each_other():
    """A holder answers a read only once its own hand-offs have ended, though one may be waiting for the reader."""
    lend = Lender._lend

    def when_idle(lender, sequence, read):
        if all(end.is_read for end in lender._handoffs.live.values()):
            lend(lender, sequence, read)

    return patch.object(Lender, "_lend", when_idle)


def token_made_on_both_sides():
    """The source of a migration hands a stream back, and goes on generating it."""
    return patch.object(Scheduler, "stop", lambda scheduler, sequence: True)


def page_read_across_tenants():
    """A holder looks a read's tokens up under whichever tenant has the most of them."""
    lend_cached = Lender._lend_cached

    def any_tenant(lender, sequence, read):
        cache, prompt = lender._kv.cache, sequence.prompt

        def look_up_as(tenant):
            cache._states[sequence] = type(cache._states[sequence])(may_store=True)
            sequence.prompt = replace(prompt, tenant=tenant)
            return cache.cached_tokens(sequence)

        look_up_as(max("abc", key=look_up_as))
        return lend_cached(lender, sequence, read)

    def as_if_all_had_it(members, hints):
        return [member.as_holder(len(hints)) for member in members]

    patches = ExitStack()
    patches.enter_context(patch.object(Lender, "_lend_cached", any_tenant))
    # Routers' hints are by tenant too, and would seldom lead a reader to another's pages.
    patches.enter_context(patch("baton.router.fleet.dispatch.best_holders", as_if_all_had_it))
    return patches


def disk_entry_unverified():
    """An entry is believed wherever it lies, so long as its pages match its own checksums."""
    return patch("baton.engine.kv.disk.entry._digest", lambda path, header, body: bytes(16))


def lent_page_not_held():
    return patch.object(PageAllocator, "borrow", lambda allocator, pages, account: None)


def computed_reported_as_cached():
    """Decode reports what it had itself, though prefill computed it again."""
    note = PromptFetcher._note_cached

    def generous(fetcher, job, receiver):
        receiver.sender_cached_tokens = max(receiver.sender_cached_tokens or 0, PAGE_SIZE * receiver._grant.held.blocks)
        note(fetcher, job, receiver)

    return patch.object(PromptFetcher, "_note_cached", generous)


_BUGS = (
    skipped_release,
    double_release,
    transfers_share_a_release,
    failed_release_only_logged,
    no_checksum,
    page_reused_during_transfer,
    no_quarantine,
    aborted_result_cached,
    tenants_share,
    load_unverified,
    page_reused_during_load,
    short_ring,
    stale_state,
    frame_overrun,
    leaked_checkpoint,
    row_counts_without_its_token,
    checkpoints_outlive_flush,
    rank_0_decides_alone,
    draft_pushes_window_out,
    buffer_keeps_its_lease,
    scratch_overrun,
    device_copy_not_quarantined,
    page_reused_while_device_reads,
    announced_before_ready,
    remote_read_not_fenced,
    heaviest_tenant_first,
    priority_never_yields,
    workers_wait_on_each_other,
    token_made_on_both_sides,
    page_read_across_tenants,
    disk_entry_unverified,
    lent_page_not_held,
    computed_reported_as_cached,
)
PLANTED = {bug.__name__: bug for bug in _BUGS}
