"""Live migration: moving a running stream, with its KV, to another decode worker.

    source                       router                        target
    goes on generating ── wants_to_move ─▶ ── Prepare ───────▶ promises room
                       ◀═══════════ reads the bulk: the whole blocks so far ═══════════
                                           ◀─ Prepared ───────
    stops              ◀─ Release ────────
                       ── handed_back ───▶ ── Submit ────────▶ admits it
                       ◀═══════════ reads the rest: newer pages, window and frame ═════
    ends the request   ◀─ Abort ────────── ◀─ the next token ─

The source's last token comes before `handed_back` on one link, and the target is told of the stream
only after that. So each token is made on one side. From `handed_back` on, a migration is a failover
whose worker knows where the pages are, and if anything goes wrong it is an ordinary one.
"""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from baton.protocol.ledger import MIGRATIONS, REQUESTS
from baton.protocol.messages import Abort, Holder, Prepare, Prepared, Release
from baton.router.fleet.generation import Generation
from baton.router.fleet.member import Member
from baton.router.fleet.placement import Placement


class _Stage(Enum):
    PREPARING = auto()
    RELEASING = auto()
    HANDED_BACK = auto()


@dataclass(eq=False)
class Migration:
    id: str
    """The request id that the target sees while it prepares."""
    generation: Generation
    origin: Member
    source: Holder
    """The same worker, as the target is told of it."""
    target: Member
    tokens: int
    stage: _Stage = _Stage.PREPARING
    keeps_pages: bool = False
    has_failed: bool = False


class Migrations:
    """Owns the migrations under way. Each is an entry in its generation's account."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._numbers = itertools.count()
        self._of: dict[Generation, Migration] = {}
        self._by_id: dict[str, Migration] = {}
        self._refusers: dict[Generation, set[Member]] = {}

    def uses(self, member: Member) -> bool:
        return any(member in (each.origin, each.target) for each in self._of.values())

    def on_move_wanted(self, generation: Generation, origin: Member) -> None:
        """Have another worker prepare for a stream, unless one does already or none has room."""
        under_way = self._of.get(generation)
        if under_way is not None:
            target = under_way.target
            is_alive = target.state == "ready" and not target.link.lost
            if is_alive or under_way.stage is not _Stage.PREPARING:
                return
            self.end(generation)
        if chosen := self._choose_target(generation, origin):
            self._start(generation, origin, chosen)

    def _start(self, generation: Generation, origin: Member, chosen: Member) -> None:
        """Have a worker prepare for a stream, unless one does already."""
        if generation in self._of:
            return
        source = origin.as_holder(_blocks(generation), stream=generation.attempt_id)
        migration_id = f"{generation.attempt_id}.{next(self._numbers)}"
        migration = Migration(migration_id, generation, origin, source, chosen, generation.length)
        self._of[generation] = self._by_id[migration_id] = migration
        generation.account.enter(MIGRATIONS, 1, partial(self._withdraw, migration))
        request = replace(generation.as_request(), id=migration_id)
        chosen.link.send(Prepare(request, source, is_optional=origin.status.state == "ready"))

    def offer(self, generation: Generation, origin: Member, target: Member) -> None:
        """Start a migration that is only for the better, unless the target has refused it once."""
        if target not in self._refusers.get(generation, ()):
            self._start(generation, origin, target)

    def on_prepared(self, target: Member, prepared: Prepared) -> None:
        migration = self._by_id.get(prepared.request_id)
        if migration is None or migration.target is not target:
            return
        if migration.stage is not _Stage.PREPARING:
            return
        if prepared.is_ready:
            migration.stage = _Stage.RELEASING
            migration.origin.link.send(Release(migration.source.stream))
        else:
            self._refusers_of(migration.generation).add(target)
            self.end(migration.generation)

    def on_handed_back(self, generation: Generation, keeps_pages: bool) -> bool:
        """Return whether the stream was released for a migration. If not, any migration ends."""
        migration = self._of.get(generation)
        if migration is None or migration.stage is not _Stage.RELEASING:
            self.give_up(generation)
            return False
        migration.stage = _Stage.HANDED_BACK
        migration.keeps_pages = keeps_pages
        return True

    def take_over(self, generation: Generation, fitting: Collection[Member]) -> Migration | None:
        """Return the migration of a stream that is being placed, if its target can still take it."""
        migration = self._of.get(generation)
        if migration is None or migration.target not in fitting:
            self.give_up(generation)
            return None
        return migration

    def give_up(self, generation: Generation) -> None:
        """End any migration of a stream that must be placed anew. Its source caches what it kept."""
        migration = self._of.get(generation)
        if migration is not None and migration.keeps_pages:
            migration.has_failed = True
            generation.last_source = migration.origin.as_holder(_blocks(generation))
        self.end(generation)

    def end(self, generation: Generation) -> None:
        if generation in self._of:
            generation.account.give_back(MIGRATIONS)

    def _refusers_of(self, generation: Generation) -> set[Member]:
        if generation not in self._refusers:
            self._refusers[generation] = set()
            generation.account.enter(REQUESTS, 0, partial(self._refusers.pop, generation))
        return self._refusers[generation]

    def _choose_target(self, generation: Generation, origin: Member) -> Member | None:
        refusers = self._refusers_of(generation)
        decoders = generation.submission.version.decoders_for(generation.longest, has_begun=False)
        roomiest = self._placement.with_room(decoders, generation.length, self._tokens_on_the_way())
        others = [each for each in roomiest if each is not origin]
        if refusers.issuperset(others):
            refusers.clear()  # They may have room by now.
        return next((each for each in others if each not in refusers), None)

    def _tokens_on_the_way(self) -> Counter[Member]:
        """The tokens that are coming to each target, which its status does not show yet."""
        tokens: Counter[Member] = Counter()
        for migration in self._of.values():
            tokens[migration.target] += migration.tokens
        return tokens

    def _withdraw(self, migration: Migration) -> None:
        del self._of[migration.generation], self._by_id[migration.id]
        migration.target.link.send(Abort(migration.id))
        if migration.keeps_pages:
            migration.origin.link.send(Abort(migration.source.stream, migration.has_failed))


def _blocks(generation: Generation) -> int:
    """How many whole blocks of a stream have KV, which its last token has not."""
    return (generation.length - 1) // generation.submission.version.fingerprint.page_size
