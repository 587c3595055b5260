"""The two halves, as they behave when they share a worker."""

from collections.abc import Callable

from baton.decode.generator import Generator
from baton.decode.grammars import NewGuide
from baton.flex.pacing import Pacer
from baton.prefill.page_server import PageServer
from baton.protocol.messages import Message, Targets
from baton.protocol.requests import Prompt
from baton.transport.links.link import Link, Payload
from baton.worker.halves import Core, Role

_PATIENCE_SECONDS = 0.1
"""Room that is about to come free, as when a step or a copy ends, does so within about this long."""


class PacedGenerator(Generator):
    """A generator whose streams come before any prompt, its own or another worker's."""

    def __init__(
        self, core: Core, grammars: Callable[[str, Prompt], NewGuide] | None = None
    ) -> None:
        super().__init__(core, grammars)
        self._pacer = Pacer(core)

    def on_message(self, link: Link, message: Message, payload: Payload) -> bool:
        if isinstance(message, Targets):
            self._pacer.targets[link] = message
            return True
        return super().on_message(link, message, payload)

    def on_lost(self, link: Link) -> None:
        self._pacer.targets.pop(link, None)
        super().on_lost(link)


class YieldingPageServer(PageServer):
    """A page server that turns a prompt away when it cannot start and nothing ahead of it moves.

    Its room is then held by streams, or by sequences that wait for other workers' pages. Those
    workers may in turn be waiting for this one, which would be a deadlock. A receiver has reserved
    all of the prompt's pages, so once it is turned away it can always compute the prompt itself.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._moved_at = core.clock()
        core.counters.update(prompts_turned_away=0)

    def tick(self) -> None:
        now = self._core.clock()
        stuck = [
            each for each in self._scheduler.waiting if self.owns(each) and not each.prefetching
        ]
        if not stuck or self._has_prompt_under_way():
            self._moved_at = now
        elif now - self._moved_at > _PATIENCE_SECONDS:
            for sequence in stuck:
                self._core.counters["prompts_turned_away"] += 1
                self.turn_away(sequence)

    def _has_prompt_under_way(self) -> bool:
        """Whether a prompt is being computed or sent here, which ends without any worker's room."""
        slots = self._scheduler.slots
        return any(
            self.owns(each)
            or (
                slots.computed[each.slot] < slots.prefill_end[each.slot]
                and not slots.waits_for_kv(each.slot)
            )
            for each in self._scheduler.running
        )


FLEX = Role("flex", (PacedGenerator, YieldingPageServer))
