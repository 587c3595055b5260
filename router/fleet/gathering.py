"""Freeing a flex worker for its prompts, by moving its few streams to one that has more.

Roles cannot flap. Streams move only towards more streams, in an order that all routers share, and
each moves for this reason at most once.
"""

from baton.protocol.costs import Load
from baton.router.fleet.generation import Generation
from baton.router.fleet.member import Member
from baton.router.fleet.outlook import Outlook

LOOK_SECONDS = 0.5
_PAUSE_STEPS = 3
"""A migrating stream pauses for the target's running step, the last pages, and a step of its own."""
_LEAST_TOKENS = 16
"""A stream that is younger, or has fewer tokens left, will probably soon end by itself."""


def find_move(flex: list[Outlook], reply: float) -> tuple[Member, Member] | None:
    """Return a worker whose streams hold up its prompts, and one that could take them all."""
    hosts = [each for each in flex if each.load.streams]
    hosts.sort(key=lambda each: (each.load.streams, each.member.status.incarnation))
    place = next((place for place, each in enumerate(hosts) if each.load.prompts), None)
    if place is None:
        return None
    source = hosts[place]
    streams = Load(source.load.streams, source.load.context)
    for target in reversed(hosts[place + 1 :]):
        is_smooth = _PAUSE_STEPS * target.step_with(streams) <= target.longest_step
        if (
            is_smooth
            and not target.load.prompts
            and target.can_gather(streams, streams.context, reply)
        ):
            return source.member, target.member
    return None


def is_worth_moving(generation: Generation) -> bool:
    made = len(generation.output)
    left = generation.request.sampling.max_tokens - made
    return generation.attempts == 1 and min(made, left) >= _LEAST_TOKENS
