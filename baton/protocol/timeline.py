"""Where the time before a request's first token went, as durations so no two clocks need agree."""

from dataclasses import dataclass


@dataclass
class Timeline:
    """Seconds in each stage, on both workers together."""

    queue: float = 0.0
    """Waiting for a slot or for a turn in a step, and any attempt that failed."""
    page_wait: float = 0.0
    """Waiting while the pool had no room for the head of the queue."""
    prefill: float = 0.0
    """In the steps that computed the prompt."""
    transfer: float = 0.0
    """Moving pages, as far as that did not overlap those steps."""
    first_step: float = 0.0
    """In the step that sampled the first token."""

    @property
    def total(self) -> float:
        return self.queue + self.page_wait + self.prefill + self.transfer + self.first_step

    def transfer_within(self, seconds: float) -> float:
        """Of a hand-off's `seconds`, with this timeline on its sender, the part that no step hid."""
        return self.transfer + max(0.0, seconds - self.total)


@dataclass(frozen=True)
class Transfer:
    """One arrival of KV before a first token, in seconds from when the worker got the request."""

    source: str
    """It is "hand-off", "migration", "peer", "disk" or "host"."""
    start: float
    end: float
    has_failed: bool = False


def in_milliseconds(seconds: dict[str, float]) -> dict[str, float]:
    """Turn durations into the fields of a log line."""
    return {f"{name}_ms": round(1000 * spent, 1) for name, spent in seconds.items()}
