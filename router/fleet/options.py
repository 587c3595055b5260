"""The ways in which one request could be served, and what each is predicted to cost.

Its *decoder* is the worker that generates for it. Its prompt is computed there, or handed off from a
*prefiller*. Either first pulls what another worker has cached, if that is quicker than computing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton.protocol.costs import NO_LOAD, Load
from baton.protocol.requests import Request
from baton.router.fleet.holders import cached_or_expected_blocks
from baton.router.fleet.member import Member
from baton.router.fleet.outlook import Outlook


class Option(NamedTuple):
    decoder: Outlook
    prefiller: Outlook
    """This is the decoder itself if there is no hand-off."""
    work: Load
    """What the prefiller has to compute."""
    first_token: float
    cost: float
    """The seconds to the first token, and those that the tokens new to the prefiller are worth.

    Each of them evicts a cached token, which someone may have to compute again.
    """

    @property
    def first_token_target(self) -> float:
        return self.prefiller.first_token_target(self.work)


class Demand:
    """One submission's requests, as placement sees them. It remembers who has cached how much."""

    def __init__(
        self, requests: Sequence[Request], hints: list[int], page_size: int, elsewhere: int
    ) -> None:
        """`hints` are the first request's, and its best holder has so many tokens `elsewhere`."""
        lengths = [len(request.prompt.tokens) + len(request.output) for request in requests]
        # The choices of one prompt share its `Prompt`, and it is computed once.
        prompts = {id(each.prompt): length for each, length in zip(requests, lengths, strict=True)}
        self.hints = hints
        self.length = lengths[0]
        self.tokens = sum(prompts.values())
        self.streams = Load(streams=len(requests), context=sum(lengths))
        self.most_output = requests[0].sampling.max_tokens - len(requests[0].output)
        others = list(prompts.values())[1:]
        self._other_prompts = sum((Load.of_prompt(length, 0) for length in others), NO_LOAD)
        self._wanted = set(hints)
        self._page_size = page_size
        self._elsewhere = elsewhere
        self._cached: dict[Member, int] = {}
        self._prompts: dict[int, Load] = {}

    def cached_on(self, worker: Outlook) -> int:
        member = worker.member
        if member not in self._cached:
            blocks = cached_or_expected_blocks(member, self.hints, self._wanted)
            self._cached[member] = blocks * self._page_size
        return self._cached[member]

    def lacking_on(self, worker: Outlook) -> int:
        return self.tokens - self.cached_on(worker)

    def after(self, cached: int) -> Load:
        """What is left to compute, given so many of the first prompt's tokens."""
        if cached not in self._prompts:
            self._prompts[cached] = Load.of_prompt(self.length, cached) + self._other_prompts
        return self._prompts[cached]

    def worth(self, worker: Outlook) -> float:
        """How long it would take to compute the tokens that a worker lacks."""
        return worker.alone(self.after(self.cached_on(worker)))

    def option(self, decoder: Outlook, prefiller: Outlook) -> Option:
        cached = self.cached_on(prefiller)
        seconds = 0.0
        if self._elsewhere > cached and prefiller.costs.moved_token < prefiller.costs.token:
            seconds = (self._elsewhere - cached) * prefiller.costs.moved_token
            cached = self._elsewhere
        work = self.after(cached)
        seconds += prefiller.until_computed(work)
        if prefiller is not decoder:
            seconds += self.lacking_on(decoder) * decoder.costs.moved_token
            seconds += decoder.until_first_token(self.streams, wait=seconds)
        return Option(decoder, prefiller, work, seconds, seconds + self.worth(prefiller))
