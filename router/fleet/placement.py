"""Which workers get a request, by what each choice is predicted to cost. It does no I/O.

Running streams come first: the decoder is one whose streams stay within the gap's target, if any is.
Among flex workers it is the fullest such one, which leaves the others free for prompts, as long as
the first token is then within its target too. The prompt goes wherever it costs the least.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from baton.protocol.costs import GUESSED_COSTS, NO_LOAD, Costs, Load
from baton.protocol.ledger import Account, Kind, Order
from baton.protocol.messages import LOCAL, Targets
from baton.router.fleet.attainment import Promise
from baton.router.fleet.holders import LARGE_FLEET
from baton.router.fleet.member import Member
from baton.router.fleet.options import Demand, Option
from baton.router.fleet.outlook import Outlook
from baton.transport.links.clock import Clock

EXPECTATIONS = Kind("expectations", Order.AT_ONCE)
"""The router's note that a worker is about to cache a prompt.

By the first token, the worker has said so itself.
"""

_TIE = 1.25
"""Predictions within this factor of the best are as good as it, since they are no more exact."""
_SOONER = 0.9
"""A stream is not gathered with the others if that is late, and it could start this much sooner."""
_STALE_SECONDS = 30.0
"""The costs of a worker that has not stepped for this long are no longer trusted.

