"""What must hold of a simulated worker after every event."""

from baton.engine.kv.cache import key_of
from baton.engine.runner.batch import scratch_rows
from baton.engine.sequence import NO_SLOT
from baton.protocol.ledger import SCRATCH
from baton.transport.handoff.sender import Sender
from tests.simulation.simulator.model import PAGE_SIZE
from tests.simulation.simulator.world import require


def check(worker):
    unowned = {*worker.pool._free, *worker.pool._idle}
    _check_releases(worker)
    _check_pages(worker, unowned)
    _check_transfers(worker, unowned)
    _check_reads(worker)
    if worker.generator:
        _check_migrations(worker)
    if worker.store.on_device:
        _check_devices(worker, unowned)
    index, policy = worker.index, worker.kv.cache._checkpoints.policy
    within = len(index.checkpoints) <= policy.most and index.checkpoint_pages <= policy.most_pages
    require(within, "the checkpoints are over their budget")
    orphans = worker.tables.full and any(key_of(name) not in index for name in index.checkpoints)
    require(not orphans, "a checkpoint has outlived its block")
    if worker.hisparse:
        _check_buffers(worker)
    if worker.model_drafter:
        _check_draft_pages(worker)


def is_empty(worker):
    """Whether nothing is left in any tier, nor in anybody's books."""
    usage, cache, scheduler = worker.index.usage, worker.kv.cache, worker.scheduler
    left = [usage["host_pages"], usage["checkpoints"], worker.index.every_name(), worker.index._names, cache._trail]
    left += [cache._states, cache._prefills, cache.loads._under_way, cache._checkpoints._pending]
    left += [scheduler._planner._new_pages, scheduler._late_masks, worker.kv.allocator.headroom]
    left += [scheduler._displaced, scheduler._shares._present]
    left += vars(scheduler._families).values()
    left += [worker.handler.core.journal._entries, worker.group._pending, worker.drafter and worker.drafter.answers]
    core = worker.handler.core
    left += [worker.kv.allocator._borrowed, core.lender._reads, core.lender._pinned]
    left += [core.prefetcher._turns, core.prefetcher._waits, worker.files and worker.files.contents]
    if generator := worker.generator:
        left += [generator._arrivals._arrivals, generator._departures._stopped, generator._fetcher._local._started]
    if worker.hisparse:
        left += [worker.kv.buffers._claims, worker.kv.buffers._lent]
    left += [worker.handoffs._withdrawn, worker.model_drafter and worker.model_drafter._states]
    if worker.store.on_device:
        ranks = (worker, *worker.followers)
        left += [not peer.alive for rank in ranks for peer in rank.store.peers_mapped]
    followers_empty = all(follower.empty for follower in worker.followers)
    return worker.pool.free == worker.pool.total and not any(left) and followers_empty


def _check_releases(worker):
    if worker.ledger.failed_releases:
        require(worker.expects_failed_release, f"a release failed on {worker.name}")
        require(worker.handler.drained, f"{worker.name} goes on after a failed release")


