"""A request as the engine sees it."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from baton.engine.runner.batch import Indices
from baton.engine.sampling.guide import Guide
from baton.protocol.door import Admitted
from baton.protocol.ledger import Account
from baton.protocol.requests import Prompt, Request, Sampling, Token

NO_SLOT = -1
NO_PAGES: Indices = np.zeros((0, 0), np.int32)


class Room(NamedTuple):
    """An amount of what running sequences hold."""

    slots: int
    pages: int


@dataclass(eq=False, slots=True)
class Sequence:
    """One list of tokens whose KV is to be computed, from its admission to its end.

    It outlives preemption. What a step reads or changes while it runs, such as how many tokens are
    computed, is not here but in its slot (`scheduler/slots.py`). The runner never sees a sequence.

    A token is sampled whenever the KV of every known token has been computed, and work ends when
    `kv_target` tokens have KV. A sequence that is only for its pages has a target one short of its
    prompt, so it never samples.
    """

    prompt: Prompt
    tokens: list[int]
    """The prompt, then the output. Only `Scheduler.update` appends to it."""
    kv_target: int
    account: Account
    lane: Hashable
    """One tenant's lanes take turns. On prefill, a lane is the decode worker that asked."""
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide | None = None
    family: Hashable = None
    """Sequences of one family are choices of one prompt, and fork from each other."""
    lane_cap: Room | None = None
    """The sequence waits if admitting it would give its lane more than this."""
    preemptible: bool = True
    """Whether another tenant may take its room. That ends once a hand-off reads its pages."""
    was_preempted: bool = False
    arrival: int = field(default_factory=count().__next__)
    """A sequence that was made later has a higher number."""
    overtaken: int = 0
    """This many of a better priority have gone ahead of it while it was the oldest in its line."""
    holds_back_forks: bool = False
    """While this is set, those that would fork from it stay in the queue, and others go ahead."""
    on_hold: bool = False
    """While this is set, the sequences behind it in the queue go ahead of it."""
    prefetching: bool = False
    """The same holds while its prefix is on its way into the cache."""
    chunk_cap: int | None = None
    """A step that has streams takes its tokens only up to this many prompt tokens in all."""
    prompt_logprobs: list[Token] = field(default_factory=list)
    """The logprobs of the prompt's tokens but the first, as far as they are known."""
    slot: int = NO_SLOT
    """The scheduler sets this while the sequence is running."""
    pages: Indices = field(default_factory=lambda: NO_PAGES)
    """The page tables, as [blocks, tables].

    The KV manager replaces this array when it grows, and never changes it in place.
    """
    frames: Indices = field(default_factory=lambda: NO_PAGES)
    """The pages of its recurrent state, as [frames, pages], if the model has any."""
    given_length: int = field(init=False)
    """How many tokens it came with. For a resumed stream, that is more than its prompt."""

    def __post_init__(self) -> None:
        self.given_length = len(self.tokens)

    @classmethod
    def for_pages(cls, admitted: Admitted[Prompt], account: Account, lane: Hashable) -> "Sequence":
        """Make a sequence that computes a prompt's KV for another worker.

        It leaves out the last token, which that worker must run itself for the logits.
        """
        prompt = admitted.work
        return cls(prompt, prompt.tokens, len(prompt.tokens) - 1, account, lane)

    @classmethod
    def for_generation(
        cls, admitted: Admitted[Request], account: Account, lane: Hashable
    ) -> "Sequence":
        request = admitted.work
        prompt = request.prompt
        # The last generated token is never fed to the model, so it needs no KV. With max_tokens 0,
        # one token is sampled and dropped.
        kv_target = len(prompt.tokens) + max(1, request.sampling.max_tokens) - 1
        return cls(
            prompt, prompt.tokens + request.output, kv_target, account, lane, request.sampling
        )

    @property
    def generates(self) -> bool:
        return self.kv_target >= self.given_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def prefill_length(self) -> int:
        """How many of its known tokens need KV. It gets pages for all of them when admitted."""
        return min(len(self.tokens), self.kv_target)

    @property
    def reusable_length(self) -> int:
        """How many tokens' KV can come from a cache, a parent or a hand-off.

        That is all but the last token, which must be run for its logits.
        """
        return len(self.tokens) - 1

    @property
    def lacks_prompt_logprobs(self) -> bool:
        wanted = self.prompt.logprobs is not None and not self.generated
        return wanted and len(self.prompt_logprobs) < self.reusable_length

    def as_prompt(self) -> Prompt:
        """What another worker would have to compute for this sequence to go on."""
        logprobs = self.prompt.logprobs if self.lacks_prompt_logprobs else None
        return replace(self.prompt, tokens=self.tokens.copy(), logprobs=logprobs)
