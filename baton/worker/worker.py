"""A worker's logic, which does no I/O and never waits for a peer or a step.

Its links, its clock and the steps' outputs are passed in.
"""

from collections.abc import Callable
from functools import partial

from baton.engine.scheduler.load import deferred_load_of, load_of
from baton.engine.sequence import Sequence
from baton.engine.step import StepInput, StepOutput
from baton.protocol.ledger import REQUESTS
from baton.protocol.messages import (
    Describe,
    Flush,
    Grant,
    Hello,
    Message,
    Status,
    Submit,
    WatchCache,
)
from baton.transport.links.link import Link, Payload
from baton.worker.cache_reports import CacheReports
from baton.worker.halves import Core, Half
from baton.worker.tp.group import TpGroup
from baton.worker.tp.steps import pack

_STATUS_SECONDS = 0.2
SAME_STATUS_SECONDS = 10.0
"""An idle worker repeats itself less often, since a router may listen to thousands."""

Launch = Callable[[StepInput], None]
"""Queues a step for the runner, which works elsewhere. Outputs must come back in order."""


class Worker:
    """Drives one scheduler for its halves, and sends status and cache reports to its dialers.

    Its driver calls it from one thread, and calls `advance` after each of `on_message`, `on_lost`,
    `tick` and `on_output`. In production the driver is `loop.py`.
    """

    def __init__(self, core: Core, halves: list[Half], group: TpGroup) -> None:
        self.core = core
        self.halves = halves
        self.group = group
        self._scheduler = core.scheduler
        self._health = core.health
        self._dialers: dict[Link, None] = {}
        self._cache_reports = CacheReports(core.scheduler.kv.index)
        self._steps = 0
        core.counters.update(tokens_generated=0, computed_tokens=0)
        self._status_due = self._same_status_due = 0.0
        self._published = self.status()
        self._activity = (False, False)
        """Whether it had requests, and whether it had steps in flight, when it last sent."""

    @property
    def stepping(self) -> bool:
        return bool(self._scheduler.steps_in_flight)

    @property
    def drained(self) -> bool:
        """Whether it is leaving, and has no work left."""
        if not self._health.leaving or self._scheduler.running or self._scheduler.waiting:
            return False
        # Peers may still be reading, and the disk may lack the last replies.
        disk = self.core.disk
        has_copies = self.core.lender.is_busy or (disk is not None and disk.is_writing)
        if has_copies and self._health.may_finish_running:
            return False
        return not any(half.is_needed for half in self.halves)

    def drain(self) -> None:
        """Take no more work. Waiting requests go elsewhere, and running ones when time is up."""
        self._health.drain()
        self._publish()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Submit | Grant):
            self._status_due = 0.0  # Other routers should soon hear of the new work.
        if isinstance(message, Hello):
            self._dialers[link] = None
            link.send(self.status())
        elif isinstance(message, Describe):
            link.send(self.core.profile.card)
        elif isinstance(message, WatchCache):
            self._cache_reports.watch(link)
        elif isinstance(message, Flush):
            self._flush(link)
        elif self.core.lender.on_message(link, message):
            pass
        elif not any(half.on_message(link, message, payload) for half in self.halves):
            self.core.handoffs.on_message(link, message, payload)

    def on_lost(self, link: Link, reason: str) -> None:
        self._dialers.pop(link, None)
        self._cache_reports.forget(link)
        self.core.handoffs.on_lost(link, reason)
        self.core.lender.on_lost(link)
        self.core.peers.forget(link)
        for half in self.halves:
            half.on_lost(link)

    def tick(self) -> None:
        self.core.peers.tick()
        for half in self.halves:
            half.tick()
        self.core.handoffs.tick()
        now = self.core.clock()
        if now >= self._status_due:
            self._status_due = now + _STATUS_SECONDS
            if now >= self._same_status_due or self.status() != self._published:
                self._publish()
        if self._health.state != "ready":
            self._hand_back()

    def on_output(self, output: StepOutput) -> None:
        """Take the output of the oldest step in flight."""
        core = self.core
        if self._health.failed:
            # The step may have read pages that it should not have, so none of its tokens count.
            self._hand_back()
        seconds = self._health.step_age
        self._steps += 1
        step = self._scheduler.steps_in_flight[0].step
        core.counters["computed_tokens"] += len(step.model.tokens)
        core.prefetcher.tokens_from["computed"] += step.prompt_tokens
        core.costs.note(step, seconds)
        progress = self._scheduler.update(output)
        # The runner has gone straight on to the next step, if there is one.
        self._health.step_started = core.clock() if self.stepping else None
        core.journal.stepped(progress.prefilled, seconds)
        for half in self.halves:
            half.on_progress(progress)

    def advance(self, launch: Launch) -> None:
        """Take up finished background work, admit what fits, launch steps, and send what is due."""
        if not self._health.failed:
            # The followers' replies take effect only here, so never in the middle of planning.
            self.group.poll()
            self.core.handoffs.poll()
            for sequence, succeeded in self._scheduler.poll():
                self._owner(sequence).on_loaded(sequence, succeeded)
            self._poll_sharing()
            self._admit()
            self._launch_steps(launch)
        if self._health.failed:
            self._hand_back()
        self._send()

    def status(self) -> Status:
        core, profile, kv = self.core, self.core.profile, self._scheduler.kv
        disk, sources = core.disk, core.prefetcher.tokens_from
        return Status(
            id=profile.id,
            role=profile.role,
            incarnation=profile.incarnation,
            pid=profile.pid,
            state=self._health.state,
            advertised=profile.advertised,
            transports=core.handoffs.pages.movers.details,
            names=profile.card.names,
            fingerprint=profile.card.fingerprint,
            limits=profile.limits,
            allowance=profile.allowance,
            steps=self._steps,
            queued_tokens=self._scheduler.queued_tokens,
            pages=kv.page_counts(),
            cache=kv.usage | (disk.usage if disk else {}),
            held=dict(core.ledger.held),
            counters={
                **core.handoffs.counters,
                **self._scheduler.counters,
                **core.counters,
                **core.network.counters,
                **(disk.counters if disk else {}),
                **{f"tokens_from_{source}": tokens for source, tokens in sources.items()},
                "steps": self._steps,
                "requests_refused": core.refusals.total(),
                "failed_releases": core.ledger.failed_releases,
            },
            refusals=dict(core.refusals),
            busy_seconds=core.journal.busy_seconds,
            serves_metrics=profile.serves_metrics,
            pairs=core.peers.pairs,
            rank_pids=profile.rank_pids,
            costs=core.costs.measured,
            load=load_of(self._scheduler),
            deferred=deferred_load_of(self._scheduler),
            slots=min(self._scheduler.limits.sequences, kv.buffers.most_sequences),
            step_tokens=min(self._scheduler.limits.step_tokens, kv.most_in_flight),
            overlap_from=self._scheduler.limits.overlap_from,
        )

    def _flush(self, router: Link) -> None:
        self._scheduler.kv.cache.flush()
        self._cache_reports.flushed()
        if self.core.disk is None:
            self._flushed(router, None)
        else:
            self.core.disk.clear(partial(self._flushed, router))

    def _flushed(self, router: Link, error: str | None) -> None:
        self._publish()
        router.send(Flush(error))

    def _poll_sharing(self) -> None:
        core = self.core
        core.peers.poll()
        core.lender.poll()
        core.prefetcher.poll()
        if core.disk is not None:
            core.disk.poll()

    def _owner(self, sequence: Sequence) -> Half:
        return next(half for half in self.halves if half.owns(sequence))

    def _admit(self) -> None:
        while not self.core.prefetcher.holds_up_admission:
            sequence = self._scheduler.next_waiting()
            if sequence is None or not self._owner(sequence).start(sequence):
                break
        self.core.journal.note_pool(self._scheduler.short_of_pages)

    def _launch_steps(self, launch: Launch) -> None:
        while step := self._scheduler.schedule():
            if self._health.step_started is None:
                self._health.step_started = self.core.clock()
            if self.group.has_followers:
                self.group.tell(pack(step.model))
            launch(step)

    def _hand_back(self) -> None:
        leaving = list(self._scheduler.waiting)
        if not self._health.may_finish_running:
            leaving += self._scheduler.running
        for sequence in leaving:
            self._owner(sequence).hand_back(sequence)

    def _send(self) -> None:
        # The status goes ahead of the outputs. Whoever has the last reply then finds the cluster
        # clean, or does once a step that ran ahead has ended. And a router that is handed work back
        # knows not to send it here again.
        busy = self.core.ledger.held[REQUESTS.name] > 0
        before, self._activity = self._activity, (busy, self.stepping)
        winding_down = not busy and self._activity != before
        told = self._published
        if winding_down or (self._health.state, self.core.peers.pairs) != (told.state, told.pairs):
            self._publish()
        self._cache_reports.send()
        for half in self.halves:
            half.send()

    def _publish(self) -> None:
        now = self.core.clock()
        self._status_due = now + _STATUS_SECONDS
        self._same_status_due = now + SAME_STATUS_SECONDS
        self._published = self.status()
        for link in self._dialers:
            link.send(self._published)