def _check_pages(worker, unowned):
    pool, held = worker.pool, worker.ledger.held
    entered = held[worker.kv.allocator.kind.name] + held["quarantined_pages"] + held["evicted_pages"]
    entered += held["recurrent_pages"] + held["borrowed_pages"]
    add_up = len(unowned) == pool.free + pool.idle == pool._holders.count(0) and sum(pool._holders) == entered
    require(add_up, f"{worker.name}'s pages do not add up")

    # A page table only grows while its sequence runs, so the latest one stands for the earlier ones.
    tables = {s: span.pages for step in worker.launched for s, span in zip(step.sequences, step.spans, strict=True)}
    tables |= {sequence: sequence.pages for sequence in worker.scheduler.running}
    known = worker.claims
    worker.claims = {}
    for sequence, pages in tables.items():
        # Working the claims out is most of a run's time, and they change only with the pages or a whole block.
        state = (pages, len(sequence.tokens) // PAGE_SIZE)
        before, claims = known.get(sequence, ((None, None), None))
        if before[0] is not pages or before[1] != state[1]:
            claims = set(_claims(sequence, pages, worker.tables))
        worker.claims[sequence] = state, claims
    claims = set().union(*(claims for _, claims in worker.claims.values()))
    if worker.tables.frame:
        frames = [zip(step.sequences, (span.frames for span in step.spans), strict=True) for step in worker.launched]
        frames.append((sequence, sequence.frames) for sequence in worker.scheduler.running)
        claims |= {(page, sequence) for each in frames for sequence, pages in each for page in pages.ravel().tolist()}
    owned = {page for page, _ in claims}
    require(len(owned) == len(claims) and owned.isdisjoint(unowned), f"a page on {worker.name} has two owners")


def _check_reads(worker):
    """A read is answered at once, unless the worker's own host tier is making room for it."""
    if worker.kv.saving or worker.ledger.failed_releases:
        return
    unanswered = [read for read in worker.handler.core.lender._reads.values() if read.loan is None]
    require(not unanswered, f"a read waits on {worker.name}, which may be waiting for the reader")


def _check_migrations(worker):
    """The router would drop a token that the source made too late, so no client could tell."""
    taken_over, incarnation = worker.world.taken_over, worker.handler.core.profile.incarnation
    for job in worker.generator._jobs.values():
        if (incarnation, job.id) in taken_over:
            is_in_a_step = any(job.sequence in step.sequences for step in worker.launched)
            require(
                job.sequence.generated == taken_over[incarnation, job.id] and not is_in_a_step,
                "a token was made on both sides of a migration",
            )


def _check_draft_pages(worker):
    pool = worker.model_drafter.pool
    require(pool.total - pool.free == worker.ledger.held["draft_pages"], "the draft model's pages do not add up")
    used = {page for step in worker.launched for work in step.input.draft_spans for page in work.pages.flat}
    require(used.isdisjoint(pool._free), "a page that the draft model will write is free")


def _claims(sequence, pages, tables):
    """Each page with what it is for. Only a full table's whole block is the same thing for two sequences."""
    prompt = sequence.prompt
    for block, row in enumerate(pages.tolist()):
        end = (block + 1) * PAGE_SIZE
        whole = end <= len(sequence.tokens)
        prefix = (prompt.tenant, prompt.cache_salt, *sequence.tokens[:end]) if whole else sequence
        for table, page in enumerate(row):
            yield page, (prefix, table) if table < tables.full else (sequence, table, block % tables.ring)


def _check_transfers(worker, unowned):
    leaving = {id(view.obj) for flight, _ in worker.handoffs.flights if not flight.done for view in flight.payload}
    if leaving:
        require(leaving.isdisjoint(id(worker.engine.memory[page]) for page in unowned), "a page in flight is free")
    for pages in worker.reads.values():
        require(unowned.isdisjoint(pages), "a page that a read will still write is free")


def _check_devices(worker, unowned):
    """A transfer's pages need an owner, as no step waits for it. An edit's do not, as all else does."""
    senders = [end for end in worker.handoffs.live.values() if isinstance(end, Sender)]
    announced = {page for sender in senders for page in sender._progress.pages[: sender._pages_moved]}
    for rank in (worker, *worker.followers):
        for work in rank.queued("transfers"):
            require(unowned.isdisjoint([*work.reads, *work.writes]), "a page that the device will still use is free")
        for edit in rank.queued("edits"):
            require(announced.isdisjoint(edit.writes), "a page was announced before its edit had ended")


def _check_buffers(worker):
    held, sizes, buffers = worker.ledger.held, worker.hisparse, worker.kv.buffers
    require(held["device_buffers"] + len(set(buffers._free)) == sizes.buffers, "the buffers do not add up")

    in_use = 0
    for step in worker.launched:
        owned = [span.lease.buffer for span in step.spans] + buffers._free
        require(len(owned) == len(set(owned)), "a device buffer has two owners")
        rows = [
            span.lease.scratch + row
            for span in step.spans
            for row in range(scratch_rows(span.start, len(span.tokens), sizes.top_k))
        ]
        require(sorted(rows) == list(range(len(rows))), "two spans of a step share scratch")
        require(len(rows) <= sizes.scratch_rows, "a step overruns the scratch")
        in_use += len(rows)
    # The scratch of a sequence that has lost its slot waits for the last of its steps.
    ended = any(sequence.slot == NO_SLOT for step in worker.launched for sequence in step.sequences)
    if worker.handler.core.profile.role == "flex":
        # There it also waits for whatever pins its account, such as a send of the sequence's pages.
        worker.had_scratch |= {account for lent in buffers._lent for account, _ in lent}
        ended |= any(entry.kind is SCRATCH for account in worker.had_scratch for entry in account._due)
    require(in_use <= held["scratch"] and (ended or in_use == held["scratch"]), "the ledger has other scratch")
