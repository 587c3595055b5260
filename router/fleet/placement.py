"""Which workers get a request: those with the least work before its first token.

What a worker has cached counts in its favour.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

from baton.protocol.ledger import HOST_PAGES, PAGES, RECURRENT_PAGES, Account, Kind, Order
from baton.protocol.requests import Request
from baton.router.fleet.holders import LARGE_FLEET, cached_or_expected_blocks
from baton.router.fleet.member import Member

EXPECTATIONS = Kind("expectations", Order.AT_ONCE)
"""The router's note that a worker is about to cache a prompt.

By the first token, the worker has said so itself.
"""

_UNCACHED_WEIGHT = 4
"""How many queued tokens an uncached token counts as.

A queued token delays this request. An uncached one also delays those behind it, and evicts
another's.
"""
_RECENT_PROMPTS = 256
"""The recent load is an average over about this many prompts for each prefill worker."""
_FAIR_SHARE = 0.9
"""A prefill worker below this share of the mean load is forgiven a missing prefix.

It is forgiven only as many tokens as it is behind.
"""
_WEIGHED_IN_TURN = _WEIGHED_HOLDERS = 16


class Placement:
    """Chooses workers for requests, and notes on each member what it has been sent."""

    def __init__(self) -> None:
        self._choices = itertools.count(1)
        self._turn = 0

    def choose(
        self,
        requests: Sequence[Request],
        account: Account,
        decoders: Sequence[Member],
        prefillers: Mapping[str, Member],
        hints: list[int],
        likely: Sequence[Member] = (),
        elsewhere: int = 0,
    ) -> tuple[Member, list[Member]]:
        """Return a decode worker, and the prefill workers, best first.

        `account` and `hints` are the first request's. `prefillers` are by incarnation. `likely`
        is its `shortlist`, and the best holder has so many of its tokens `elsewhere`.
        """
        page_size = decoders[0].status.fingerprint.page_size
        if len(decoders) == 1 and len(prefillers) <= 1:
            hints = []
        # The choices of one prompt share its `Prompt`, and it is computed once.
        prompts = {
            id(request.prompt): len(request.prompt.tokens) + len(request.output)
            for request in requests
        }
        tokens = sum(prompts.values())
        uncached: dict[Member, int] = {}
        wanted = set(hints)

        def count_uncached(members: Sequence[Member]) -> Sequence[Member]:
            for member in members:
                blocks = cached_or_expected_blocks(member, hints, wanted)
                uncached[member] = tokens - page_size * blocks
            return members

        candidates = count_uncached(self._candidates(decoders, likely))
        decode = min(
            candidates, key=lambda each: (_fullness(each, uncached[each]), each.last_chosen)
        )
        paired = [prefillers[each] for each in decode.paired if each in prefillers]
        paired.sort(key=lambda member: (member.status.id, member.status.incarnation))
        prefill = _ranked(count_uncached(paired), uncached)
        self._charge(decode, tokens, hints, account)
        if prefill and uncached[decode] > decode.status.limits.local_prefill_tokens:
            to_compute = min(uncached[prefill[0]], tokens - elsewhere)
            self._charge(prefill[0], to_compute, hints, account)
            for member in prefill:
                member.recent_tokens *= 1 - 1 / (_RECENT_PROMPTS * len(prefill))
            prefill[0].recent_tokens += to_compute
        return decode, prefill

    def with_room(
        self, decoders: Sequence[Member], tokens: int, coming: Mapping[Member, int]
    ) -> list[Member]:
        """The decode workers that seem to have room for a running stream, the emptiest first."""
        left = {
            member: member.room - coming.get(member, 0) - tokens
            for member in self._candidates(decoders, [])
        }
        return sorted((each for each in left if left[each] >= 0), key=lambda each: -left[each])

    def _candidates(self, decoders: Sequence[Member], likely: Sequence[Member]) -> Sequence[Member]:
        """Return the decode workers worth weighing. In a large fleet, weighing all takes too long.

        Those are then the next few in turn, and a few of those that have the most of the prompt.
        """
        if len(decoders) <= LARGE_FLEET:
            return decoders
        self._turn = (self._turn + _WEIGHED_IN_TURN) % len(decoders)
        in_turn = [decoders[self._turn - back] for back in range(_WEIGHED_IN_TURN)]
        eligible = set(decoders) if likely else set()
        holders = [each for each in likely if each in eligible]
        return [*in_turn, *holders[:_WEIGHED_HOLDERS]]

    def _charge(self, member: Member, tokens: int, hints: list[int], account: Account) -> None:
        member.tokens_sent += tokens
        member.last_chosen = next(self._choices)
        if hints and member.status.limits.caches_prefixes:
            # The prefix counts as cached already, so that prompts which arrive together and share
            # it meet on one worker.
            member.expected.update(hints)
            account.enter(EXPECTATIONS, 1, partial(_stop_expecting, member, hints))


def _fullness(member: Member, uncached: int) -> float:
    """How much of a decode worker's pool its streams read, with the work that would be queued."""
    status = member.status
    # A shared page counts once for each stream, since each reads it at every step. Under HiSparse
    # the pool is on the host, so a stream's pages are host pages.
    read = status.held[PAGES.name] or status.held[HOST_PAGES.name]
    read += status.held.get(RECURRENT_PAGES.name, 0)
    work = member.queued_tokens + _UNCACHED_WEIGHT * uncached
    taken = (read + status.pages["quarantined"]) / status.pages["total"]
    return taken + work / status.limits.pool_tokens


def _ranked(prefillers: Sequence[Member], uncached: dict[Member, int]) -> list[Member]:
    """Order the prefill workers, best first, forgiving underused ones a missing prefix.

    Otherwise a common system prompt would leave some workers, and their caches, unused.
    """
    least = min((uncached[member] for member in prefillers), default=0)
    total_load = sum(member.recent_tokens for member in prefillers)
    fair = _FAIR_SHARE * total_load / max(1, len(prefillers))

    def work(member: Member) -> float:
        extra = _UNCACHED_WEIGHT * (uncached[member] - least) - max(0, fair - member.recent_tokens)
        return member.queued_tokens + max(0, extra)

    return sorted(prefillers, key=lambda member: (work(member), member.last_chosen))


def _stop_expecting(member: Member, hints: list[int]) -> None:
    for each in hints:
        if others := member.expected.pop(each) - 1:
            member.expected[each] = others
