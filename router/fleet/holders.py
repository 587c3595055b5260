"""Which workers have a prompt's prefix, going by the hints that they have reported."""

import struct
from collections.abc import Container, Sequence
from contextlib import suppress

from baton.protocol.messages import Holder
from baton.protocol.prefix import extend_keys, hint
from baton.protocol.requests import Request
from baton.router.fleet.member import Member

LARGE_FLEET = 64
"""With more workers than this, looking closely at all of them takes too long."""
_PROBED_SHARES = (0.9, 0.5, 0.1)
"""A large fleet is searched for workers that have cached this much of a prompt, in this order."""
_MOST_NAMED = 3
"""A worker reads from one holder, but the best may be itself, or one that it cannot reach."""


def prefix_hints(request: Request, page_size: int) -> list[int]:
    keys: list[bytes] = []
    if request.prompt.logprobs is None or request.output:
        tokens = request.prompt.tokens + request.output
        with suppress(struct.error):  # These are no token ids, and the door will refuse them.
            extend_keys(keys, request.prompt, tokens[:-1], page_size)
    return list(map(hint, keys))


def shortlist(members: Sequence[Member], hints: list[int]) -> Sequence[Member]:
    """The workers that may have some of a prompt, now or soon.

    In a large fleet, those are found by looking for a few of its prefixes, and the ones with the
    longest come first.
    """
    if not hints:
        return []
    if len(members) <= LARGE_FLEET:
        return members
    long, middle, short = (hints[int(share * len(hints))] for share in _PROBED_SHARES)
    # This runs for every worker, so it is spelled out, and passes empty collections by at once.
    found = [
        each
        for each in members
        if ((has := each.cached) and (long in has or middle in has or short in has))
        or ((due := each.expected) and (long in due or middle in due or short in due))
    ]

    def rank(each: Member) -> tuple[bool, bool, int]:
        lacks_long = long not in each.cached and long not in each.expected
        lacks_middle = middle not in each.cached and middle not in each.expected
        return lacks_long, lacks_long and lacks_middle, each.last_chosen

    return sorted(found, key=rank)


def best_holders(members: Sequence[Member], hints: list[int]) -> list[Holder]:
    """Those of a `shortlist` that have the most of a prompt, best first. Ties keep their order."""
    wanted = set(hints)
    blocks = {
        member: _resumable_blocks(hints, member.cached)
        for member in members[:LARGE_FLEET]
        if not member.cached.isdisjoint(wanted)
    }
    best = sorted(blocks, key=lambda member: -blocks[member])[:_MOST_NAMED]
    return [member.as_holder(blocks[member]) for member in best]


def cached_or_expected_blocks(member: Member, hints: list[int], wanted: set[int]) -> int:
    """Count the blocks that a worker could resume after, now or soon. `wanted` is `set(hints)`."""
    # Between two sets, this goes through the smaller one.
    if member.cached.isdisjoint(wanted) and member.expected.keys().isdisjoint(wanted):
        return 0
    return _resumable_blocks(hints, member.cached, member.expected)


def _resumable_blocks(hints: list[int], cached: Container[int], due: Container[int] = ()) -> int:
    """The search starts at the end, since a worker need not report the earlier blocks."""
    for blocks in range(len(hints), 0, -1):
        if hints[blocks - 1] in cached or hints[blocks - 1] in due:
            return blocks
    return 0
