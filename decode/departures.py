"""The source's side of a live migration. `router/fleet/migrations.py` shows the whole exchange."""

from functools import partial

from baton.decode.job import DecodeJob
from baton.decode.outbox import Outbox
from baton.engine.sequence import NO_SLOT, Sequence
from baton.protocol.ledger import REQUESTS
from baton.protocol.messages import Grant, Output, Want
from baton.worker.halves import Core

_ASK_AGAIN_SECONDS = 0.25
_LOOK_SECONDS = 0.05
_WARNING_BLOCKS = 2
"""A stream asks to move once the pool would run out within this many blocks of every stream."""
_KEEP_TIMEOUTS = 6
"""A stopped stream keeps its slot and pages for this many times --cache-read-timeout."""


class Departures:
    """Asks routers to move streams away, and owns those that have been stopped for that."""

    def __init__(self, core: Core, outbox: Outbox, jobs: dict[str, DecodeJob]) -> None:
        """`jobs` are the generator's, by id."""
        self._core = core
        self._scheduler = core.scheduler
        self._outbox = outbox
        self._jobs = jobs
        self._next_look = 0.0
        self._stopped: dict[DecodeJob, None] = {}
        self._kept_until: dict[DecodeJob, float] = {}
        """Those of them that have been handed back, and only keep their pages."""
        core.lender.lend_streams(self._find_stream)

    def has_stopped(self, job: DecodeJob) -> bool:
        return job in self._stopped

    def has_left(self, job: DecodeJob) -> bool:
        """Whether its router has had it back, so that it only keeps its pages."""
        return job in self._kept_until

    def wanting_to_move(self) -> list[DecodeJob]:
        """The streams to ask for now. A router does not answer a no, so they are asked for again."""
        now = self._core.clock()
        if now < self._next_look or not self._core.health.is_sound:
            return []
        if self._core.health.leaving:
            jobs = [job for job in self._streams() if self._scheduler.is_streaming(job.sequence)]
        else:
            jobs = self._crowded_out()
        self._next_look = now + (_ASK_AGAIN_SECONDS if jobs else _LOOK_SECONDS)
        return jobs

    def stop(self, job: DecodeJob) -> None:
        """Make no more tokens for a stream than are already under way."""
        if job not in self._stopped:
            self._stopped[job] = None
            job.sequence.account.enter(REQUESTS, 0, partial(self._forget, job))
            self._settle(job)

    def poll(self) -> None:
        """Hand back the stopped streams whose last step has ended, behind that step's tokens."""
        for job in list(self._stopped):
            if not self.has_left(job):
                self._settle(job)
            elif self._core.clock() > self._kept_until[job]:
                self.end(job, is_still_wanted=True)

    def end(self, job: DecodeJob, is_still_wanted: bool = False) -> None:
        """End a stopped stream. If its KV `is_still_wanted` elsewhere, that stays in the cache."""
        if not self.has_left(job):
            self._outbox.add(job.router, Output(job.id, handed_back=True))
        if is_still_wanted and self._core.health.is_sound:
            self._scheduler.keep_output(job.sequence)
        self._core.end(job.sequence, "moved")

    def _forget(self, job: DecodeJob) -> None:
        del self._stopped[job]
        self._kept_until.pop(job, None)

    def _settle(self, job: DecodeJob) -> None:
        if not self._scheduler.is_streaming(job.sequence):
            self.end(job)  # It has been preempted, so the cache has what is left of its KV.
        elif self._scheduler.stop(job.sequence):
            keep = _KEEP_TIMEOUTS * self._core.handoffs.read_timeout
            self._kept_until[job] = self._core.clock() + keep
            self._outbox.add(job.router, Output(job.id, handed_back=True, keeps_pages=True))

    def _streams(self) -> list[DecodeJob]:
        return [job for job in self._jobs.values() if job.reported and job not in self._stopped]

    def _crowded_out(self) -> list[DecodeJob]:
        """The streams that have been preempted, and the one that is about to be."""
        scheduler, kv = self._scheduler, self._scheduler.kv
        is_tight = kv.spare_pages < _WARNING_BLOCKS * kv.allocator.headroom
        if not is_tight and not scheduler.short_of_pages:
            return []
        streams = {job.sequence: job for job in self._streams()}
        crowded = [job for sequence, job in streams.items() if sequence.slot == NO_SLOT]
        running = {each: None for each in scheduler.running if each in streams}
        growth = sum(kv.pages_to_grow(sequence, _WARNING_BLOCKS) for sequence in running)
        # The pages of a stream that is already leaving may be enough.
        if len(running) > 1 and not self._stopped and growth > kv.allocator.obtainable():
            crowded.append(streams[scheduler.next_victim(running)])
        return crowded

    def _find_stream(self, grant: Grant) -> Sequence | None:
        job = self._jobs.get(grant.stream)
        if job is None or not self._scheduler.is_streaming(job.sequence):
            return None
        own, asked = job.sequence, grant.prompt
        if (own.prompt.tenant, own.prompt.cache_salt) != (asked.tenant, asked.cache_salt):
            return None
        if grant.want is Want.REST:
            return own if self.has_left(job) and own.tokens == asked.tokens else None
        return own if own.tokens[: len(asked.tokens)] == asked.tokens else None
