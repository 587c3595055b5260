"""Whether a worker takes work, and when it gives up what it has."""

from typing import Literal

from baton.protocol.ledger import Ledger
from baton.transport.links.clock import Clock

State = Literal["ready", "draining", "stuck"]


class Health:
    """Owns a worker's state, and the two clocks behind it: the running step's and the drain's."""

    def __init__(
        self, clock: Clock, ledger: Ledger, step_timeout: float, drain_timeout: float
    ) -> None:
        self.step_timeout = step_timeout
        self.step_started: float | None = None
        self._clock = clock
        self._ledger = ledger
        self._drain_timeout = drain_timeout
        self._drain_ends: float | None = None

    @property
    def step_age(self) -> float:
        return 0.0 if self.step_started is None else self._clock() - self.step_started

    @property
    def failed(self) -> bool:
        """Whether a release has raised. The pool is then in doubt, so no page may be reused."""
        return self._ledger.failed_releases > 0

    @property
    def leaving(self) -> bool:
        """Whether the worker will exit once it has no work left."""
        return self._drain_ends is not None or self.failed

    @property
    def state(self) -> State:
        if self.step_age > self.step_timeout:
            return "stuck"
        return "draining" if self.leaving else "ready"

    @property
    def is_sound(self) -> bool:
        """Whether the worker can run steps and trust them, even if it is draining."""
        return not self.failed and self.state != "stuck"

    @property
    def may_finish_running(self) -> bool:
        """Whether running sequences may go on here. If not, they are handed back."""
        if not self.is_sound:
            return False
        return self._drain_ends is None or self._clock() < self._drain_ends

    def drain(self) -> None:
        if self._drain_ends is None:
            self._drain_ends = self._clock() + self._drain_timeout
