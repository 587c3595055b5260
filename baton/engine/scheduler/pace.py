"""The seam by which a role slows new work down, for the sake of the work that it has."""

from collections.abc import Collection

from baton.engine.scheduler.plan import StepPlan
from baton.engine.sequence import Sequence


class Pace:
    """This holds nothing back. A flex worker has a subclass."""

    deferred_slots: Collection[int] = ()
    """The slots of the prompts that `order` last put behind younger ones."""

    def admissible(self, heads: list[Sequence]) -> list[Sequence]:
        """Of the waiting sequences that are next in their lines, those that may start now."""
        return heads

    def order(self, plan: StepPlan, prompts: list[Sequence]) -> list[Sequence]:
        """Of prompts given oldest first, say which go first. Fair shares and priorities still win."""
        return prompts

    def tokens_that_fit(self, plan: StepPlan, start: int) -> int:
        """How many tokens of a prompt, from this position on, may still join a step."""
        return plan.spare_tokens
