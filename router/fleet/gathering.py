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
    """Of flex workers with streams, return one that also has prompts, and one to take its streams."""
    streaming = sorted(flex, key=lambda each: (each.load.streams, each.member.status.incarnation))
    place = next((place for place, each in enumerate(streaming) if each.load.prompts), None)
    if place is None:
        return None
    source = streaming[place]
    streams = Load(source.load.streams, source.load.context)
    for target in reversed(streaming[place + 1 :]):
        if (
            _is_smooth(target, streams)
            and not target.load.prompts
            and target.can_gather(streams, streams.context, reply)
        ):
            return source.member, target.member
    return None


def _is_smooth(target: Outlook, streams: Load) -> bool:
    """Without a prefix cache to copy into, all of a stream's KV would move during the pause."""
    pause = _PAUSE_STEPS * target.step_with(streams)
    return target.member.status.limits.caches_prefixes and pause <= target.longest_step


def is_worth_moving(generation: Generation) -> bool:
    made = len(generation.output)
    left = generation.request.sampling.max_tokens - made
    return generation.attempts == 1 and min(made, left) >= _LEAST_TOKENS
