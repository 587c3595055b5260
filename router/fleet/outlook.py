"""Predicting what one worker would do with more work, from the costs and load that it reports."""

import math

from baton.protocol.costs import Costs, Load
from baton.protocol.messages import Targets
from baton.router.fleet.member import Member

_DEFAULT_SLOWDOWN = 3
"""Without --target-ttft, a first token may take this many times what an idle worker would need."""
_DEFAULT_EXTRA_GAPS = 2
"""It may also take this many default gaps more, so that a short prompt can wait for a step."""
_GATHERED_SHARE = 0.85
"""Streams gather until they take this share of a step or a pool. The rest is for surprises."""


class Outlook:
    """One worker at one moment. Every time here is in seconds."""

    __slots__ = ("_age", "_targets", "costs", "is_flex", "load", "member", "streams_step")

    def __init__(self, member: Member, costs: Costs, targets: Targets, now: float) -> None:
        self.member = member
        self.costs = costs
        self.load = member.load
        self.is_flex = member.status.role == "flex"
        self.streams_step = costs.of_streams(self.load.streams, self.load.context)
        """How long a step of its streams takes, with no prompt tokens."""
        self._targets = targets
        self._age = now - member.status_at

    @property
    def gap_target(self) -> float:
        return self.costs.gap(self._targets.gap)

    @property
    def longest_step(self) -> float:
        return self.costs.longest_step(self._targets.gap)

    def first_token_target(self, prompt: Load) -> float:
        if self._targets.first_token:
            return self._targets.first_token
        return _DEFAULT_SLOWDOWN * self.alone(prompt) + _DEFAULT_EXTRA_GAPS * self.costs.gap(None)

    def alone(self, prompt: Load) -> float:
        """How long it would take to compute a prompt if it had nothing else to do."""
        steps = prompt.prompt_tokens / self.member.status.step_tokens
        return steps * self.costs.step + self.costs.of_prompts(prompt.prompt_tokens, prompt.pairs)

    def until_computed(self, prompt: Load) -> float:
        """How long until it would have computed a prompt, behind those that it has."""
        if not self.load.prompts:
            return self._computing(prompt) + self._steps_ahead * self.streams_step
        status = self.member.status
        if status.deferred.prompts:
            overtaking = self._behind(status.load - status.deferred, prompt)
            if overtaking <= self.first_token_target(prompt):
                return overtaking
        return self._behind(status.load, prompt)

    def until_first_token(self, streams: Load, wait: float) -> float:
        """How long from the arrival of a stream's KV, which comes in `wait`, to its first token."""
        step = self.step_with(streams)
        if self.load.prompts and self._computing(self.load) > wait + self._age:
            step += self._chunk_seconds(self.load)
        return (1 + self._steps_ahead) * step

    def step_with(self, streams: Load) -> float:
        return (
            self.streams_step
            + self.costs.stream * streams.streams
            + self.costs.context * streams.context
        )

    def harm(self, streams: Load, prompt: Load) -> float:
        """By how much its streams' gaps would pass the target, in all, if it took both on."""
        step = self.step_with(streams)
        if not self.is_flex and self.load.streams:
            step += self._chunk_seconds(prompt)
        return (self.load.streams + streams.streams) * max(0.0, step - self.longest_step)

    def crowding(self, streams: Load, tokens: int) -> float:
        """By what share its slots or its pool would fall short of new streams that need `tokens`."""
        status = self.member.status
        of_slots = (self.load.streams + streams.streams) / status.slots
        return max(0.0, of_slots - 1, self.member.pool_share(tokens) - 1)

    def can_gather(self, streams: Load, tokens: int, reply: float) -> bool:
        """Whether it could take more streams, with time and room to spare for replies so long."""
        # On average, its own streams are half way through.
        growth = int(reply * (streams.streams + self.load.streams / 2))
        grown = Load(streams.streams, streams.context + growth)
        return (
            self.step_with(grown) <= _GATHERED_SHARE * self.longest_step
            and self.member.pool_share(tokens + growth) <= _GATHERED_SHARE
            and not self.crowding(streams, tokens)
        )

    @property
    def _steps_ahead(self) -> float:
        """A newcomer waits for the rest of the running step, and for any that is planned already."""
        sequences = max(self.load.streams, self.load.prompts)
        return 0.5 + (sequences >= self.member.status.overlap_from) if sequences else 0

    def _behind(self, reported: Load, prompt: Load) -> float:
        """How long until a prompt is computed, behind these and those sent since the report."""
        sent = self.load - self.member.status.load
        done_since = min(self._age, self._computing(reported))
        return self._computing(reported + sent + prompt) - done_since

    def _computing(self, prompts: Load) -> float:
        """How long the steps take that compute these prompts, beside its streams."""
        work = self.costs.of_prompts(prompts.prompt_tokens, prompts.pairs)
        steps = prompts.prompt_tokens / self.member.status.step_tokens
        if self.is_flex and self.load.streams:
            steps = max(steps, work / self._room_for_prompts())
        return work + math.ceil(steps) * self.streams_step

    def _chunk_seconds(self, prompts: Load) -> float:
        """What a chunk of these prompts adds to a step that has streams."""
        work = self.costs.of_prompts(prompts.prompt_tokens, prompts.pairs)
        chunk = work / max(1.0, prompts.prompt_tokens / self.member.status.step_tokens)
        return min(chunk, self._room_for_prompts()) if self.is_flex else chunk

    def _room_for_prompts(self) -> float:
        return self.costs.room_for_prompts(self.streams_step, self._targets.gap)