Otherwise one that was slow for a moment would never get the work that shows it has recovered.
"""
_RECENT_PROMPTS = 256
"""The recent load is an average over about this many prompts for each prefill worker."""
_RECENT_REPLIES = 64
_WEIGHED_IN_TURN = _WEIGHED_HOLDERS = 16

T = TypeVar("T")


class Placed(NamedTuple):
    decoder: Member
    prefill: list[str]
    """As in `Submit`."""
    promise: Promise


class Placement:
    """Chooses workers for requests, and notes on each member what it has been sent."""

    def __init__(self, targets: Targets, clock: Clock) -> None:
        self._targets = targets
        self._clock = clock
        self._choices = itertools.count(1)
        self._turn = 0
        self._last_decoder: Member | None = None
        self.usual_reply = 128.0
        """How many tokens replies have lately had."""

    def note_reply(self, tokens: int) -> None:
        self.usual_reply += (tokens - self.usual_reply) / _RECENT_REPLIES

    def choose(
        self,
        demand: Demand,
        account: Account,
        decoders: Sequence[Member],
        prefillers: Mapping[str, Member],
        likely: Sequence[Member] = (),
    ) -> Placed:
        """`account` is the first request's, and `likely` its `shortlist`.

        `prefillers` are by incarnation.
        """
        candidates = self.outlooks(self._candidates(decoders, likely))
        gathering = self._gathering_decoder(demand, candidates)
        options = self._options(demand, gathering, prefillers) if gathering else []
        if not options or options[0].first_token > options[0].first_token_target:
            others = self._options(demand, self._freest_decoder(demand, candidates), prefillers)
            if not options or others[0].first_token < _SOONER * options[0].first_token:
                options = others
        self._charge(demand, options, account)
        return self._placed(options)

    def outlooks(self, members: Sequence[Member], like: Member | None = None) -> list[Outlook]:
        """A worker whose own costs cannot be trusted is taken to be like its quickest peer.

        If it were taken to be like a slow one, it would never get the work that times it. Until any
        of them can be trusted, they are all taken to be `like` that one.
        """
        now = self._clock()
        trusted = [_trusted_costs(member, now) for member in members]
        reported = (member.status.costs for member in [*members, like] if member)
        like_peers = (
            min(filter(None, trusted), key=_slowness, default=None)
            or (like and _trusted_costs(like, now))
            or next(filter(None, reported), GUESSED_COSTS)
        )
        return [
            Outlook(member, own or like_peers, self._targets, now)
            for member, own in zip(members, trusted, strict=True)
        ]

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

        Those are then the next few in turn, a few of those that have the most of the prompt, and
        the last decoder, on which streams may be gathering.
        """
        if len(decoders) <= LARGE_FLEET:
            return decoders
        self._turn = (self._turn + _WEIGHED_IN_TURN) % len(decoders)
        in_turn = [decoders[self._turn - back] for back in range(_WEIGHED_IN_TURN)]
        eligible = set(decoders)
        holders = [each for each in likely if each in eligible][:_WEIGHED_HOLDERS]
        last = [self._last_decoder] if self._last_decoder in eligible else []
        return list(dict.fromkeys([*in_turn, *holders, *filter(None, last)]))

    def _gathering_decoder(self, demand: Demand, candidates: list[Outlook]) -> Outlook | None:
        """The decoder that leaves the most flex workers without streams, if there is a choice."""
        if not any(decoder.is_flex for decoder in candidates):
            return None
        able = [
            decoder
            for decoder in candidates
            if decoder.can_gather(demand.streams, demand.lacking_on(decoder), self.usual_reply)
        ]
        if fixed := [decoder for decoder in able if not decoder.is_flex]:
            return self._freest_decoder(demand, fixed)

        # A conversation stays where its KV is. The incarnation makes all routers agree.
        holders = [decoder for decoder in able if 2 * demand.cached_on(decoder) >= demand.tokens]
        return max(
            holders or [decoder for decoder in able if decoder.load.streams],
            key=lambda decoder: (decoder.load.streams, decoder.member.status.incarnation),
            default=None,
        )

    def _freest_decoder(self, demand: Demand, candidates: list[Outlook]) -> Outlook:
        """The decoder that has room, whose streams would suffer least, and that would end soonest."""
        if len(candidates) == 1:
            return candidates[0]
        reply = min(demand.most_output, self.usual_reply)

        def crowding(each: Outlook) -> float:
            return each.crowding(demand.streams, demand.lacking_on(each))

        def harm(each: Outlook) -> float:
            own_work = NO_LOAD if each.member.paired else demand.after(demand.cached_on(each))
            return each.harm(demand.streams, own_work)

        def seconds(each: Outlook) -> float:
            if each.is_flex or not each.member.paired:
                start = demand.option(each, each).cost
            else:
                start = demand.lacking_on(each) * each.costs.moved_token + demand.worth(each)
            slower_by = each.step_with(demand.streams) - _TIE * quickest_step
            return start + reply * max(0.0, slower_by)

        def fullness(each: Outlook) -> tuple[float, int]:
            return each.member.pool_share(demand.lacking_on(each)), each.member.last_chosen

        least_harmed = _best(_best(candidates, crowding), harm)
        quickest_step = min(each.step_with(demand.streams) for each in least_harmed)
        return min(_best(least_harmed, seconds), key=fullness)

    def _options(
        self, demand: Demand, decoder: Outlook, prefillers: Mapping[str, Member]
    ) -> list[Option]:
        """The ways to get a prompt's KV to a decoder, best first."""
        paired = [prefillers[each] for each in sorted(decoder.member.paired) if each in prefillers]
        able = [each for each in paired if demand.length <= each.status.limits.longest_sequence]
        outlooks = self.outlooks(able, decoder.member)
        options = [demand.option(decoder, prefiller) for prefiller in outlooks]
        here = demand.option(decoder, decoder)
        if decoder.is_flex:
            options.append(here)
        options.sort(key=lambda option: option.cost)
        is_short = demand.lacking_on(decoder) <= decoder.member.status.limits.local_prefill_tokens
        if is_short or not options:
            return [here, *options]

        def rank(option: Option) -> tuple[int, int, bool, float, int, str]:
            member = option.prefiller.member
            load = member.load
            # With nothing else to tell them apart they take turns, so that every cache is of use.
            turn = (member.recent_tokens, member.last_chosen, member.status.id)
            return load.streams, load.prompt_tokens, option is not here, *turn

        first = min(_best(options, lambda option: option.cost), key=rank)
        return [first, *(option for option in options if option is not first)]

    def _placed(self, options: list[Option]) -> Placed:
        best = options[0]
        decoder = best.decoder
        # A decode worker decides for itself what is short enough to stay.
        prefill = [
            LOCAL if option.prefiller is decoder else option.prefiller.member.status.incarnation
            for option in options
            if decoder.is_flex or option.prefiller is not decoder
        ]
        promise = Promise(best.first_token, best.first_token_target, decoder.gap_target)
        return Placed(decoder.member, prefill, promise)

    def _charge(self, demand: Demand, options: list[Option], account: Account) -> None:
        best = options[0]
        decoder, prefiller = best.decoder.member, best.prefiller.member
        self._last_decoder = decoder
        if decoder is prefiller:
            self._note_sent(decoder, demand.streams + best.work, demand.tokens, demand, account)
        else:
            self._note_sent(decoder, demand.streams, demand.tokens, demand, account)
            self._note_sent(prefiller, best.work, best.work.prompt_tokens, demand, account)
        for option in options:
            option.prefiller.member.recent_tokens *= 1 - 1 / (_RECENT_PROMPTS * len(options))
        prefiller.recent_tokens += best.work.prompt_tokens

    def _note_sent(
        self, member: Member, load: Load, tokens: int, demand: Demand, account: Account
    ) -> None:
        member.note_sent(load, tokens)
        member.last_chosen = next(self._choices)
        if demand.hints and member.status.limits.caches_prefixes:
            # The prefix counts as cached already, so that prompts which arrive together and share
            # it meet on one worker.
            member.expected.update(demand.hints)
            account.enter(EXPECTATIONS, 1, partial(_stop_expecting, member, demand.hints))


def _trusted_costs(member: Member, now: float) -> Costs | None:
    costs = member.status.costs
    is_fresh = now - member.stepped_at < _STALE_SECONDS
    return costs if costs and costs.is_settled and is_fresh else None


def _slowness(costs: Costs) -> float:
    """A product weighs generating and prefilling alike, whatever their scales."""
    return costs.of_streams(1, 0) * costs.token


def _best(choices: list[T], cost: Callable[[T], float]) -> list[T]:
    """Those that tie for the least cost."""
    costs = list(map(cost, choices))
    least = min(costs)
    return [choice for choice, each in zip(choices, costs, strict=True) if each <= _TIE * least]


def _stop_expecting(member: Member, hints: list[int]) -> None:
    for each in hints:
        if others := member.expected.pop(each) - 1:
            member.expected[each] = others
